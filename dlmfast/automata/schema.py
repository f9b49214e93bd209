"""The automaton of a JSON schema. It may allow fewer values than the schema does, never more."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from . import arrays, dfa, json_text, objects, scalars
from .depth import Depth
from .dfa import Dfa
from .drafts import ENDLESS, FALSE, Schema
from .json_text import Layout
from .logic import Case, Goal, NoValue, essence, violations
from .validity import SIZES, holds

Outcome = Dfa | Layout | NoValue

# The ways to avoid `not`, the other options of `oneOf` and the dependencies multiply. So many are written.
MOST_CASES = 64
NO_TYPE = {FALSE: "a value is required where the schema is false", ENDLESS: "a $ref leads only to itself"}


class Writer:
    def __init__(self, depth: Depth) -> None:
        self.depth = depth
        self.cuts = 0  # how often a definition was cut off inside itself
        self.pruned = False  # whether an array or object was left out for its nesting
        self.path: list[Goal] = []
        self.known: dict[Any, Dfa | NoValue] = {}

    def whole(self, schema: Schema) -> Dfa:
        try:
            return self.value([schema])
        except NoValue as error:
            if error.certain:
                raise ValueError(f"the json_schema matches nothing: {error}") from None
            raise ValueError(
                f"the json_schema is not supported, since none of its values can be written: {error}"
            ) from None

    def value(self, schemas: Iterable[Schema], nested: bool = False) -> Dfa:
        """`nested` says that the array or object round the value is the first of its levels."""
        goal = essence(schemas)
        if not goal:
            return json_text.any_value(self.depth.free - nested)
        if self.path.count(goal) >= self.depth.recursion:
            self.cuts += 1
            raise NoValue(f"a $ref must be nested more than {self.depth.recursion} deep", certain=False)
        # What was cut off holds only at the same depth in each definition.
        here = goal, frozenset((each, self.path.count(each)) for each in self.path)
        if goal not in self.known and here not in self.known:
            cuts = self.cuts
            self.path.append(goal)
            result: Dfa | NoValue
            try:
                result = self.either(self.options(goal, Case().plus(*goal)))
            except NoValue as error:
                result = error
            self.path.pop()
            self.known[goal if self.cuts == cuts else here] = result
        self.cuts += goal not in self.known
        result = self.known[goal if goal in self.known else here]
        if isinstance(result, NoValue):
            raise result
        return result

    def optional(self, schemas: Iterable[Schema], nested: bool = False) -> Dfa | None:
        try:
            return self.value(schemas, nested)
        except NoValue:
            return None

    def either(self, outcomes: Iterable[Outcome]) -> Dfa:
        options, layouts, failures, size = [], [], [], 0
        for outcome in outcomes:
            if isinstance(outcome, NoValue):
                failures.append(outcome)
            elif isinstance(outcome, Layout):
                layouts.append(outcome)
            elif outcome not in options:
                options.append(outcome)
                if (size := size + len(outcome)) > dfa.SLACK * self.depth.states:
                    raise dfa.TooLarge.states()
        if layouts:
            layout = layouts[0] if len(layouts) == 1 else json_text.united(layouts)
            options.append(json_text.bracketed("{}", layout, self.depth.states))
        if not options:
            raise min(failures, key=lambda each: each.certain, default=NoValue("anyOf or oneOf has no option"))
        whole = dfa.union(options, self.depth.states)
        if len(options) > 1 or len(layouts) > 1:
            whole = dfa.minimise(whole)
        if len(whole) > self.depth.states:
            raise dfa.TooLarge.states()
        return whole

    def options(self, goal: Goal, case: Case, kind: str | None = None) -> Iterator[Outcome]:
        """An automaton for each way through the case's choices, kinds and exclusions, or why it has none."""
        if lists := case.each("enum"):
            yield self.listed(goal, min(lists, key=len), "no value of enum or const is allowed")
        elif not case.kinds() or (kind and kind not in case.kinds()):
            yield NoValue(next((why for part, why in NO_TYPE.items() if part in case.parts), "no type fits"))
        elif kind in ("boolean", "null"):
            yield self.listed(goal, [None] if kind == "null" else [True, False], f"no {kind} is allowed")
        elif case.choices and (clash := _clash(case)):
            yield clash
        elif case.choices:
            rest = dataclasses.replace(case, choices=case.choices[1:])
            for option in case.choices[0]:
                yield from self.options(goal, rest.plus(option), kind)
        elif kind is None:
            meant = case.meant_kinds()
            outcomes = [outcome for each in meant for outcome in self.options_of_kind(goal, case, each)]
            if all(isinstance(outcome, NoValue) for outcome in outcomes):
                others = [each for each in case.kinds() if each not in meant]
                outcomes += [outcome for each in others for outcome in self.options_of_kind(goal, case, each)]
            yield from outcomes
        elif case.excluded:
            rest = dataclasses.replace(case, excluded=case.excluded[1:])
            ways = [] if case.excluded[0] in case.parts else violations(case.excluded[0], kind, case)
            yield NoValue(
                "no value was found that not, if, a dependency or oneOf's other options leave", not case.excluded[0]
            )
            for way in [] if len(ways) > 1 and _clash(case) else ways:
                if self.is_possible(way, case):
                    yield from self.options(goal, rest.plus(way), kind)
        else:
            try:
                yield self.of_kind(case, kind)
            except NoValue as error:
                yield error

    def options_of_kind(self, goal: Goal, case: Case, kind: str) -> Iterator[Outcome]:
        if kind == "object" and case.excluded:
            case = dataclasses.replace(case, excluded=tuple(each for each in case.excluded if not case.rules_out(each)))
        found = 0
        for outcome in self.options(goal, case, kind):
            yield outcome
            if (found := found + (not isinstance(outcome, NoValue))) == MOST_CASES:
                return

    def is_possible(self, way: Schema, case: Case) -> bool:
        """Rules out early a violation that asks for a property which can have no value."""
        names = way.get("properties", {}).keys() & way.get("required", ()) if case.kinds() == ["object"] else ()
        return all(self.optional([*case.of_property(name), way["properties"][name]]) for name in names)

    def listed(self, goal: Goal, values: list[Any], reason: str) -> Dfa | NoValue:
        if valid := [value for value in values if all(holds(schema, value) for schema in goal)]:
            return json_text.values(valid)
        return NoValue(reason, not any(all(holds(schema, value, False) for schema in goal) for value in values))

    def of_kind(self, case: Case, kind: str) -> Dfa | Layout:
        if kind in ("object", "array") and len(self.path) > self.depth.nesting:
            self.cuts, self.pruned = self.cuts + 1, True
            raise NoValue(f"it is too large to be nested more than {self.depth.nesting} deep", certain=False)
        if kind in SIZES:
            least, most = case.sizes(kind)
            if most is not None and least > most:
                raise NoValue(f"min{SIZES[kind]} is above max{SIZES[kind]}")
        if kind in ("object", "array"):
            return objects.write(self, case) if kind == "object" else arrays.write(self, case)
        return scalars.string(case) if kind == "string" else scalars.number(case)


def _clash(case: Case) -> NoValue | None:
    """Finds early that a required property has no value. Else a list of `if` would take a case for each subset."""
    for name in case.required() if case.kinds() == ["object"] else ():
        inner = Case().plus(*case.of_property(name))
        if not inner.kinds() or inner.listed() == []:
            return NoValue(f"required property {name!r:.60} can have no value", certain=False)
    return None
