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
from ..engine.decoder import Decoder
from ..engine.prompts import read_prompts
from ..engine.row import Row
from ..engine.sampling import Sampling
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
        decoder, rows = self._rows(jobs)

        def on_step(group: list[Row]) -> None:
            nonlocal clock
            # Each pass ends in a read from the device, so the clock needs no other synchronisation.
            share = (time.perf_counter() - clock) / len(group)
            for row in group:
                job = jobs[row.index]
                seconds[row.index] += share
                stopped = not row.done and job.bar is not None and self._falls_under(row, job.bar)
                if row.done or stopped:
                    row.done = True
                    finish(job, self._trace(row, seconds[row.index], stopped, decoder.backend.name))
            clock = time.perf_counter()  # grading and writing are not decoding

        self._run(decoder, rows, on_step)

    def _warm_up(self, jobs: Sequence[Job]) -> None:
        """A GPU compiles kernels and captures graphs for each shape that it meets, so it gets a whole batch."""
        decoder, rows = self._rows(sorted(jobs, key=lambda job: -len(job.prompt))[: self.settings.batch_size])
        passes = math.inf if self.info.device.type == "cuda" else WARMUP_PASSES

        def on_step(group: list[Row]) -> None:
            for row in group:
                row.done |= row.forwards >= passes

        self._run(decoder, rows, on_step)
        self.warm = True

    def _rows(self, jobs: Sequence[Job]) -> tuple[Decoder, list[Row]]:
        settings = self.settings
        seeds = [trace_seed(settings.seed, job.index, job.trace_id) for job in jobs] if settings.temperature else 0
        decoder = Decoder(
            self.model,
            read_prompts("prompt", [np.array(job.prompt, np.int64) for job in jobs]),
            mask_id=self.mask_id,
            backend=settings.backend,
            cache=settings.cache,
            cfg_scale=settings.cfg_scale,
            seed=seeds,
            batch_size=settings.batch_size,
            graphs=settings.graphs,
        )
        ends = () if self.plan.task.as_paper else self.info.end_ids
        return decoder, decoder.answer_rows(self.plan.gen_length, self.plan.block_length, ends)

    def _run(self, decoder: Decoder, rows: list[Row], on_step: Callable[[list[Row]], None]) -> None:
        sampling = Sampling(self.settings.temperature, self.settings.top_p, self.settings.top_k)
        decoder.run(rows, self.policy, sampling, on_step=on_step)

    def _confidence(self, row: Row, end_tokens: bool = False) -> np.ndarray:
        """In the order of the commits. End tokens are padding, of which a model is always sure."""
        counted = row.order >= 0
        for end in () if end_tokens else self.info.end_ids:
            counted &= row.tokens != end
        return row.confidence[counted][np.argsort(row.order[counted], kind="stable")]

    def _falls_under(self, row: Row, bar: float) -> bool:
        return self.plan.strategy.falls_under(self._confidence(row), bar)

    def _trace(self, row: Row, seconds: float, stopped: bool, backend: str) -> Trace:
        ids = row.tokens[row.start :].tolist()
        answer = [token for token in text.before_end(ids, self.info.end_ids) if token != row.mask_id]
        positions, confidence = int(np.count_nonzero(row.order >= 0)), self._confidence(row)
        written = self._paper_text(ids) if self.plan.task.as_paper else text.to_text(self.tokenizer, answer)
        return Trace(
            text=cut(written, self.plan.prompter.stops),
            confidence=confidence if len(confidence) else self._confidence(row, end_tokens=True),
            stopped="confidence" if stopped else "end" if positions < len(ids) else None,
            budget=len(ids),
            positions=positions,
            tokens=len(answer),
            steps=row.steps,
            forwards=row.forwards,
            seconds=seconds,
            tflops=self.shape.by_layer(row.work) / 1e12 if self.shape else None,
            tflops_2n=self.shape.rule_of_thumb(row.work) / 1e12 if self.shape else None,
            backend=backend,
        )

    def _paper_text(self, ids: list[int]) -> str:
        """The authors cut at the end of text, and at an end of turn only where it is a stop string."""
        stops = self.plan.prompter.stops
        ends = [token for token in self.info.end_ids if self.tokenizer.convert_ids_to_tokens(token) in stops]
        eos = self.info.eos_ids if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        return text.to_text(self.tokenizer, text.before_end(ids, {*eos, *ends}))


def trace_seed(seed: int, index: int, trace_id: int) -> int:
    return int(np.random.SeedSequence(seed, spawn_key=(index, trace_id)).generate_state(1, np.uint64)[0])
