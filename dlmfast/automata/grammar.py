"""What a constraint asks for, as plain JSON: a regex, a JSON schema, choices, or a combination of them.

A grammar is a dict with one key, its kind. Building one checks the arguments' types and sizes, and nothing more.
"""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..utils import limits
from ..utils.files import check_nesting, parse_json, too_deep

Grammar = dict[str, Any]
ARGUMENTS = ("regex", "json_schema", "choices")
COSTLY_KEYWORDS = ("minLength", "minItems", "minProperties", "uniqueItems", "pattern", "format", "multipleOf", "oneOf")


def from_arguments(regex: Any = None, json_schema: Any = None, choices: Any = None) -> Grammar:
    """From the arguments of `Constraint`, of which exactly one is given."""
    arguments = {"regex": regex, "json_schema": json_schema, "choices": choices}
    given = [name for name, value in arguments.items() if value is not None]
    if len(given) != 1:
        raise ValueError(f"give exactly one of regex, json_schema and choices, not {' and '.join(given) or 'none'}")
    kind = given[0]
    value = {"regex": _read_regex, "json_schema": _read_schema, "choices": _read_choices}[kind](arguments[kind])
    to_json({kind: value})
    check_nesting(value, f"the {kind}")
    return {kind: value}


def literal(text: str) -> Grammar:
    return from_arguments(choices=[text])


def sequence(*parts: Grammar) -> Grammar:
    return {"sequence": list(parts)}


def either(*options: Grammar) -> Grammar:
    return {"either": list(options)}


def repeat(part: Grammar) -> Grammar:
    """Any number of times, or not at all."""
    return {"repeat": part}


def until(tag: str) -> Grammar:
    """Any text up to the first `tag`, and that tag."""
    if not isinstance(tag, str) or not tag:
        raise ValueError(f"a closing tag must be a string that is not empty, not {tag!r:.60}")
    return {"until": tag}


def named(name: str, part: Grammar) -> Grammar:
    """The same part. A refusal or warning that it causes starts with the name."""
    return {"named": [name, part]}


def kind_of(grammar: Grammar) -> str:
    """What messages call it."""
    (kind,) = grammar
    return kind if kind in ARGUMENTS else "constraint"


def too_large(grammar: Grammar, cause: str) -> str:
    """A refusal, whose advice names only what the grammar holds."""
    kind, source = kind_of(grammar), json.dumps(grammar)
    advice = []
    if kind != "choices":
        keywords = [keyword for keyword in COSTLY_KEYWORDS if f'"{keyword}": ' in source]
        advice += [f"lower or remove {', '.join(keywords)}"] if keywords else []
        advice += ["lower the counted repeats"] if re.search(r"\{\d*,?\d+,?\}", source) else []
    if kind == "regex" and re.search(r"\\[wdWD]", source) and "(?a" not in source:
        advice.append(r"start it with (?a), so that \w and \d are ASCII")
    smaller = {"choices": "give fewer or shorter choices", "json_schema": "give it fewer properties and definitions"}
    advice.append(smaller.get(kind, "make it simpler"))
    return f"the {kind} needs an automaton with too many states: {cause}; {', or '.join(advice)}"


def to_json(grammar: Grammar) -> str:
    kind = kind_of(grammar)
    try:
        source = json.dumps(grammar, allow_nan=False)
    except RecursionError:
        raise too_deep(f"the {kind}") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"the {kind} is not JSON: {error}") from error
    if (length := len(source) - len(f'{{"{kind}": }}')) > limits.MAX_TEXT_LENGTH:
        raise ValueError(f"the {kind} has {length:,} characters, above the limit of {limits.MAX_TEXT_LENGTH:,}")
    return source


def _read_regex(regex: Any) -> str:
    if not isinstance(regex, str):
        raise ValueError(f"regex must be a string, not {type(regex).__name__}")
    return regex


def _read_schema(schema: Any) -> Any:
    if hasattr(schema, "model_json_schema"):
        schema = _of_model(schema)
    elif isinstance(schema, str | bytes):
        schema = parse_json(schema, "the json_schema")
    if not isinstance(schema, Mapping | bool):
        raise ValueError(f"json_schema must be a dict, its JSON text or a pydantic model, not {type(schema).__name__}")
    return schema


def _of_model(model: Any) -> Any:
    """By default, pydantic's schema lets a Decimal be any string."""
    from pydantic.json_schema import GenerateJsonSchema

    class WithDecimals(GenerateJsonSchema):
        def get_decimal_pattern(self, schema: Any) -> str:
            return self.build_decimal_pattern(schema)

    # A model that overrides the method may have a generator of its own.
    parameter = inspect.signature(model.model_json_schema).parameters.get("schema_generator")
    is_default = parameter is not None and parameter.default is GenerateJsonSchema
    return model.model_json_schema(**{"schema_generator": WithDecimals} if is_default else {})


def _read_choices(choices: Any) -> list[str]:
    if isinstance(choices, str | bytes) or not isinstance(choices, Iterable):
        raise ValueError(f"choices must be a list of strings, not {type(choices).__name__}")
    choices = list(choices)
    if not choices:
        raise ValueError("choices is empty, so it matches nothing")
    for choice in choices:
        if not isinstance(choice, str):
            raise ValueError(f"choices must be a list of strings, but it holds {choice!r:.60}")
    return choices
