"""What a regex, choices or a JSON schema allow, against `re` and jsonschema; and what is refused.

The compiler runs in this process here, which is quicker. test_constraints.py goes through its child process.
"""

import itertools
import json
import math
import random
import re
from typing import Literal

import numpy as np
import pydantic
import pytest
from jsonschema import Draft202012Validator as Validator
from regex_support import LETTERS, REGEXES, random_pattern

from dlmfast.automata import compiler, regex
from dlmfast.automata.automaton import from_bytes

BYTES = [bytes([byte]) for byte in range(256)]


class Language:
    def __init__(self, kind, value):
        self.table, self.final = compiler.byte_automaton(kind, compiler.to_regex({kind: value}))

    def accepts(self, text):
        state = 0
        for byte in text.encode():
            if (state := self.table[state, byte]) < 0:
                return False
        return bool(self.final[state])

    def samples(self, count):
        """Random walks that choose evenly among next states, so that they reach rare branches, and then go home."""
        distance, generator = from_bytes(self.table, self.final, BYTES).distances(), random.Random(0)
        for _ in range(count):
            state, text, patience = 0, bytearray(), generator.randrange(80)
            while True:
                row = self.table[state].tolist()
                targets = sorted(set(row) - {-1})
                if len(text) >= patience:
                    targets = [target for target in targets if distance[target] < distance[state]]
                if not targets or (self.final[state] and generator.random() < 0.2):
                    break
                state = generator.choice(targets)
                text.append(generator.choice([byte for byte, target in enumerate(row) if target == state]))
            yield text.decode()


@pytest.mark.parametrize("pattern", REGEXES)
def test_a_regex_matches_what_re_does(pattern):
    language = Language("regex", pattern)
    for length in range(3):
        for text in map("".join, itertools.product(LETTERS, repeat=length)):
            assert language.accepts(text) == bool(re.fullmatch(pattern, text)), text
    assert all(re.fullmatch(pattern, text) for text in language.samples(30))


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

# Each schema, with values that it must be able to write. Most are ones that outlines-core alone gets wrong.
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
]


@pytest.mark.parametrize("case", SCHEMAS, ids=lambda case: json.dumps(case[0])[:60])
def test_all_that_a_schema_writes_is_valid(case):
    schema, *values = case
    language = Language("json_schema", schema)
    validator = Validator(schema, format_checker=Validator.FORMAT_CHECKER)
    for text in language.samples(60):
        validator.validate(json.loads(text))
    for value in values:
        assert language.accepts(json.dumps(value, ensure_ascii=False)), value


def test_a_pattern_beside_lengths_allows_only_strings_that_meet_both():
    generator, written = random.Random(0), 0
    texts = ["".join(letters) for length in range(8) for letters in itertools.product("ab", repeat=length)]
    for _ in range(150):
        pattern = generator.choice(["^{}$", "^{}$", "^{}", "{}$", "{}"]).format(random_pattern(generator, 1))
        least, most = generator.randint(0, 4), generator.choice([4, 5, 6, math.inf])
        lengths = {"minLength": least} | ({} if most == math.inf else {"maxLength": most})
        if regex.json_string(pattern, least, most) is not None:
            language = Language("json_schema", {"pattern": pattern} | lengths)
            allowed = [text for text in texts if language.accepts(f'"{text}"')]
            assert all(least <= len(text) <= most and re.search(pattern, text) for text in allowed), pattern
            written += bool(allowed)
    assert written > 110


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


UNSUPPORTED = {
    **{"multipleOf": 2, "uniqueItems": True, "contains": {}, "not": {}, "if": {}, "propertyNames": {}},
    **{"patternProperties": {}, "minProperties": 1, "maxProperties": 1, "dependentRequired": {}, "dependencies": {}},
    **{"unevaluatedProperties": False, "additionalItems": False, "$dynamicRef": "#a", "maxlength": 3, "$id": "urn:a"},
}


@pytest.mark.parametrize("keyword", UNSUPPORTED)
def test_an_unsupported_keyword_is_refused_by_name_wherever_it_stands(keyword):
    inner = {keyword: UNSUPPORTED[keyword]}
    for schema in ({"properties": {"optional": {"items": inner}}}, {"anyOf": [INTEGER, {"allOf": [inner]}]}):
        with pytest.raises(ValueError, match=f"keyword '{re.escape(keyword)}', which is not supported"):
            Language("json_schema", schema)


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
        ("json_schema", {"pattern": "("}, "invalid at pattern"),
        ("json_schema", {"pattern": "(?!a)"}, "pattern .* lookahead"),
        ("json_schema", {"pattern": "a", "format": "uri"}, "pattern together with format"),
        ("json_schema", {"pattern": "^a{4,}$", "maxLength": 3}, "no match of the pattern .* within maxLength"),
        ("json_schema", {"format": "regex"}, "format 'regex'"),
        ("json_schema", {"oneOf": [INTEGER, {"type": "number"}]}, "oneOf with alternatives that may overlap"),
        ("json_schema", {"oneOf": [{"properties": {"a": INTEGER}}, {"properties": {"a": STRING}}]}, "oneOf"),
        ("json_schema", {"allOf": [{"pattern": "a"}, {"pattern": "b"}]}, "pattern twice"),
        ("json_schema", {"$ref": "other.json"}, r"\$ref 'other.json'"),
        ("json_schema", {"$ref": "#/$defs/lost"}, "leads nowhere"),
        ("json_schema", {"$ref": "#"}, "matches nothing"),
        ("json_schema", False, "matches nothing"),
        ("json_schema", {"enum": []}, "matches nothing: no value of enum"),
        ("json_schema", {"type": "integer", "minimum": 0.2, "maximum": 0.8}, "matches nothing.*minimum and maximum"),
        ("json_schema", {"properties": {"a": {"minItems": 2, "maxItems": 1}}, "required": ["a"]}, "'a': minItems"),
    ],
)
def test_refusals_name_the_cause(kind, value, message):
    with pytest.raises(ValueError, match=message):
        Language(kind, value)


def test_tokens_lead_where_their_bytes_do():
    language, generator = Language("regex", "(ab|é{1,3}c)*[a-c]{0,2}"), random.Random(0)
    tokens = [bytes(generator.choices(b"abcd\xc3\xa9", k=generator.randint(1, 4))) for _ in range(300)] + [None]
    automaton = from_bytes(language.table, language.final, tokens)
    moves = {(source, which): target for source, which, target in automaton.edges.T.tolist()}
    for start, (index, token) in itertools.product(range(len(language.final)), enumerate(tokens)):
        state = start if token else -1
        for byte in token or b"":
            state = language.table[state, byte] if state >= 0 else -1
        assert moves.get((start, automaton.token_class[index]), -1) == state
    assert len(np.unique(automaton.token_class)) < 40
