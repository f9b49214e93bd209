"""Runs prompts through the engine, and hands over each trace as soon as it ends. A trace is one decoded answer."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..diagnostics.machine import processor_name
from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.result import Result
from ..models.info import unwrap
from ..models.transformer import Transformer
from ..options import EngineConfig
from ..sampling.sampler import spawn_seed as trace_seed
from ..utils import text
from ..utils.limits import MAX_LENGTH
from .flops import read_shape
from .plan import Plan
from .samples import Trace

WARMUP_PASSES = 2


@dataclass(frozen=True)
class TraceRequest:
    index: int  # the question's row in the data
    trace_id: int
    prompt: list[int]
    bar: float | None = None  # DeepConf stops the trace when a window's confidence falls under this


class Tracer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.settings = plan, plan.settings
        self.model, self.tokenizer = plan.source.get()
        self.chat = plan.chat and bool(getattr(self.tokenizer, "chat_template", None))
        if self.settings.chat and not self.chat:
            raise ValueError("--chat is asked for, and this model's tokenizer has no chat template")
        self.engine = Engine(self.model, **self.settings.keywords(EngineConfig))
        self.info = self.engine.info
        self.params = self.settings.decode_keywords(self.tokenizer, self.info.mask_id)
        self.params["policy"] = plan.policy
        self.end_ids = self.info.end_ids if self.settings.eos_id is None else self.settings.eos_id
        self.detokenizer = text.Detokenizer(self.tokenizer)
        self.shape = read_shape(getattr(getattr(unwrap(self.model), "config", None), "__dict__", {}))
        self.device = _device_name(self.info.device)
        self._warm = False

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

    def encode(self, prompt: str) -> list[int]:
        # The DiCo authors' code drops the system message when it applies no template.
        system = None if self.plan.task.as_paper and not self.chat else self.plan.prompter.system
        return text.encode(self.tokenizer, prompt, system, self.chat)

    def too_long(self, prompt: list[int]) -> str | None:
        limit, length = min(self.info.max_length or MAX_LENGTH, MAX_LENGTH), self.params["gen_length"]
        if len(prompt) + length <= limit:
            return None
        return f"the prompt's {len(prompt)} tokens and the answer's {length} exceed the model's {limit} positions"

    def decode(self, wanted: Sequence[TraceRequest], finish: Callable[[TraceRequest, Trace], None]) -> None:
        if wanted and not self._warm:
            self._warm_up(wanted)
        live = {self._add(each): each for each in wanted}
        seconds = dict.fromkeys(live, 0.0)
        started = time.perf_counter()
        while self.engine.busy:
            ended = dict(self._step())
            # Each pass ends in a read from the device, so the clock needs no other synchronisation.
            # One that only computed chunks of prompts is charged together with the next.
            if not self.engine.stepped:
                continue
            share = (time.perf_counter() - started) / len(self.engine.stepped)
            for request in list(self.engine.stepped):
                seconds[request] += share
                bar = live[request].bar
                if request not in ended and bar is not None and self._falls_under(request.result(), bar):
                    ended[request] = self.engine.abort(request)
            for request, result in ended.items():
                finish(live.pop(request), self._trace(request, result, seconds.pop(request)))
            started = time.perf_counter()

    def _add(self, wanted: TraceRequest) -> Request:
        params = self.params.copy()
        params["seed"] = trace_seed(self.settings.seed, wanted.index, wanted.trace_id)
        # The longest go first: rows of like length then share a pass, and a lack of memory shows at once.
        return self.engine.add(wanted.prompt, priority=-len(wanted.prompt), **params)

    def _step(self) -> list[tuple[Request, Result]]:
        """One pass. Bad logits or a policy's error end the whole run, since the other answers would be in doubt."""
        finished = list(self.engine.step())
        for _, result in finished:
            if result.error is not None:
                raise result.error
        return finished

    def _warm_up(self, wanted: Sequence[TraceRequest]) -> None:
        """A GPU compiles kernels and captures graphs for each shape that it meets, so it decodes a whole batch."""
        for each in sorted(wanted, key=lambda each: -len(each.prompt))[: self.settings.batch_size]:
            self._add(each)
        while self.engine.busy:
            self._step()
            for request in list(self.engine.stepped):
                if request.forwards >= WARMUP_PASSES and self.info.device.type != "cuda":
                    self.engine.abort(request)
        self.engine.reset_prefix_cache()  # or the first answers would be spared their prompts
        self._warm = True

    def _confidence(self, result: Result, without: Sequence[int]) -> np.ndarray:
        """Of the committed tokens, in the order of their commits."""
        tokens, order, confidence = (each[0].numpy() for each in (result.tokens, result.order, result.confidence))
        counted = order >= 0
        for token in without:
            counted &= tokens != token
        return confidence[counted][np.argsort(order[counted], kind="stable")]

    def _falls_under(self, result: Result, bar: float) -> bool:
        return self.plan.strategy.falls_under(self._confidence(result, self.end_ids), bar)

    def _trace(self, request: Request, result: Result, seconds: float) -> Trace:
        ids, positions = result.tokens[0].tolist(), int((result.order >= 0).sum())
        before_end = text.before_end(ids, self.end_ids)
        answer = [token for token in before_end if token != self.params["mask_id"]]
        written = self._paper_text(ids) if self.plan.task.as_paper else self.detokenizer(answer)
        kept = text.before_stop(written, self.plan.prompter.stops)
        aborted = request.finish_reason == "abort"
        # End tokens are padding, of which a model is nearly always sure. They count only if there is nothing else.
        confidence = self._confidence(result, self.end_ids)
        return Trace(
            text=kept,
            confidence=confidence if len(confidence) else self._confidence(result, ()),
            stopped="confidence" if aborted else "end" if positions < len(ids) else None,
            cut_off=not aborted and len(before_end) == len(ids) and kept == written,
            budget=len(ids),
            positions=positions,
            tokens=len(answer),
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


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return f"{processor_name()}, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
