"""What choices or a JSON schema allow, against jsonschema and pydantic; and what is refused."""

import datetime
import decimal
import enum
import itertools
import json
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from jsonschema import Draft202012Validator as Validator
from regex_support import Language

from dlmfast.automata import grammar
from dlmfast.automata.automaton import from_bytes


def test_choices_are_plain_text():
    choices = ["a", "ab", "", "a.c", "(1+1)*2\\", "naïve 😀", "##", "\n"]
    assert set(Language("choices", choices).samples(300)) == set(choices)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float | None = pydantic.Field(None, gt=0, lt=120.5)


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    place: tuple[int, bool]
    notes: dict[str, int] = {}


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
TREE = {"properties": {"v": INTEGER, "kids": {"items": {"$ref": "#"}}}, "required": ["v", "kids"]}
CHAIN = {"$defs": {name: {"$ref": f"#/$defs/{name}x"} for name in ("x", "xx", "xxx", "xxxx", "xxxxx")}}
CHAIN["$defs"]["xxxxxx"] = INTEGER
DRAFT = {number: {"$schema": f"http://json-schema.org/draft-0{number}/schema#"} for number in (4, 6, 7)}
AB = {"a": INTEGER, "b": INTEGER}

# Each schema, with values that it must be able to write.
SCHEMAS = [
    ({"type": "object"}, {"a": [1, {"b": None}], "é": 1.5}),
    ({"properties": {"any": {}, "b": True}, "required": ["any", "unlisted"]}, {"any": [1], "unlisted": "x"}),
    ({"properties": {'a"b\\': INTEGER, "a.b\n": INTEGER, "type": STRING}}, {'a"b\\': 1, "a.b\n": 2, "type": ""}, {}),
    ({"properties": {"no": False, "yes": INTEGER}, "additionalProperties": False}, {"yes": 1}),
    ({"type": "object", "additionalProperties": False}, {}),
    ({"type": "object", "additionalProperties": {"enum": [1, "a"]}}, {"k": 1, "l": "a"}),
    ({"type": ["object", "null"], "properties": {"a": INTEGER}}, None, {"a": 1}),
    ({"type": "string", "properties": {"a": INTEGER}}, "text"),
    ({"type": "string", "minLength": 2.0, "maxLength": 3}, "日本", '"\n😀'),
    ({"type": "string", "pattern": "^.{2}$"}, '"\\', "é\t"),
    ({"type": "string", "pattern": r"^a$|^\d\S$"}, "a", "1x"),
    ({"type": "string", "pattern": '^https://|"'}, "https://x", 'say "hi"'),
    ({"type": "string", "format": "date"}, "2024-02-29", "2000-02-29", "1999-12-31"),
    ({"type": "string", "format": "date-time"}, "2024-06-30T23:59:01.5+02:00"),
    ({"format": "email"}, "A.b+c@mail.example.org"),
    ({"format": "uri"}, "https://example.org:8080/a%20b?c=d#e"),
    ({"anyOf": [{"format": "uuid"}, {"format": "ipv4"}, {"format": "time"}]}, "10.0.0.255", "08:30:00Z"),
    ({"type": "string", "pattern": "^[A-Z][a-z]*$", "minLength": 3, "maxLength": 5}, "Abc", "Abcde"),
    ({"type": "string", "pattern": "^[a-z]+(-[a-z]+)*$", "maxLength": 50}, "a", "masked-models-are-fast"),
    ({"type": "string", "pattern": "^https://", "maxLength": 12}, "https://", 'https://é"\n.'),
    ({"type": "string", "pattern": r"\.json$", "minLength": 6, "maxLength": 9}, "a.json", "name.json"),
    ({"type": "string", "format": "date", "minLength": 10, "maxLength": 10}, "2024-02-29"),
    ({"type": "string", "format": "email", "maxLength": 254}, "first.last@mail.stackoverflow.com"),
    (pydantic.TypeAdapter(pydantic.HttpUrl).json_schema(), "https://www.example.org/wiki/Masked_model?a=1#top"),
    ({"format": "duration"}, "P3DT4H", "PT1H30M", "P2W"),
    ({"anyOf": [{"format": "ipv6"}, {"format": "hostname"}]}, "::1", "2001:db8::8a2e:370", "a-b.example.org"),
    ({"format": "uuid4"}, "f47ac10b-58cc-4372-a567-0e02b2c3d479"),
    ({"type": "integer", "format": "int32", "minimum": 0}, 0, 2**31 - 1),
    ({"prefixItems": [{"type": "number", "format": "double"}, {**STRING, "format": "password"}]}, [1.5, "x"]),
    ({"type": "string", "enum": ["a", 1, "long"], "maxLength": 2}, "a"),
    ({"enum": [10**30, 1.5, None, {"a.(": [1]}, "é\0"]}, 10**30, {"a.(": [1]}, "é\0"),
    ({"const": 1, "enum": [True, 1, 2]}, 1),
    ({"type": "array", "items": INTEGER, "minItems": 2, "maxItems": 3, "uniqueItems": False}, [1, 2], [1, 2, 3]),
    ({"type": "array", "items": False}, []),
    ({"prefixItems": [INTEGER, STRING, INTEGER], "maxItems": 2}, [1, "a"]),
    ({"prefixItems": [INTEGER], "items": STRING, "minItems": 3}, [1, "a", "b"]),
    ({"allOf": [{"type": "number", "minimum": 3}, {"type": "integer", "minimum": 1, "maximum": 4}]}, 3, 4),
    ({"allOf": [{"properties": {"a": INTEGER}, "additionalProperties": False}, {"properties": {"b": {}}}]}, {"a": 1}),
    ({"properties": {"a": INTEGER, "b": INTEGER}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"b": 1}),
    ({"oneOf": [STRING, INTEGER, {"enum": [None, 1.5]}]}, "a", 1, None),
    ({"$defs": {"a/b": STRING}, "$ref": "#/$defs/a~1b", "maxLength": 1, "x-note": 1, "title": "t"}, "a"),
    ({**CHAIN, "properties": {"deep": {"$ref": "#/$defs/x"}}, "required": ["deep"]}, {"deep": 1}),
    (TREE, {"v": 1, "kids": [{"v": 2, "kids": [{"v": 3, "kids": []}]}]}),
    (Owner.model_json_schema(), {"pet": {"kind": "dog", "weight": 0.25}, "place": [1, True], "notes": {"a": 1}}),
    # Nothing valid is bent.
    ({"type": "number"}, 6.02e23, -1e-07),
    ({"type": "number", "exclusiveMinimum": 0}, 6.02e23, 1e-07, 0.1234567891),
    ({"type": "number", "exclusiveMinimum": -1, "exclusiveMaximum": 1}, 0.9999999999999999, -2.5e-10),
    ({"type": "object"}, {"items": [{"tags": ["x"]}]}, {"a": [[{"b": [[1]]}]]}),
    ({"properties": {"any": {}}}, {"any": [[[[[[1]]]]]]}),
    (STRING, "\0\x1f"),
    # Each draft has its own rules.
    (
        {
            **DRAFT[4],
            "type": "integer",
            "minimum": 0,
            "exclusiveMinimum": True,
            "maximum": 2,
            "exclusiveMaximum": False,
        },
        1,
        2,
    ),
    ({**DRAFT[7], "items": [INTEGER, STRING], "additionalItems": {"type": "null"}}, [], [1], [1, "a", None, None]),
    ({**DRAFT[7], "items": INTEGER, "additionalItems": False}, [1, 2]),
    ({**DRAFT[7], "definitions": {"s": STRING}, "items": {"$ref": "#/definitions/s", "maxLength": 1}}, ["long"]),
    ({**DRAFT[4], "id": "urn:a", "definitions": {"s": {"id": "#s", **STRING}}, "items": {"$ref": "#s"}}, ["a"]),
    ({"$defs": {"n": STRING, "in": {"$id": "in", "$defs": {"n": INTEGER}, "$ref": "#/$defs/n"}}, "$ref": "in"}, 1),
    ({**STRING, "contentMediaType": "text/html", "javaName": "A", "format": "colour"}, "red"),
    # Arrays.
    ({"prefixItems": [INTEGER, False]}, [], [1]),
    ({"items": INTEGER, "contains": {"minimum": 5}, "minContains": 2, "maxContains": 3}, [5, 1, 6], [5, 5, 5, 0]),
    ({"prefixItems": [INTEGER], "unevaluatedItems": STRING}, [1, "a"]),
    ({"items": STRING, "uniqueItems": True, "minItems": 2, "maxItems": 4}, ["apple", "Fig", "pear", "日本"]),
    ({"items": {"type": "number"}, "uniqueItems": True}, [-1, 0.5, 1, 2, 30]),
    ({"items": {"enum": ["a", "b", 1, 1.0]}, "uniqueItems": True}, [1.0, "b", "a"]),
    ({"items": {"properties": AB}, "uniqueItems": True}, [{"a": 1}]),
    # Objects.
    ({"properties": AB, "additionalProperties": STRING}, {"a": 1, "ab": "x", "c": ""}),
    ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 3}}, "additionalProperties": False}, {"ab": 3, "a": 0}),
    ({"properties": {"ab": INTEGER}, "patternProperties": {"^a": {"maximum": 0}}}, {"ab": 0, "ac": -0.5}),
    ({"propertyNames": {"pattern": "^[a-z]+$", "maxLength": 2}, "additionalProperties": INTEGER}, {"b": 1, "aa": 2}),
    ({"additionalProperties": INTEGER, "minProperties": 2, "maxProperties": 3}, {"a": 1, "b": 2}),
    ({"properties": {**AB, "c": INTEGER}, "minProperties": 1, "maxProperties": 2}, {"b": 1}, {"a": 1, "c": 2}),
    ({**DRAFT[7], "properties": AB, "dependencies": {"a": ["b"]}}, {}, {"b": 1}, {"a": 1, "b": 2}),
    ({"properties": AB, "dependentSchemas": {"b": {"properties": {"a": {"minimum": 1}}}}}, {"a": 0}, {"a": 1, "b": 0}),
    ({"allOf": [{"properties": AB}], "unevaluatedProperties": STRING}, {"a": 1, "z": "x"}),
    # Logic.
    ({"not": {"type": ["string", "array", "object"]}}, None, 1.5, True),
    ({**STRING, "not": {"anyOf": [{"enum": ["a"]}, {"pattern": "b"}]}}, "aa", ""),
    ({**INTEGER, "not": {"anyOf": [{"const": 0}, {"multipleOf": 3}]}}, -1, 4),
    ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5),
    ({"oneOf": [{"properties": {"a": INTEGER}}, {"properties": {"a": STRING}}]}, {"a": 1}, {"a": "x"}),
    ({"properties": AB, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1}, {"b": 1}),
    ({"properties": AB, "if": {"properties": {"a": {"const": 1}}}, "then": {"required": ["b"]}}, {"a": 2}, {"b": 1}),
    ({"anyOf": [{"format": "date"}, {"const": "never"}]}, "never", "2024-01-01"),
    ({"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "ba"),
    ({"format": "uri", "pattern": "^s3://"}, "s3://bucket/key"),
    ({"anyOf": [{"format": "json-pointer"}, {"format": "regex"}]}, "/a~1b", r"^[a-z]+\d*$"),
    ({"type": "number", "multipleOf": 0.25, "maximum": 3}, -1.75, 3, 2.0),
    ({"type": "integer", "multipleOf": 86400, "minimum": 1}, 86400, 864000),
]


@pytest.mark.parametrize("case", SCHEMAS, ids=lambda case: json.dumps(case[0])[:60])
def test_all_that_a_schema_writes_is_valid(case):
    schema, *values = case
    language = Language("json_schema", schema)
    validator = jsonschema.validators.validator_for(schema)(schema, format_checker=Validator.FORMAT_CHECKER)
    assert not language.warnings
    for text in language.samples(60):
        validator.validate(json.loads(text))
    for value in values:
        assert language.accepts(json.dumps(value, ensure_ascii=False)), value


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (dict[Colour, int], '{"green": 1, "red": 2}'),
        (Annotated[dict[Colour, int], pydantic.Field(min_length=2)], '{"red": 1, "green": 2}'),
        (Annotated[dict[str, Any], pydantic.Field(min_length=1)], '{"a": [1]}'),
        (Annotated[int, pydantic.Field(multiple_of=5, ge=0)], "35"),
        (Annotated[float, pydantic.Field(multiple_of=0.01, ge=0, le=1000)], "19.99"),
        (set[str], '["a", "b"]'),
        (frozenset[Colour], '["green", "red"]'),
        (tuple[int, ...], "[1, 2]"),
        (dict[uuid.UUID, datetime.date], '{"f47ac10b-58cc-4372-a567-0e02b2c3d479": "2024-02-29"}'),
        (pydantic.HttpUrl, '"http://localhost:8000?q=1"'),
        (pydantic.IPvAnyAddress, '"::1"'),
        (pydantic.JsonValue, '{"a": [null]}'),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_pydantic_takes_what_its_schema_writes(kind, text):
    adapter = pydantic.TypeAdapter(kind)
    language = Language("json_schema", adapter.json_schema())
    assert language.accepts(text)
    for sample in language.samples(30):
        adapter.validate_json(sample)


def test_a_models_decimal_is_no_free_string():
    model = pydantic.create_model("Price", amount=(decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)))
    language = Language("json_schema", grammar.from_arguments(json_schema=model)["json_schema"])
    verdicts = [language.accepts(json.dumps({"amount": each})) for each in (12.5, "-12.50", "12.501", "twelve")]
    assert verdicts == [True, True, False, False]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"pattern": r"^\p{L}[\p{Script=Greek}\d]\P{L}$"}, ["éλ1", "日1 "], ["1λ1", "aa1", "aλa"]),
        (
            {"pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*)$"},
            ["-12.50"],
            ["-", "1.234"],
        ),
        ({"format": "time", "pattern": r"^\d\d:\d\d$"}, ["08:30"], ["28:30"]),
        ({**STRING, "maxLength": 1000}, ["é" * 1000, "\n" * 1000], ["a" * 1001, "😀" * 1001]),
        ({"pattern": "^[a-z]{2,100000}$"}, ["a" * 2000], ["a", "a" * 100001]),
        ({"items": STRING, "maxItems": 1000}, [["a,"] * 1000], [["a"] * 1001]),
        ({"items": {**STRING, "maxLength": 99}, "maxItems": 9}, [["a" * 99] * 9], [["a"] * 10, ["", "a" * 100]]),
        (
            {"additionalProperties": INTEGER, "maxProperties": 500},
            [dict.fromkeys(map(str, range(500)), 0)],
            [dict.fromkeys(map(str, range(501)), 0)],
        ),
        ({"items": [INTEGER], "additionalItems": False, "maximum": 1, "exclusiveMaximum": True}, [[1], 0], [[1, 2], 1]),
        ({**DRAFT[4], "const": 1}, [1], [2]),
        ({"prefixItems": [INTEGER, STRING]}, [[1], [1, "a"]], [[1, 2], [1, "a", "valid, but not asked for"]]),
        ({"enum": [f"{i:0200}" for i in range(1000)]}, ["0" * 200], ["0"]),
    ],
    ids=lambda each: json.dumps(each)[:50] if isinstance(each, dict) else "",
)
def test_values_at_the_edge(schema, valid, invalid):
    language = Language("json_schema", schema)
    verdicts = [language.accepts(json.dumps(value, ensure_ascii=False)) for value in valid + invalid]
    assert verdicts == [True] * len(valid) + [False] * len(invalid)
    assert len(language.dfa) < 3000


