"""The search: expands hypotheses by one input byte a round, until it is known which symbol each writes next."""

from __future__ import annotations

import warnings
from collections import defaultdict

import numpy as np

from ..utils.limits import MAX_TRANSDUCER_DEPTH, MAX_TRANSDUCER_WORK
from .fst import SYMBOLS
from .hypotheses import Hypotheses, objects
from .next_token import NextToken
from .subsets import Determinizer, Subset
from .trie import Trie

# A sum over ever longer inputs has converged when what is left is this share of each symbol that it could add to.
# A symbol that has not been found counts as `_RAREST` of the whole.
_NEGLIGIBLE, _RAREST = 1e-12, 1e-18
# An exact search no deeper and no larger than this neglects nothing.
_SMALL_DEPTH, _SMALL_SIZE = 16, 1000
# At its limit, a search may leave this share of the mass unsettled. More is an error.
_EXACT_TOLERANCE, _BEAM_TOLERANCE = 1e-9, 1e-2
# Once the beam has left something out, the result is inexact anyway, and light hypotheses are not worth expanding.
# One that only looks ahead for a rejection must then hold this share of the mass, over `beam`. One whose next symbol
# is undecided must hold the square of that.
_LEAST_SHARE = 0.1
# Under a beam, a hypothesis whose output is this far ahead counts as accepted.
_FARTHEST_AHEAD = 32
# A result warns if the beam has left more than this share of the mass without a next symbol.
_MOST_UNDECIDED = 0.25


