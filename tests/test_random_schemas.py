"""Random schemas of each draft: whatever their automata accept, jsonschema finds valid."""

import json
import random

import jsonschema
import pytest
from regex_support import Language

from dlmfast.automata import compiler
from dlmfast.automata.depth import Depth

VALIDATORS = {
    4: jsonschema.Draft4Validator,
    7: jsonschema.Draft7Validator,
    2020: jsonschema.Draft202012Validator,
}
NAMES = ["a", "b", "ab"]
VALUES = [None, True, False, 0, 1, 2, -3, 6, 1.5, 2.0, "", "a", "ab", "ba", "é\n", [], [1], ["a", 1], [1, 1], {}]
VALUES += [{"a": 1}, {"b": "a"}, {"a": "a", "b": 2}, {"ab": []}, {"c": None}]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["a", "^a", "b$", "^[ab]*$", r"\w", "^.$", r"^\S+$", "^(?!a)"]


def random_schema(generator, draft, depth):
    pick, sample = generator.choice, generator.sample

    def inner():
        return random_schema(generator, draft, depth - 1)

    def some():
        return [inner() for _ in range(generator.randint(1, 3))]

    def maybe_false():
        return pick([lambda: False, inner])()

    def count():
        return generator.randint(0, 3)

    def bound():
        return pick([-2, 0, 1, 1.5, 10])

    makers = {
        "type": lambda: pick([pick(TYPES), sample(TYPES, 3)]),
        "enum": lambda: sample(VALUES, 6),
        "const": lambda: pick(VALUES),
        "multipleOf": lambda: pick([2, 3, 0.5]),
        "pattern": lambda: pick(PATTERNS),
        "format": lambda: pick(["date", "ipv4", "unknown"]),
        "required": lambda: sample(NAMES, generator.randint(1, 2)),
        "uniqueItems": lambda: True,
        **dict.fromkeys(["minimum", "maximum"], bound),
        **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], (lambda: True) if draft == 4 else bound),
        **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"], count),
    }
    if depth:
        makers |= {
            "properties": lambda: {name: inner() for name in sample(NAMES, 2)},
            "patternProperties": lambda: {pick(PATTERNS): inner()},
            "dependencies" if draft < 2020 else "dependentRequired": lambda: {pick(NAMES): sample(NAMES, 1)},
            "dependencies" if draft == 7 else "dependentSchemas": lambda: {pick(NAMES): inner()},
            "items": pick([inner, some]) if draft < 2020 else inner,
            "$ref": lambda: "#/definitions/shared",
            **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], some),
            **dict.fromkeys(["not", "if", "then", "else", "contains", "propertyNames"], inner),
            **dict.fromkeys(["minContains", "maxContains"], count),
            **dict.fromkeys(["additionalProperties", "additionalItems"], maybe_false),
            **dict.fromkeys(["unevaluatedProperties", "unevaluatedItems"], maybe_false),
        }
    likely = ["type", "properties", "required", "not", "oneOf", "items", "if", "then"] * 2
    keywords = sample([*makers, *(each for each in likely if each in makers)], generator.randint(1, 2 + depth))
    return {keyword: makers[keyword]() for keyword in keywords}


def check(seed, draft):
    """Returns whether the schema was built."""
    generator = random.Random(seed)
    shared = {**random_schema(generator, draft, 0), "items": {"$ref": "#/definitions/shared"}}
    schema = {"$schema": VALIDATORS[draft].META_SCHEMA["$schema"], "definitions": {"shared": shared}}
    schema |= random_schema(generator, draft, 2)
    validators = [VALIDATORS[draft](schema, format_checker=each) for each in (None, jsonschema.FormatChecker())]
    try:
        language = Language("json_schema", schema)
    except ValueError as error:
        assert "is invalid" not in str(error), schema
        assert "matches nothing" not in str(error) or not any(map(validators[1].is_valid, VALUES)) or draft < 2020, (
            schema
        )
        return False
    listed = filter(language.accepts, (json.dumps(value, ensure_ascii=False) for value in VALUES))
    for text in (*language.samples(25), *listed):
        assert all(validator.is_valid(json.loads(text)) for validator in validators), (schema, text)
    return True


@pytest.mark.parametrize("draft", VALIDATORS)
def test_random_accepted_texts_are_valid(draft, monkeypatch):
    monkeypatch.setattr(compiler, "DEPTHS", (Depth(1, 2),))  # small automata are quick, and walks cover more of them
    assert sum(check(seed, draft) for seed in range(40)) >= 30
