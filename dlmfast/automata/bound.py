"""A constraint bound to one request's settings, and the step that applies it to a block's scores.

The method is Dang and Ermon's (arXiv 2607.07026). A path through the automaton weighs the product of its tokens'
probabilities. All of a step's tokens come from one path, so a policy may commit any subset of them.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
import torch

from ..ops.buffers import BAD_LOGITS, readable
from ..ops.interface import Backend
from ..ops.paths import Counter, Graph
from ..ops.token_classes import ClassScores, TokenClasses
from ..sampling.sampler import Sampler
from ..sampling.scores import BlockScores
from ..utils.limits import MAX_CONSTRAINT_STATE_POSITIONS, MAX_CONSTRAINT_TRANSITION_POSITIONS
from .automaton import TokenAutomaton, sort_edges
from .dfa import NO_LIMIT

# Subtracted from the logit of a token that top-p or top-k drops. Were such tokens ruled out, no valid path might be
# left. This way a path takes as few of them as it can.
DROPPED = 1000.0
# Log-weights are held above this, and temperatures above the next, so that sums of log-weights keep their precision.
LOWEST_WEIGHT = -1e12
LOWEST_TEMPERATURE = 1e-6
# The search under a counter follows about this many transitions at most, which sets how many counts it keeps a state.
COUNTED_WORK = 1 << 24


class BoundConstraint:
    """It holds no state of a request: the automaton's state is found from the answer's tokens at each step."""

    def __init__(
        self,
        automaton: TokenAutomaton,
        gen_length: int,
        block_length: int,
        vocab: int | None,
        end_ids: tuple[int, ...],
        banned_ids: tuple[int, ...],
    ) -> None:
        """`banned_ids` include the mask."""
        if automaton.counted and automaton.edges[3].min() >= gen_length * int(automaton.edges[4].max()):
            automaton = automaton.without_counter()  # no answer is long enough to reach a limit
        ending = _with_end_tokens(automaton, end_ids, banned_ids)
        self.gen_length, self.end_ids, self.banned_ids = gen_length, end_ids, banned_ids
        self.special_ids = automaton.special_ids - {*end_ids, *banned_ids}  # the answer's text must keep these
        self.classes = TokenClasses(ending.token_class)
        self.graph = Graph(ending.first_edge, *ending.edges[1:3])
        self.counter = Counter(*ending.edges[3:]) if ending.counted else None
        self._counting_edges = int(ending.edges[5:].sum())
        self._check_vocabulary(vocab)
        _check_work(ending, "block_length", block_length)
        self._rises = ending.allowances()
        lengths = self._rises[0, self._rises[1] == 0]
        if not len(lengths):
            raise ValueError("every match of the constraint needs a token that is banned, the mask or an end token")
        self.shortest = int(lengths[0])
        if self.shortest > gen_length:
            raise ValueError(
                f"no match of the constraint fits in gen_length={gen_length}: the shortest needs {self.shortest} tokens"
            )
        # Without an end token to fill up with, a match must be exactly as long as the answer.
        self.exact = None if set(end_ids) - set(banned_ids) else _finishing_exactly(ending, gen_length)
        self.nbytes = ending.nbytes + self.classes.nbytes + (0 if self.exact is None else self.exact.nbytes)

    def cost(self, positions: int) -> int:
        """A bound on the transitions that one step follows, in a block of so many positions."""
        return (len(self.graph.target) + self._counting_edges * self.width(positions)) * positions

    def width(self, positions: int) -> int:
        """How many counts the search under the counter keeps for each state."""
        if self.counter is None:
            return 0
        return max(2, min(COUNTED_WORK // (positions * max(self._counting_edges, 1)), self._counts))

    @functools.cached_property
    def _counts(self) -> int:
        assert self.counter is not None
        return int(self.counter.most[self.counter.most < NO_LIMIT].max(initial=0)) + 1

    def can_finish(self, backend: Backend, answer: np.ndarray, masked: np.ndarray, start: int, stop: int) -> bool:
        """Whether a valid answer begins with `answer[:stop]`. It has `masked` positions only from `start` on."""
        classes, known = self.classes.token_class, ~masked[start:stop]
        tokens = answer[start:stop][known]
        if (tokens >= len(classes)).any() or (classes[tokens] < 0).any():
            return False
        weights = np.zeros((stop - start, self.classes.count))
        weights[known], weights[known, classes[tokens]] = -math.inf, 0
        return _Paths(self, backend.host, answer[:start], stop).best(weights) is not None

    def apply(
        self,
        backend: Backend,
        answer: np.ndarray,
        block_start: int,
        scores: BlockScores,
        logits: torch.Tensor,
        source: np.ndarray,
        sampler: Sampler,
        uniform: np.ndarray | None = None,
    ) -> BlockScores:
        """A block's scores, with the tokens of one valid path and their marginal probabilities.

        `block_start` counts from the start of `answer`. The block may reach past either end, and keeps its scores
        there. `source` gives each position's row of `logits` [M, V], and `uniform` its random number.
        """
        first, stop = max(block_start, 0), min(block_start + len(scores.token), self.gen_length)
        masked = scores.token[first - block_start : stop - block_start] >= 0
        if not masked.any() or scores.token.min() == BAD_LOGITS:
            return scores
        at = np.flatnonzero(masked) + (first - block_start)
        self._check_vocabulary(logits.shape[1])
        step = _Step(self, backend, answer, first, masked, readable(logits), source[at])
        if sampler.temperature:
            assert uniform is not None
            if sampler.temperature < LOWEST_TEMPERATURE:
                sampler = dataclasses.replace(sampler, temperature=LOWEST_TEMPERATURE)
            chosen = step.draw(sampler, uniform[at])
        else:
            chosen = step.best()

        result = scores._replace(token=scores.token.copy(), values=scores.values.copy())
        if chosen is None:
            result.token[at] = BAD_LOGITS
        else:
            log_odds = step.log_odds(*chosen)
            result.token[at], result.log_odds[at] = chosen[0], log_odds
            result.confidence[at] = np.exp(-np.logaddexp(0, -log_odds))
        return result

    def allowance(self, room: int) -> np.ndarray:
        """For each state, the highest count from which `room` more tokens can complete a valid answer, or -1."""
        if self.exact is not None:
            return self.exact[room]
        allowance = np.full(len(self.graph.first_edge) - 1, -1, np.int64)
        np.maximum.at(allowance, *self._rises[1:, : np.searchsorted(self._rises[0], room, side="right")])
        return allowance.astype(np.int32)

    def _check_vocabulary(self, vocab: int | None) -> None:
        if vocab is not None and len(self.classes.token_class) > vocab:
            raise ValueError(
                f"the constraint allows token {len(self.classes.token_class) - 1}, but the model has only {vocab} "
                "tokens; build it with this model's tokenizer"
            )


class _Paths:
    """The paths of classes from the end of `before` to the position `stop`.

    A counter seldom binds, and is dear to follow. So a path is first sought without it, and then checked.
    """

    def __init__(self, bound: BoundConstraint, host: Backend, before: np.ndarray, stop: int) -> None:
        self.bound, self.host, self.before = bound, host, bound.classes.token_class[before]
        self.start = host.walk(bound.graph, self.before)
        self.allowance = bound.allowance(bound.gen_length - stop)
        self.ends = (bound.graph, self.start, self.allowance >= 0)

    def best(self, weights: np.ndarray) -> np.ndarray | None:
        path = self.host.best_path(*self.ends, weights)
        return path if path is None or self.fits(path) else self.best_that_fits(weights)

    def draw(self, weights: np.ndarray, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """A path, and a new random number for each position."""
        drawn = self.host.draw_path(*self.ends, weights, uniform)
        if drawn is None or self.fits(drawn[0]):
            return drawn
        # With Gumbel noise on the weights, the heaviest path is close to a draw, and exactly one inside a string.
        random = np.random.default_rng(uniform.view(np.uint32))
        path = self.best_that_fits(weights + random.gumbel(size=weights.shape))
        return None if path is None else (path, random.random(len(uniform)))

    def fits(self, path: np.ndarray) -> bool:
        if self.bound.counter is None:
            return True
        state, count = self.host.walk_counting(self.bound.graph, self.bound.counter, np.append(self.before, path))
        return state >= 0 and count <= self.allowance[state]

    def best_that_fits(self, weights: np.ndarray) -> np.ndarray | None:
        graph, counter, width = self.bound.graph, self.bound.counter, self.bound.width(len(weights))
        assert counter is not None
        start = self.host.walk_counting(graph, counter, self.before)
        return self.host.best_counting_path(graph, counter, *start, self.allowance, weights, width)


class _Step:
    """The paths through one block. `best` and `draw` return tokens and their logits, or None if no path has weight."""

    def __init__(
        self,
        bound: BoundConstraint,
        backend: Backend,
        answer: np.ndarray,
        first: int,
        masked: np.ndarray,
        logits: torch.Tensor,
        rows: np.ndarray,
    ) -> None:
        self.bound, self.backend, self.masked, self.logits = bound, backend, masked, logits
        self.rows = torch.from_numpy(rows).to(logits.device)
        self.classes, self.each = bound.classes, np.arange(len(rows))
        stop = first + len(masked)
        self.committed = self.classes.token_class[answer[first:stop][~masked]]
        self.paths = _Paths(bound, backend.host, answer[:first], stop)
        if self.paths.start < 0 or (self.committed < 0).any():
            raise RuntimeError("the answer holds a token that did not come from its constraint")
        self.scores: ClassScores  # at a scale of 1; `best` and `draw` read them

    def read(self, logits: torch.Tensor, rows: torch.Tensor, scale: float) -> ClassScores:
        return ClassScores.read(self.backend.score_classes(logits, rows, self.classes, scale))

    def weights(self, of_masked: np.ndarray) -> np.ndarray:
        """Log-weights [positions, classes]. Each path takes one from each position, so they need no normalising."""
        weights = np.full((len(self.masked), self.classes.count), -math.inf)
        weights[self.masked] = np.where(of_masked > -math.inf, of_masked.clip(LOWEST_WEIGHT, -LOWEST_WEIGHT), -math.inf)
        weights[~self.masked, self.committed] = 0
        return weights

    def best(self) -> tuple[np.ndarray, np.ndarray] | None:
        self.scores = self.read(self.logits, self.rows, 1.0)
        path = self.paths.best(self.weights(self.scores.best))
        if path is None:
            return None
        chosen = self.each, path[self.masked]
        return self.scores.token[chosen], self.scores.best[chosen]

    def draw(self, sampler: Sampler, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Draws a path of classes, then each token within its class, with what is left of its random number."""
        logits, rows, scale = self.logits, self.rows, sampler.scale
        if sampler.filters:
            logits, rows = self.filtered(sampler), torch.arange(len(rows), device=rows.device)
            self.scores, tempered = self.read(self.logits, self.rows, 1.0), self.read(logits, rows, scale)
        elif scale == 1:
            self.scores = tempered = self.read(logits, rows, 1.0)
        else:
            self.scores, tempered = self.backend.score_classes_twice(logits, rows, self.classes, scale)
        numbers = np.zeros(len(self.masked))
        numbers[self.masked] = uniform
        drawn = self.paths.draw(self.weights(tempered.log_sums(scale)), numbers)
        if drawn is None:
            return None
        path, left = (array[self.masked] for array in drawn)
        token = self.backend.draw_in_classes(logits, rows, self.classes, scale, tempered, path, left)
        return token.cpu().numpy(), self.logits[self.rows, token].double().cpu().numpy()

    def filtered(self, sampler: Sampler) -> torch.Tensor:
        """The masked positions' logits, lowered where the filters drop a token."""
        logits = self.logits.index_select(0, self.rows).float()
        logits[:, list(self.bound.banned_ids)] = -math.inf
        kept = logits.clone()
        filters = torch.tensor(sampler.filter_row, dtype=torch.float64, device=kept.device)
        sampler.truncate(self.backend, kept, filters.expand(len(kept), -1))
        return torch.maximum(kept, logits.sub_(DROPPED / min(sampler.scale, 1)), out=kept)

    def log_odds(self, token: np.ndarray, logit: np.ndarray) -> np.ndarray:
        """Of each token against all others at its position, over all valid paths."""
        path = np.zeros(len(self.masked), np.int32)
        path[self.masked], path[~self.masked] = self.classes.token_class[token], self.committed
        weights = self.weights(self.scores.log_sums())
        class_odds = self.backend.host.class_odds(*self.paths.ends, weights, path)[self.masked]
        # From here on, log-weights are relative to the best token of the chosen class.
        chosen = self.each, path[self.masked]
        own, rest = logit - self.scores.best[chosen], self.scores.rest[chosen].astype(np.float64)
        whole = np.logaddexp(0, rest)
        is_best = token == self.scores.token[chosen]
        share = np.where(is_best, 0, np.exp(own - whole))
        others = np.where(is_best, rest, whole + np.log1p(-share))
        return (own - np.logaddexp(others, whole - class_odds)).clip(min=LOWEST_WEIGHT)


