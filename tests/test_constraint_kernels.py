"""A constraint's step on every back end, against brute force. The automaton is written out."""

import collections
import dataclasses
import itertools
import math
import re

import numpy as np
import pytest
import torch
from support import BACKENDS, HOST_BACKENDS, device_of, interpreted, noise

from dlmfast import _native
from dlmfast.automata.automaton import from_bytes
from dlmfast.automata.bound import BoundConstraint
from dlmfast.automata.dfa import NO_LIMIT, Dfa
from dlmfast.ops import backends
from dlmfast.ops.buffers import BAD_LOGITS, Banned, SamplerInput
from dlmfast.ops.cpu import CpuBackend
from dlmfast.ops.token_classes import ClassScores, TokenClasses
from dlmfast.sampling.sampler import Sampler
from dlmfast.sampling.scores import BlockScores

TOKENS = [b"a", b"b", b"ab", b"c", b"d", b"\xc3", b"\xa9", b"x", None, None, None]
ENDS, MASK = (8, 9), 10
# The table is this regex's automaton. "c" and "d" share a class, and "é" takes two tokens.
PATTERN = "(ab|é)[cd]*b?".encode()
MOVES = {0: {b"a": 1, b"\xc3": 2}, 1: {b"b": 3}, 2: {b"\xa9": 3}, 3: {b"c": 3, b"d": 3, b"b": 4}, 4: {}}


def resolve(backend):
    return backends.resolve(backend, device_of(backend))


def bind(gen_length, ends=ENDS, banned=()):
    table = np.full((len(MOVES), 256), -1, np.int32)
    for state, moves in MOVES.items():
        table[state, list(map(ord, moves))] = list(moves.values())
    automaton = from_bytes(Dfa.of(table, [False, False, False, True, True]), TOKENS)
    return BoundConstraint(automaton, gen_length, gen_length, len(TOKENS), ends, (MASK, *banned))


def valid(answer, ends):
    length = next((i for i, token in enumerate(answer) if token in ends), len(answer))
    if any(token not in ends for token in answer[length:]) or any(TOKENS[token] is None for token in answer[:length]):
        return False
    return bool(re.fullmatch(PATTERN, b"".join(TOKENS[token] for token in answer[:length])))


def enumerate_blocks(answer, start, stop, logits, ends=ENDS, banned=()):
    """The probability of each filling of the block that can still become a valid answer."""
    usable = [token for token in range(MASK) if token not in banned]
    answers = itertools.product(*(usable if token == MASK else [token] for token in answer))
    blocks = list({each[start:stop] for each in answers if valid(each, ends)})
    masked = [i for i, token in enumerate(answer[start:stop]) if token == MASK]
    table = logits.double().tolist()
    logs = torch.tensor([sum(table[i][block[i]] for i in masked) for block in blocks], dtype=torch.float64)
    return dict(zip(blocks, logs.log_softmax(0).tolist(), strict=True))


def plain_scores(backend, block, logits, banned=()):
    source = np.where(np.array(block) == MASK, np.arange(len(block)), -1)
    on_device = torch.from_numpy(source)[None].to(logits.device)
    token, values, _ = backend.decide(SamplerInput(logits[None], MASK, None, on_device, Banned(banned))).read()
    return BlockScores(token[0], values[:, 0]), source


def step(backend, bound, answer, start, logits, uniform=None, **sampling):
    logits, backend = logits.to(device_of(backend)), resolve(backend)
    plain, source = plain_scores(backend, answer[start : start + len(logits)], logits)
    return plain, bound.apply(backend, np.array(answer), start, plain, logits, source, Sampler(**sampling), uniform)


def check_marginals(scores, blocks):
    for i in scores.masked():
        own = np.logaddexp.reduce([log for block, log in blocks.items() if block[i] == scores.token[i]])
        others = np.logaddexp.reduce([log for block, log in blocks.items() if block[i] != scores.token[i]])
        assert scores.confidence[i] == pytest.approx(math.exp(own), rel=1e-4, abs=1e-30)
        assert scores.log_odds[i] == pytest.approx(own - others, rel=1e-5, abs=1e-4)


