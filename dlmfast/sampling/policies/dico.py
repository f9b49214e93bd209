"""DiCo: Divide and Conquer (arXiv 2602.23792). This is the reference for csrc/dico.cpp."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ...ops import rules
from ...utils.checks import integer, one_of, real
from .base import BasePolicy, Choice, RowState

if TYPE_CHECKING:
    from ...ops.buffers import DicoMachine
    from ...ops.interface import Backend
    from ..scores import BlockScores

Zone = tuple[int, int]  # first and last position


@dataclass(frozen=True)
class Dico(BasePolicy):
    """The parameters, described in docs/policies.md."""

    seeds: int = 4
    rule: str = "factor"
    factor: float = 1.0
    threshold: float = 0.95
    guidance: str = "exponential"
    alpha: float = 0.5
    beta: float = 0.05
    seeding: str = "soft_nms"
    seed_threshold: float = 0.3
    low: float = 0.6
    sure: float = 0.98  # the authors' code has no option for this
    tolerance: int = 2
    divide_steps: int = 10
    gate: float = 0.8
    margin: float = 3.0

    name = "dico"

    def __post_init__(self) -> None:
        integer("seeds", self.seeds, least=1)
        integer("tolerance", self.tolerance)
        integer("divide_steps", self.divide_steps)
        one_of("rule", self.rule, ["factor", "threshold"])
        one_of("guidance", self.guidance, ["exponential", "linear", "none"])
        one_of("seeding", self.seeding, ["soft_nms", "regular"])
        for name in ("threshold", "beta", "seed_threshold", "low", "sure", "gate"):
            real(name, getattr(self, name), most=1)
        real("factor", self.factor, ends="(]")
        real("alpha", self.alpha, ends="[)")
        real("margin", self.margin)

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        if "dico" not in state.memory:
            state.memory["dico"] = DicoState(rounds_left=math.floor(len(scores.token) * self.gate))
        return _Steps(self, scores, state).until_commit()

    def on(self, backend: Backend) -> BasePolicy:
        machine = backend.host.dico(vars(self))
        return self if machine is None else CompiledDico(machine)


class CompiledDico(BasePolicy):
    """DiCo in a back end's own state machine, of which each row gets a copy."""

    name = "dico"

    def __init__(self, fresh: DicoMachine) -> None:
        self.fresh = fresh

    def select(self, scores: BlockScores, state: RowState) -> Choice:
        counts = state.gen_length, state.block_start, state.unmasked, state.steps
        return self.select_on_counts(scores, *counts, state.memory)

    def copy_memory(self, memory: dict[str, Any]) -> dict[str, Any]:
        return {name: each.__deepcopy__({}) for name, each in memory.items()}  # lookahead asks at every step

    def select_on_counts(
        self, scores: BlockScores, gen_length: int, block_start: int, unmasked: int, steps: int, memory: dict[str, Any]
    ) -> Choice:
        if "dico" not in memory:
            memory["dico"] = self.fresh.__deepcopy__({})
        return Choice(*memory["dico"].advance(scores.token, scores.values, gen_length, unmasked, steps))


@dataclass
class DicoState:
    """Where a row stands in its current block."""

    rounds_left: int
    phase: str = "new_round"  # or "divide", "conquer", "finalize"
    zones: list[Zone] = field(default_factory=list)
    divide_steps_left: int = 0
    stalls: int = 0  # Divide steps in a row that did not advance


