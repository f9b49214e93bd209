"""Compares an answer in words with the gold answer, and reads which option a text chooses."""

from __future__ import annotations

import re
import string
import unicodedata
from collections.abc import Sequence

from .arithmetic import as_number, words_as_digits
from .markup import after_thinking, marks, sentences

LETTERS = string.ascii_uppercase
_WRAPPING = "*`\"'\u201c\u201d\u2018\u2019 "

# Chinese and Japanese have no spaces, so there each character is a word. "C++" and "-3.5" are one word each.
_WORD = re.compile(r"[\u3040-\u9fff]|(?<!\w)-?\d+(?:[.,]\d+)*(?!\w)|[^\W_\u3040-\u9fff]+(?:\+\+|#|\+(?![\w(]))?")
# An operator that is no part of a word, as the hyphen of "x-ray" and the slash of "km/h" are.
_FORMULA = re.compile(r"[\^=<>]|\w ?\+ ?\w|\b\d*[a-z] ?[*/-] ?(?:\d+|[a-z])\b")
_DENIED_BEFORE = re.compile(
    r"\b(?:not|cannot|never|neither|nor|(?<!none other )than(?: \w+ and)?|unlike|instead of|n t|or)"
    r"(?: (?:be|in|a|an|the|think|really|actually|it|s|is))* $"
)
_DENIED_AFTER = re.compile(r" (?:(?:\w+ )?or(?! the )|(?:is|are|was) (?:not(?! (?:only|just) )|n t|wrong|incorrect)) ")
# These words are common inside sentences, so one counts only where its clause ends. "Yes" may also open the reply.
_SAYS_YES_OR_NO = re.compile(
    r"(?m)(?<!or )\b(not )?(yes|no|true|false)\b[*\"']*"
    r"(?:[.,;:!]| [-\u2014(]| (?:because|since|as|it|i|he|she|they|there|that|this)\b|$|(?<=\Ayes)(?! or ))"
)
_MEANS_YES = {"yes": True, "true": True, "no": False, "false": False}
# How a text points at an option, the clearest way first. LETTER stands for any option's letter.
_POINTERS = (
    r"(?i:\b(?:choose|pick|select|go with|say|is|it's|be)\b:? (?:option |choice )?)[(\[]?LETTER",
    r"\bLETTER(?:[)\]](?: [^.\n]{1,40})?)? is (?:the )?(?:correct|right|best|answer)",
    r"(?i:\b(?:so|therefore|thus|hence),? (?:option |choice )?)[(\[]?LETTER\W*$",
    r"^[(\[]?(?:(?=A,)|(?!A))LETTER(?:[.:)\]]|, (?![A-Z]\b))",  # "A." may open a walk through all the options
    r"(?m)^[ \t]*(?i:option |choice )?[(\[]?LETTER(?:[.:)\]]|[ \t]*$)",
    r"(?<![A-Za-z\d'-])LETTER",
)


def stated_answer(text: str, whole_reply: bool = False) -> str:
    """The marked answer, or the whole text if nothing is marked."""
    for mark in marks(text):
        return mark.reply if whole_reply else mark.passage
    return after_thinking(text)


def normalize(text: str) -> str:
    """Without case, extra spaces, emphasis, closing punctuation and commas between thousands."""
    text = re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", unicodedata.normalize("NFKC", text))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", " ".join(text.casefold().split()))
    bare = text.strip(_WRAPPING).rstrip(f".!{_WRAPPING}")
    return (bare[1:-1] if bare.startswith("$") and bare.endswith("$") else bare) or text


def contains(text: str, gold: str) -> bool:
    """Whether `gold` stands in `text` as whole words, whatever the case, accents and punctuation."""
    wanted = _words(gold)
    return wanted in _words(text) if wanted.strip() else gold.strip() in text


def asserts(text: str, gold: str) -> bool:
    """Whether `text` names `gold` without denying it ("not Paris") or hedging ("Paris or Lyon")."""
    wanted = re.sub(r"^ (?:the|an?)(?= \w\w)", "", _words(gold))
    if wanted.strip() in _MEANS_YES:
        said = _SAYS_YES_OR_NO.search(text.casefold().lstrip())
        return said is not None and (_MEANS_YES[said[2]] != bool(said[1])) == _MEANS_YES[wanted.strip()]
    if number := as_number(words_as_digits(gold)):  # "seven" may be answered with 7
        text, wanted = words_as_digits(text), f" {number} "
    if wanted == " a ":  # the letter, not the article
        return chosen_letter(text, [""] * len(LETTERS)) == "A"
    if not wanted.strip():
        return gold.strip() in text.split()
    if _FORMULA.search(gold) and _as_formula(gold) not in _as_formula(text):
        return False
    for sentence in sentences(text):
        # A comma ends a denial's reach: "If I am not mistaken, Paris".
        clauses = (
            [sentence] if re.search(r"[,;:(]", gold) else re.split(r"[,;:(](?!\d|(?<!\() ?(?:\w+ )?or )", sentence)
        )
        for before, found, after in (_words(clause).partition(wanted) for clause in clauses):
            if found and not _DENIED_BEFORE.search(f"{before[-40:]} ") and not _DENIED_AFTER.match(f" {after}"):
                return True
    # A gold answer of several sentences fits in no single one.
    return len(sentences(gold)) > 1 and wanted in _words(text)


