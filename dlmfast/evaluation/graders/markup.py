"""Finds where a model's text marks its answer. Every task under the `corrected` protocol reads marks from here.

A mark is a `\\boxed{}`, a `####` line, an `<answer>` tag, JSON's "answer", or a statement such as "the answer is".
Markup that is cut off or slightly broken still counts.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass

# Only the last marks of each kind are read, and a box only so far, so that the time stays linear in the text.
_MOST_MARKS = 20
_LONGEST_BOX = 10_000

# A JSON or Python string that was not escaped turns the \b of \boxed into a backspace.
_BOX = re.compile(r"(?i)(?:\\(?:boxed|f?box|framebox)|(?:\bb|\x08)oxed(?=\{))\s*\{|\\boxed\b[ \t]*")
_UNCLOSED_BOX_END = re.compile(r"\n|\\[)\]]|(?<=[^\\\s])\$(?!\d)|\.\s|\\boxed|>(?!\s*(?:[-\d(=]|\\[a-z]|\w\b))")
_TAG = re.compile(
    r"(?i)<\|?[ \t]*(?:final[_ ])?answer(?:[ \t]*\|?>|(?=[\n\\]| ?[-$\d]))|\[answer\]|(?<!\S)(?<!/ )answer>"
)
_CLOSING_TAG = re.compile(r"(?i)<\|?/|[<\[][\\/]?answer|<$")
_JSON_FIELD = re.compile(r'(?i)"(?:final_)?answer"\s*:\s*(?:"((?:[^"\\\n]|\\.)*)|([^\s,}]+))')
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*([^\n]+)")
_HEADING = re.compile(r"\**(?:\d+(?:[.):]\** +\S| +[A-Z][a-z]+ )|[A-Za-z])")
_STATEMENT = re.compile(
    r"(?im)\b(?:answer|(?:correct|right|best) (?:option|choice))"
    r"(?:(?: to [^.\n]{1,60}?)?\**(?P<verb> is| would be| should be| must be)\b"
    r"(?! (?:(?:quite|very|pretty|fairly) )?"
    r"(?:easy|simple|straightforward|clear|obvious|well.known|correct|helpful|not|as follows)\b)(?:\**:)?"
    r"|\** ?(?:[:=\uff1a]|-(?= ))|(?:(?<=# answer)|(?<=\*answer)|(?<=final answer))\**[ \t]*$)(?:\*+(?=\s))?"
    r"|\b(?:wait|oops|sorry)\W{1,3}(?:no\W{1,3})?it(?:'s| is| should be)(?= \S{1,40}(?: \S{1,40})?\s*\Z)"
)
# Before "answer is", these words make it a remark about an answer.
_ABOUT_AN_ANSWER = re.compile(r"(?i)\b(?:wrong|incorrect|other|this|that|(?:if|whether|hope) (?:the|my)) $")
CORRECTION = re.compile(r"(?i)\b(?:wait|actually|mistake|sorry|correction|oops)\b|\bno[,:]|</think")
_NEXT_QUESTION = re.compile(r"(?m)(?:^|(?<=[.}\d]) )[ \t]*(?:Question|Problem|Puzzle|Q):")


@dataclass(frozen=True)
class Mark:
    kind: str  # "box", "hashes", "tag", "statement" ("the answer is") or "label" ("Answer:")
    text: str  # a statement's or a label's text runs on to the next one, since nothing closes it
    start: int
    cut_off: bool = False  # the model's text ends inside it
    final: bool = False  # it is called the final answer, or it follows a correction

    @property
    def is_explicit(self) -> bool:
        """Whether markup, rather than wording, sets it off."""
        return self.kind in ("box", "hashes", "tag")

    @property
    def passage(self) -> str:
        """All that markup sets off, or a statement's first sentence."""
        return self.text if self.is_explicit else next(iter(sentences(self.text)), self.text)

    @property
    def reply(self) -> str:
        """The passage, or all that follows "Answer:" if a whole sentence does, since that may only start the reply."""
        return self.text if self.kind == "label" and not self.final and len(self.passage.split()) > 2 else self.passage


def marks(text: str, prefer_box: bool = False) -> list[Mark]:
    """The marked answers, the most trusted first. A task takes the first in which it can read an answer.

    The last explicit mark or final answer wins. Then come tags that hold sentences, statements of a bare value, and
    the other statements. With `prefer_box`, a box also wins over a later tag or `####` line, unless that follows a
    correction.
    """
    found = [*boxes(text), *_hashes(text), *_tags(text), *_statements(text)]
    # A mark that is empty, or that only holds a box, adds nothing. Nor does a repetition that was cut off.
    found = [mark for mark in found if re.search(r"[^\s.*$\\{}]", mark.text) and not any(boxes(mark.passage))]
    found = [mark for mark in found if not any(_repeats(mark, earlier) for earlier in found)]

    def rank(mark: Mark) -> int:
        if mark.kind == "box":
            return 0
        if re.match(r"[\W_]*[^\W\d_]{2}", re.sub(r"\\[a-z]+", "", mark.text[:100])):  # it opens with a word
            return 2 if mark.kind == "tag" else 4
        if mark.final:
            return 0
        if mark.is_explicit:
            return 1 if prefer_box else 0
        return 3 if mark.reply == mark.passage and not re.search(r"\d\W*=", mark.passage) else 4

    return sorted(found, key=lambda mark: (rank(mark), -mark.start))


