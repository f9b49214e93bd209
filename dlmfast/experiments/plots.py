"""Accuracy against answer tokens per forward pass."""

from __future__ import annotations

import io
import itertools
import textwrap
from typing import Any

from ..sampling import policies
from ..utils.text import printable
from .report import Plot

MARKERS = "osD^vPX"
MOST_LABELS = 30  # on the points of one plot; more would hide the curves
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
            figure.savefig(image := io.BytesIO(), format=kind, dpi=120, metadata=metadata)
            images[kind] = image.getvalue()
    return images


def _figure(plot: Plot) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    # The front is drawn as steps, because between two of its points only the faster one's accuracy is on offer.
    front_speed, front_accuracy = zip(*plot.front, strict=True)
    lines = axes.step(front_speed, front_accuracy, where="pre", color="0.55", linestyle="--", linewidth=1)
    axes.scatter(front_speed, front_accuracy, s=150, facecolors="none", edgecolors="0.55")
    labels = []
    for methods, marker in zip(plot.curves.values(), itertools.cycle(MARKERS)):
        speed, accuracy, low, high = zip(*sorted((*method.point, *method.interval) for method in methods), strict=True)
        lines += axes.plot(speed, accuracy, marker=marker, markersize=5, linewidth=1.2, zorder=3)
        axes.vlines(speed, low, high, color=lines[-1].get_color(), alpha=0.3)
        if len(methods) > 1:
            varied = sorted({key for method in methods for key in policies.split(method.first.policy)[1]})
            labels += [(each.parameters(varied) or "default", each.point, lines[-1].get_color()) for each in methods]
    axes.set(xlabel="answer tokens per forward pass", ylabel="accuracy, % (with 95% interval)")
    axes.margins(x=0.08, y=0.08)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(textwrap.fill(printable(plot.title), 90), fontsize=10)
    # The leading space keeps matplotlib from hiding a name that starts with an underscore.
    names = [f" {textwrap.fill(printable(name), 32)}" for name in ("Pareto front", *plot.curves)]
    figure.legend(lines, names, loc="outside right center", frameon=False, fontsize=9)
    if len(labels) <= MOST_LABELS:
        _label_points(axes, labels)
    return figure


def _label_points(axes: Any, labels: list[tuple[str, tuple[float, float], str]]) -> None:
    """Writes each label at the first corner of its point where it covers no earlier label."""
    axes.figure.draw_without_rendering()
    taken: list[Any] = []
    for text, point, color in labels:
        note = axes.annotate(printable(text), point, (0, 0), textcoords="offset points", fontsize=7, color=color)
        note.set_in_layout(False)
        for x, y in ((5, 5), (-5, -5), (5, -5), (-5, 5)):
            note.set(position=(x, y), ha="left" if x > 0 else "right", va="bottom" if y > 0 else "top")
            if not note.get_window_extent().count_overlaps(taken):
                break
        taken.append(note.get_window_extent())
