"""Decodes prompts in batches, and hands over each trace the moment that it ends."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..diagnostics.machine import processor_name
from ..engine.api import submit
from ..engine.engine import Engine
from ..engine.request import Request
from ..engine.result import Result
from ..models.info import describe, unwrap
from ..models.transformer import Transformer
from ..utils import text
from .flops import read_shape
from .plan import Plan
from .samples import Trace
from .tasks.base import cut

WARMUP_PASSES = 2


@dataclass(frozen=True)
class Job:
    index: int
    trace_id: int
    prompt: list[int]
    bar: float | None = None  # DeepConf stops the trace when a window falls under it


class Tracer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.settings = plan, plan.settings
        self.model, self.tokenizer = plan.source.get()
        self.info = describe(self.model, torch.device("cpu"))
        self.policy = self.settings.read_policy()
        self.shape = read_shape(getattr(getattr(unwrap(self.model), "config", None), "__dict__", {}))
        self.mask_id = self.info.mask_id if self.info.mask_id is not None else self.tokenizer.mask_token_id
        self.chat = plan.chat and bool(getattr(self.tokenizer, "chat_template", None))
        if self.settings.chat and not self.chat:
            raise ValueError("--chat is asked for, and this model's tokenizer has no chat template")
        device = self.info.device
        self.device = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        if device.type == "cpu":
            self.device = f"{processor_name()}, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"
        self.warm = False

    def describe_model(self) -> dict[str, Any]:
        model = unwrap(self.model)
        if isinstance(model, Transformer):
            count, dtype = sum(map(math.prod, model.arch.shapes().values())), model.dtype
        else:
            tensors = list(model.parameters()) if isinstance(model, torch.nn.Module) else []
            count, dtype = sum(tensor.numel() for tensor in tensors), tensors[0].dtype if tensors else torch.float32
        precision = str(dtype).removeprefix("torch.") if count else None
        return {"parameters": count or None, "precision": precision, "chat_template": self.chat}

    def encode(self, prompt: str) -> list[int]:
        # Without a template the authors' code drops the system message.
        system = None if self.plan.task.as_paper and not self.chat else self.plan.prompter.system
        return text.encode(self.tokenizer, prompt, system, self.chat)

    def too_long(self, prompt: list[int]) -> str | None:
        limit, length = self.info.max_length, self.plan.gen_length
        if limit is None or len(prompt) + length <= limit:
            return None
        return f"the prompt's {len(prompt)} tokens and the answer's {length} exceed the model's {limit} positions"

    def decode(self, jobs: Sequence[Job], finish: Callable[[Job, Trace], None]) -> None:
        if not jobs:
            return
        if not self.warm:
            self._warm_up(jobs)
        seconds = [0.0] * len(jobs)
        clock = time.perf_counter()
        engine, _ = self._submit(jobs)
        while engine.busy:
            self._step(engine)
            # Each pass ends in a read from the device, so the clock needs no other synchronisation.
            share = (time.perf_counter() - clock) / len(engine.stepped)
            for request in engine.stepped:
                job = jobs[request.id]
                seconds[request.id] += share
                if request.finish_reason is None and job.bar is not None and self._falls_under(request, job.bar):
                    engine.abort(request)
                if request.finish_reason is not None:
                    finish(job, self._trace(request, seconds[request.id]))
            clock = time.perf_counter()  # grading and writing are not decoding

    def _warm_up(self, jobs: Sequence[Job]) -> None:
        """A GPU compiles kernels and captures graphs for each shape that it meets, so it gets a whole batch."""
        engine, _ = self._submit(sorted(jobs, key=lambda job: -len(job.prompt))[: self.settings.batch_size])
        passes = math.inf if self.info.device.type == "cuda" else WARMUP_PASSES
        while engine.busy and passes:
            self._step(engine)
            passes -= 1
        engine.abort_all()
        self.warm = True

    def _submit(self, jobs: Sequence[Job]) -> tuple[Engine, list[Request]]:
        settings = self.settings
        names = ("backend", "cache", "cfg_scale", "batch_size", "graphs", "temperature", "top_p", "top_k")
        options = {name: getattr(settings, name) for name in names} | {
            "gen_length": self.plan.gen_length,
            "block_length": self.plan.block_length,
            "policy": self.policy,
            "mask_id": self.mask_id,
            "stop_at_eos": not self.plan.task.as_paper,
            "seed": [trace_seed(settings.seed, job.index, job.trace_id) for job in jobs],
        }
        return submit(self.model, self.info, [np.array(job.prompt, np.int64) for job in jobs], options)

    def _step(self, engine: Engine) -> None:
        for _, result in engine.step():
            if result.error is not None:
                raise result.error

    def _confidence(self, result: Result, end_tokens: bool = False) -> np.ndarray:
        """In the order of the commits. End tokens are padding, of which a model is always sure."""
        tokens, order, confidence = (each[0].numpy() for each in (result.tokens, result.order, result.confidence))
        counted = (order >= 0) & ~np.isin(tokens, () if end_tokens else self.info.end_ids)
        return confidence[counted][np.argsort(order[counted], kind="stable")]

    def _falls_under(self, request: Request, bar: float) -> bool:
        return self.plan.strategy.falls_under(self._confidence(request.result()), bar)

    def _trace(self, request: Request, seconds: float) -> Trace:
        result = request.result()
        ids = result.tokens[0].tolist()
        answer = [token for token in text.before_end(ids, self.info.end_ids) if token != self.mask_id]
        positions, confidence = int((result.order >= 0).sum()), self._confidence(result)
        written = self._paper_text(ids) if self.plan.task.as_paper else text.to_text(self.tokenizer, answer)
        return Trace(
            text=cut(written, self.plan.prompter.stops),
            confidence=confidence if len(confidence) else self._confidence(result, end_tokens=True),
            stopped="confidence" if request.finish_reason == "abort" else "end" if positions < len(ids) else None,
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
        """The authors cut at the end of text, and at an end of turn only where it is a stop string."""
        stops = self.plan.prompter.stops
        ends = [token for token in self.info.end_ids if self.tokenizer.convert_ids_to_tokens(token) in stops]
        eos = self.info.eos_ids if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        return text.to_text(self.tokenizer, text.before_end(ids, {*eos, *ends}))


def trace_seed(seed: int, index: int, trace_id: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(index, trace_id)).generate_state(1, np.uint64)[0])
