"""Whether a given value meets a schema, for the values that `enum` lists.

Validators differ on formats, on some patterns and on older drafts. So there are two questions, which `not` swaps:
whether all of them accept the value (`surely`), and whether any might.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Iterator
from typing import Any

from . import regex
from .drafts import TRUE, Schema
from .formats import FORMATS, WIDER_FORMATS
from .numbers import exact

KINDS = {
    dict: "object",
    list: "array",
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    type(None): "null",
}
COMPARISONS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
# The keywords that bound the size of each kind of value are "min" and "max" with these endings.
SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


def holds(schema: Schema, value: Any, surely: bool = True) -> bool:
    return all(_checks(schema, value, surely))


def identity(value: Any) -> Any:
    """Equal for the values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, identity(each)) for name, each in value.items())
    return KINDS[type(value)], tuple(map(identity, value)) if isinstance(value, list) else value


def finds(pattern: str, text: str, surely: bool) -> bool:
    spelled = json.dumps(text, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")
    # The automata know no character that needs a \u escape.
    if rb"\u" in spelled.replace(rb"\\", b""):
        return not surely
    return regex.json_string(pattern, surely).accepts(spelled)


def of_property(schema: Schema, name: str, surely: bool = True) -> list[Schema]:
    """The schemas that this one's `properties`, `patternProperties` and `additionalProperties` apply to a name."""
    patterns = schema.get("patternProperties", {})
    found = [inner for pattern, inner in patterns.items() if finds(pattern, name, not surely)]
    if name in schema.get("properties", {}):
        return [schema["properties"][name], *found]
    if "additionalProperties" in schema and not any(finds(pattern, name, surely) for pattern in patterns):
        found.append(schema["additionalProperties"])
    return found


def of_item(schema: Schema, index: int) -> Schema:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items", TRUE)


@functools.lru_cache(1024)
def _listed(schema: Schema) -> frozenset[Any]:
    return frozenset(map(identity, schema["enum"]))


def _checks(schema: Schema, value: Any, surely: bool) -> Iterator[bool]:
    kind = KINDS[type(value)]
    if "type" in schema and kind not in schema["type"]:
        # To draft 4, 1.0 is no integer.
        yield (
            "integer" in schema["type"] and kind == "number" and (type(value) is int or (not surely and value % 1 == 0))
        )
    if "enum" in schema:
        yield identity(value) in _listed(schema)
    if kind in SIZES:
        yield schema.get(f"min{SIZES[kind]}", 0) <= len(value) <= schema.get(f"max{SIZES[kind]}", len(value))
    if kind == "number":
        yield all(compare(value, schema[keyword]) for keyword, compare in COMPARISONS.items() if keyword in schema)
        yield "multipleOf" not in schema or exact(value) % exact(schema["multipleOf"]) == 0
    if kind == "string" and "pattern" in schema:
        yield finds(schema["pattern"], value, surely)
    if kind == "string" and (name := schema.get("format")):
        yield finds(f"^({FORMATS[name]})$", value, True) or (
            name != "time" and name in WIDER_FORMATS and finds(f"^({WIDER_FORMATS[name]})$", value, True)
        )
    if kind == "array":
        yield from _array_checks(schema, value, surely)
    if kind == "object":
        yield all(name in value for name in schema.get("required", ()))
        for name, each in value.items():
            yield holds(schema.get("propertyNames", TRUE), name, surely)
            yield all(holds(inner, each, surely) for inner in of_property(schema, name, surely))
            if surely and name not in schema.get("properties", ()):
                yield holds(schema.get("unevaluatedProperties", TRUE), each)

    yield all(holds(each, value, surely) for each in schema.get("allOf", ()))
    yield "anyOf" not in schema or any(holds(each, value, surely) for each in schema["anyOf"])
    if "oneOf" in schema:
        yield any(holds(each, value, surely) for each in schema["oneOf"])
        yield sum(holds(each, value, not surely) for each in schema["oneOf"]) <= 1
    yield "not" not in schema or not holds(schema["not"], value, not surely)
    yield "doubtful" not in schema or not surely or holds(schema["doubtful"], value)


def _array_checks(schema: Schema, items: list[Any], surely: bool) -> Iterator[bool]:
    yield all(holds(of_item(schema, index), each, surely) for index, each in enumerate(items))
    yield "uniqueItems" not in schema or len(set(map(identity, items))) == len(items)
    if "contains" in schema:
        yield sum(holds(schema["contains"], each, surely) for each in items) >= schema.get("minContains", 1)
        yield sum(holds(schema["contains"], each, not surely) for each in items) <= schema.get(
            "maxContains", len(items)
        )
    if surely and "unevaluatedItems" in schema:
        yield all(holds(schema["unevaluatedItems"], each) for each in items[len(schema.get("prefixItems", ())) :])
