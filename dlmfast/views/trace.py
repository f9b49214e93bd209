"""The trace page: one self-contained HTML file that shows what each policy did at each step."""

from __future__ import annotations

import json
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..utils.files import write_whole
from ..utils.text import printable
from .pieces import Pieces

if TYPE_CHECKING:
    from ..engine.result import Result, Step

FORMAT, VERSION = "dlmfast-trace", 1


class TraceRecorder:
    """An `on_step` callback that records one row's decode: the scored positions of each pass, with their confidence."""

    def __init__(self, policy: str, pieces: Pieces) -> None:
        self.policy, self.pieces = policy, pieces
        self.steps: list[dict[str, Any]] = []

    def __call__(self, step: Step) -> None:
        scored = step.committed[0] | ((step.tokens[0] == self.pieces.mask_id) & (step.confidence[0] > 0))
        self.steps.append(
            {
                "scored": scored.nonzero().flatten().tolist(),
                "confidence": [round(each, 3) for each in step.confidence[0, scored].tolist()],
                "phase": step.phases[0],
                "zones": step.zones[0],
            }
        )

    def finish(self, result: Result, given: list[bool] | None) -> dict[str, Any]:
        """Returns the data of one panel. `given` marks the tokens of an infilled text that were never masked."""
        order = result.order[0].tolist()
        return {
            "policy": printable(self.policy),
            "pieces": [self.pieces[token] for token in result.tokens[0].tolist()],
            "order": order,
            "given": given or [False] * len(order),
            "steps": self.steps,
            "idle": int(result.steps[0] - result.forwards[0]),
            "srr": result.srr,
        }


def write_page(path: Path, model: str, prompt: str, runs: list[dict[str, Any]]) -> None:
    data = {"format": FORMAT, "version": VERSION, "model": printable(model), "prompt": printable(prompt), "runs": runs}
    # Escaping "<" keeps any text from closing the script element. The page shows text through textContent only.
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    page = resources.files(__package__).joinpath("trace.html").read_text("utf-8").replace("__DATA__", embedded)
    write_whole(path, [page.encode()])
