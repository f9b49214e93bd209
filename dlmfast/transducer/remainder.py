"""Estimates what the hypotheses that a beam leaves out would write, from how the expanded ones went on.

In place of the model stands a Markov chain over the transducer's subsets. From each subset it reads a byte as often
as the expanded hypotheses in that subset did. Where the chain is absorbed is the solution of a linear system, so a
look ahead of any length costs no call of the model.
"""

from __future__ import annotations

import numpy as np

from .fst import SYMBOLS
from .hypotheses import Hypotheses, log_sums, number
from .subsets import Determinizer, Subset

# The chain's size, as its subsets times (32 + the labels). A subset beyond it counts as accepted, and as writing each
# symbol that it can equally often.
_MOST_CELLS = 8192
# The share of a subset's bytes that are uniform, which keeps every byte possible. Since that includes the end of the
# input, it also keeps the systems regular.
_UNIFORM = 1e-6
_TINY = np.finfo(float).tiny


class Remainder:
    """One search's estimate."""

    def __init__(self, transducer: Determinizer) -> None:
        self.transducer = transducer
        self._seen: list[tuple[np.ndarray, ...]] = []

    def observe(self, subsets: np.ndarray, parent: np.ndarray, labels: np.ndarray, shares: np.ndarray) -> None:
        """Notes that a hypothesis in `subsets[parent[i]]` reads `labels[i]` with probability `shares[i]`."""
        self._seen.append((subsets, parent, labels, shares))

    def log_masses(self, left: Hypotheses) -> np.ndarray:
        """[SYMBOLS]: how much of these hypotheses' mass writes each symbol next, and is accepted in the end."""
        scale = left.logp.max()
        weight, undecided = np.exp(left.logp - scale), left.symbol < 0
        roots, root = number(left.subset)
        order = np.argsort(-np.bincount(root, weight), kind="stable")
        subsets, target = self._explore([roots[index] for index in order])
        root, size, count = np.argsort(order)[root], len(target), len(subsets)
        moves = [self.transducer.moves(subset) for subset in subsets[:size]]
        symbol = np.array([each.symbol for each in moves])
        read = self._frequencies(subsets[:size]) * np.array([each.accepted for each in moves])

        def transitions(taken: np.ndarray) -> np.ndarray:
            cells = np.arange(size)[:, None] * (count + 1) + target
            return np.bincount(cells.ravel(), taken.ravel(), size * (count + 1)).reshape(size, count + 1)

        accepted = np.ones(count + 1)
        doubtful = np.flatnonzero([not subset.universal for subset in subsets[:size]])
        if len(doubtful):
            accepted[doubtful] = 0
            steps = transitions(read)[doubtful]
            solved = np.linalg.solve(np.eye(len(doubtful)) - steps[:, doubtful], steps @ accepted)
            accepted[doubtful] = solved.clip(_TINY, 1)

        # `visits` is the mass that passes through each subset before it writes.
        silent, start = transitions(read * (symbol < 0)), np.bincount(root, weight * undecided, count)
        visits = np.linalg.solve(np.eye(size) - silent[:, :size].T, start[:size])
        written = visits[:, None] * read * accepted[target]
        masses = np.bincount(symbol.ravel() + 1, written.ravel(), SYMBOLS + 1)[1:]
        able = np.array([subset.next_symbols for subset in subsets])
        beyond = start[size:] + visits @ silent[:, size:count]
        masses += beyond / able[size:].sum(1) @ able[size:]
        # Underflow must not make a symbol impossible.
        masses = np.maximum(masses, _TINY * able[root[undecided]].any(0))
        decided = ~undecided
        ahead = log_sums(left.symbol[decided], left.logp[decided] + np.log(accepted[root[decided]]), SYMBOLS)
        with np.errstate(divide="ignore"):
            return np.logaddexp(ahead, np.log(masses) + scale)

    def _explore(self, subsets: list[Subset]) -> tuple[list[Subset], np.ndarray]:
        """These subsets and those they lead to; and for each in the chain, the index of where each label leads.

        A label that settles a hypothesis, or is rejected, leads to the index after the last subset's.
        """
        index = {subset: place for place, subset in enumerate(subsets)}
        rows = []
        for subset in subsets:
            moves = self.transducer.moves(subset)
            for each in moves.unsettled:
                if index.setdefault(each, len(subsets)) == len(subsets):
                    subsets.append(each)
            rows.append(np.array([*(index[each] for each in moves.unsettled), -1])[moves.place])
            if len(rows) == _MOST_CELLS // (32 + len(self.transducer.labels)):
                break
        return subsets, np.array(rows) % (len(subsets) + 1)

    def _frequencies(self, subsets: list[Subset]) -> np.ndarray:
        """[subsets, SYMBOLS]: the probability of reading each label next.

        All hypotheses count alike, since the heavy ones are not typical of those left out. The mean over all subsets
        counts as one more.
        """
        index, other = {subset: place for place, subset in enumerate(subsets)}, len(subsets)
        uniform = np.bincount(self.transducer.labels, minlength=SYMBOLS) / len(self.transducer.labels)
        rows, cells, shares = [], [], []
        for parents, parent, labels, share in self._seen:
            rows.append(np.array([index.get(subset, other) for subset in parents]))
            cells.append(rows[-1][parent] * SYMBOLS + labels)
            shares.append(share)
        if not rows:
            return np.tile(uniform, (other, 1))
        table = np.bincount(np.concatenate(cells), np.concatenate(shares), (other + 1) * SYMBOLS).reshape(-1, SYMBOLS)
        counts = np.bincount(np.concatenate(rows), minlength=other + 1)
        own = (table[:other] + table.sum(0) / counts.sum()) / (counts[:other, None] + 1)
        return (1 - _UNIFORM) * own + _UNIFORM * uniform