class Search:
    def __init__(self, model: NextToken, trie: Trie, transducer: Determinizer, beam: int | None) -> None:
        self.model, self.trie, self.transducer, self.beam = model, trie, transducer, beam

    def start(self) -> Hypotheses:
        return Hypotheses.start(self.trie.root, *self.transducer.start)

    def next_masses(self, hypotheses: Hypotheses, pruned: bool) -> tuple[np.ndarray, Hypotheses]:
        """The mass of each next symbol, and the expanded hypotheses that it comes from.

        `pruned` tells whether the beam has dropped any hypothesis before.
        """
        hypotheses = self._refine(hypotheses, pruned)
        masses = self._found(hypotheses)
        if self.beam is None:
            return masses, hypotheses
        # Dropping what the beam left undecided would give probability 0 to rare symbols that need a look ahead.
        undecided = hypotheses.symbol < 0
        weights: dict[Subset, float] = defaultdict(float)
        for subset, weight in zip(hypotheses.subset[undecided], hypotheses.weight[undecided].tolist(), strict=True):
            weights[subset] += weight
        for subset, weight in weights.items():
            masses[subset.next_symbols] += weight / np.count_nonzero(subset.next_symbols)
        if sum(weights.values()) > _MOST_UNDECIDED * masses.sum():
            warnings.warn(
                f"beam={self.beam} leaves over {_MOST_UNDECIDED:.0%} of the probability without a next byte, so the "
                "result is a rough estimate; raise beam",
                stacklevel=4,
            )
        return masses, hypotheses

    def advance(self, hypotheses: Hypotheses, pruned: bool, symbol: int) -> tuple[Hypotheses, bool]:
        """Of the hypotheses that `next_masses` gave, those that write `symbol` next; and the new `pruned`."""
        able = hypotheses[hypotheses.can_write(symbol)]
        if self.beam is not None and able.waiting.any():
            # What was too light to expand for all symbols may be the best that this one has.
            able = self._refine(able, pruned, symbol)
        kept = self._take_off(able, symbol)
        kept.weight = kept.weight / kept.weight.sum()
        if self.beam is None:
            return kept, False
        # A hypothesis whose output runs ahead costs nothing to keep, so the beam applies to the others. Each subset
        # has a beam of its own, since a light hypothesis may be the only one that can write some symbol.
        waiting = kept.waiting
        in_beam = ~waiting
        for subset in set(kept.subset[waiting]):
            in_beam |= kept.heaviest(waiting & (kept.subset == subset), self.beam)
        return kept[in_beam], bool(pruned or able.waiting.any() or not in_beam.all())

    def can_begin_with(self, output: str) -> bool:
        """Whether the output of any token sequence begins so, whatever the model says."""
        common, subset = self.transducer.start
        pending = [(self.trie.root, state, 0, common + held) for state, held in subset.paths]
        seen = set()
        # If every byte is a token, the longer tokens spell nothing new.
        single_bytes_suffice = self.trie.labels == {ord(each) for each in self.trie.spellings if len(each) == 1}
        while pending:
            node, state, position, written = pending.pop()
            if not written.startswith(output[position : position + len(written)]):
                continue
            position += len(written)
            if position >= len(output):
                return True
            if (key := (node.start, node.depth, state, position)) not in seen:
                seen.add(key)
                steps, children = self.transducer.steps(state), self.trie.children(node)
                for label, child in zip(children.labels.tolist(), children.nodes, strict=True):
                    if child.depth == 0 or not single_bytes_suffice:
                        pending += [(child, target, position, text) for target, text in steps.get(label, ())]
        return False

    def _take_off(self, hypotheses: Hypotheses, symbol: int) -> Hypotheses:
        """Keeps the paths that have written `symbol` next, and removes it from their output."""
        outputs, subsets = objects(output[1:] for output in hypotheses.output), hypotheses.subset.copy()
        written = hypotheses.symbol >= 0
        for index in np.flatnonzero(~written):
            if after := self.transducer.after(subsets[index], symbol):
                written[index], (outputs[index], subsets[index]) = True, after
        return hypotheses.with_paths(outputs, subsets)[written]

    def _refine(self, frontier: Hypotheses, pruned: bool, symbol: int | None = None) -> Hypotheses:
        """Expands until every hypothesis is settled, or too light to matter.

        With a `symbol`, it keeps only those that can write it next, and expands only until they have.
        """
        done: list[Hypotheses] = []
        found = np.zeros(SYMBOLS)
        depth = expanded = 0
        while True:
            unsettled = ~frontier.settled if symbol is None else frontier.waiting
            known = found + self._found(frontier)
            chosen = unsettled.copy()
            if self.beam is not None or depth > _SMALL_DEPTH or expanded > _SMALL_SIZE:
                chosen[unsettled] = ~_negligible(frontier[unsettled], known)
            if self.beam is not None:
                chosen[chosen] = [len(output) < _FARTHEST_AHEAD for output in frontier.output[chosen]]
                in_beam = frontier.heaviest(chosen, self.beam)
                pruned = pruned or bool((in_beam != chosen).any())
                least = _LEAST_SHARE / self.beam if pruned else 0
                chosen = in_beam & (frontier.weight > known.sum() * np.where(frontier.symbol < 0, least**2, least))
                if depth == 0 and symbol is None:
                    # Those that only look ahead for a rejection must not crowd out those that need the next byte.
                    chosen |= frontier.heaviest(frontier.waiting, self.beam)

            depth, expanded = depth + 1, expanded + int(chosen.sum())
            if not chosen.any() or self._at_limit(depth, expanded, frontier.weight[chosen].sum(), known.sum()):
                return Hypotheses.join([*done, frontier])
            done.append(frontier[~chosen])
            found += self._found(done[-1])
            frontier = self._expand(frontier[chosen])
            if symbol is not None:
                frontier = frontier[frontier.can_write(symbol)]

    def _found(self, hypotheses: Hypotheses) -> np.ndarray:
        """The mass that counts for each symbol. Under a beam, an input that is not yet rejected counts as accepted."""
        counts = hypotheses.settled if self.beam is None else hypotheses.symbol >= 0
        return np.bincount(hypotheses.symbol[counts], hypotheses.weight[counts], SYMBOLS).astype(float)

    def _at_limit(self, depth: int, expanded: int, unsettled: float, found: float) -> bool:
        """Whether the search must stop. It raises if that leaves too much unsettled."""
        most = MAX_TRANSDUCER_WORK // (len(self.trie.labels) + 16)
        if depth <= MAX_TRANSDUCER_DEPTH and expanded <= most:
            return False
        if unsettled <= found * (_EXACT_TOLERANCE if self.beam is None else _BEAM_TOLERANCE):
            return True
        deep = depth > MAX_TRANSDUCER_DEPTH
        limit = f"{MAX_TRANSDUCER_DEPTH:,} bytes of input" if deep else f"{most:,} hypotheses"
        advice = "give a beam" if self.beam is None else "lower beam, or simplify the transducer"
        raise ValueError(
            f"the search for one byte passed the limit of {limit}: too many token sequences spell this prefix, or "
            f"the transducer deletes or can reject input without bound; {advice}"
        )

    def _expand(self, parents: Hypotheses) -> Hypotheses:
        """Every way to go on by one byte of input, or to end."""
        contexts = [context + node.finished for context, node in zip(parents.context, parents.node, strict=True)]
        parts = []
        for node, subset, probabilities in zip(parents.node, parents.subset, self.model(contexts), strict=True):
            children = self.trie.children(node)
            # Each range is summed by itself. Differences of one cumulative sum would lose the small ones.
            masses = np.add.reduceat(probabilities[node.start : node.stop], children.offsets)
            moves = (column[children.labels] for column in self.transducer.moves(subset))
            parts.append((masses / masses.sum(), children.nodes, children.between, *moves))
        share, node, between, accepted, output, symbol, subset, universal = map(
            np.concatenate, zip(*parts, strict=True)
        )
        parent = np.repeat(np.arange(len(parents)), [len(part[0]) for part in parts])
        grown = Hypotheses(
            weight=parents.weight[parent] * share,
            context=objects(contexts)[parent],
            node=node,
            between=between,
            output=parents.output[parent] + output,
            symbol=np.where(parents.symbol[parent] >= 0, parents.symbol[parent], symbol),
            subset=subset,
            universal=universal,
        )
        return grown[accepted & (grown.weight > 0)]


def _negligible(hypotheses: Hypotheses, found: np.ndarray) -> np.ndarray:
    """Which are too light to change the mass of any symbol that they can write next."""
    found = np.maximum(found, _RAREST * found.sum())
    least, undecided = found[hypotheses.symbol], hypotheses.symbol < 0
    rarest = {subset: found[subset.next_symbols].min() for subset in set(hypotheses.subset[undecided])}
    least[undecided] = [rarest[subset] for subset in hypotheses.subset[undecided]]
    return hypotheses.weight <= _NEGLIGIBLE * least
