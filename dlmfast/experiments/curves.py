"""Which rows of a report a plot joins by a line: those that differ in one swept parameter, and in nothing else."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from .methods import Method, grouped


class Curve(NamedTuple):
    name: str
    points: dict[Method, str]  # each with its value of the parameter; a lone point has ""


def curves(methods: Sequence[Method]) -> list[Curve]:
    by_policy = grouped(methods, lambda method: (method.policy_name, method.code, method.folder))
    return [curve for group in by_policy.values() for curve in _cover(group)]


def _cover(methods: list[Method]) -> list[Curve]:
    """Takes the longest lines first. So a full grid gives parallel lines, and not a mesh."""
    settings = {method: method.parameter_values | method.first.options for method in methods}
    keys = dict.fromkeys(key for each in settings.values() for key in each)
    values = {key: {method: settings[method].get(key, "default") for method in methods} for key in keys}
    numeric = {key for key in keys if all(re.fullmatch(r"[-+.\de]+|inf|default", v) for v in values[key].values())}
    parameters = {key for method in methods for key in method.parameter_values}
    swept = [key for key in keys if len(set(values[key].values())) > 1]

    lines = []
    # An option such as the cache mode has no order, so its values are different curves.
    for key in sorted((key for key in swept if key in numeric | parameters), key=lambda key: key not in numeric):
        others = [other for other in swept if other != key]
        fixed = {method: tuple(values[other][method] for other in others) for method in methods}
        for group in grouped(methods, fixed.__getitem__).values():
            if len(group) > 1:
                points = {method: values[key][method] for method in group}
                lines.append(Curve(f"{group[0].label_without(key)}, by {key}", points))

    left, chosen = set(methods), []
    while lines and left & (line := max(lines, key=lambda each: len(left & each.points.keys()))).points.keys():
        chosen.append(line)
        left -= line.points.keys()
    return chosen + [Curve(method.label, {method: ""}) for method in methods if method in left]
