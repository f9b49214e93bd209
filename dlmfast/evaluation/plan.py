"""All that is settled before a model loads: the task, its questions, their prompts, and the run's identity."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

from .. import bundled
from .prompts import Prompter
from .questions import load_questions
from .settings import Settings, policy_name
from .source import Source
from .tasks import TASKS
from .tasks.base import Question
from .voting import read_strategy

_COPIED = ("cache", "temperature", "top_p", "top_k", "cfg_scale", "seed", "batch_size", "backend", "graphs")


class Plan:
    """`stack` closes the grader's worker and the questions' file."""

    def __init__(self, settings: Settings, source: Source, stack: contextlib.ExitStack) -> None:
        self.settings, self.source, self.strategy = settings, source, read_strategy(settings.strategy)
        self.task = task = stack.enter_context(contextlib.closing(TASKS[settings.task](settings.grading)))
        if source.is_bundled and task.name not in ("sudoku", "qa"):
            bundled.read_prompt("")  # raises, and spares a download
        self.questions = load_questions(task, settings.data, settings.seed, settings.limit)
        stack.callback(self.questions.close)
        self.prompter = Prompter(task, settings, self.questions)
        test_rows = self._test_rows()
        self.size, self.indices = len(test_rows), test_rows[: settings.limit]

        if settings.chat is not None:
            self.chat = settings.chat
        else:
            self.chat = not (paper := self.prompter.paper) or (paper.chat and "instruct" in source.name.lower())
        if source.is_bundled:
            needed = max(map(self._bundled_length, self.indices))
            self.gen_length = settings.gen_length or needed
            self.block_length = settings.block_length or self.gen_length
        else:
            self.gen_length, self.block_length = settings.gen_length or 256, settings.block_length or 128
        self.config = self._config()

    def prompt(self, index: int, question: Question) -> str:
        prompt = self.prompter.prompt(index, question)
        return bundled.read_prompt(prompt)[0] if self.source.is_bundled else prompt

    def _bundled_length(self, index: int) -> int:
        try:
            return bundled.read_prompt(self.prompter.prompt(index, self.questions[index]))[1]
        except ValueError as error:
            raise ValueError(f"question {index + 1} ({self.questions.source}): {error}") from None

    def _test_rows(self) -> Sequence[int]:
        by_id, ids, own = self.questions.rows_by_id, self.task.test_ids, self.prompter.own_rows
        if ids and all(number in by_id for number in ids):
            return sorted(by_id[number] for number in ids)
        if len(own) == len(self.questions):
            raise ValueError(f"every row of {self.questions.source} serves as a shot, so no question is left")
        return [row for row in range(len(self.questions)) if row not in own] if own else range(len(self.questions))

    def _config(self) -> dict[str, Any]:
        """All that can change a result. It names content, not paths, so that files and folders may move."""
        settings = self.settings
        return {
            "task": settings.task,
            "protocol": settings.protocol,
            "questions": len(self.indices),
            "data_digest": self.questions.digest(self.indices)[:16],
            "shots": self.prompter.count,
            "prompt_digest": self.prompter.digest()[:16],
            "chat": self.chat,
            "model_digest": self.source.identity(),
            "dtype": self.source.dtype,
            "policy": policy_name(settings.policy),
            "strategy": self.strategy.name,
            "strategy_parameters": self.strategy.parameters,
            "gen_length": self.gen_length,
            "block_length": self.block_length,
            **{name: getattr(settings, name) for name in _COPIED},
            "sandbox": self.task.sandbox_level,
            "grader_timeout": settings.grader_timeout,
        }