class _Steps:
    """The steps that DiCo takes on one pass's scores. A step that commits nothing leaves the scores valid."""

    def __init__(self, params: Dico, block: BlockScores, state: RowState) -> None:
        self.params, self.block, self.state = params, block, state
        self.dico: DicoState = state.memory["dico"]
        self.masked = block.token >= 0

    def until_commit(self) -> Choice:
        """Steps until one commits. If that fills the block, the block's remaining empty steps are counted too."""
        choice, steps = Choice(np.empty(0, np.int64)), 0
        while not len(choice.picks) or not self.masked.any():
            if self.dico.phase == "new_round":
                self._start_round(self.state.steps + steps)
            if self.dico.phase == "finalize" and not self.masked.any():
                del self.state.memory["dico"]
                break
            step = {"divide": self._divide, "conquer": self._conquer, "finalize": self._finalize}[self.dico.phase]()
            steps += 1
            if len(step.picks):
                choice = step
        return choice._replace(steps=steps)

    def _start_round(self, steps_so_far: int) -> None:
        dico = self.dico
        dico.divide_steps_left = min(self.params.divide_steps, self.state.gen_length - steps_so_far)
        dico.phase = "divide" if dico.rounds_left > 0 and dico.divide_steps_left > 0 else "finalize"
        dico.rounds_left -= 1
        dico.zones, dico.stalls = [], 0

    def _divide(self) -> Choice:
        p, dico, earlier = self.params, self.dico, self.dico.zones
        guided = self._guided()
        seeds = self._seeds(guided)
        starts = [next((z for z in earlier if z[0] <= seed <= z[1]), (seed, seed)) for seed in seeds]
        passes = guided >= np.float32(p.seed_threshold)
        zones = merge(earlier + [grow(z, passes, 0, len(guided) - 1, p.tolerance) for z in starts])
        self.masked[seeds] = False

        advanced = (
            any(zone not in earlier for zone in starts)
            or len(zones) != len(earlier)
            or any(10 * (b - a + 1) >= 11 * (d - c + 1) for (a, b), (c, d) in zip(zones, earlier, strict=True))
        )
        dico.zones, dico.stalls = zones, 0 if advanced else dico.stalls + 1
        dico.divide_steps_left -= 1
        confident = self._mean(guided, zones) >= np.float32(p.low)
        if not seeds or not dico.divide_steps_left or dico.stalls == 2 or confident:
            dico.zones = self._trim(zones)
            dico.phase = "conquer" if dico.zones else "finalize"
        return Choice(np.array(seeds, np.int64), phase="divide", zones=zones)

    def _conquer(self) -> Choice:
        p, dico, zones, low = self.params, self.dico, self.dico.zones, np.float32(self.params.low)
        rule = rules.Rule(p.rule, p.factor if p.rule == "factor" else p.threshold)
        confidence = self.block.confidence.astype(np.float64)
        picks = np.concatenate([rules.apply(rule, self.block.values, self._masked_in(zone)) for zone in zones])
        if not len(picks):
            top = self.block.ranked(self._masked_in())[:1]
            picks = top[confidence[top] >= low]
        committed = np.union1d(picks, np.flatnonzero(confidence > np.float32(p.sure)))
        self.masked[committed] = False

        # The right limits are one short of the natural ones, as in the code behind the published results.
        lefts = [0] + [last + 1 for _, last in zones[:-1]]
        rights = [first - 2 for first, _ in zones[1:]] + [len(confidence) - 2]
        limits = zip(zones, lefts, rights, strict=True)
        dico.zones = merge(self._trim([grow(z, confidence > low, a, b, p.tolerance) for z, a, b in limits]))
        # With no pick every confidence is under `low`, and so is their mean.
        if not len(picks) or not dico.zones or self._mean(confidence, dico.zones) < low:
            dico.phase = "finalize" if self.masked.mean() < 1 - p.gate else "new_round"
        return Choice(committed, phase="conquer", zones=zones)

    def _finalize(self) -> Choice:
        rule = rules.Rule("margin", self.params.margin, self.params.sure)
        picks = rules.select(rule, self.block.values, self._masked_in())
        self.masked[picks] = False
        return Choice(picks, phase="finalize", zones=[])

    def _guided(self) -> np.ndarray:
        p, first = self.params, int(self.masked.argmax())
        floor = min(1.0, p.beta + p.alpha * (self.state.unmasked / self.state.gen_length))
        along = (self._masked_in() - first) / max(len(self.masked) - first - 1, 1)
        weight = {"exponential": floor**along, "linear": 1 + (floor - 1) * along, "none": 1.0}[p.guidance]
        guided = np.full(len(self.masked), -np.inf)
        guided[self.masked] = self.block.confidence[self.masked].astype(np.float64) * weight
        return guided

    def _seeds(self, guided: np.ndarray) -> list[int]:
        p, length, bar = self.params, len(guided), np.float32(self.params.seed_threshold)
        count = min(p.seeds, int(self.masked.sum()))

        def best(values: np.ndarray, first: int = 0, end: int = length) -> int:
            part = values[first:end]
            return int(self.block.ranked(first + np.flatnonzero(part == part.max()))[0])

        if p.seeding == "regular":
            tops = [best(guided, j * length // count, (j + 1) * length // count) for j in range(count)]
            return [top for top in tops if guided[top] > bar]
        seeds: list[int] = []
        scores = np.where(self.masked, guided, 0.0)
        while len(seeds) < count and scores[top := best(scores)] > 0 and guided[top] >= bar:
            seeds.append(top)
            scores *= 1 - np.exp(-(((np.arange(length) - top) / (length / 3)) ** 2))
        return seeds

    def _masked_in(self, zone: Zone | None = None) -> np.ndarray:
        first, last = zone or (0, len(self.masked) - 1)
        return first + np.flatnonzero(self.masked[first : last + 1])

    def _trim(self, zones: list[Zone]) -> list[Zone]:
        return [(int(inside[0]), int(inside[-1])) for zone in zones if len(inside := self._masked_in(zone))]

    def _mean(self, values: np.ndarray, zones: list[Zone]) -> np.float64:
        inside = [values[position] for zone in zones for position in self._masked_in(zone)]
        return np.float64(sum(inside) / max(len(inside), 1))


def grow(zone: Zone, passes: np.ndarray, left_limit: int, right_limit: int, tolerance: int) -> Zone:
    def walk(end: int, positions: range) -> int:
        for position in positions:
            if abs(position - end) > tolerance + 1:
                break
            if passes[position]:
                end = position
        return end

    first, last = zone
    return walk(first, range(first - 1, left_limit - 1, -1)), walk(last, range(last + 1, right_limit + 1))


def merge(zones: list[Zone]) -> list[Zone]:
    merged: list[Zone] = []
    for first, last in sorted(zones):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(merged[-1][1], last))
        else:
            merged.append((first, last))
    return merged
