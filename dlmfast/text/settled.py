"""The part of an answer's text that can no longer change."""

from __future__ import annotations

import bisect
from collections.abc import Collection, Sequence

from ..utils.text import Detokenizer, before_end

# What a tokenizer writes for bytes that are not, or not yet, a whole character.
REPLACEMENT = "\ufffd"


class SettledText:
    """Follows an answer as its leading tokens become final, and cuts it at the first end token or stop string.

    `text` only ever grows. It leaves out a character whose bytes are incomplete, and an ending that may still turn
    out to be a stop string. The final text does not depend on how many tokens each update brings.
    """

    def __init__(self, detokenizer: Detokenizer, end_ids: Collection[int], stops: Sequence[str] = ()) -> None:
        self.text = ""
        self.stopped = False  # at a stop string
        self.ended = False  # at a stop string or an end token
        self._detokenizer, self._stops = detokenizer, tuple(stops)
        # A control token has no text, so a stop string that names one is matched by its id.
        self._stop_ids = {detokenizer.control_tokens[stop] for stop in stops if stop in detokenizer.control_tokens}
        self._stop_ids -= set(end_ids)
        self._end_ids = {*end_ids, *self._stop_ids}
        self._ids: list[int] = []
        self._decoded = ""  # the text of all the tokens that are not pending
        self._pending: list[int] = []  # the latest tokens, while they end inside a character
        self._context: list[int] = []  # the tokens before those, on which a word's leading space can depend

    def update(self, settled: Sequence[int], last: bool = False) -> None:
        """`settled` is all of the answer's final ids so far. `last` says that no more will follow."""
        new = [int(token) for token in settled[len(self._ids) :]]
        if self.ended or not (new or last):
            return
        kept = before_end(new, self._end_ids)
        self._ids += kept
        if len(kept) < len(new):
            self.ended, self.stopped = True, new[len(kept)] in self._stop_ids
        last = last or self.ended
        decoded = self._decode(kept, last)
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
        longest = max(map(len, self._stops), default=0)
        for start in range(len(self.text), len(decoded)) if self._stops else ():
            rest = decoded[start : start + longest]
            if rest.startswith(self._stops):
                self.stopped = self.ended = True
                return start
            if not last and len(rest) < longest and any(stop.startswith(rest) for stop in self._stops):
                return start
        return len(decoded)