def test_other_spellings_of_a_value():
    assert all(map(Language("json_schema", {"minimum": 0}).accepts, ["6.02e23", "6.02E+23", "1e-7"]))
    assert all(map(Language("json_schema", {"maxLength": 2}).accepts, [r'"\u00e9\/"']))
    assert not any(map(Language("json_schema", {"exclusiveMaximum": 1}).accepts, ["0." + "9" * 20, "1e0"]))
    named = Language("json_schema", {"properties": AB, "additionalProperties": STRING})
    assert not any(map(named.accepts, ['{"a": 1, "a": "x"}', r'{"\u0061": "x"}']))


def test_only_a_likely_misspelling_gets_a_warning():
    schema = {"max_length": 1, "requried": [], "format": "datetime", "_format": "uri", "name": "a", "enumNames": []}
    meant = [warning.split()[-1] for warning in Language("json_schema", schema).warnings]
    assert meant == ["'maxLength'?", "'required'?", "'date-time'?"]


def test_a_large_schema_nests_less_deeply():
    free = Language("json_schema", {"properties": {name: {} for name in "abcdefghijkl"}})
    assert free.accepts('{"a": [[[1]]]}') and not free.accepts('{"a": [[[[[[1]]]]]]}') and not free.warnings
    levels = {str(i): {"properties": {f"{j:040}": {"$ref": f"#/$defs/{i + 1}"} for j in range(12)}} for i in range(5)}
    wide = Language("json_schema", {"$ref": "#/$defs/0", "$defs": levels | {"5": INTEGER}})
    assert wide.accepts(json.dumps({"0" * 40: {}})) and "nest only 2 levels" in wide.warnings[0]