def _with_end_tokens(automaton: TokenAutomaton, end_ids: tuple[int, ...], banned: tuple[int, ...]) -> TokenAutomaton:
    """Adds a last class, the end tokens, which leads from each final state to a new one; removes the banned tokens."""
    end_class, end_state = automaton.token_class.max() + 1, len(automaton.final)
    token_class = np.full(max(len(automaton.token_class), max(end_ids, default=0) + 1), -1, np.int32)
    token_class[: len(automaton.token_class)] = automaton.token_class
    token_class[list(end_ids)] = end_class
    token_class[[token for token in banned if token < len(token_class)]] = -1
    allowed = np.flatnonzero(token_class >= 0)

    final = np.append(automaton.final, True)
    counter = (NO_LIMIT, 0, 0) if automaton.counted else ()
    ending = np.stack(np.broadcast_arrays(np.flatnonzero(final), end_class, end_state, *counter), dtype=np.int32)
    edges = np.concatenate([automaton.edges, ending], axis=1)
    edges = edges[:, np.isin(edges[1], token_class[allowed])]
    return TokenAutomaton(token_class[: allowed.max(initial=-1) + 1], final, sort_edges(edges))


def _finishing_exactly(automaton: TokenAutomaton, gen_length: int) -> np.ndarray:
    """[n, state]: the state's allowance, if exactly n tokens must lead from it to a final one."""
    _check_work(automaton, "gen_length, with no end token,", gen_length)
    table = np.full((gen_length + 1, len(automaton.final)), -1, np.int32)
    table[0, automaton.final] = NO_LIMIT
    (leaving,) = np.diff(automaton.first_edge).nonzero()
    for room in range(gen_length):
        offered = automaton.allowance_before(table[room], slice(None))
        table[room + 1, leaving] = np.maximum.reduceat(offered, automaton.first_edge[leaving])
    if table[gen_length, 0] < 0:
        raise ValueError(
            f"no match of the constraint has exactly gen_length={gen_length} tokens, and no end token can follow a "
            "shorter one; pass eos_id, and do not ban it"
        )
    return table


def _check_work(automaton: TokenAutomaton, name: str, positions: int) -> None:
    states, transitions = len(automaton.final), max(automaton.edges.shape[1], 1)
    most = min(MAX_CONSTRAINT_STATE_POSITIONS // states, MAX_CONSTRAINT_TRANSITION_POSITIONS // transitions)
    if positions > most:
        raise ValueError(
            f"the constraint has {states:,} states and {transitions:,} transitions, so the limit on {name} is {most}, "
            f"not {positions}"
        )
