"""Compares an answer in words with the gold answer, and reads which option a text chooses."""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Sequence

from .markup import after_thinking, marks, sentences

LETTERS = string.ascii_uppercase

# Chinese and Japanese have no spaces, so there each character is a word. "C++" and "-3.5" are one word each.
_WORD = re.compile(r"[\u3040-\u9fff]|(?<!\w)-?\d+(?:[.,]\d+)*(?!\w)|[^\W_\u3040-\u9fff]+[+#]*")
_DENIED_BEFORE = re.compile(
    r"\b(?:not|never|neither|nor|(?<!none other )than|unlike|instead of|n t|or)"
    r"(?: (?:be|in|a|an|the|think|it|s|is))* $"
)
_DENIED_AFTER = re.compile(r" (?:(?:\w+ )?or|(?:is|are|was) (?:not|n t|wrong|incorrect)) ")
# These words are common inside sentences, so one counts only where its clause ends.
_SAYS_YES_OR_NO = re.compile(
    r"(?m)(?<!not )(?<!or )\b(yes|no|true|false)\b[*\"']*"
    r"(?:[.,;:!]| [-\u2014]| (?:because|since|it|i|he|she|they|there|that|this)\b|$)"
)
_YES_OR_NO = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
# How a text points at an option, the clearest way first. LETTER stands for any option's letter.
_POINTERS = (
    r"(?i:\b(?:choose|pick|select|go with|say|is|it's|be)\b:? (?:option |choice )?)[(\[]?LETTER",
    r"\bLETTER(?:[)\]](?: [^.\n]{1,40})?)? is (?:the )?(?:correct|right|best|answer)",
    r"(?m)^[ \t]*(?i:option |choice )?[(\[]?LETTER(?:[.:)\]]|[ \t]*$)",
    r"(?<![\w'-])LETTER",
)


def stated_answer(text: str, whole_reply: bool = False) -> str:
    """The marked answer, or the whole text if nothing is marked."""
    for mark in marks(text):
        # A whole sentence after "Answer:" may be only the start of the reply.
        opens_reply = mark.kind == "label" and not mark.final and len(mark.passage.split()) > 2
        return mark.text if opens_reply and whole_reply else mark.passage
    return after_thinking(text)


def normalize(text: str) -> str:
    """Without case, extra spaces, emphasis and closing punctuation."""
    text = re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", unicodedata.normalize("NFKC", text))
    text = " ".join(text.casefold().split())
    return text.strip("*`\"' ").rstrip(".!*`\"' ") or text


def contains(text: str, gold: str) -> bool:
    """Whether `gold` stands in `text` as whole words, whatever the case, accents and punctuation."""
    wanted = _words(gold)
    return wanted in _words(text) if wanted.strip() else gold.strip() in text


def asserts(text: str, gold: str) -> bool:
    """Whether `text` names `gold` without denying it ("not Paris") or hedging ("Paris or Lyon")."""
    wanted = re.sub(r"^ (?:the|an?)(?= \w\w)", "", _words(gold))
    if wanted.strip() in _YES_OR_NO:
        said = _SAYS_YES_OR_NO.search(text.casefold())
        return said is not None and _YES_OR_NO[said[1]] == _YES_OR_NO[wanted.strip()]
    if wanted == " a ":  # the letter, not the article
        return chosen_letter(text, [""] * len(LETTERS)) == "A"
    if not wanted.strip():
        return gold.strip() in text.split()
    for sentence in sentences(text):
        # A comma ends a denial's reach: "If I am not mistaken, Paris".
        clauses = [sentence] if re.search(r"[,;:(]", gold) else re.split(r"[,;:(](?!\d| ?(?:\w+ )?or )", sentence)
        for before, found, after in (_words(clause).partition(wanted) for clause in clauses):
            if found and not _DENIED_BEFORE.search(f"{before[-40:]} ") and not _DENIED_AFTER.match(f" {after}"):
                return True
    # A gold answer of several sentences fits in no single one.
    return len(sentences(gold)) > 1 and wanted in _words(text)


def chosen_letter(text: str, options: Sequence[str]) -> str | None:
    """The letter of the one option that a text chooses, by its letter or by its wording."""
    for mark in marks(text):
        if chosen := _opening_letters(mark.passage, options) or _named_options(mark.passage, options):
            return chosen.pop() if len(chosen) == 1 else None
    chosen = _named_options(after_thinking(text), options)
    return chosen.pop() if len(chosen) == 1 else None


def _letter_pattern(options: Sequence[str]) -> str:
    # "A" and "I" before a word are the article and the pronoun.
    return rf"(?![AI] (?!is\b|or\b|and\b|because\b|since\b)[a-z])([A-{LETTERS[len(options) - 1]}])(?![\w']|\.\w)"


def _without_emphasis(text: str) -> str:
    return re.sub(r"\\(?:text\w*|math\w+)|\\[()\[\]]|[*`$\"{}]", "", text).strip()


def _opening_letters(passage: str, options: Sequence[str]) -> set[str]:
    """The letter that a passage opens with; several, if it hedges as in "A or B"."""
    passage = re.sub(r"(?i)^(?:option|choice) ", "", _without_emphasis(passage))
    passage = re.sub(r"^[(\['\s]*[a-z](?:[.:)\]']|$)", lambda found: found[0].upper(), passage)
    letter = rf"[(\[']?{_letter_pattern(options)}[)\]]?"
    found = re.match(rf"{letter}(?:(?:,? or |,? and |/|, ?(?=[A-Z](?:[.,]|$))){letter})?", passage)
    return set(filter(None, found.groups())) if found else set()


def _named_options(text: str, options: Sequence[str]) -> set[str]:
    text, letter = _without_emphasis(text), _letter_pattern(options)
    if same := {LETTERS[at] for at, option in enumerate(options) if option and normalize(option) == normalize(text)}:
        return same
    opening = _opening_letters(text, options)
    if len(opening) > 1 or len(text) <= 3:
        return opening
    # A letter that is ruled out, or that is one of two guesses, is not chosen.
    text = re.sub(rf"\b(?:not|n't|than) (?i:option )?\(?{letter}|\b{letter}\)? is (?:not|wrong|incorrect)", "", text)
    if hedge := re.search(rf"\b{letter}\)? or \(?{letter}\W*$", text):
        return set(hedge.groups())
    for pointer in _POINTERS:
        if len(letters := set(re.findall(pointer.replace("LETTER", letter), text))) == 1:
            return letters
    named = [option for option in options if option and asserts(text, option)]
    # "New York" also names the option "York".
    longest = [option for option in named if not any(other != option and contains(other, option) for other in named)]
    return {LETTERS[options.index(option)] for option in longest}


def _words(text: str) -> str:
    """The words in lower case and without accents, with one space before and after each."""
    text = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", normalize(text)))
    return f" {' '.join(_WORD.findall(unicodedata.normalize('NFC', text)))} ".replace("n t ", " n t ")
