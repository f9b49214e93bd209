"""The dashboard's plots."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from targets import Record


@dataclass(frozen=True)
class Plot:
    draw: Callable[[Any, list[Record]], None]
    description: str

    def image(self, records: list[Record], run: str, docs: Path | None) -> str:
        """Draws the plot under `docs`, if that is given, and returns the Markdown that shows it."""
        name = f"benchmarks/{run}-{self.draw.__name__}.png"
        if docs is not None:
            from matplotlib.figure import Figure

            figure = Figure(figsize=(7.5, 4), layout="constrained")
            axes = figure.subplots()
            self.draw(axes, records)
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
            figure.legend(frameon=False, loc="outside right upper")
            (docs / name).parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(docs / name, dpi=110)
        return f"![{self.description}]({name})\n"


def vocabulary(axes: Any, records: list[Record]) -> None:
    for name in sorted(records[0]["seconds"], key=lambda name: -records[0]["seconds"][name]):
        sizes, times = np.array([(r["vocab"], r["seconds"][name] * 1e3) for r in records if name in r["seconds"]]).T
        slope = np.polyfit(np.log(sizes), np.log(times), 1)[0]
        style = (
            {"color": "grey", "linestyle": "--"} if name == "read" else {"linewidth": 3 if name == "dlmfast" else 1.5}
        )
        axes.loglog(sizes, times, marker="o", label=f"{name}, slope {slope:.2f}", **style)
    axes.set(xlabel="vocabulary size", ylabel="ms")


def steps(axes: Any, records: list[Record]) -> None:
    for record in records:
        label = f"{record['model']},\ncache: {record['case']}"
        axes.plot(np.arange(1, len(record["steps"]) + 1), np.array(record["steps"]) * 1e3, marker=".", label=label)
    axes.set(xlabel="step (a cache is refilled at each block's first)", ylabel="ms", ylim=0)


VOCABULARY = Plot(vocabulary, "Time against vocabulary size")
STEPS = Plot(steps, "Time of each step over a decode")
