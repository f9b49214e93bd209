"""Accuracy against tokens per forward pass."""

from __future__ import annotations

import io
import itertools
import textwrap

from ..utils.text import printable
from .report import Plot

MARKERS = "osD^vPX"


def draw(plot: Plot) -> bytes:
    """A PNG. pyplot is not used, so no window opens and no global setting changes."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    # Between two points of the front, the faster one's accuracy is what can be had.
    front_speed, front_accuracy = zip(*plot.front, strict=True)
    lines = axes.step(front_speed, front_accuracy, where="pre", color="0.55", linestyle="--", linewidth=1)
    axes.scatter(front_speed, front_accuracy, s=150, facecolors="none", edgecolors="0.55")
    for points, marker in zip(plot.curves.values(), itertools.cycle(MARKERS)):
        speed, accuracy, low, high = zip(*points, strict=True)
        lines += axes.plot(speed, accuracy, marker=marker, markersize=5, linewidth=1.2, zorder=3)
        axes.vlines(speed, low, high, color=lines[-1].get_color(), alpha=0.3)
    axes.set_xlabel("answer tokens per forward pass")
    axes.set_ylabel("accuracy, % (with 95% interval)")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    title = figure.suptitle(textwrap.fill(printable(plot.title), 90), fontsize=10)
    # A name is text: matplotlib would hide one that starts with _, and typeset what stands between two $.
    names = [f" {textwrap.fill(printable(name), 32)}" for name in ("Pareto front", *plot.curves)]
    legend = figure.legend(lines, names, loc="outside right center", frameon=False, fontsize=9)
    for text in (title, *legend.get_texts()):
        text.set_parse_math(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=120, metadata={"Software": None})
    return image.getvalue()