def filled(answer, start, scores):
    return tuple(np.where(scores.token >= 0, scores.token, answer[start : start + len(scores.token)]).tolist())


M = MASK
CASES = {
    "whole answer": ([M, M, M, M], 0, 4, {}),
    "room after the block": ([M, M, M, M], 0, 2, {}),
    "little room": ([M, M], 0, 1, {}),
    "second block": ([5, M, M, M, M], 1, 4, {}),
    "committed inside": ([M, M, 4, M, M], 0, 5, {}),
    "committed end": ([M, M, 9, M], 0, 4, {}),
    "after the end": ([2, 8, M, M], 2, 4, {}),
    "banned tokens": ([M, M, M, M], 0, 4, {"banned": (2, 3, 8)}),
    "end tokens banned": ([M, M, M, M], 0, 2, {"banned": ENDS}),
    "no end token": ([M, M, M, M], 0, 3, {"ends": ()}),
    "an end token with text": ([M, M, M], 0, 3, {"ends": (4,)}),
}


# At a spread of 1000, the weights of valid paths lie far below the smallest double.
@pytest.mark.parametrize("spread", [2, 1000])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", BACKENDS)
def test_path_and_marginals_equal_brute_force(backend, case, spread):
    answer, start, stop, settings = CASES[case]
    bound = bind(len(answer), **settings)
    for seed in range(1 if interpreted(backend) else 2):
        logits = noise(stop - start, len(TOKENS), seed=seed) * spread
        blocks = enumerate_blocks(answer, start, stop, logits, **settings)
        plain, scores = step(backend, bound, answer, start, logits)
        assert filled(answer, start, scores) == max(blocks, key=blocks.get)
        check_marginals(scores, blocks)
        np.testing.assert_array_equal(scores.values[1:3], plain.values[1:3])
        if spread == 2 and not interpreted(backend):
            uniform = np.random.default_rng(seed).random(stop - start)
            _, drawn = step(backend, bound, answer, start, logits, temperature=3.0, uniform=uniform)
            assert filled(answer, start, drawn) in blocks
            check_marginals(drawn, blocks)


