"""Reads a JSON schema of any draft into one form, and checks the keywords that restrict a value.

That form is draft 2020-12 with fewer keywords. `type` is a list. `$ref`, `const`, `if` and the dependencies are spelled
with `allOf`, `anyOf`, `not` and `enum`, and a reference is the very object that it names, so there may be cycles.
`doubtful` holds a schema that only some validators enforce. Answers meet it, but nothing rests on failing it.
"""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from .formats import FORMATS, INTEGER_FORMATS

TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


class Schema(dict[str, Any]):
    """It equals only itself, so that it can be a key in spite of cycles."""

    __hash__, __eq__, __ne__, __repr__ = object.__hash__, object.__eq__, object.__ne__, object.__repr__  # type: ignore[assignment]

    @functools.cached_property
    def negated(self) -> Schema:
        return Schema({"not": self})


TRUE, FALSE, ENDLESS = Schema(), Schema(type=[]), Schema(type=[])


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


COUNTS = tuple(end + what for what in ("Length", "Items", "Properties", "Contains") for end in ("min", "max"))
ONE_SCHEMA = ("additionalProperties", "propertyNames", "unevaluatedProperties", "contains", "unevaluatedItems")
SCHEMAS_BY_NAME = ("properties", "patternProperties")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# Every keyword that restricts a value: what it must hold, and the test of that.
_FORMS: dict[tuple[str, ...], tuple[str, Callable[[Any], bool]]] = {
    COUNTS: ("a whole number, 0 or more", lambda value: _is_number(value) and value >= 0 and value == int(value)),
    ("minimum", "maximum"): ("a number", _is_number),
    ("exclusiveMinimum", "exclusiveMaximum"): ("a number", lambda value: isinstance(value, int | float)),
    ("multipleOf",): ("a number above 0", lambda value: _is_number(value) and value > 0),
    ("pattern", "format", "$ref"): ("a string", lambda value: isinstance(value, str)),
    ("uniqueItems",): ("true or false", lambda value: isinstance(value, bool)),
    ("required",): ("a list of names", _are_names),
    ("enum", "allOf", "anyOf", "oneOf", "prefixItems"): ("a list", lambda value: isinstance(value, list)),
    (*SCHEMAS_BY_NAME, *DEPENDENCIES): ("an object", lambda value: isinstance(value, dict)),
    (*ONE_SCHEMA, "additionalItems", "not", "if", "then", "else"): ("a schema", _is_schema),
    ("items",): ("a schema", lambda value: _is_schema(value) or isinstance(value, list)),
    ("const",): ("any value", lambda value: True),
    ("type",): (
        f"one or more of {', '.join(TYPES)}",
        lambda value: value in TYPES or (_are_names(value) and set(value) <= set(TYPES)),
    ),
}
KEYWORDS = {keyword: form for keywords, form in _FORMS.items() for keyword in keywords}
# The draft that brought a keyword. In an older one it is doubtful.
_SINCE = {
    **dict.fromkeys(["const", "contains", "propertyNames"], 6),
    **dict.fromkeys(["if", "then", "else"], 7),
    **dict.fromkeys(["dependentRequired", "dependentSchemas"], 2019),
    "prefixItems": 2020,
}
_LATEST = 2020


def read(root: Any) -> tuple[Schema, list[str]]:
    """The schema, and warnings of likely misspellings."""
    reader = _Reader(root)
    schema = reader.child(root, "")
    while reader.unread:
        reader.fill(next(iter(reader.unread)))
    return schema, list(reader.warnings.values())


def unsupported(what: str) -> ValueError:
    return ValueError(f"the json_schema uses {what}, which is not supported")


def _invalid(where: str, value: Any, expected: str) -> ValueError:
    return ValueError(f"the json_schema is invalid at {where.lstrip('/'):.200}: {value!r:.80} is not {expected}")


