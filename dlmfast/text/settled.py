"""The part of an answer's text that can no longer change."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ..utils.text import Detokenizer, before_end

# What a tokenizer writes for bytes that are not, or not yet, a whole character.
REPLACEMENT = "\ufffd"


class _Control(NamedTuple):
    """A control token in the answer, which a longer stop string names."""

    offset: int  # in the text, where it has no width
    position: int  # among the ids
    spelling: str


class SettledText:
    """Follows an answer as its leading tokens become final, and cuts it at the first end token or stop string.

    `text` only ever grows. It leaves out a character whose bytes are incomplete, and an ending that may still turn
    out to be a stop string. The final text does not depend on how many tokens each update brings.
    """

    def __init__(
        self,
        detokenizer: Detokenizer,
        end_ids: Collection[int],
        stops: Sequence[str] = (),
        stop_ids: Collection[int] = (),
    ) -> None:
        self.text = ""
        self.stopped = False  # at a stop string, or one of `stop_ids`
        self.ended = False  # there, or at an end token
        self._detokenizer, self._stops = detokenizer, tuple(stops)
        self._longest = max(map(len, stops), default=0)
        # A control token has no text. A stop string that is one is matched by its id.
        controls = detokenizer.control_tokens
        self._stop_ids = {*stop_ids, *(controls[stop] for stop in stops if stop in controls)} - set(end_ids)
        self._end_ids = {*end_ids, *self._stop_ids}
        # One that holds more is matched against the text with those tokens spelled out.
        longer = "\0".join(stop for stop in stops if stop not in controls)
        self._named = {i: token for token, i in controls.items() if token in longer} if longer else {}
        self._controls: deque[_Control] = deque()  # those that may yet be part of a match
        self._ids: list[int] = []
        self._decoded = ""  # the text of all the tokens that are not pending
        self._pending: list[int] = []  # the latest tokens, while they end inside a character
        self._context: list[int] = []  # the tokens before those, on which a word's leading space can depend

    def update(self, settled: Sequence[int], last: bool = False) -> None:
        """`settled` is all of the answer's final ids so far. `last` says that no more will follow."""
        self.extend(settled[len(self._ids) :], last)

    def extend(self, new: Sequence[int], last: bool = False) -> None:
        if self.ended or not (new or last):
            return
        kept, read = before_end(new, self._end_ids), 0
        for i, token in enumerate(new[: len(kept) + 1] if self._named else ()):
            if token in self._named:
                offset, read = len(self._decode(kept[read:i], last=False)), i
                self._controls.append(_Control(offset, len(self._ids) + i, self._named[token]))
        self._ids += kept
        if len(kept) < len(new):
            self.ended, self.stopped = True, new[len(kept)] in self._stop_ids
        last = last or self.ended
        decoded = self._decode(kept[read:], last)
        self.text = decoded[: self._final_length(decoded, last)]

    def token_ids(self) -> list[int]:
        """The tokens that lie wholly before the cut. A stop string may begin inside the next one."""
        if not self.stopped:
            return list(self._ids)

        def text_of(count: int) -> str:
            return self._detokenizer(self._ids[:count])

        count = bisect.bisect_right(range(len(self._ids) + 1), len(self.text), key=lambda n: len(text_of(n))) - 1
        while not self.text.startswith(text_of(count)):
            count -= 1
        return self._ids[:count]

    def _decode(self, new: Sequence[int], last: bool) -> str:
        """All the whole characters so far. Only the latest tokens are decoded, so an update's cost stays constant."""
        self._pending += self._detokenizer.visible(new)
        if not self._pending:
            return self._decoded
        known = self._detokenizer.decode(self._context) if self._context else ""
        added = self._detokenizer.decode(self._context + self._pending)[len(known) :]
        if added.endswith(REPLACEMENT) and not last:
            return self._decoded + added.rstrip(REPLACEMENT)
        self._decoded += added
        self._context, self._pending = self._pending, []
        return self._decoded

    def _final_length(self, decoded: str, last: bool) -> int:
        """The first place at which a stop string begins, or may yet begin."""
        start, controls = len(self.text), self._controls
        while self._stops and (start < len(decoded) or controls):
            at_control = bool(controls) and controls[0].offset <= start
            readings = [self._spelled_out(decoded, start)] if controls else []
            readings += [] if at_control else [decoded[start : start + self._longest]]
            if any(rest.startswith(self._stops) for rest in readings):
                self.stopped = self.ended = True
                if at_control:
                    del self._ids[controls[0].position :]
                return start
            if not last and any(stop.startswith(rest) for rest in readings for stop in self._stops):
                return start
            if at_control:
                controls.popleft()
            else:
                start += 1
        return len(decoded)

    def _spelled_out(self, decoded: str, start: int) -> str:
        """The text from `start` with the control tokens in it, as far as a stop string could reach."""
        spelled = ""
        for control in self._controls:
            spelled, start = spelled + decoded[start : control.offset] + control.spelling, control.offset
            if len(spelled) >= self._longest:
                return spelled
        return spelled + decoded[start : start + self._longest]