def test_lengths_on_one_repeat_and_integer_formats_are_exact():
    language = Language("json_schema", {"pattern": "^x(ab)+$", "minLength": 4, "maxLength": 8})
    assert [count for count in range(9) if language.accepts(f'"x{"ab" * count}"')] == [2, 3]
    language = Language("json_schema", {"type": "integer", "format": "int32"})
    assert [language.accepts(str(each)) for each in (-(2**31) - 1, -(2**31), 2**31)] == [False, True, False]


@pytest.mark.parametrize("seed", range(30))
def test_bounds_on_numbers_are_exact(seed):
    generator = random.Random(seed)
    low, high = sorted(generator.sample([-120, -10, -1.25, -0.1, 0, 0.05, 1, 9.9, 99, 100, 117], 2))
    lower, upper = generator.choice(["minimum", "exclusiveMinimum"]), generator.choice(["maximum", "exclusiveMaximum"])
    bounds = generator.choice([{lower: low}, {upper: high}, {lower: low, upper: high + 2}])
    schema = {"type": generator.choice(["integer", "number"]), **bounds}
    language, validator = Language("json_schema", schema), Validator(schema)
    texts = [str(whole) for whole in (*range(-130, 130), 10**20, -(10**20))]
    if schema["type"] == "number":
        texts += [f"{edge + step:.{places}f}" for edge in (low, high) for step in (-0.01, 0, 0.01) for places in (2, 6)]
    for text in texts:
        assert language.accepts(text) == validator.is_valid(json.loads(text)), text
    assert all(validator.is_valid(json.loads(text)) for text in language.samples(20))


