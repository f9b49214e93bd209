"""Decodes an evaluation's prompts, and hands over each trace as soon as it ends. A trace is one decoded answer."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..diagnostics.machine import processor_name
from ..engine.request import Request
from ..engine.result import Result
from ..models.info import unwrap
from ..models.transformer import Transformer
from ..options import EngineConfig
from ..sampling.sampler import spawn_seed as trace_seed
from ..text.completion import Completion
from ..text.prompts import Prompt, PromptEncoder
from ..utils import text
from ..utils.limits import MAX_LENGTH
from .flops import read_shape
from .plan import Plan
from .samples import Trace
from .timing import TimedEngine


@dataclass(frozen=True)
class TraceRequest:
    index: int  # the question's row in the data
    trace_id: int
    prompt: Prompt
    bar: float | None = None  # DeepConf stops the trace when a window's confidence falls under this


class Tracer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.settings = plan, plan.settings
        self.model, self.tokenizer = plan.source.get()
        self.chat = plan.chat and bool(getattr(self.tokenizer, "chat_template", None))
        if self.settings.chat and not self.chat:
            raise ValueError(f"--chat is asked for, and this model has no chat template; {text.NAME_A_TEMPLATE}")
        self.encoder = PromptEncoder(self.tokenizer, is_bundled=plan.source.is_bundled, variables=plan.variables)
        self.engine = TimedEngine(self.model, self.tokenizer, **self.settings.keywords(EngineConfig))
        self.info = self.engine.info
        self.params = self.settings.decode_keywords(self.tokenizer, self.info.mask_id)
        self.params["policy"] = plan.policy
        self.shape = read_shape(getattr(getattr(unwrap(self.model), "config", None), "__dict__", {}))
        self.device = _device_name(self.info.device)

    def describe_model(self) -> dict[str, Any]:
        model = unwrap(self.model)
        if isinstance(model, Transformer):
            count, dtype = sum(map(math.prod, model.arch.shapes().values())), model.dtype
        else:
            tensors = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
            count, dtype = sum(tensor.numel() for tensor in tensors), tensors[0].dtype if tensors else torch.float32
        return {
            "parameters": count or None,
            "precision": str(dtype).removeprefix("torch.") if count else None,
            "quantize": self.plan.config["quantize"],
            "adapter": self.plan.source.loading.adapter or getattr(model, "adapter", None),
            "chat_template": self.chat,
        }

    def encode(self, prompt: str) -> Prompt:
        # The DiCo authors' code drops the system message when it applies no template.
        system = None if self.plan.task.as_paper and not self.chat else self.plan.prompter.system
        return self.encoder.question(prompt, system, self.chat)

    def too_long(self, prompt: Prompt) -> str | None:
        limit, length = min(self.info.max_length or MAX_LENGTH, MAX_LENGTH), self.params["gen_length"]
        if len(prompt.ids) + length <= limit:
            return None
        return f"the prompt's {len(prompt.ids)} tokens and the answer's {length} exceed the model's {limit} positions"

    def decode(self, wanted: Sequence[TraceRequest], finish: Callable[[TraceRequest, Trace], None]) -> None:
        """Bad logits or a policy's error end the whole run, since the other answers would be in doubt."""
        asked = {self._completion(each): each for each in wanted}
        self.engine.measure(asked, lambda each, seconds: finish(asked[each], self._trace(each, seconds)))

    def _completion(self, wanted: TraceRequest) -> Completion:
        seed = trace_seed(self.settings.seed, wanted.index, wanted.trace_id)
        stop_if = None if wanted.bar is None else functools.partial(self._falls_under, wanted.bar)
        return Completion(wanted.prompt, self.params | {"seed": seed}, stop_if=stop_if)

    def _falls_under(self, bar: float, request: Request) -> bool:
        return self.plan.strategy.falls_under(_confidence(request.result(), request.params.eos_id), bar)

    def _trace(self, completion: Completion, seconds: float) -> Trace:
        request, result, output = completion.request, completion.result, completion.output
        assert output is not None
        # Stop strings cut the text afterwards, as in the published protocols, so they save no pass.
        stops = self.plan.prompter.stops
        if self.plan.task.as_paper:
            written = self._paper_text(result.tokens[0].tolist())
            kept = text.before_stop(written, stops)
        else:
            written, kept = output.text, completion.text_before(stops)
        positions, aborted = completion.committed, request.finish_reason == "abort"
        # End tokens are padding, of which a model is nearly always sure. They count only if there is nothing else.
        confidence = _confidence(result, request.params.eos_id)
        return Trace(
            text=kept,
            confidence=confidence if len(confidence) else _confidence(result),
            stopped="confidence" if aborted else "end" if positions < completion.gen_length else None,
            cut_off=completion.truncated and kept == written,
            budget=completion.gen_length,
            positions=positions,
            tokens=len(output.token_ids),
            steps=request.steps,
            forwards=request.forwards,
            seconds=seconds,
            tflops=self.shape.by_layer(request.work) / 1e12 if self.shape else None,
            tflops_2n=self.shape.rule_of_thumb(request.work) / 1e12 if self.shape else None,
            backend=result.backend,
        )

    def _paper_text(self, ids: list[int]) -> str:
        """The DiCo authors cut at the end of text, and at an end of turn only where it is a stop string."""
        stops = self.plan.prompter.stops
        ends = [token for token in self.info.end_ids if self.tokenizer.convert_ids_to_tokens(token) in stops]
        eos = self.info.eos_ids if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        return text.to_plain_text(self.tokenizer, text.before_end(ids, self.settings.eos_id or {*eos, *ends}))


def _confidence(result: Result, without: Sequence[int] | None = None) -> np.ndarray:
    """Of the committed tokens, in the order of their commits."""
    tokens, order, confidence = (each[0].numpy() for each in (result.tokens, result.order, result.confidence))
    counted = order >= 0
    for token in without or ():
        counted &= tokens != token
    return confidence[counted][np.argsort(order[counted], kind="stable")]


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{processor_name()}, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
