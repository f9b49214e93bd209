"""Takes `allOf`, `anyOf`, `oneOf` and `not` apart, into cases in which a value simply meets several schemas at once."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from .drafts import FALSE, TRUE, Schema
from .validity import COMPARISONS, KINDS, SIZES, holds, identity, of_item, of_property

Goal = tuple[Schema, ...]  # a value must meet them all

KEYWORDS_OF_KIND = {
    "object": {"properties", "patternProperties", "additionalProperties", "required", "propertyNames"}
    | {"minProperties", "maxProperties", "unevaluatedProperties"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains", "unevaluatedItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {*COMPARISONS, "multipleOf"},
    "boolean": set(),
    "null": set(),
}
OPPOSITES = {
    **{"minimum": "exclusiveMaximum", "exclusiveMaximum": "minimum"},
    **{"maximum": "exclusiveMinimum", "exclusiveMinimum": "maximum"},
}


class NoValue(Exception):
    """For a part of the schema. The whole may still have values, if that part is optional."""

    def __init__(self, reason: str, certain: bool = True) -> None:
        """Unless it is `certain`, there may be values that are only not written."""
        super().__init__(reason)
        self.certain = certain


class Violation(Schema):
    """A way to fail another schema. It may also have `notEnum`, `notPattern`, `notMultipleOf` and `notWhole`."""


@dataclasses.dataclass(frozen=True)
class Case:
    """A value meets the `parts`' own keywords, one option of each of the `choices`, and none of the `excluded`."""

    parts: tuple[Schema, ...] = ()
    choices: tuple[list[Schema], ...] = ()
    excluded: tuple[Schema, ...] = ()

    def plus(self, *schemas: Schema) -> Case:
        parts, choices, excluded = dict.fromkeys(self.parts), list(self.choices), list(self.excluded)
        pending = list(reversed(schemas))
        while pending:
            schema = pending.pop()
            if schema in parts or not schema:
                continue
            parts[schema] = None
            pending += reversed([*schema.get("allOf", ()), schema.get("doubtful", TRUE)])
            if "anyOf" in schema:
                choices.append(schema["anyOf"])
            if "oneOf" in schema:
                choices.append(_exclusive(schema["oneOf"]))
            if "not" in schema:
                excluded.append(schema["not"])
        return Case(tuple(parts), tuple(choices), tuple(excluded))

    def each(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def kinds(self) -> list[str]:
        """The kinds of value that `type` allows. An integer is a number."""
        allowed = [{"number" if name == "integer" else name for name in names} for names in self.each("type")]
        return [kind for kind in KEYWORDS_OF_KIND if all(kind in names for names in allowed)]

    def meant_kinds(self) -> list[str]:
        """Without `type`, the kinds that the other keywords speak of."""
        spoken = [kind for kind in self.kinds() if any(KEYWORDS_OF_KIND[kind] & part.keys() for part in self.parts)]
        return self.kinds() if self.each("type") or not spoken else spoken

    def sizes(self, kind: str) -> tuple[int, int | None]:
        return max(self.each(f"min{SIZES[kind]}"), default=0), min(self.each(f"max{SIZES[kind]}"), default=None)

    def listed(self) -> list[Any] | None:
        """The values that `enum` allows, if it is there."""
        if not (lists := self.each("enum")):
            return None
        distinct = {identity(value): value for value in min(lists, key=len)}.values()
        return [value for value in distinct if all(holds(part, value) for part in self.parts)]

    @functools.cached_property
    def tags(self) -> dict[str, list[Any]]:
        """The required properties whose values are listed."""
        listed = {name: Case().plus(*self.of_property(name)).listed() for name in self.required()}
        return {name: values for name, values in listed.items() if values is not None}

    def rules_out(self, schema: Schema) -> bool:
        """Whether a tag already keeps every object of this case from meeting the schema, as in most uses of oneOf."""
        return any(map(self.rules_out, schema.get("allOf", ()))) or any(
            not any(holds(schema["properties"][name], value, surely=False) for value in self.tags[name])
            for name in self.tags.keys() & schema.get("properties", ())
        )

    def required(self) -> dict[str, None]:
        return dict.fromkeys(itertools.chain(*self.each("required")))

    def names(self) -> dict[str, None]:
        """The properties that are named, in the order in which they are written."""
        return dict.fromkeys(itertools.chain(*self.each("properties"), self.required()))

    def takes_other_names(self) -> bool:
        """Where `properties` lists names, others are written only if the schema says what they hold."""
        lists_names = any("properties" in part and not isinstance(part, Violation) for part in self.parts)
        return not lists_names or bool(self.each("additionalProperties") or self.each("unevaluatedProperties"))

    def of_property(self, name: str) -> list[Schema]:
        schemas = [inner for part in self._on_properties for inner in of_property(part, name)]
        for rest, evaluating in self.unevaluated("unevaluatedProperties"):
            if not any(of_property(part, name, surely=False) for part in evaluating):
                schemas.append(rest)
        return schemas

    @functools.cached_property
    def _on_properties(self) -> list[Schema]:
        return [part for part in self.parts if not KEYWORDS_OF_KIND["object"].isdisjoint(part)]

    def of_item(self, index: int) -> list[Schema]:
        schemas = [of_item(part, index) for part in self.parts]
        for rest, evaluating in self.unevaluated("unevaluatedItems"):
            if not any("items" in part or index < len(part.get("prefixItems", ())) for part in evaluating):
                schemas.append(rest)
        return schemas

    def unevaluated(self, keyword: str) -> Iterator[tuple[Schema, list[Schema]]]:
        """Each schema under this keyword, and the parts that it is blind to: its owner, and those inside the owner."""
        for owner in self._on_properties if keyword == "unevaluatedProperties" else self.parts:
            if keyword in owner:
                inside = [owner]
                for part in inside:  # the list grows as parts are found
                    inner = itertools.chain(*(part.get(each, ()) for each in ("allOf", "anyOf", "oneOf")))
                    inside += [each for each in inner if each in self.parts and each not in inside]
                yield owner[keyword], inside


def _exclusive(options: list[Schema]) -> list[Schema]:
    negations = [option.negated for option in options]
    return [Schema(allOf=[option, *negations[:i], *negations[i + 1 :]]) for i, option in enumerate(options)]


def violations(schema: Schema, kind: str, case: Case) -> list[Schema]:
    """Ways for a value of this kind to fail the schema. Each is enough; together they may miss some values that fail.

    A way that the case already ensures is returned alone, since the others could add nothing to it.
    """
    ways = []
    for way, ensured in _violations(schema, kind, case):
        if ensured:
            return [way]
        ways.append(way)
    if kind != "object" or case.takes_other_names():
        return ways
    # A property that the schema does not name is written only as a last resort.
    names = case.names().keys()
    named = [way for way in ways if not isinstance(way, Violation) or names >= set(way.get("required", ()))]
    return named or ways


def _violations(schema: Schema, kind: str, case: Case) -> Iterator[tuple[Schema, bool]]:
    if "type" in schema and kind not in schema["type"]:
        yield (Violation(notWhole=True), False) if kind == "number" and "integer" in schema["type"] else (TRUE, True)
    if "enum" in schema:
        values = [value for value in schema["enum"] if KINDS[type(value)] == kind]
        if kind in ("array", "object"):
            yield Schema(allOf=[_only(value).negated for value in values]), not values
        else:
            yield Violation(notEnum=values), not values
    if kind in SIZES:
        (least, most), low, high = case.sizes(kind), f"min{SIZES[kind]}", f"max{SIZES[kind]}"
        if schema.get(low, 0) > least:
            yield Violation({high: schema[low] - 1}), most is not None and most < schema[low]
        if high in schema and (most is None or most > schema[high]):
            yield Violation({low: schema[high] + 1}), least > schema[high]
    if kind == "number":
        yield from ((Violation({other: schema[one]}), False) for one, other in OPPOSITES.items() if one in schema)
        if "multipleOf" in schema:
            yield Violation(notMultipleOf=schema["multipleOf"]), False
    if kind == "string" and "pattern" in schema:
        yield Violation(notPattern=schema["pattern"]), False
    if kind == "array":
        yield from _array_violations(schema)
    if kind == "object":
        yield from _object_violations(schema, case)

    for inner in schema.get("allOf", ()):
        yield from _violations(inner, kind, case)
    for keyword in ("anyOf", "oneOf"):
        if keyword in schema:
            yield Schema(allOf=[option.negated for option in schema[keyword]]), False
    if len(schema.get("oneOf", ())) <= 4:
        yield from ((Schema(allOf=list(pair)), False) for pair in itertools.combinations(schema.get("oneOf", ()), 2))
    if "not" in schema:
        yield schema["not"], False


def _array_violations(schema: Schema) -> Iterator[tuple[Schema, bool]]:
    first = schema.get("prefixItems", [])
    for index, inner in enumerate([*first, schema.get("items", TRUE)] if first else []):
        if inner:
            yield Violation(prefixItems=[TRUE] * index + [inner.negated], minItems=index + 1), False
    if schema.get("items") and not first:
        yield Violation(contains=schema["items"].negated), False
    if "contains" in schema and schema.get("minContains", 1):
        yield Violation(items=schema["contains"].negated), False


def _object_violations(schema: Schema, case: Case) -> Iterator[tuple[Schema, bool]]:
    names, required = case.names(), case.required()
    closed = not case.takes_other_names() and not case.each("patternProperties")
    for name in schema.get("required", ()):
        if name not in required:
            yield Violation(properties={name: FALSE}), (closed and name not in names) or FALSE in case.of_property(name)
    for name in names | schema.get("properties", {}):
        if not holds(schema.get("propertyNames", TRUE), name, surely=False):
            yield Violation(required=[name]), name in required
        for inner in of_property(schema, name, surely=False):
            ours = Case().plus(*case.of_property(name))
            if inner and inner not in ours.parts:
                yield (
                    Violation(required=[name], properties={name: inner.negated}),
                    name in required and _apart(ours, inner),
                )


def _apart(case: Case, schema: Schema) -> bool:
    """Whether it is plain that no value of the case meets the schema."""
    if (values := case.listed()) is not None:
        return not any(holds(schema, value, surely=False) for value in values)
    return not set(case.meant_kinds()) & set(Case().plus(schema).kinds())


def _only(value: Any) -> Schema:
    if isinstance(value, list):
        return Schema(type=["array"], prefixItems=list(map(_only, value)), minItems=len(value), maxItems=len(value))
    if isinstance(value, dict):
        properties = {name: _only(each) for name, each in value.items()}
        return Schema(type=["object"], properties=properties, required=list(value), maxProperties=len(value))
    return Schema(enum=[value])


def essence(schemas: Iterable[Schema]) -> Goal:
    """The same demands, without the schemas that only pass on to others. So two references to one schema are equal."""
    found: dict[Schema, None] = {}
    for schema in schemas:
        found |= dict.fromkeys(essence(schema.get("allOf", ())) if schema.keys() <= {"allOf"} else [schema])
    return tuple(found)