@pytest.mark.parametrize(
    ("kind", "value", "message"),
    [
        ("regex", "a)(b", "is invalid: unbalanced parenthesis at position 1"),
        ("regex", "a{2,1}", "is invalid"),
        ("regex", "(?=a)a", "lookahead"),
        ("regex", r"(a)\1", "backreference"),
        ("regex", r"\ba", "word boundary"),
        ("regex", "a^b", "anchor"),
        ("regex", r"ab[^\s\S]", "matches nothing"),
        ("choices", ["\ud800"], "not valid Unicode"),
        ("json_schema", {"type": "text"}, "invalid at type"),
        ("json_schema", {"properties": {"a": {"maxLength": -1}}}, "invalid at properties/a/maxLength"),
        ("json_schema", {"pattern": "("}, "pattern '.' is invalid"),
        ("json_schema", {"pattern": r"\p{Nope}"}, "is no Unicode property"),
        ("json_schema", {"items": {"pattern": "(?<!a)b"}}, "pattern .* lookbehind, which is not supported"),
        ("json_schema", {"pattern": r"(?<x>a)\k<x>"}, "backreference"),
        (
            "json_schema",
            {"type": "string", "pattern": "^a{4,}$", "maxLength": 3},
            "no match of the pattern .* within maxLength",
        ),
        ("json_schema", {"items": {"$dynamicRef": "#a"}}, r"keyword '\$dynamicRef', which is not supported"),
        (
            "json_schema",
            {"type": "array", "items": {"type": "object"}, "uniqueItems": True, "minItems": 2},
            "not supported.*uniqueItems",
        ),
        ("json_schema", {**STRING, "not": {"format": "date"}}, "not supported.* not,"),
        ("json_schema", {**STRING, "minLength": 10**6}, "too many states: .*; lower or remove minLength, or give"),
        ("regex", r"\w{900}", r"too many states: .*; lower the counted repeats, or start it with \(\?a\)"),
        ("choices", [f"{i}" * 500 for i in range(200)], "too many states: .*; give fewer or shorter choices$"),
        ("json_schema", {"$ref": "other.json"}, r"\$ref 'other.json'"),
        ("json_schema", {"$ref": "#/$defs/lost"}, "leads nowhere"),
        ("json_schema", {"$ref": "#"}, "matches nothing: .* only to itself"),
        ("json_schema", False, "matches nothing"),
        ("json_schema", {"enum": []}, "matches nothing: no value of enum"),
        ("json_schema", {"type": "integer", "minimum": 0.2, "maximum": 0.8}, "matches nothing.*minimum and maximum"),
        (
            "json_schema",
            {"type": "object", "properties": {"a": {"type": "array", "minItems": 2, "maxItems": 1}}, "required": ["a"]},
            "'a': minItems",
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals_name_the_cause(kind, value, message):
    with pytest.raises(ValueError, match=message):
        Language(kind, value)


def test_tokens_lead_where_their_bytes_do():
    language, generator = Language("regex", "(ab|é{1,3}c)*[a-c]{0,2}"), random.Random(0)
    tokens = [bytes(generator.choices(b"abcd\xc3\xa9", k=generator.randint(1, 4))) for _ in range(300)] + [None]
    automaton = from_bytes(language.dfa, tokens)
    moves = {(source, which): target for source, which, target in automaton.edges.T.tolist()}
    for start, (index, token) in itertools.product(range(len(language.dfa.final)), enumerate(tokens)):
        state = start if token else -1
        for byte in token or b"":
            state = language.dfa.table[state, byte] if state >= 0 else -1
        assert moves.get((start, automaton.token_class[index]), -1) == state
    assert len(np.unique(automaton.token_class)) < 40
