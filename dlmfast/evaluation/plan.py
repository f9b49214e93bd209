"""All that is settled before a model loads: the task, its questions, their prompts, and the run's config."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .. import bundled
from ..options import DecodeParams, EngineConfig
from ..sampling import policies
from ..sampling.policies.base import BasePolicy
from ..sampling.policies.custom import UserPolicy
from . import config as configs
from .content import digest, of_code
from .prompts import Prompter
from .questions import load_questions
from .settings import Settings, policy_name
from .source import Source
from .tasks import TASKS
from .voting import read_strategy


class Plan:
    """`stack` closes the grader's worker and the questions' file."""

    def __init__(self, settings: Settings, source: Source, stack: contextlib.ExitStack) -> None:
        self.source, self.strategy = source, read_strategy(settings.strategy)
        self.task = task = stack.enter_context(contextlib.closing(TASKS[settings.task](settings.grading)))
        if source.is_bundled and task.name not in ("sudoku", "qa"):
            bundled.read_prompt("")  # raises at once, before the task's data is downloaded
        self.constraint = settings.constraint_source()
        self.questions = load_questions(task, settings.data, settings.seed, range(settings.limit or 0))
        stack.callback(self.questions.close)
        self.prompter = Prompter(task, settings, self.questions)
        self.test_rows = self._test_rows()
        self.indices = self.test_rows[: settings.limit]
        paper = self.prompter.paper
        by_protocol = not paper or (paper.chat and "instruct" in source.name.lower())
        self.chat = by_protocol if settings.chat is None else settings.chat
        self._asked = settings
        self._needed = max(map(self._bundled_length, self.indices)) if source.is_bundled else None

    @functools.cached_property
    def variables(self) -> dict[str, Any]:
        """What the chat template is given, beside the messages."""
        return self.source.template_defaults if self.chat else {}

    def keep_prompts_of(self, stored: Mapping[str, Any]) -> None:
        """Earlier releases gave the template no variables. A run of theirs goes on with the prompts that it had."""
        if self.variables and stored["prompt_digest"] == self._prompt_digest({}):
            warnings.warn(
                f"an earlier release began this run without the chat template's {json.dumps(self.variables)}, so it "
                "keeps those prompts; choose another folder for the ones that the model's authors use",
                stacklevel=2,
            )
            self.config["prompt_digest"], self.variables = stored["prompt_digest"], {}

    def _prompt_digest(self, variables: Mapping[str, Any]) -> str:
        own, template = self.prompter.digest(), self.source.template if self.chat else None
        return (digest([json.dumps([own, template, variables])]) if template or variables else own)[:16]

    def changes(self, stored: Mapping[str, Any]) -> list[str]:
        """What keeps this run from continuing one with that filled config, whose number of questions may differ."""
        ours, theirs = dict(self.config), dict(stored)
        if theirs["questions"] != ours["questions"]:
            ours["data_digest"] = self._data_digest(theirs["questions"])
        for config in (ours, theirs) if ours["dtype"] != theirs["dtype"] else ():
            if config["dtype"] == "auto":
                config["dtype"] = self.source.stored_dtype()
        return configs.changes(theirs, ours)

    def _data_digest(self, count: int) -> str:
        """Of the first `count` questions, which a generator makes if this run has fewer."""
        if count > len(self.test_rows) and self.settings.data is None and self.task.generates:
            with contextlib.closing(load_questions(self.task, None, self.settings.seed, range(count))) as more:
                return more.digest(range(count))[:16]
        return self.questions.digest(self.test_rows[:count])[:16]

    @functools.cached_property
    def settings(self) -> Settings:
        """The settings with the defaults of the protocol and of the model's family filled in."""
        settings, family = self._asked, self.source.family[1]
        gen_length = self._needed or DecodeParams.gen_length
        block_length = (settings.gen_length or gen_length) if self.source.is_bundled else family.block_length
        defaults = {
            "gen_length": gen_length,
            "block_length": block_length,
            "sub_block_length": family.default_sub_block(settings.block_length),
            "policy": family.policy,
            "cache": family.cache,
            "stop_at_eos": not self.task.as_paper,
        }
        unset: dict[str, Any] = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
        return dataclasses.replace(settings, **unset)

    @functools.cached_property
    def policy(self) -> BasePolicy:
        return policies.resolve(self.settings.policy)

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

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """All that can change a result. It names content and not paths, so that files may move."""
        identity, settings, task = self.source.identity, self.settings, self.task
        users_policy = self.policy.policy if isinstance(self.policy, UserPolicy) else None
        config = {
            "task": settings.task,
            "protocol": settings.protocol,
            "questions": len(self.indices),
            "data_digest": self._data_digest(len(self.indices)),
            "shots": self.prompter.count,
            "prompt_digest": self._prompt_digest(self.variables),
            "chat": self.chat,
            **identity,
            **settings.keywords(DecodeParams, EngineConfig),
            "policy": policy_name(settings.policy),
            "policy_digest": _code_digest(users_policy, settings.policy),
            "constraint": self.constraint and _constraint_name(self.constraint),
            "strategy": self.strategy.name,
            "strategy_parameters": self.strategy.parameters,
            "grader": task.grader_name,
            "grader_digest": _code_digest(task.user_grader, settings.grader),
            "grader_version": task.grader_version,
            "sandbox": task.sandbox_level,
            "grader_timeout": settings.grader_timeout,
        }
        return configs.filled(config)


def _code_digest(value: Any, setting: Any) -> str | None:
    return None if value is None else of_code(value, named=isinstance(setting, str))


def _constraint_name(source: dict[str, Any]) -> str:
    """Every sample repeats the config, so anything longer than a short pattern is stored as its digest."""
    ((kind, value),) = source.items()
    return f"{kind} {value if kind == 'regex' and len(value) <= 80 else digest([json.dumps(value)])}"