class _Reader:
    """`where` is the path to a schema, for messages."""

    def __init__(self, root: Any) -> None:
        named = re.search(
            r"json-schema\.org/draft[-/]0?(\d+)", str(root.get("$schema")) if isinstance(root, dict) else ""
        )
        self.root, self.draft = root, int(named[1]) if named else _LATEST
        self.schemas: dict[int, Schema] = {}
        self.unread: dict[Schema, tuple[dict[str, Any], str]] = {}
        self.reading: set[Schema] = set()
        self.warnings: dict[str, str] = {}
        self.bases: dict[int, str] = {}
        self.by_address: dict[str, Any] = {"": root}
        self.index(root, "")

    def index(self, raw: Any, base: str) -> None:
        """Notes each schema's base address, and the schemas that have an address or an anchor."""
        if isinstance(raw, list):
            for each in raw:
                self.index(each, base)
        if not isinstance(raw, dict):
            return
        own = raw.get("id" if self.draft <= 4 else "$id")
        if isinstance(own, str) and (self.draft > 7 or "$ref" not in raw or raw is self.root):
            base, anchor = _join(base, own)
            self.by_address.setdefault(base, raw)
            self.by_address.setdefault(f"{base}#{anchor}", raw)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in raw:
                self.by_address.setdefault(f"{base}#{raw[keyword]}", raw)
        self.bases[id(raw)] = base
        for keyword, value in raw.items():
            if keyword in (*SCHEMAS_BY_NAME, *DEPENDENCIES, "$defs", "definitions") and isinstance(value, dict):
                self.index(list(value.values()), base)
            elif keyword not in ("enum", "const", "default", "examples"):
                self.index(value, base)

    def resolve(self, raw: dict[str, Any]) -> Any:
        ref = raw["$ref"]
        address, fragment = _join(self.bases.get(id(raw), ""), ref)
        if address not in self.by_address:
            raise unsupported(f"the $ref {ref!r:.80} to another document")
        if fragment[:1] not in ("", "/") and f"{address}#{fragment}" in self.by_address:
            return self.by_address[f"{address}#{fragment}"]
        # Many schemas give their parts an id, and still mean a path from the top.
        for target in (self.by_address[address], self.root) if fragment[:1] in ("", "/") else ():
            try:
                for name in unquote(fragment).split("/")[1:]:
                    target = target[
                        int(name) if isinstance(target, list) else name.replace("~1", "/").replace("~0", "~")
                    ]
            except (LookupError, TypeError, ValueError):
                continue
            return target
        raise ValueError(f"the json_schema's $ref {ref!r:.80} leads nowhere")

    def child(self, raw: Any, where: str) -> Schema:
        """The schema of a part of the value. It is filled in later."""
        if not _is_schema(raw):
            raise _invalid(where, raw, "a schema")
        if isinstance(raw, bool):
            return TRUE if raw else FALSE
        if id(raw) not in self.schemas:
            self.schemas[id(raw)] = schema = Schema()
            self.unread[schema] = raw, where
        return self.schemas[id(raw)]

    def in_place(self, raw: Any, where: str) -> Schema:
        """A schema of the same value. One that leads back to itself would keep a validator busy for ever."""
        schema = self.child(raw, where)
        if schema in self.reading:
            return Schema(doubtful=ENDLESS)
        if schema in self.unread:
            self.fill(schema)
        return schema

    def fill(self, schema: Schema) -> None:
        raw, where = self.unread.pop(schema)
        self.reading.add(schema)
        given = self.checked({"$ref": raw["$ref"]} if "$ref" in raw and self.draft <= 7 else raw, where)
        foreign = [keyword for keyword in given if self.draft < _SINCE.get(keyword, 0)]
        foreign += ["dependencies"] if "dependencies" in given and self.draft > 7 else []
        foreign += [each for each in ("minContains", "maxContains") if each in given and "contains" in foreign]
        if self.draft < 2019 and "contains" in given and "contains" not in foreign:
            given = {keyword: value for keyword, value in given.items() if not keyword.endswith("Contains")}
        doubtful = self.translate({keyword: given.pop(keyword) for keyword in foreign}, where)
        if (name := given.pop("format", None)) in FORMATS:
            doubtful["format"] = name
        doubtful.update(INTEGER_FORMATS.get(name, {}))
        schema.update(self.translate(given, where))
        if "$ref" in given:
            schema.setdefault("allOf", []).append(self.in_place(self.resolve(raw), given["$ref"].lstrip("#")))
        if doubtful:
            schema["doubtful"] = doubtful
        self.reading.remove(schema)

    def checked(self, raw: dict[str, Any], where: str) -> dict[str, Any]:
        """The keywords that restrict a value."""
        for keyword, value in raw.items():
            of_draft_3 = keyword in ("extends", "disallow", "divisibleBy") or (keyword, value) in (
                ("required", True),
                ("type", "any"),
            )
            if keyword in ("$dynamicRef", "$recursiveRef") or (self.draft <= 3 and of_draft_3):
                raise unsupported(f"the keyword {keyword!r}" + " of draft 3" * of_draft_3)
            if keyword not in KEYWORDS:
                self.suspect("keyword", keyword, tuple(KEYWORDS))
            elif not KEYWORDS[keyword][1](value):
                raise _invalid(f"{where}/{keyword}", value, KEYWORDS[keyword][0])
            elif keyword == "format" and value not in FORMATS:
                self.suspect("format", value, tuple(FORMATS))
        return {keyword: value for keyword, value in raw.items() if keyword in KEYWORDS}

    def suspect(self, what: str, name: str, known: tuple[str, ...]) -> None:
        if len(self.warnings) < 10 and (meant := _likely_meant(name, known)):
            self.warnings[name] = (
                f"the json_schema's {what} {name!r} is unknown and has no effect; did you mean {meant!r}?"
            )

    def translate(self, given: dict[str, Any], where: str) -> Schema:
        plain = ("enum", "required", "pattern", "minimum", "maximum", "multipleOf")
        schema = Schema({keyword: given[keyword] for keyword in plain if keyword in given})
        schema.update({keyword: int(given[keyword]) for keyword in COUNTS if keyword in given})
        if "type" in given:
            schema["type"] = [given["type"]] if isinstance(given["type"], str) else given["type"]
        if given.get("uniqueItems"):
            schema["uniqueItems"] = True
        for inclusive, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if given.get(exclusive) is True and inclusive in schema:  # draft 4's way
                schema[exclusive] = schema.pop(inclusive)
            elif _is_number(given.get(exclusive)):
                schema[exclusive] = given[exclusive]

        older_tuple = isinstance(given.get("items"), list)
        first, rest = ("items", "additionalItems") if older_tuple else ("prefixItems", "items")
        if first in given:
            schema["prefixItems"] = [self.child(each, f"{where}/{first}/{i}") for i, each in enumerate(given[first])]
        if older_tuple and "unevaluatedItems" not in given:
            schema["items"] = TRUE  # the form is often used by mistake, for a list of any length
        for keyword, source in ({"items": rest} | {keyword: keyword for keyword in ONE_SCHEMA}).items():
            if source in given:
                schema[keyword] = self.child(given[source], f"{where}/{source}")
        for keyword in SCHEMAS_BY_NAME:
            if given.get(keyword):
                schema[keyword] = {
                    name: self.child(each, f"{where}/{keyword}/{name}") for name, each in given[keyword].items()
                }

        for keyword in ("allOf", "anyOf", "oneOf"):
            if keyword in given:
                schema[keyword] = [
                    self.in_place(each, f"{where}/{keyword}/{i}") for i, each in enumerate(given[keyword])
                ]
        if "not" in given:
            schema["not"] = self.in_place(given["not"], f"{where}/not")
        if spelled := list(self.spell_out(given, where)):
            schema["allOf"] = schema.get("allOf", []) + spelled
        return schema

    def spell_out(self, given: dict[str, Any], where: str) -> Iterator[Schema]:
        if "const" in given:
            yield Schema(enum=[given["const"]])
        if "if" in given and given.keys() & {"then", "else"}:
            test, then, otherwise = (
                self.in_place(given.get(key, True), f"{where}/{key}") for key in ("if", "then", "else")
            )
            yield Schema(anyOf=[Schema(allOf=[test, then]), Schema(allOf=[test.negated, otherwise])])
        for keyword in DEPENDENCIES:
            for name, needs in given.get(keyword, {}).items():
                needed = (
                    Schema(required=needs) if _are_names(needs) else self.in_place(needs, f"{where}/{keyword}/{name}")
                )
                yield Schema({"type": ["object"], "required": [name], "not": needed}).negated


def _join(base: str, reference: str) -> tuple[str, str]:
    """The address and the fragment that a reference names."""
    if reference.startswith("#"):  # urljoin would drop a base such as urn:a
        return base, reference[1:]
    try:
        return urldefrag(urljoin(base, reference))
    except ValueError:
        return reference, ""


@functools.lru_cache(1024)
def _likely_meant(name: str, known: tuple[str, ...]) -> str | None:
    """A name that starts with "_" or "x-" was put out of use on purpose."""
    if name.startswith(("_", "x-")) or len(name) > 40 or name == "ref":
        return "$ref" if name == "ref" else None
    by_letters = {each.lower().replace("-", ""): each for each in known}
    close = difflib.get_close_matches(re.sub("[-_ ]", "", name.lower()), by_letters, 1, 0.85)
    return by_letters[close[0]] if close else None
