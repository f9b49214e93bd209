"""Prepares a JSON schema for outlines-core, which turns it into a regex.

outlines-core reads one keyword of a schema and ignores the rest, so it is handed only forms that it gets right. Each
keyword is either enforced or refused by name. The result may allow fewer values than the schema does, never more.
"""

from __future__ import annotations

import itertools
import json
import math
import re
from typing import Any
from urllib.parse import unquote

import jsonschema
import referencing
from outlines_core.json_schema import build_regex_from_schema

from . import regex, scalars

Schema = dict[str, Any]
Validator = jsonschema.Draft202012Validator

KEYWORDS_OF_TYPE = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": scalars.BOUNDS,
}
SUPPORTED = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf"}.union(*KEYWORDS_OF_TYPE.values())
# These restrict nothing. The last three come from OpenAPI.
ANNOTATIONS = {
    *("$schema", "$comment", "$defs", "definitions", "title", "description", "default", "examples", "deprecated"),
    *("readOnly", "writeOnly", "discriminator", "example", "nullable"),
}
# How often a definition may stand inside itself. An automaton cannot count brackets without end.
RECURSION = 3


class Unsatisfiable(ValueError):
    """No value fits a part of the schema. The whole may still have values, if that part is optional."""


def to_regex(schema: Any) -> str:
    _check(schema)
    rewriter = _Rewriter(schema)
    try:
        plain = rewriter.rewrite(rewriter.root, ())
    except Unsatisfiable as error:
        raise ValueError(f"the json_schema matches nothing: {error}") from error
    built = build_regex_from_schema(json.dumps(plain))
    return re.sub(r'"\x00(\d+)"', lambda found: rewriter.regexes[int(found[1])], built)


def _check(schema: Any) -> None:
    try:
        Validator.check_schema(schema)
    except jsonschema.SchemaError as error:
        where = "/".join(map(str, error.absolute_path)) or "its top level"
        raise ValueError(f"the json_schema is invalid at {where}: {error.message:.200}") from error


def _unsupported(what: str) -> ValueError:
    return ValueError(f"the json_schema uses {what}, which is not supported")


