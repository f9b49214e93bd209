"""A constraint bound to one request's settings, and the step that applies it to a block's scores.

The method is Dang and Ermon's (arXiv 2607.07026). A path through the automaton weighs the product of its tokens'
probabilities. All of a step's tokens come from one path, so a policy may commit any subset of them.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import torch

from ..ops.buffers import BAD_LOGITS, readable
from ..ops.interface import Backend
from ..ops.paths import Graph
from ..ops.token_classes import ClassScores, TokenClasses
from ..sampling.sampler import Sampler
from ..sampling.scores import BlockScores
from ..utils.limits import MAX_CONSTRAINT_STATE_POSITIONS, MAX_CONSTRAINT_TRANSITION_POSITIONS
from .automaton import UNREACHABLE, TokenAutomaton, sort_edges
from .draw import draw_in_classes

# Subtracted from the logit of a token that top-p or top-k drops. Were such tokens ruled out, no valid path might be
# left. This way a path takes as few of them as it can.
DROPPED = 1000.0
# Log-weights are held above this, and temperatures above the next, so that sums of log-weights keep their precision.
LOWEST_WEIGHT = -1e12
LOWEST_TEMPERATURE = 1e-6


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
        ending = _with_end_tokens(automaton, end_ids, banned_ids)
        self.gen_length, self.end_ids, self.banned_ids = gen_length, end_ids, banned_ids
        self.special_ids = automaton.special_ids - {*end_ids, *banned_ids}  # the answer's text must keep these
        self.classes = TokenClasses(ending.token_class)
        source, edge_class, target = ending.edges
        first_edge = np.searchsorted(source, np.arange(len(ending.final) + 1)).astype(np.int32)
        self.graph = Graph(first_edge, edge_class, target)
        self.distance = ending.distances()
        self._check_vocabulary(vocab)
        _check_work(ending, "block_length", block_length)
        if self.distance[0] == UNREACHABLE:
            raise ValueError("every match of the constraint needs a token that is banned, the mask or an end token")
        if self.distance[0] > gen_length:
            raise ValueError(
                f"no match of the constraint fits in gen_length={gen_length}: "
                f"the shortest needs {self.distance[0]} tokens"
            )
        # Without an end token to fill up with, a match must be exactly as long as the answer.
        self.exact = None if set(end_ids) - set(banned_ids) else _finishing_exactly(ending, gen_length)
        self.nbytes = ending.nbytes + self.classes.nbytes + (0 if self.exact is None else self.exact.nbytes)

    def cost(self, positions: int) -> int:
        """A bound on the transitions that one step follows, in a block of so many positions."""
        return len(self.graph.target) * positions

    def can_finish(self, backend: Backend, answer: np.ndarray, masked: np.ndarray, start: int, stop: int) -> bool:
        """Whether a valid answer begins with `answer[:stop]`. It has `masked` positions only from `start` on."""
        classes, known = self.classes.token_class, ~masked[start:stop]
        tokens = answer[start:stop][known]
        if (tokens >= len(classes)).any() or (classes[tokens] < 0).any():
            return False
        weights = np.zeros((stop - start, self.classes.count))
        weights[known], weights[known, classes[tokens]] = -math.inf, 0
        state, finishing = (
            backend.host.walk(self.graph, classes[answer[:start]]),
            self.finishing(self.gen_length - stop),
        )
        return backend.host.best_path(self.graph, state, finishing, weights) is not None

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

    def finishing(self, room: int) -> np.ndarray:
        """The states from which `room` more tokens can complete a valid answer."""
        return self.distance <= room if self.exact is None else self.exact[room]

    def _check_vocabulary(self, vocab: int | None) -> None:
        if vocab is not None and len(self.classes.token_class) > vocab:
            raise ValueError(
                f"the constraint allows token {len(self.classes.token_class) - 1}, but the model has only {vocab} "
                "tokens; build it with this model's tokenizer"
            )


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
        self.classes, self.paths, self.each = bound.classes, backend.host, np.arange(len(rows))
        stop = first + len(masked)
        self.committed = self.classes.token_class[answer[first:stop][~masked]]
        start = self.paths.walk(bound.graph, self.classes.token_class[answer[:first]])
        if start < 0 or (self.committed < 0).any():
            raise RuntimeError("the answer holds a token that did not come from its constraint")
        self.ends = (bound.graph, start, bound.finishing(bound.gen_length - stop))
        self.scores = ClassScores.read(backend.score_classes(logits, self.rows, self.classes, 1.0))

    def weights(self, of_masked: np.ndarray) -> np.ndarray:
        """Log-weights [positions, classes]. Each path takes one from each position, so they need no normalising."""
        weights = np.full((len(self.masked), self.classes.count), -math.inf)
        weights[self.masked] = np.where(of_masked > -math.inf, of_masked.clip(LOWEST_WEIGHT, -LOWEST_WEIGHT), -math.inf)
        weights[~self.masked, self.committed] = 0
        return weights

    def best(self) -> tuple[np.ndarray, np.ndarray] | None:
        path = self.paths.best_path(*self.ends, self.weights(self.scores.best))
        if path is None:
            return None
        chosen = self.each, path[self.masked]
        return self.scores.token[chosen], self.scores.best[chosen]

    def draw(self, sampler: Sampler, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Draws a path of classes, then each token within its class, with what is left of its random number."""
        logits, rows, tempered, scale = self.logits, self.rows, self.scores, sampler.scale
        if sampler.filters:
            logits, rows = self.filtered(sampler), torch.arange(len(rows), device=rows.device)
        if scale != 1 or logits is not self.logits:
            tempered = ClassScores.read(self.backend.score_classes(logits, rows, self.classes, scale))
        numbers = np.zeros(len(self.masked))
        numbers[self.masked] = uniform
        drawn = self.paths.draw_path(*self.ends, self.weights(tempered.log_sums(scale)), numbers)
        if drawn is None:
            return None
        path, left = (array[self.masked] for array in drawn)
        token = draw_in_classes(self.backend, logits, rows, self.classes, path, scale, left)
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
        class_odds = self.paths.class_odds(*self.ends, self.weights(self.scores.log_sums()), path)[self.masked]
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
    ending = np.stack(np.broadcast_arrays(np.flatnonzero(final), end_class, end_state), dtype=np.int32)
    edges = np.concatenate([automaton.edges, ending], axis=1)
    edges = edges[:, np.isin(edges[1], token_class[allowed])]
    return TokenAutomaton(token_class[: allowed.max(initial=-1) + 1], final, sort_edges(edges))


def _finishing_exactly(automaton: TokenAutomaton, gen_length: int) -> np.ndarray:
    """[n, state]: whether exactly n tokens lead from the state to a final one."""
    _check_work(automaton, "gen_length, with no end token,", gen_length)
    source, _, target = automaton.edges
    table = np.zeros((gen_length + 1, len(automaton.final)), bool)
    table[0] = automaton.final
    for room in range(gen_length):
        table[room + 1, source[table[room, target]]] = True
    if not table[gen_length, 0]:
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
