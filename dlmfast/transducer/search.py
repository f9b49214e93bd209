"""The search: expands hypotheses by one input byte a round, until it is known which symbol each writes next."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..utils.limits import MAX_TRANSDUCER_DEPTH, MAX_TRANSDUCER_WORK
from .fst import SYMBOLS
from .hypotheses import Hypotheses, first_symbol, log_sums, log_total, number, objects
from .next_token import NextToken
from .remainder import Remainder
from .subsets import Determinizer
from .trie import Trie

# A sum over ever longer inputs has converged when what is left is this share of each symbol that it could add to.
# To a hypothesis that goes round a loop, a symbol that has not been found counts as `_RAREST` of the whole.
_NEGLIGIBLE, _RAREST = math.log(1e-12), math.log(1e-18)
# An exact search no deeper and no larger than this neglects nothing.
_SMALL_DEPTH, _SMALL_SIZE = 16, 1000
# At its limit, a search may leave this share of the mass unsettled. More is an error.
_EXACT_TOLERANCE, _BEAM_TOLERANCE = math.log(1e-9), math.log(1e-2)
# Once the beam has left something out, the result is inexact anyway, and light hypotheses are not worth expanding.
# One that only looks ahead for a rejection must then hold this share of the mass, over `beam`. One whose next symbol
# is undecided must hold the square of that.
_LEAST_SHARE = 0.1
# Looking ahead has a budget of its own. A hypothesis whose next symbol is undecided needs no place in the beam if it
# holds this share of the mass, over `beam`. So a round's work is in proportion to the mass that is undecided.
_LOOK_AHEAD_SHARE = 1 / 32
# Nor does it if it is among the heaviest that have this many children in all, times `beam`. That widens the search for
# a small alphabet, where hypotheses are cheap, and each symbol of the output takes many bytes of input.
_LOOK_AHEAD_CHILDREN = 256
# Under a beam, a hypothesis whose output is this far ahead is not expanded.
_FARTHEST_AHEAD = 32
# A result warns if the beam has left more than this share of the mass without a next symbol.
_MOST_UNDECIDED = 0.25


class Expansion(NamedTuple):
    logp_next: np.ndarray
    hypotheses: Hypotheses  # those that it comes from
    cut: bool  # whether the search stopped at its limit, so that it may have missed a symbol


class Search:
    def __init__(self, model: NextToken, trie: Trie, transducer: Determinizer, beam: int | None) -> None:
        self.model, self.trie, self.transducer, self.beam = model, trie, transducer, beam
        self._most_expanded = MAX_TRANSDUCER_WORK // (len(trie.labels) + 16)

    def start(self) -> Hypotheses:
        return Hypotheses.start(self.trie.root, *self.transducer.start)

    def next_symbol(self, hypotheses: Hypotheses, pruned: bool) -> Expansion:
        """The distribution of the next symbol. `pruned` tells whether the beam has dropped any hypothesis before."""
        remainder = None if self.beam is None else Remainder(self.transducer)
        hypotheses, cut = self._refine(hypotheses, pruned, remainder=remainder)
        settled = hypotheses.settled
        masses = hypotheses.by_symbol(settled)
        if remainder is not None and not settled.all():
            masses = np.logaddexp(masses, remainder.log_masses(hypotheses[~settled]))
            undecided = log_total(hypotheses.logp[hypotheses.symbol < 0])
            if undecided > math.log(_MOST_UNDECIDED) + log_total(hypotheses.logp):
                warnings.warn(
                    f"beam={self.beam} leaves over {_MOST_UNDECIDED:.0%} of the probability without a next byte, so "
                    "the result is a rough estimate; raise beam",
                    stacklevel=4,
                )
        total = log_total(masses)
        return Expansion(masses - total if total > -math.inf else masses, hypotheses, cut)

    def advance(self, hypotheses: Hypotheses, pruned: bool, symbol: int) -> tuple[Hypotheses, bool]:
        """Of an expansion's hypotheses, those that write `symbol` next; and the new `pruned`."""
        able = hypotheses[hypotheses.can_write(symbol)]
        if self.beam is not None and able.waiting.any():
            # What was too light to expand for all symbols may be the best that this one has.
            able, _ = self._refine(able, pruned, symbol)
        kept = self._take_off(able, symbol)
        kept.logp = kept.logp - log_total(kept.logp)
        if self.beam is None:
            return kept, False
        # A hypothesis whose output runs ahead costs nothing to keep, so the beam applies to the others. Each subset
        # has a beam of its own, since a light hypothesis may be the only one that can write some symbol.
        waiting = kept.waiting
        in_beam = ~waiting
        if waiting.any():
            in_beam[waiting], kept.logp[waiting] = _pruned(kept[waiting], self.beam)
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
        written, undecided = hypotheses.symbol >= 0, np.flatnonzero(hypotheses.symbol < 0)
        outputs = objects([output[1:] for output in hypotheses.output.tolist()])
        subsets, universal = hypotheses.subset.copy(), hypotheses.universal.copy()
        distinct, numbers = number(subsets[undecided])
        for place, subset in enumerate(distinct):
            if after := self.transducer.after(subset, symbol):
                index = undecided[numbers == place]
                written[index], (outputs[index], subsets[index]), universal[index] = True, after, after[1].universal
        symbols = np.fromiter(map(first_symbol, outputs.tolist()), int)
        return replace(hypotheses, output=outputs, symbol=symbols, subset=subsets, universal=universal)[written]

    def _refine(
        self, frontier: Hypotheses, pruned: bool, symbol: int | None = None, remainder: Remainder | None = None
    ) -> tuple[Hypotheses, bool]:
        """Expands until every hypothesis is settled, or too light to matter. Also tells if it stopped at the limit.

        With a `symbol`, it keeps only those that can write it next, and expands only until they have.
        """
        done: list[Hypotheses] = []
        # The log-mass that `done` gives each symbol, and all of them.
        found, found_total = np.full(SYMBOLS, -np.inf), -math.inf
        visited: dict[Any, float] = {}
        depth = expanded = 0
        while (chosen := ~frontier.settled if symbol is None else frontier.waiting).any():
            # Under a beam, input that may yet be rejected counts too.
            counts = frontier.settled if self.beam is None else frontier.symbol >= 0
            total = np.logaddexp(found_total, log_total(frontier.logp[counts]))
            if not pruned and (self.beam is not None or depth > _SMALL_DEPTH or expanded > _SMALL_SIZE):
                known = np.logaddexp(found, frontier.by_symbol(counts))
                chosen[chosen] = ~_negligible(frontier[chosen], known, visited)
            if self.beam is not None:
                chosen[chosen] = [len(output) < _FARTHEST_AHEAD for output in frontier.output[chosen]]
                in_beam, undecided = frontier.heaviest(chosen, self.beam), frontier.symbol < 0
                if symbol is None and (chosen & undecided & ~in_beam).any():
                    ahead = self._looking_ahead(frontier, chosen & undecided, total, self.beam)
                    # This must not make a search pass its limit.
                    in_beam |= ahead & (expanded + ahead.sum() <= self._most_expanded // 2)
                pruned = pruned or bool((in_beam != chosen).any())
                least = math.log(_LEAST_SHARE / self.beam) if pruned else -math.inf
                chosen = in_beam & (frontier.logp > total + np.where(undecided, 2 * least, least))
                if depth == 0 and symbol is None:
                    # Those that only look ahead for a rejection must not crowd out those that need the next byte.
                    chosen |= frontier.heaviest(frontier.waiting, self.beam)

            if not chosen.any():
                break
            parents = frontier[chosen]
            depth, expanded = depth + 1, expanded + len(parents)
            if self._at_limit(depth, expanded, parents, total):
                return Hypotheses.join([*done, frontier]), True
            done.append(frontier[~chosen])
            found_total = np.logaddexp(found_total, log_total(frontier.logp[counts & ~chosen]))
            if not pruned:  # after that, `least` is stricter than `_negligible`, which alone reads these two
                found = np.logaddexp(found, frontier.by_symbol(counts & ~chosen))
                for place, logp in zip(_places(parents), parents.logp.tolist(), strict=True):
                    visited[place] = max(logp, visited.get(place, logp))
            frontier = self._expand(parents, remainder)
            if symbol is not None:
                frontier = frontier[frontier.can_write(symbol)]
        return Hypotheses.join([*done, frontier]), False

    def _looking_ahead(self, frontier: Hypotheses, undecided: np.ndarray, found: float, beam: int) -> np.ndarray:
        """Which of those `undecided` are expanded whether the beam has room for them or not."""
        whole = np.logaddexp(found, log_total(frontier.logp[undecided]))
        heavy = undecided & (frontier.logp >= whole + math.log(_LOOK_AHEAD_SHARE / beam))
        return heavy | frontier.heaviest(undecided, beam * (_LOOK_AHEAD_CHILDREN // len(self.trie.labels)))

    def _at_limit(self, depth: int, expanded: int, unsettled: Hypotheses, found: float) -> bool:
        """Whether the search must stop. It raises if that leaves too much unsettled."""
        most = self._most_expanded
        if depth <= MAX_TRANSDUCER_DEPTH and expanded <= most:
            return False
        if log_total(unsettled.logp) <= found + (_EXACT_TOLERANCE if self.beam is None else _BEAM_TOLERANCE):
            return True
        deep = depth > MAX_TRANSDUCER_DEPTH
        limit = f"{MAX_TRANSDUCER_DEPTH:,} bytes of input" if deep else f"{most:,} hypotheses"
        advice = "give a beam" if self.beam is None else "lower beam, or simplify the transducer"
        raise ValueError(
            f"the search for one byte passed the limit of {limit}: too many token sequences spell this prefix, or "
            f"the transducer deletes or can reject input without bound; {advice}"
        )

    def _expand(self, parents: Hypotheses, remainder: Remainder | None) -> Hypotheses:
        """Every way to go on by one byte of input, or to end."""
        contexts = [context.then(node.finished) for context, node in zip(parents.context, parents.node, strict=True)]
        parts = []
        for node, subset, probabilities in zip(parents.node, parents.subset, self.model(contexts), strict=True):
            children = self.trie.children(node)
            # Each range is summed by itself. Differences of one cumulative sum would lose the small ones.
            masses = np.add.reduceat(probabilities[node.start : node.stop], children.offsets)
            moves = (column[children.labels] for column in self.transducer.moves(subset)[:5])
            parts.append((masses / masses.sum(), children.labels, children.nodes, children.between, *moves))
        share, label, node, between, accepted, output, symbol, subset, universal = map(
            np.concatenate, zip(*parts, strict=True)
        )
        parent = np.repeat(np.arange(len(parents)), [len(part[0]) for part in parts])
        with np.errstate(divide="ignore"):
            logp = parents.logp[parent] + np.log(share)
        if remainder is not None:
            remainder.observe(parents.subset, parent, label, share)
        grown = Hypotheses(
            logp=logp,
            context=objects(contexts)[parent],
            node=node,
            between=between,
            output=parents.output[parent] + output,
            symbol=np.where(parents.symbol[parent] >= 0, parents.symbol[parent], symbol),
            subset=subset,
            universal=universal,
        )
        return grown[accepted & (share > 0)]


def _negligible(hypotheses: Hypotheses, found: np.ndarray, visited: dict[Any, float]) -> np.ndarray:
    """Which are too light to change the mass of any symbol that they can write next.

    `visited` holds the heaviest hypothesis that has been expanded at each of the `_places`.
    """
    least, undecided = found[hypotheses.symbol], hypotheses.symbol < 0
    rarest = {subset: found[subset.next_symbols].min() for subset in set(hypotheses.subset[undecided])}
    least[undecided] = [rarest[subset] for subset in hypotheses.subset[undecided]]
    negligible = hypotheses.logp <= _NEGLIGIBLE + least
    # The model may rule a symbol out, and then a loop would look for it without end. But however light a hypothesis
    # is, it goes on unless a far heavier one has been in its place.
    faint = ~negligible & (hypotheses.logp <= _NEGLIGIBLE + _RAREST + log_total(found))
    if faint.any():
        before = np.array([visited.get(place, -math.inf) for place in _places(hypotheses[faint])])
        negligible[faint] = hypotheses.logp[faint] <= _NEGLIGIBLE + before
    return negligible


def _places(hypotheses: Hypotheses) -> Iterator[Any]:
    """Where each is in the transducer, and what it can write next. Unlike subsets, these are finitely many."""
    for symbol, subset in zip(hypotheses.symbol.tolist(), hypotheses.subset, strict=True):
        yield subset.states, symbol if symbol >= 0 else subset.next_symbols.tobytes()


def _pruned(hypotheses: Hypotheses, beam: int) -> tuple[np.ndarray, np.ndarray]:
    """Which are within the beam of their subset, and their new `logp`.

    Hypotheses that differ only in their context are of one kind. The heaviest of each kind go first, and one that is
    dropped leaves its mass to its kind. Otherwise a kind of many light hypotheses would lose to one of a few heavy.
    """
    logp, kept = hypotheses.logp, np.zeros(len(hypotheses), bool)
    if len(hypotheses) <= beam:
        return ~kept, logp
    subsets, subset = number(hypotheses.subset)
    kinds, kind = number(zip(subset.tolist(), ((node.start, node.depth) for node in hypotheses.node), strict=True))
    before, order = log_sums(kind, logp, len(kinds)), np.argsort(-logp, kind="stable")
    rank = logp - logp.max() + before.min() - 1
    rank[order[np.unique(kind[order], return_index=True)[1]]] = before
    for each in range(len(subsets)):
        kept |= hypotheses.heaviest(subset == each, beam, rank)
    after = log_sums(kind[kept], logp[kept], len(kinds))
    return kept, logp + before[kind] - after[kind]