def chosen_letter(text: str, options: Sequence[str]) -> str | None:
    """The letter of the one option that a text chooses, by its letter or by its wording."""
    for mark in marks(text):
        passage = _without_emphasis(mark.passage, options)
        if chosen := _opening_letters(passage, options) or _named_options(mark.reply, options):
            return chosen.pop() if len(chosen) == 1 else None
    chosen = _named_options(after_thinking(text), options)
    return chosen.pop() if len(chosen) == 1 else None


def _letter_pattern(options: Sequence[str]) -> str:
    # Before a word, "I" is the pronoun, and an "A" that opens a sentence is the article.
    not_a_letter = r"(?:(?<![a-z] )A|I) (?!(?:is|or|and|as|because|given|since)\b)[a-z]"
    return rf"(?!{not_a_letter})([A-{LETTERS[len(options) - 1]}])(?![A-Za-z\d']|\.\w)"


def _without_emphasis(text: str, options: Sequence[str]) -> str:
    """An option's wording is also put in lower case, since the D of "Vitamin D" chooses no letter."""
    text = re.sub(r"\\(?:text\w*|math\w+)|\\[()\[\]]|[*`$\"{}]", "", unicodedata.normalize("NFKC", text))
    text = re.sub(r"(?<!\w)'(\w)'", r"\1", text)
    for option in options:
        if " " in option and re.search(r"\b[A-Z]\b", option):
            text = re.sub(rf"(?i)\b{re.escape(option)}(?!\w)", lambda found: found[0].lower(), text)
    return text.strip()


def _opening_letters(passage: str, options: Sequence[str]) -> set[str]:
    """The letter that a passage opens with; several, if it hedges as in "A or B"."""
    passage = re.sub(r"(?i)^(?:option|choice) ", "", passage)
    passage = re.sub(r"^[(\['\s]*[a-z](?:[.:)\]']|$)", lambda found: found[0].upper(), passage)
    letter = rf"[(\[']?{_letter_pattern(options)}[)\]]?"
    found = re.match(rf"{letter}(?:(?:,? or |,? and |/|, ?(?=[A-Z](?:[.,]|$))){letter})?", passage)
    return set(filter(None, found.groups())) if found else set()


def _named_options(text: str, options: Sequence[str]) -> set[str]:
    if same := {LETTERS[at] for at, option in enumerate(options) if option and _is_same(option, text)}:
        return same
    text, letter = _without_emphasis(text, options), _letter_pattern(options)
    opening = _opening_letters(text, options)
    if len(opening) > 1 or (opening and len(text.split()) <= 2 and len(text.split()[-1]) <= 3):
        return opening
    # A letter that is ruled out, or that is one of two guesses, is not chosen.
    ruled_out = rf"(?i:(?:\b(?:not|neither|nor|than)|n't) (?:option )?)\(?{letter}"
    text = re.sub(rf"{ruled_out}|\b{letter}\)? is (?:not|wrong|incorrect)", "", text)
    if hedge := re.search(rf"\b{letter}\)? or \(?{letter}\W*$", text):
        return set(hedge.groups())
    for pointer in _POINTERS:
        if len(letters := set(re.findall(pointer.replace("LETTER", letter), text))) == 1:
            return letters
    named = [option for option in options if option and asserts(text, option)]
    # "New York" also names the option "York".
    longest = [option for option in named if not any(other != option and contains(other, option) for other in named)]
    return {LETTERS[options.index(option)] for option in longest}


def _is_same(option: str, text: str) -> bool:
    text = _without_emphasis(text, ())
    return (as_number(option) or normalize(_without_emphasis(option, ()))) == (as_number(text) or normalize(text))


def _as_formula(text: str) -> str:
    """With its operators, which `_words` drops, and without spacing, LaTeX's grouping or multiplication signs."""
    text = re.sub(r"(?<=[\w)])\*\*(?=\d)", "^", normalize(text)).replace("\u2212", "-")
    return re.sub(r"[\s{}$*\u00b7\u00d7]", "", text)


def _words(text: str) -> str:
    """The words in lower case and without accents, with one space before and after each."""
    # Subscripts are joined on, as in H_2O, and units are set apart, as in 5kg.
    text = re.sub(r"[\u0300-\u036f]|(?<=[a-z])_(?=\d)", "", unicodedata.normalize("NFKD", normalize(text)))
    text = re.sub(r"\b(\d+)(?=[a-z]+\b)", r"\1 ", text)
    return f" {' '.join(_WORD.findall(unicodedata.normalize('NFC', text)))} ".replace("n t ", " n t ")