@pytest.mark.parametrize("top_k", [None, 7])
def test_drawn_paths_have_the_right_frequencies(top_k):
    from scipy.stats import chisquare

    answer, logits, draws = [M] * 4, noise(3, len(TOKENS), seed=3), 2000
    tempered = logits / 1.5
    if top_k:
        tempered[:, MASK] = -math.inf
        tempered[tempered < tempered.topk(top_k).values[:, -1:]] = -math.inf
    expected = {block: draws * math.exp(log) for block, log in enumerate_blocks(answer, 0, 3, tempered).items()}
    backend, bound, seen = resolve("cpu"), bind(4), collections.Counter()
    plain, source = plain_scores(backend, answer[:3], logits)
    for uniform in np.random.default_rng(0).random((draws, 3)):
        scores = bound.apply(backend, np.array(answer), 0, plain, logits, source, Sampler(1.5, None, top_k), uniform)
        seen[filled(answer, 0, scores)] += 1
    possible = [block for block, count in expected.items() if count > 0]
    assert set(seen) <= set(possible) and len(seen) > 3
    assert chisquare([seen[block] for block in possible], [expected[block] for block in possible]).pvalue > 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_back_end_draws_the_same_path(backend):
    answer, bound = [M, M, M, 3, M], bind(5)
    for seed in range(2 if interpreted(backend) else 20):
        logits, uniform = noise(5, len(TOKENS), seed=seed), np.random.default_rng(seed).random(5)
        sampling = {"temperature": 0.8, "top_p": 0.7 if seed % 2 else None, "uniform": uniform}
        ours, reference = (step(each, bound, answer, 0, logits, **sampling)[1] for each in (backend, "torch"))
        np.testing.assert_array_equal(ours.token, reference.token)
        np.testing.assert_allclose(ours.values, reference.values, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("temperature", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_a_filter_that_drops_every_valid_token_still_gives_a_match(backend, temperature):
    logits = noise(4, len(TOKENS))
    logits[:, 7] = 50
    sampling = {"temperature": temperature, "top_k": 1, "uniform": np.full(4, 0.5)}
    assert valid(step(backend, bind(4), [M] * 4, 0, logits, **sampling)[1].token.tolist(), ENDS)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_logits_that_rule_out_every_match_are_bad(backend, temperature):
    logits, sampling = noise(3, len(TOKENS)), {"temperature": temperature, "uniform": np.full(3, 0.5)}
    logits[0, [0, 2, 5]] = torch.finfo(torch.float32).min
    assert valid(step(backend, bind(3), [M] * 3, 0, logits, **sampling)[1].token.tolist(), ENDS)
    logits[0, [0, 2, 5]] = -math.inf
    assert (step(backend, bind(3), [M] * 3, 0, logits, **sampling)[1].token == BAD_LOGITS).all()


def test_positions_outside_the_answer_keep_their_scores():
    backend, logits = resolve("cpu"), noise(6, len(TOKENS))
    plain, source = plain_scores(backend, [7, 7, M, M, M, M], logits)
    scores = bind(3).apply(backend, np.full(3, M), -2, plain, logits, source, Sampler())
    _, alone = step("cpu", bind(3), [M] * 3, 0, logits[2:5])
    np.testing.assert_array_equal(scores.token, [-1, -1, *alone.token, plain.token[5]])
    np.testing.assert_array_equal(scores.values[:, [0, 1, 5]], plain.values[:, [0, 1, 5]])
    np.testing.assert_array_equal(scores.values[:, 2:5], alone.values)


def bind_counting(gen_length, ends=ENDS):
    """For `(x[ab]{0,3}c)+`, whose repeat is counted."""
    table = np.full((3, 256), -1, np.int32)
    table[[0, 1, 1, 1, 2], list(b"xabcx")] = 1, 1, 1, 2, 1
    counter = {"limit": np.array([NO_LIMIT, 3, NO_LIMIT], np.int32), "counts": np.array([False, True, False])}
    automaton = from_bytes(dataclasses.replace(Dfa.of(table, [False, False, True]), **counter), TOKENS)
    return BoundConstraint(automaton, gen_length, gen_length, len(TOKENS), ends, (MASK,))


@pytest.mark.parametrize(
    ("answer", "start", "stop", "ends"),
    [
        ([7, M, M, M, M], 1, 5, ENDS),
        ([7, 2, M, M, M, M], 2, 4, ENDS),
        ([7, M, M, 2, M], 0, 5, ENDS),
        ([7, M, M, M, M], 1, 3, ()),
    ],
)
def test_paths_under_a_counter_equal_brute_force(answer, start, stop, ends, monkeypatch):
    monkeypatch.setitem(globals(), "PATTERN", b"(x[ab]{0,3}c)+")
    bound = bind_counting(len(answer), ends)
    for seed in range(3):
        logits = noise(stop - start, len(TOKENS), seed=seed)
        logits[:, 2] += 4  # "ab", which soon passes the limit
        blocks = enumerate_blocks(answer, start, stop, logits, ends)
        for backend in HOST_BACKENDS:
            assert filled(answer, start, step(backend, bound, answer, start, logits)[1]) == max(blocks, key=blocks.get)
            sampling = {"temperature": 1.0, "uniform": np.random.default_rng(seed).random(stop - start)}
            assert filled(answer, start, step(backend, bound, answer, start, logits, **sampling)[1]) in blocks


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_an_answer_past_its_count_cannot_finish(backend):
    answers = np.array([[7, 2, M, 0, M], [7, 2, 0, 2, M], [7, 2, 0, 0, M]])
    bound = bind_counting(5)
    assert [bound.can_finish(resolve(backend), each, each == M, 1, 5) for each in answers] == [False] * 3
    assert bound.can_finish(resolve(backend), np.array([7, 2, 0, M, M]), np.arange(5) > 2, 1, 5)


def class_case(vocab, dominant, dtype):
    """Classes of many sizes, one of them empty; rows with ties, with -inf, and with one very sure token a class."""
    random = np.random.default_rng(vocab)
    shares = np.array([1, 40 if dominant else 3, 3, 0, 2, 0.1])
    token_class = random.choice(np.arange(-1, 5), vocab - 3, p=shares / shares.sum()).astype(np.int32)
    token_class[[1, -1]] = 5, 6
    logits = noise(5, vocab + 5, seed=vocab)[:, :vocab] * 3
    logits[1] = logits[1].round()
    logits[2, torch.from_numpy(random.random(vocab) < 0.7)] = -math.inf
    logits[2, np.flatnonzero(token_class == 1)] = -math.inf
    logits[3, np.unique(token_class, return_index=True)[1]] = 900
    return logits.to(dtype), TokenClasses(token_class)


def check_classes(backend, device, vocab, dominant, dtype, scale):
    logits, classes = class_case(vocab, dominant, dtype)
    assert (classes.dominant >= 0) == dominant
    rows = torch.tensor([4, 1, 2, 3])
    packed = backend.score_classes(logits.to(device), rows.to(device), classes, scale)
    scores = ClassScores.read(packed)
    for (i, row), which in itertools.product(enumerate(logits[rows].double().numpy()), range(classes.count)):
        members = np.flatnonzero((classes.token_class == which) & (row[: len(classes.token_class)] > -math.inf))
        expected = (-math.inf, -math.inf, -1)
        if len(members):
            token = members[row[members].argmax()]
            others = (row[members[members != token]] - row[token]) * scale
            expected = (row[token], pytest.approx(np.logaddexp.reduce(others), rel=1e-6, abs=1e-5), token)
        assert tuple(field[i, which] for field in scores) == expected
    if device.type == "cuda":
        again = backend.score_classes(logits.to(device), rows.to(device), classes, scale)
        assert torch.equal(again.view(torch.int32), packed.view(torch.int32))


CLASS_CASES = [
    (37, True, torch.float32, 1.0),
    (509, False, torch.float16, 0.3),
    (4999, True, torch.bfloat16, 2.0),
    (9001, False, torch.float32, 1.0),
    (151936, True, torch.bfloat16, 1.0),
]


@pytest.mark.parametrize("case", CLASS_CASES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
def test_score_classes(backend, case):
    if interpreted(backend) and case[0] > 10_000:
        pytest.skip("too slow for the interpreter")
    check_classes(resolve(backend), device_of(backend), *case)


@pytest.mark.parametrize("case", CLASS_CASES[:-1], ids=str)
def test_the_kernels_for_sampling_equal_the_reference(case):
    logits, classes = class_case(*case[:3])
    filled_classes = np.flatnonzero(np.diff(classes.first_member)).astype(np.int32)
    rows, chosen = torch.tensor([4, 1, 3, 0]).repeat(len(filled_classes)), filled_classes.repeat(4)
    results = []
    for backend in map(resolve, ("cpu", "torch")):
        plain, scaled = backend.score_classes_twice(logits, rows, classes, 0.7)
        uniform = np.random.default_rng(0).random(len(rows))
        results.append(
            [*plain, *scaled, backend.draw_in_classes(logits, rows, classes, 0.7, scaled, chosen, uniform).numpy()]
        )
    for ours, reference in zip(*results, strict=True):
        np.testing.assert_allclose(ours, reference, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("simd", _native.simd_targets())
def test_score_classes_on_every_simd_target(simd):
    for case in CLASS_CASES[:-1]:
        check_classes(CpuBackend(simd), torch.device("cpu"), *case)


def test_the_binding_refuses_indices_out_of_range():
    bound, logits = bind(3), noise(3, len(TOKENS))
    with pytest.raises(ValueError, match="past the logits"):
        CpuBackend().score_classes(logits[:, :5], torch.arange(3), bound.classes, 1.0)
    with pytest.raises(ValueError, match="past the logits"):
        CpuBackend().score_classes(logits, torch.tensor([3]), bound.classes, 1.0)
    weights = np.zeros((3, bound.classes.count))
    with pytest.raises(ValueError, match="no state"):
        _native.best_path(bound.graph._replace(target=bound.graph.target + 1), 0, bound.allowance(0) >= 0, weights)
    with pytest.raises(ValueError, match="no weight"):
        _native.best_path(bound.graph, 0, bound.allowance(0) >= 0, weights[:, 1:])
