"""The parts of an answer to a conversation: reasoning, text and tool calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ..automata import grammar
from .tools import CLOSE, OPEN, ToolChoice, find_call_end, parse_call


class Reply(NamedTuple):
    """As far as it is known. Each part only ever grows."""

    reasoning: str | None = None
    text: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()


@dataclass(frozen=True)
class ReplyFormat:
    """The parts that an answer may have. By default it is all text."""

    tools: ToolChoice | None = None
    reasoning_tags: tuple[str, str] | None = None
    # What the prompt has done with the reasoning. None leaves it to the answer.
    reasoning: Literal["opened", "closed"] | None = None
    text: grammar.Grammar | None = None  # what the text must match

    @property
    def tags(self) -> tuple[str, ...]:
        return (*(self.reasoning_tags or ()), *((OPEN, CLOSE) if self.tools else ()))

    @property
    def is_constrained(self) -> bool:
        return self.text is not None or (self.tools is not None and self.tools.required)

    @property
    def exact(self) -> bool:
        """Whether a line break after the reasoning could be part of what the text must match."""
        return self.text is not None and "json_schema" not in self.text

    def grammar(self) -> grammar.Grammar | None:
        """What the whole answer must match, if anything."""
        answer = self.text
        if self.tools is not None and self.tools.required:
            answer = self.tools.grammar()
        elif self.tools is not None and answer is not None:
            answer = grammar.either(answer, self.tools.grammar())
        if answer is None or self.reasoning_tags is None or self.reasoning == "closed":
            return answer
        opening, closing = self.reasoning_tags
        reasoning = [grammar.until(closing), *([] if self.exact else [grammar.from_arguments(regex=r"\n{0,2}")])]
        if self.reasoning == "opened":
            return grammar.sequence(*reasoning, answer)
        optional = grammar.either(grammar.literal(""), grammar.sequence(grammar.literal(opening), *reasoning))
        return grammar.sequence(optional, answer)


class ReplyParser:
    """Splits a text as it grows, and holds back what may be the start of a tag, or a call that is not yet whole.

    The result does not depend on how much text each update brings.
    """

    def __init__(self, form: ReplyFormat) -> None:
        self._form, self._at = form, 0
        self._reasoning: str | None = None
        self._text, self._calls = "", list[dict[str, Any]]()
        # Each stage reads on from `_at`. One that has ended sets the next, and returns True.
        self._stage = self._after_reasoning
        if form.reasoning == "opened":
            self._stage, self._reasoning = self._in_reasoning, ""
        elif form.reasoning_tags is not None:
            self._stage = self._before_reasoning

    def update(self, text: str, last: bool = False) -> Reply:
        """`text` is the whole answer so far. `last` says that no more will follow."""
        while self._stage(text, last):
            pass
        return Reply(self._reasoning, self._text, tuple(self._calls))

    def _before_reasoning(self, text: str, last: bool) -> bool:
        assert self._form.reasoning_tags is not None
        opening, rest = self._form.reasoning_tags[0], text if self._form.exact else text.lstrip()
        if rest.startswith(opening):
            self._stage, self._reasoning, self._at = self._in_reasoning, "", len(text) - len(rest) + len(opening)
        elif last or not opening.startswith(rest):
            self._stage = self._after_reasoning
        return self._stage != self._before_reasoning

    def _in_reasoning(self, text: str, last: bool) -> bool:
        assert self._form.reasoning_tags is not None and self._reasoning is not None
        closing = self._form.reasoning_tags[1]
        found = text.find(closing, self._at)
        end = found if found >= 0 else len(text) if last else _before_part_of(closing, text, self._at)
        self._reasoning, self._at = self._reasoning + text[self._at : end], end
        if found >= 0:
            self._stage, self._at = self._after_reasoning, end + len(closing)
        return found >= 0

    def _after_reasoning(self, text: str, last: bool) -> bool:
        form, rest = self._form, text[self._at :]
        if self._reasoning is not None and not form.exact:
            rest = rest.lstrip("\n")
            self._at = len(text) - len(rest)
        if not last and (not rest or (form.tools and len(rest) < len(OPEN) and OPEN.startswith(rest))):
            return False
        # A constrained answer is either calls or text, and in that text a tag means nothing.
        has_calls = form.tools is not None and (form.text is None or rest.startswith(OPEN))
        self._stage = self._among_calls if has_calls else self._in_text
        return True

    def _in_text(self, text: str, last: bool) -> bool:
        self._keep(text[self._at :])
        return False

    def _among_calls(self, text: str, last: bool) -> bool:
        """Whitespace before a call, and at the end of an answer that has calls, is dropped."""
        assert self._form.tools is not None
        while (start := text.find(OPEN, self._at)) >= 0:
            self._keep(text[self._at : start].rstrip())
            start += len(OPEN)
            end = find_call_end(text, start)
            if end is None and not last:
                return False
            call = None if end is None or end < 0 else parse_call(text[start:end], self._form.tools.parameters)
            if call is None or end is None:
                self._keep(text[self._at : start])
            else:
                self._calls += [call] if self._form.tools.parallel or not self._calls else []
                self._at = end + len(CLOSE)
        rest = text[self._at : None if last else _before_part_of(OPEN, text, self._at)]
        self._keep(rest if last and not self._calls else rest.rstrip())
        return False

    def _keep(self, piece: str) -> None:
        self._text, self._at = self._text + piece, self._at + len(piece)


def _before_part_of(tag: str, text: str, start: int) -> int:
    """Where the text's ending begins, if that may become the tag. Otherwise its length."""
    places = range(max(start, len(text) - len(tag) + 1), len(text))
    return next((at for at in places if tag.startswith(text[at:])), len(text))