class _Rewriter:
    """`refs` lists the references that were followed to reach a schema."""

    def __init__(self, root: Any) -> None:
        self.root = {key: value for key, value in root.items() if key != "$id"} if isinstance(root, dict) else root
        self.regexes: list[str] = []
        # With an empty registry, a reference to another document is never fetched.
        self.validator = Validator(self.root, registry=referencing.Registry(), format_checker=Validator.FORMAT_CHECKER)

    def rewrite(self, schema: Any, refs: tuple[str, ...]) -> Schema:
        schema, refs = self.flatten(schema, refs)
        if "enum" in schema:
            texts = (json.dumps(value, ensure_ascii=False) for value in self.listed_values(schema))
            return self.raw(regex.either(map(regex.literal, texts)), "no value of enum or const is allowed")
        if branches := _alternatives(schema):
            pairs = () if "anyOf" in schema else itertools.permutations(branches, 2)
            if not all(self.excludes(*pair, refs) for pair in pairs):
                raise _unsupported("oneOf with alternatives that may overlap (unlike anyOf, it forbids that)")
            return self.any_of(branches, refs)
        kinds = _written_types(schema)
        if not kinds:
            return {"anyOf": [{}]}  # without anyOf, outlines-core leaves out the brackets around its alternatives
        if len(kinds) > 1:
            return self.any_of([{**schema, "type": kind} for kind in kinds], refs)
        if kinds[0] == "object":
            return self.object(schema, refs)
        if kinds[0] == "array":
            return self.array(schema, refs)
        if kinds[0] == "string":
            return self.string(schema)
        if kinds[0] in ("integer", "number") and (bounds := [key for key in scalars.BOUNDS if key in schema]):
            reason = f"no {kinds[0]} of at most {scalars.DECIMALS} decimals fits {' and '.join(bounds)}"
            return self.raw(scalars.bounded_number(schema, kinds[0] == "integer"), reason)
        return {"type": kinds[0]}

    def flatten(self, schema: Any, refs: tuple[str, ...]) -> tuple[Schema, tuple[str, ...]]:
        """The same schema without annotations, $ref, allOf and const, and with `type` as a list."""
        if schema is False:
            raise Unsatisfiable("a value is required where the schema is false")
        flat = {} if schema is True else {key: value for key, value in schema.items() if _restricts(key, value)}
        if unknown := sorted(flat.keys() - SUPPORTED):
            raise _unsupported(f"the keyword {unknown[0]!r:.60}")
        if isinstance(flat.get("type"), str):
            flat["type"] = [flat["type"]]
        parts = [(part, refs) for part in flat.pop("allOf", [])]
        if "const" in flat:
            parts.append(({"enum": [flat.pop("const")]}, refs))
        if flat.get("format") in scalars.INTEGER_FORMATS:
            parts.append((scalars.INTEGER_FORMATS[flat.pop("format")], refs))
        if "$ref" in flat:
            ref = flat.pop("$ref")
            if refs.count(ref) >= RECURSION:
                raise Unsatisfiable(f"$ref {ref!r} must be nested more than {RECURSION} deep")
            parts.append((self.resolve(ref), (*refs, ref)))
        followed: set[str] = set()
        for part, its_refs in parts:
            other, its_refs = self.flatten(part, its_refs)
            flat = _both(flat, other)
            followed.update(its_refs[len(refs) :])
        return flat, (*refs, *followed)

    def resolve(self, ref: str) -> Any:
        if ref != "#" and not ref.startswith("#/"):
            raise _unsupported(f"the $ref {ref!r:.80}, not a path from '#'")
        target = self.root
        try:
            for name in unquote(ref).split("/")[1:]:
                target = target[int(name) if isinstance(target, list) else name.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise ValueError(f"the json_schema's $ref {ref!r:.80} leads nowhere") from None
        if not re.fullmatch(r"#(/(\$defs|definitions)/[^/]*)?", ref):  # those were checked with the root
            _check(target)
        return target

    def listed_values(self, schema: Schema) -> list[Any]:
        validator = self.validator.evolve(schema={key: value for key, value in schema.items() if key != "enum"})
        return [value for value in schema["enum"] if validator.is_valid(value)]

    def raw(self, pattern: str | None, reason: str) -> Schema:
        """A stand-in that `to_regex` replaces by this regex. No other part of the result holds a NUL."""
        if pattern is None:
            raise Unsatisfiable(reason)
        self.regexes.append(pattern)
        return {"type": "string", "pattern": f"\0{len(self.regexes) - 1}"}

    def optional(self, schema: Any, refs: tuple[str, ...]) -> Schema | None:
        try:
            return self.rewrite(schema, refs)
        except Unsatisfiable:
            return None

    def any_of(self, branches: list[Any], refs: tuple[str, ...]) -> Schema:
        possible = [plain for branch in branches if (plain := self.optional(branch, refs))]
        if not possible:
            raise Unsatisfiable("no alternative of anyOf, oneOf or type can be met")
        return {"anyOf": possible}

    def excludes(self, written: Any, other: Any, refs: tuple[str, ...]) -> bool:
        """True if no value that we write for the first schema can satisfy the second."""
        try:
            other, _ = self.flatten(other, ())
            written, refs = self.flatten(written, refs)
        except Unsatisfiable:
            return True
        for one, two in ((written, other), (other, written)):
            if "enum" in one:
                return not any(map(self.validator.evolve(schema=two).is_valid, self.listed_values(one)))
        if branches := _alternatives(written):
            return all(self.excludes(branch, other, refs) for branch in branches)
        kinds = _written_types(written)
        if kinds and "type" in other and not _common_types(kinds, other["type"]):
            return True
        if kinds != ["object"] or not written.get("properties"):
            return False
        ours, theirs, required = written["properties"], other.get("properties", {}), written.get("required", [])
        if set(other.get("required", [])) - {*ours, *required}:
            return True
        present = {*required, *other.get("required", [])} & ours.keys() & theirs.keys()
        return any(self.excludes(ours[name], theirs[name], refs) for name in present)

    def object(self, schema: Schema, refs: tuple[str, ...]) -> Schema:
        extra, required = schema.get("additionalProperties", True), schema.get("required", [])
        listed = schema.get("properties", {})
        listed = listed | {name: extra for name in required if name not in listed}
        if not listed and extra in (True, {}):
            return {"type": "object"}
        if not listed and (values := self.optional(extra, refs)):
            return {"type": "object", "additionalProperties": values}
        properties = {}
        for name, inner in listed.items():
            try:
                properties[_quoted(name)] = self.rewrite(inner, refs)
            except Unsatisfiable as error:
                if name in required:
                    raise Unsatisfiable(f"required property {name!r:.60}: {error}") from error
        return {"properties": properties, "required": list(map(_quoted, required))}

    def array(self, schema: Schema, refs: tuple[str, ...]) -> Schema:
        lengths, items = _lengths(schema, "minItems", "maxItems"), schema.get("items", True)
        least = lengths.get("minItems", 0)
        if "prefixItems" in schema:
            slots = schema["prefixItems"][: lengths.get("maxItems")]
            return {"prefixItems": [self.rewrite(slot, refs) for slot in slots + [items] * (least - len(slots))]}
        if items in (True, {}):
            return {"type": "array", **lengths}
        plain = self.rewrite(items, refs) if least else self.optional(items, refs)
        return {"type": "array", "items": plain, **lengths} if plain else {"type": "array", "maxItems": 0}

    def string(self, schema: Schema) -> Schema:
        lengths = _lengths(schema, "minLength", "maxLength")
        shapes = [key for key in ("pattern", "format") if key in schema]
        if not shapes:
            return {"type": "string", **lengths}
        if len(shapes) > 1:
            raise _unsupported("pattern together with format on one string")
        pattern = schema["pattern"] if "pattern" in schema else f"^{scalars.FORMATS[schema['format']]}$"
        inner = regex.json_string(pattern, lengths.get("minLength", 0), lengths.get("maxLength", math.inf))
        within = f" within {' and '.join(lengths)}" if lengths else ""
        reason = f"no match of the {shapes[0]} {schema[shapes[0]]!r:.80} was found{within}"
        return self.raw(None if inner is None else f'"{inner}"', reason)


def _restricts(keyword: str, value: Any) -> bool:
    if keyword == "format" and value in scalars.DESCRIPTIVE_FORMATS:
        return False
    if keyword == "format" and value not in scalars.FORMATS | scalars.INTEGER_FORMATS:
        raise _unsupported(f"the format {value!r:.60} (not one of {', '.join(scalars.FORMATS)})")
    return not (keyword in ANNOTATIONS or keyword.startswith("x-") or (keyword == "uniqueItems" and not value))


def _alternatives(schema: Schema) -> list[Schema]:
    """The branches of anyOf, or else of oneOf, each with the keywords that stand beside it."""
    keyword = "anyOf" if "anyOf" in schema else "oneOf"
    rest = {key: value for key, value in schema.items() if key != keyword}
    return [{"allOf": [rest, branch]} for branch in schema.get(keyword, [])]


def _written_types(schema: Schema) -> list[str]:
    """Without `type`, we write the types that the schema's keywords speak of."""
    return schema.get("type") or [kind for kind, keys in KEYWORDS_OF_TYPE.items() if schema.keys() & keys]


def _both(first: Schema, second: Schema) -> Schema:
    """One flat schema that asks for all that two do."""
    merged = first | second
    for key in first.keys() & second.keys() - {"properties"}:
        one, two = first[key], second[key]
        if key == "type":
            merged[key] = _common_types(one, two)
            if not merged[key]:
                raise Unsatisfiable(f"type must be both {one} and {two}")
        elif key == "required":
            merged[key] = list(dict.fromkeys(one + two))
        elif key == "enum":
            merged[key] = list(filter(Validator({"enum": two}).is_valid, one))
        elif key in ("items", "additionalProperties"):
            merged[key] = {"allOf": [one, two]}
        elif key.startswith(("min", "exclusiveMin")):
            merged[key] = max(one, two)
        elif key.startswith(("max", "exclusiveMax")):
            merged[key] = min(one, two)
        elif json.dumps(one) != json.dumps(two):
            raise _unsupported(f"{key} twice on one value (through allOf, anyOf or $ref)")
    if "properties" in merged:
        # A property that only one side lists is an additional property to the other.
        names = {**first.get("properties", {}), **second.get("properties", {})}
        merged["properties"] = {name: {"allOf": [_property(first, name), _property(second, name)]} for name in names}
    if "prefixItems" in merged and any("items" in side and "prefixItems" not in side for side in (first, second)):
        raise _unsupported("prefixItems and items from two schemas on one array")
    return merged


def _property(schema: Schema, name: str) -> Any:
    return schema.get("properties", {}).get(name, schema.get("additionalProperties", True))


def _common_types(one: list[str], two: list[str]) -> list[str]:
    one, two = ([*kinds, "integer"] if "number" in kinds else kinds for kinds in (one, two))
    common = [kind for kind in dict.fromkeys(one) if kind in two]
    return [kind for kind in common if kind != "integer" or "number" not in common]


def _lengths(schema: Schema, least: str, most: str) -> dict[str, int]:
    # outlines-core ignores a length that is written as 2.0, or that needs more than 64 bits.
    lengths = {key: min(int(schema[key]), 2**31) for key in (least, most) if key in schema}
    if lengths.get(least, 0) > lengths.get(most, 2**31):
        raise Unsatisfiable(f"{least} is above {most}")
    return lengths


def _quoted(name: str) -> str:
    """A property's name as it stands between its quotes. outlines-core would not escape it."""
    return json.dumps(name, ensure_ascii=False)[1:-1]