def boxes(text: str) -> Iterator[Mark]:
    for opening in list(_BOX.finditer(text))[-_MOST_MARKS:]:
        rest = text[opening.end() : opening.end() + _LONGEST_BOX].partition("</")[0].lstrip()
        content = _until_closing_brace(rest) if opening[0].endswith("{") else None
        cut_off = content is None and opening.end() + len(rest) >= len(text.rstrip()) and "\n" not in rest
        if content is None:
            content = _close_box(rest)
        # Models that saw \boxed{{}} in a prompt template double the braces.
        if content.startswith("{") and _until_closing_brace(content[1:]) == content[1:-1]:
            content = content[1:-1]
        if content.strip():
            yield Mark("box", content.strip(), opening.end(), cut_off)


def last_box(solution: str) -> str:
    """The last well-formed box of a data set's solution, exactly as it is written there; "" if there is none."""
    for opening in reversed(list(re.finditer(r"\\(?:boxed|fbox)\s*\{", solution))[-_MOST_MARKS:]):
        if content := (_until_closing_brace(solution[opening.end() :]) or "").strip():
            return content
    return ""


def sentences(text: str) -> list[str]:
    """Splits at line ends and sentence ends. An initial or a title, as in "Dr. J. Smith", ends no sentence."""
    pieces = re.split(r"\n|(?<=[.!?])(?<!\\!)(?<!\b[A-Z]\.)(?<!\b(?:Dr|Mr|Ms|Mt|St)\.)(?<!\bMrs\.) ", text)
    return [piece.strip() for piece in pieces if re.search(r"[^\s*$\\\[\]`]", piece)]


def after_thinking(text: str) -> str:
    """The reply that follows a closing </think> tag, or the whole text if there is none."""
    reply = text.rpartition("</think>")[2]
    return reply if reply.strip() else text


def before_next_question(text: str, question: str) -> str:
    """Drops the questions that a base model goes on to ask itself. A restatement of `question` is not one."""
    opening = re.sub(r"\W", "", question[:200])[:48]
    for found in itertools.islice(_NEXT_QUESTION.finditer(text), _MOST_MARKS):
        head = text[: found.start()]
        last_line = head.rstrip().rpartition("\n")[2]
        # A word may answer a question too, but a greeting or a heading does not.
        has_result = re.search(r"\d", last_line) or (last_line.strip() and found[0].strip().startswith("Q"))
        ends_in_result = has_result and not re.search(r"(?i)^\W*(?:step|let|sure|okay|here)\b|^#|:\**$", last_line)
        restated = opening in re.sub(r"\W", "", text[found.end() : found.end() + 200])
        if marks(head) or (ends_in_result and not restated):
            return head
    return text


def _until_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in re.finditer(r"\\[\\{}]|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()]
    return None


def _close_box(rest: str) -> str:
    """The content of a box that lacks its closing brace, or has another bracket in that place."""
    content = _UNCLOSED_BOX_END.split(rest, maxsplit=1)[0].rstrip(". \t\r<")
    content = re.sub(r"\\(?:te?x?)?$", "", content)  # the start of a unit's \text
    if content.endswith((")", "]")) and sum(map(content.count, ")]")) > sum(map(content.count, "([")):
        content = content[:-1]
    return content + "}" * (content.count("{") - content.count("}"))


def _repeats(mark: Mark, earlier: Mark) -> bool:
    """Whether `mark` is a repetition that was cut off, as in "\\boxed{18} <answer>1"."""
    if not mark.cut_off or earlier.cut_off or earlier.start >= mark.start:
        return False
    return earlier.text.replace(" ", "").startswith(mark.text.replace(" ", "").rstrip("}"))


def _follows_correction(text: str, start: int) -> bool:
    """Whether a correction stands shortly before `start`, with no box after it."""
    return bool(CORRECTION.search(text[max(start - 300, 0) : start].rpartition("\\boxed")[2]))


def _hashes(text: str) -> Iterator[Mark]:
    """GSM8K's mark. The first one counts, since a base model may go on to questions of its own."""
    seen, end = False, len(text.rstrip())
    for found in list(_HASHES.finditer(text))[-_MOST_MARKS:]:
        # Markdown headings begin the same way, but a heading is never the last line.
        if _HEADING.match(found[1]) and found.end() < end:
            continue
        if (final := _follows_correction(text, found.start())) or not seen:
            seen = True
            yield Mark("hashes", found[1].strip(), found.start(1), final=final)


def _spans(opening: re.Pattern[str], text: str) -> Iterator[tuple[re.Match[str], str, bool]]:
    """Each match, the text up to a closing tag or the next match, and whether that reaches the text's end."""
    matches = list(opening.finditer(text))[-_MOST_MARKS:]
    for found, following in itertools.zip_longest(matches, matches[1:]):
        content, *rest = _CLOSING_TAG.split(text[found.end() : following and following.start()], maxsplit=1)
        yield found, content.strip(), not rest and not following


def _tags(text: str) -> Iterator[Mark]:
    for found, content, at_end in _spans(_TAG, text):
        yield Mark("tag", content, found.end(), at_end, _follows_correction(text, found.start()))
    for found in list(_JSON_FIELD.finditer(text))[-_MOST_MARKS:]:
        yield Mark("tag", (found[1] or found[2] or "").replace("\\\\", "\\"), found.end())
    # The opening tag may have been the end of the prompt.
    head, closing, _ = text.partition("</answer>")
    if closing and len(head.split()) == 1 and not _TAG.search(head):
        yield Mark("tag", head.strip(), 0)


def _statements(text: str) -> Iterator[Mark]:
    reply_start = len(text) - len(after_thinking(text))
    for found, content, _ in _spans(_STATEMENT, text):
        before = text[max(found.start() - 20, 0) : found.start()]
        if found.start() < reply_start or _ABOUT_AN_ANSWER.search(before):
            continue
        final = bool(re.search(r"(?i)\b(?:final|correct) $", before)) or _follows_correction(text, found.end())
        yield Mark("statement" if found["verb"] else "label", content, found.end(), final=final)
