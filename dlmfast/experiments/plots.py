"""Accuracy against speed."""

from __future__ import annotations

import io
import itertools
import textwrap
from typing import Any

from ..utils.text import printable
from . import labels
from .methods import grouped
from .report import SPEEDS, Plot

MARKERS = "osD^vPX"
# By format, the metadata to leave out, so that equal results give equal files.
FORMATS = {"png": {"Software": None}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
_STYLE: Any = {
    "text.parse_math": False,  # a name is text, even if it holds two dollar signs
    "pdf.fonttype": 42,  # TrueType, since many journals refuse Type 3 fonts
    "svg.hashsalt": "dlmfast",
}


def draw(plot: Plot) -> dict[str, bytes]:
    """The plot in each format. pyplot is not used, so no window opens."""
    import matplotlib

    images = {}
    with matplotlib.rc_context(_STYLE):
        figure = _figure(plot)
        for kind, metadata in FORMATS.items():
            figure.savefig(image := io.BytesIO(), format=kind, dpi=150, metadata=metadata)
            images[kind] = image.getvalue()
    return images


def _figure(plot: Plot) -> Any:
    from matplotlib.figure import Figure

    # The leading space keeps matplotlib from hiding a name that starts with an underscore.
    names = [f" {textwrap.fill(printable(name), 30)}" for name in ("Pareto front", *(c.name for c in plot.curves))]
    legend_height = sum(0.15 * name.count("\n") + 0.21 for name in names)
    figure = Figure(figsize=(8, max(4.4, legend_height + 1)), layout="constrained")
    axes = figure.subplots()
    # The front is drawn as steps, because between two of its points only the faster one's accuracy is on offer.
    front_speed, front_accuracy = zip(*plot.front, strict=True)
    lines = axes.step(front_speed, front_accuracy, where="pre", color="0.55", linestyle="--", linewidth=1)
    axes.scatter(front_speed, front_accuracy, s=110, facecolors="none", edgecolors="0.55")
    notes, points, bars = [], [], []
    for curve, marker in zip(plot.curves, itertools.cycle(MARKERS)):
        place = {method: method.point(plot.speed) for method in curve.points}
        speed, accuracy, low, high = zip(*sorted((*place[method], *method.interval) for method in place), strict=True)
        style: Any = {"marker": marker, "markersize": 5, "linewidth": 1.2, "linestyle": "-" if len(speed) > 1 else ""}
        lines += axes.plot(speed, accuracy, zorder=3, **style)
        color = lines[-1].get_color()
        bars += axes.vlines(speed, low, high, color=color, alpha=0.25, linewidth=1).get_segments()
        for point, together in grouped(place, place.__getitem__).items():
            points.append(point)
            if text := ", ".join(curve.points[method] for method in together):
                notes.append(labels.Label(textwrap.fill(printable(text), 24), point, color))

    axes.set(xlabel=SPEEDS[plot.speed].meaning, ylabel="accuracy, % (with 95% interval)")
    axes.margins(x=0.08, y=0.1)
    bottom, top = axes.get_ylim()
    axes.set_yticks([tick for tick in axes.get_yticks() if max(bottom, 0) <= tick <= min(top, 100)])
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(textwrap.fill(printable(plot.title), 90), fontsize=10)
    figure.legend(lines, names, loc="outside right center", frameon=False, fontsize=9)
    labels.place(axes, notes, points, [*bars, *(line.get_path().vertices for line in lines)])
    return figure
