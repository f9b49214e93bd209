"""One evaluation's settings. Building them checks all that can be checked without data or a model."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..options import DecodeParams, EngineConfig, options_of
from ..sampling import policies
from ..sampling.policies.base import Policy
from ..text.prompts import build_constraint, read_grammar
from ..utils.checks import integer, real
from ..utils.files import parse_json, read_json
from ..utils.limits import MAX_QUESTIONS, MAX_SHOTS
from .tasks import check_options
from .tasks.base import Grading
from .voting import read_strategy

# The settings that always name a file, and those that name one unless they hold a "{".
FILES = ("data", "shots_file", "system_file")
FILES_OR_TEXT = ("template", "json_schema")


@dataclass(frozen=True, kw_only=True)
class Settings(EngineConfig, DecodeParams):
    """The keywords of `evaluate`, which are also the flags of `dlmfast eval` and the keys of a sweep.

    Every option of the engine is inherited. Three of them have other defaults here.
    """

    gen_length: int | None = None  # type: ignore[assignment]  # 256, or what the bundled model's answers need
    stop_at_eos: bool | None = None  # type: ignore[assignment]  # as the protocol says
    seed: int = 0

    task: str
    data: str | os.PathLike[str] | None = None
    protocol: str = "corrected"
    limit: int | None = None
    shots: int | None = None
    shots_file: str | os.PathLike[str] | None = None
    system_file: str | os.PathLike[str] | None = None
    chat: bool | None = None
    strategy: str = "single"
    regex: str | None = None
    json_schema: Any = None
    question_column: str | None = None
    answer_column: str | None = None
    choices_column: str | None = None
    template: str | os.PathLike[str] | None = None
    grader: str | Callable[[str, str], bool] | None = None
    run_code: bool = False
    sandbox: bool = True
    grader_timeout: float | None = None

    def __post_init__(self) -> None:
        def keep(name: str, check: Any, *arguments: Any) -> None:
            if getattr(self, name) is not None or DEFAULTS[name] is not None:
                object.__setattr__(self, name, check(name, getattr(self, name), *arguments))

        for name, option in options_of(DecodeParams, EngineConfig).items():
            keep(name, option.kind.check)
        keep("seed", integer, 0, 2**63)
        keep("limit", integer, 1, MAX_QUESTIONS)
        keep("shots", integer, 0, MAX_SHOTS)
        keep("grader_timeout", real)
        for name in ("chat", "run_code", "sandbox"):
            if not isinstance(value := getattr(self, name), bool) and (value is not None or name == "sandbox"):
                raise ValueError(f"{name} must be true or false, not {value!r}")
        for name in FILES:
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise ValueError(f"{name} must be the path of a file, not {getattr(self, name)!r}")
        if sum(each is not None for each in (self.regex, self.json_schema, self.constraint)) > 1:
            raise ValueError("give only one of regex, json_schema and constraint")
        if not isinstance(self.regex, str | None):
            raise ValueError(f"regex must be text, not {self.regex!r}")
        if self.constraint is not None and not hasattr(self.constraint, "source"):
            raise ValueError(f"constraint must be a dlmfast.Constraint, not {self.constraint!r}")
        check_options(self.task, self.grading)
        if self.policy is not None:
            policies.resolve(self.policy)
        if read_strategy(self.strategy).traces > 1 and not self.temperature:
            raise ValueError(f"strategy {self.strategy!r} needs a temperature above 0: greedy traces are all alike")

    @property
    def grading(self) -> Grading:
        names = ("protocol", "run_code", "sandbox", "question_column", "answer_column", "choices_column", "template")
        return Grading(timeout=self.grader_timeout, grader=self.grader, **{name: getattr(self, name) for name in names})

    def keywords(self, *groups: type) -> dict[str, Any]:
        """The values of these classes' options, such as `EngineConfig`'s for building an engine."""
        return {name: getattr(self, name) for name in options_of(*groups)}

    def decode_keywords(self, tokenizer: Any, models_mask_id: int | None) -> dict[str, Any]:
        """The keywords of `Engine.add` that are set, with the mask token found and the constraint built."""
        keywords = self.keywords(DecodeParams)
        if self.mask_id is None:
            keywords["mask_id"] = tokenizer.mask_token_id if models_mask_id is None else models_mask_id
        if self.constraint is None and (source := self.constraint_source()):
            keywords["constraint"] = build_constraint(tokenizer, read_grammar(**source))
        return {name: value for name, value in keywords.items() if value is not None}

    def constraint_source(self) -> dict[str, Any] | None:
        """The keyword of `Constraint` that answers must match, with a schema's file read, or None."""
        if self.constraint is not None:
            return self.constraint.source
        if self.regex is not None:
            return {"regex": self.regex}
        if (schema := self.json_schema) is None:
            return None
        if is_file("json_schema", schema):
            return {"json_schema": read_json(schema)}
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if not isinstance(schema, str | dict):
            raise ValueError(f"json_schema must be a file, JSON text, a dict or a pydantic model, not {schema!r}")
        return {"json_schema": parse_json(schema if isinstance(schema, str) else json.dumps(schema), "json_schema")}


DEFAULTS = {field.name: field.default for field in dataclasses.fields(Settings)}


def is_file(name: str, value: Any) -> bool:
    """Whether this value of the setting `name` is a path."""
    is_path = isinstance(value, str | os.PathLike)
    return is_path and (name in FILES or (name in FILES_OR_TEXT and "{" not in os.fspath(value)))


def policy_name(policy: str | Policy) -> str:
    """One spelling for each policy: its parameters in order, without those that are at their default."""
    if isinstance(policy, str):
        name, given = policies.split(policy)
    else:
        name, given = f"{type(policy).__module__}.{type(policy).__qualname__}", getattr(policy, "__dict__", {})
    defaults = policies.defaults(name) if name in policies.BUILT_IN else {}
    listed = [
        f"{key}={int(value) if isinstance(value, float) and value.is_integer() else value}"
        for key, value in sorted(given.items())
        if isinstance(value, str | int | float) and not key.startswith("_") and value != defaults.get(key)
    ]
    return f"{name}:{','.join(listed)}" if listed else name
