"""Places the labels of a plot's points so that none touches another, or a marker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

# All in typographic points. The gap also allows for the formats measuring a text a little differently.
_MARKER_RADIUS, _GAP = 5, 1.5
_DISTANCES = (7, 14, 22, 31, 42, 56, 72, 90)  # from a point to the near edge of its label
_ANGLES = np.radians([45, 90, 135, -45, -90, -135, 0, 180, 22, 68, 112, 158, -22, -68, -112, -158])
# A label would rather lie this much farther out than on a line.
_CROSSING_COST = 12


class Label(NamedTuple):
    text: str
    point: tuple[float, float]
    color: Any


def place(axes: Any, labels: Sequence[Label], points: Sequence[tuple[float, float]], lines: Sequence[Any]) -> None:
    """A label that might be read as another point's gets a thin line to its own. One with no room is left out."""
    figure = axes.figure
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # the axes must not move after this
    scale = 72 / figure.dpi

    def on_page(data: Any) -> np.ndarray:
        return np.asarray(axes.transData.transform(data) * scale)

    # A box is its centre, and half its width and height.
    markers = on_page(points)
    taken = np.array([(*centre, _MARKER_RADIUS, _MARKER_RADIUS) for centre in markers])
    paths = map(on_page, lines)
    strokes = np.concatenate([np.linspace(path[:-1], path[1:], 60).reshape(-1, 2) for path in paths])
    low, high = axes.bbox.get_points() * scale
    directions = np.tile(np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1), (len(_DISTANCES), 1))
    distances = np.repeat(_DISTANCES, len(_ANGLES))

    for text, point, color in labels:
        style = {"fontsize": 8, "color": color, "ha": "center", "va": "center", "zorder": 4}
        note = axes.annotate(text, point, (0, 0), textcoords="offset points", **style)
        half, origin = note.get_window_extent().size * scale / 2 + _GAP / 2, on_page(point)
        edges = origin + directions * distances[:, None]
        centres = edges + half * directions / np.abs(directions).max(1, keepdims=True)
        free = ((centres - half >= low) & (centres + half <= high)).all(1)
        free &= ~(np.abs(centres[:, None] - taken[:, :2]) < half + taken[:, 2:]).all(2).any(1)
        crossed = (np.abs(centres[:, None] - strokes) < half).all(2).any(1)
        # In a crowd a label lies farther out, where there is room for the thin line.
        crowded = (np.linalg.norm(edges[:, None] - markers, axis=2) < 1.5 * _DISTANCES[0]).sum(1) > 1
        free &= ~crowded | (distances > _DISTANCES[0])
        best = np.where(free, distances + _CROSSING_COST * crossed, np.inf).argmin()
        if not free[best]:
            note.remove()
            continue
        note.set_position(centres[best] - origin)
        taken = np.vstack([taken, [*centres[best], *half]])
        if distances[best] > _DISTANCES[0]:
            leader = {"arrowstyle": "-", "color": color, "linewidth": 0.5, "shrinkA": 0, "shrinkB": 3}
            axes.annotate("", point, edges[best] - origin, textcoords="offset points", arrowprops=leader)
            strokes = np.vstack([strokes, np.linspace(origin, edges[best], 20)])
