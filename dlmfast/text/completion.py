"""One answer: what was asked, its text so far, and its output."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.result import Result
from ..options import DecodeParams
from ..sampling.sampler import spawn_seed
from ..utils.text import Detokenizer, to_plain_text
from .prompts import Prompt
from .settled import SettledText


@dataclass(frozen=True)
class CompletionOutput:
    """An answer, cut before its first end token or stop string."""

    text: str
    token_ids: list[int]
    finish_reason: str  # "stop", or "length" if `gen_length` cut the answer off
    logprobs: list[float]  # of each token, in the pass that committed it
    order: list[int]  # for each token, the step that committed it, from 0
    forwards: int  # the forward passes that the answer took part in
    prompt_token_ids: list[int] = field(repr=False)
    cached_tokens: int = field(default=0, repr=False, compare=False)  # of the prompt, which another answer computed


class Completion:
    """The thread that steps the engine writes this. Another thread may read `done`, and after it `text`."""

    request: Request
    result: Result

    def __init__(
        self,
        prompt: Prompt,
        options: Mapping[str, Any],
        stops: Sequence[str] = (),
        stream: bool = False,
        stop_if: Callable[[Request], bool] | None = None,
    ) -> None:
        """`options` are the keywords of `Engine.add`. Without `stream`, `text` may stay empty until the end.

        `stop_if` is asked after each step, and may end the answer with the tokens that it has so far.
        """
        suited = {} if prompt.gen_length is None else {"gen_length": prompt.gen_length}
        self.prompt, self.options = prompt, {**suited, **options}
        self.stops, self.stream, self.stop_if = stops, stream, stop_if
        self.turn = 0  # its place in the queue
        self.truncated = False  # whether it took every position, with no end token and no stop string
        self.text = ""
        self.has_new_text = False  # whether the last step gave a stream something to send
        self.output: CompletionOutput | None = None
        self.error: BaseException | None = None

    @property
    def done(self) -> bool:
        return self.output is not None or self.error is not None

    @property
    def gen_length(self) -> int:
        return self.options.get("gen_length", DecodeParams.gen_length)

    @property
    def committed(self) -> int:
        """The positions that were decoded, end tokens among them, once the answer has ended."""
        return int((self.result.order >= 0).sum())

    def start(self, engine: Engine, detokenizer: Detokenizer) -> None:
        self.request = engine.add(self.prompt.ids, priority=self.turn, **self.options)
        self._settled = SettledText(detokenizer, self.request.params.eos_id or (), self.stops)

    def advance(self) -> bool:
        """Reads what the last step has settled. Returns whether a stop string or `stop_if` has ended the answer."""
        if self.stream or self.stops:
            self._settled.update(self.request.settled())
            self.has_new_text = self.stream and len(self._settled.text) > len(self.text)
            self.text = self._settled.text
        return self._settled.stopped or (self.stop_if is not None and self.stop_if(self.request))

    def finish(self, result: Result) -> None:
        params, settled = self.request.params, self._settled
        # An answer that was ended early still holds masks.
        settled.update([token for token in result.tokens[0].tolist() if token != params.mask_id], last=True)
        self.truncated = self.request.finish_reason == "length" and not settled.stopped
        # A constrained answer is a whole match even when it fills every position, so it is never cut off.
        cut_off = self.truncated and params.constraint is None
        self._publish(result, settled.text, settled.token_ids(), "length" if cut_off else "stop")

    def _publish(self, result: Result, text: str, ids: list[int], finish_reason: str) -> None:
        self.result, self.text = result, text
        self.output = CompletionOutput(
            text=text,
            token_ids=ids,
            finish_reason=finish_reason,
            logprobs=result.logprobs[0, : len(ids)].tolist(),
            order=result.order[0, : len(ids)].tolist(),
            forwards=int(result.forwards[0]),
            prompt_token_ids=list(self.prompt.ids),
            cached_tokens=self.request.cached_tokens,
        )


class InfillCompletion(Completion):
    """Fills the masks in the prompt. Its output is the whole text."""

    def start(self, engine: Engine, detokenizer: Detokenizer) -> None:
        self.request = engine.add_infill(self.prompt.ids, priority=self.turn, **self.options)
        self._tokenizer = detokenizer.tokenizer

    def advance(self) -> bool:
        return False

    def finish(self, result: Result) -> None:
        ids = result.tokens[0].tolist()
        self._publish(result, to_plain_text(self._tokenizer, ids), ids, "stop")


def sample_seed(seed: int | None, prompt_index: int, sample_index: int) -> int | None:
    """The first sample draws what `decode` draws with `seed`. Each other one gets a stream that no nearby seed has."""
    if seed is None or (prompt_index, sample_index) == (0, 0):
        return seed
    return spawn_seed(seed, prompt_index, sample_index)
