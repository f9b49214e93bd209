"""One answer: what was asked, its text so far, and its output."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.result import Result
from ..options import DecodeParams, TextParams
from ..sampling.sampler import spawn_seed
from ..utils.checks import token_id
from ..utils.text import Detokenizer, to_plain_text
from .prompts import Prompt
from .reply import Reply, ReplyParser
from .settled import SettledText

PLAIN_TEXT = TextParams()
# A turn, in units of `priority`. So turns only order the answers of one priority.
TURN = 2**-32


@dataclass(frozen=True)
class CompletionOutput:
    """An answer, cut before its first end token or stop string."""

    text: str  # without the reasoning and the tool calls, whose tokens are among `token_ids` all the same
    token_ids: list[int]
    finish_reason: str  # "stop", "tool_calls", or "length" if `gen_length` cut the answer off
    logprobs: list[float]  # of each token, in the pass that committed it
    order: list[int]  # for each token, the step that committed it, from 0
    forwards: int  # the forward passes that the answer took part in
    prompt_token_ids: list[int] = field(repr=False)
    cached_tokens: int = field(default=0, repr=False, compare=False)  # of the prompt, which another answer computed
    truncated: bool = False  # it took every position, so a constraint may have forced it shut
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list, repr=False)  # empty unless asked for
    # Of every position: end tokens, what lies behind them, and the surplus of a block-causal model's last block.
    all_token_ids: list[int] = field(default_factory=list, repr=False)
    all_logprobs: list[float] = field(default_factory=list, repr=False)
    all_order: list[int] = field(default_factory=list, repr=False)  # -1 where no step committed a token


class Completion:
    """The thread that steps the engine writes this. Another thread may read `done`, and after it `reply`."""

    request: Request
    result: Result
    detokenizer: Detokenizer  # the one that knows which tags are text in this answer

    def __init__(
        self,
        prompt: Prompt,
        options: Mapping[str, Any],
        stops: Sequence[str] = (),
        stream: bool = False,
        stop_if: Callable[[Request], bool] | None = None,
        params: TextParams = PLAIN_TEXT,
    ) -> None:
        """`options` are the keywords of `DecodeParams`. Without `stream`, `reply` may stay empty until the end.

        `stop_if` is asked after each step, and may end the answer with the tokens that it has so far.
        """
        suited = {} if prompt.gen_length is None else {"gen_length": prompt.gen_length}
        self.prompt, self.options = prompt, {**suited, **options, **({"eos_id": ()} if params.ignore_eos else {})}
        self.stops, self.stream, self.stop_if, self.params = stops, stream, stop_if, params
        self.turn = 0  # its place in the queue
        self.truncated = False  # whether it took every position, with no end token and no stop string
        self.reply = Reply()
        self.has_new_text = False  # whether the last step gave a stream something to send
        self.output: CompletionOutput | None = None
        self.error: BaseException | None = None
        self._span = slice(None)  # where the answer lies in the request's result

    @property
    def done(self) -> bool:
        return self.output is not None or self.error is not None

    @property
    def text(self) -> str:
        return self.reply.text

    @property
    def gen_length(self) -> int:
        return self.options.get("gen_length", DecodeParams.gen_length)

    @property
    def committed(self) -> int:
        """The positions that were decoded, end tokens among them, once the answer has ended."""
        return int((self.result.order >= 0).sum())

    def start(self, engine: Engine, detokenizer: Detokenizer) -> None:
        for token in self.params.stop_token_ids[-1:]:
            token_id("stop_token_ids", token, engine.info.vocab)
        if self.prompt.suffix:
            self.request = self._add_between(engine)
        else:
            self.request = engine.add(self.prompt.ids, **self._queueing(), **self.options)
        params = self.request.params
        spelled = () if params.constraint is None else params.constraint.special_ids
        self.detokenizer = detokenizer.showing(self.prompt.reply.tags, spelled)
        self._settled = SettledText(self.detokenizer, params.eos_id or (), self.stops, self.params.stop_token_ids)
        self._parser = ReplyParser(self.prompt.reply)

    def advance(self) -> bool:
        """Reads what the last step has settled. Returns whether a stop string or `stop_if` has ended the answer."""
        if self.stream or self.stops or self.params.stop_token_ids:
            known = len(self._settled.text)
            self._settled.update(self.request.settled())
            reply = self._parser.update(self._settled.text) if len(self._settled.text) > known else self.reply
            self.has_new_text, self.reply = self.stream and reply != self.reply, reply
        return self._settled.stopped or (self.stop_if is not None and self.stop_if(self.request))

    def finish(self, result: Result) -> None:
        self.result, settled = result, self._settled
        settled.update(self._decoded_ids(), last=True)
        self.truncated = self.request.finish_reason == "length" and not settled.stopped
        # A constrained answer is a whole match even when it fills every position, so it is never cut off.
        cut_off = self.truncated and self.request.params.constraint is None
        reply = self._parser.update(settled.text, last=True)
        self._publish(reply, settled.token_ids(), "tool_calls" if reply.tool_calls else "length" if cut_off else "stop")

    def text_before(self, stops: Sequence[str]) -> str:
        """The text of an answer that has ended, cut at stop strings which its decode did not know of."""
        settled = SettledText(self.detokenizer, self.request.params.eos_id or (), [stop for stop in stops if stop])
        settled.update(self._decoded_ids(), last=True)
        return settled.text

    def _queueing(self) -> dict[str, Any]:
        return {"priority": self.params.priority + self.turn * TURN, "top_logprobs": self.params.top_logprobs}

    def _add_between(self, engine: Engine) -> Request:
        """Queues the answer as masks between the prompt and its suffix."""
        if engine.info.decoding.block_causal:
            raise ValueError("suffix cannot be used with a block-causal model, which sees nothing after its block")
        params = engine.processor.resolve(DecodeParams(**self.options))
        before, after = self.prompt.ids, self.prompt.suffix
        if params.mask_id in before or params.mask_id in after:
            raise ValueError("suffix cannot be used where it, or the prompt, holds the mask token")
        self._span = slice(len(before), len(before) + params.gen_length)
        # The blocks are those of any other answer, where infilling would make one of the whole text.
        options: dict[str, Any] = dict(
            self.options, block_length=params.block_length, sub_block_length=params.sub_block_length
        )
        options.pop("gen_length", None)
        row = [*before, *[params.mask_id] * params.gen_length, *after]
        return engine.add_infill(row, **self._queueing(), **options)

    def _decoded_ids(self) -> list[int]:
        # An answer that was ended early still holds masks.
        return [token for token in self.result.tokens[0, self._span].tolist() if token != self.request.params.mask_id]

    def _publish(self, reply: Reply, ids: list[int], finish_reason: str) -> None:
        request, span, whole = self.request, self._span, self.request.result(surplus=True)
        tokens, logprobs, order = (each.tolist()[0][span] for each in (whole.tokens, whole.logprobs, whole.order))
        self.reply = reply
        self.output = CompletionOutput(
            text=reply.text,
            token_ids=ids,
            finish_reason=finish_reason,
            logprobs=logprobs[: len(ids)],
            order=order[: len(ids)],
            forwards=request.forwards,
            prompt_token_ids=list(self.prompt.ids),
            cached_tokens=request.cached_tokens,
            truncated=self.truncated,
            reasoning_content=reply.reasoning,
            tool_calls=list(reply.tool_calls),
            top_logprobs=request.top_logprobs()[span][: len(ids)] if self.params.top_logprobs else [],
            all_token_ids=tokens,
            all_logprobs=logprobs,
            all_order=order,
        )


class InfillCompletion(Completion):
    """Fills the masks in the prompt. Its output is the whole text."""

    def start(self, engine: Engine, detokenizer: Detokenizer) -> None:
        self.request = engine.add_infill(self.prompt.ids, **self._queueing(), **self.options)
        self.detokenizer = detokenizer

    def advance(self) -> bool:
        return False

    def finish(self, result: Result) -> None:
        self.result, ids = result, result.tokens[0].tolist()
        self._publish(Reply(text=to_plain_text(self.detokenizer.tokenizer, ids)), ids, "stop")


def sample_seed(seed: int | None, prompt_index: int, sample_index: int) -> int | None:
    """The first sample draws what `decode` draws with `seed`. Each other one gets a stream that no nearby seed has."""
    if seed is None or (prompt_index, sample_index) == (0, 0):
        return seed
    return spawn_seed(seed, prompt_index, sample_index)
