import json
import math

import pytest
import torch
from chain import MASK_ID, Chain
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BACKENDS, DATA, device_of, noise, peaked

import dlmfast

MASK = 7


def unmask(logits, tokens, policy, backend, **options):
    moved = tokens.to(device_of(backend))
    try:
        return dlmfast.unmask(logits.to(moved.device), moved, MASK, policy, backend, **options).cpu()
    finally:
        tokens.copy_(moved)


def with_confidences(confidences):
    """Token 0 has the given probability, and tokens 1 to 6 share the rest."""
    c = torch.tensor(confidences, dtype=torch.float64)[:, None]
    return torch.cat([c, (1 - c).expand(-1, 6) / 6, c * 0], dim=1).log().float()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        ("topk", [3]),
        ("topk:k=3", [1, 3, 4]),
        ("topk:k=99", [0, 1, 2, 3, 4]),
        ("threshold", [1, 3]),
        ("threshold:threshold=1", [3]),
        ("threshold:threshold=0", [0, 1, 2, 3, 4]),
        ("factor", [1, 3, 4]),  # 4 * 0.2 passes, 5 * 0.3 does not
        ("factor:factor=0.01", [3]),
        ("factor:factor=inf", [0, 1, 2, 3, 4]),
        ("entropy_bound", [1, 3]),  # the entropies run 0.07, 0.29, 0.86, 1.15
        ("entropy_bound:gamma=0.4", [1, 3, 4]),
        ("entropy_bound:gamma=0", [3]),
        ("margin", [1, 3, 4]),  # the margins run 6.4, 4.7, 3.2, 2.6
        ("margin:margin=inf,sure=0.9", [1, 3]),
        ("margin:margin=inf,sure=1", [3]),
    ],
)
def test_each_rule(backend, policy, expected):
    logits, tokens = with_confidences([0.4, 0.95, 0.7, 0.99, 0.8, 0.999]), torch.tensor([MASK] * 5 + [2])
    picked = unmask(logits, tokens, policy, backend)
    assert picked.dtype == torch.bool and picked.nonzero().flatten().tolist() == expected
    assert tokens.tolist() == [0 if p in expected else MASK for p in range(5)] + [2]


@pytest.mark.parametrize("backend", BACKENDS)
def test_order_among_equal_and_saturated_confidences(backend):
    logits = peaked([1, 2, 3, 4], [40, 200, 200, 201])
    assert unmask(logits, torch.full((4,), MASK), "topk:k=2", backend).tolist() == [False, True, False, True]
    assert unmask(logits[:3], torch.full((3,), MASK), "threshold:threshold=1", backend).tolist() == [False, True, False]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_confidence_equal_to_the_threshold_fails(backend):
    logits = torch.full((3, 8), -math.inf)
    logits[:, :2] = 1
    assert unmask(logits, torch.full((3,), MASK), "threshold:threshold=0.5", backend).tolist() == [True, False, False]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_writes_through_a_slice_and_nowhere_else(backend, dtype):
    tokens = torch.full((3, 10), MASK, dtype=dtype, device=device_of(backend))
    tokens[1] = 1
    logits = torch.full((3, 10, 8), math.nan, device=tokens.device)  # all that is not read
    logits[::2, 2:8:2] = peaked([4, 5, MASK], [9, 9, 30]).to(tokens.device)
    picked = dlmfast.unmask(logits[:, 2:8:2], tokens[:, 2:8:2], MASK, "topk:k=3", backend)
    assert picked.tolist() == [[True] * 3, [False] * 3, [True] * 3]
    assert tokens[0].tolist() == tokens[2].tolist() == [MASK, MASK, 4, MASK, 5, MASK, 0, MASK, MASK, MASK]
    assert tokens[1].tolist() == [1] * 10


@pytest.mark.parametrize("backend", BACKENDS)
def test_bad_logits_leave_the_tokens_as_they_were(backend):
    logits, tokens = noise(2, 3, 8), torch.full((2, 3), MASK)
    logits[1, 2, 0] = math.nan
    with pytest.raises(ValueError, match="row 1, position 2"):
        unmask(logits, tokens, "topk:k=3", backend)
    assert (tokens == MASK).all()
    assert unmask(logits, tokens, "topk:k=3", backend, check=False).tolist() == [[True] * 3, [True, True, False]]


RULES = st.one_of(
    st.builds("topk:k={}".format, st.integers(1, 9)),
    st.builds("threshold:threshold={}".format, st.floats(0, 0.99)),
    st.builds("factor:factor={}".format, st.floats(0.1, 9)),
    st.builds("entropy_bound:gamma={}".format, st.floats(0.01, 5)),
    st.builds("margin:margin={},sure={}".format, st.floats(0, 9), st.floats(0, 0.99)),
)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@settings(max_examples=25)
@given(policy=RULES, block=st.sampled_from([1, 5, 33, 70]), vocab=st.sampled_from([8, 300]), seed=st.integers(0, 2**31))
def test_back_ends_agree(backend, policy, block, vocab, seed):
    logits = noise(2, block, vocab, seed=seed) * 8
    expected = torch.where(noise(2, block, seed=seed + 1) > 0, MASK, 1)
    actual = expected.clone()
    assert torch.equal(unmask(logits, actual, policy, backend), unmask(logits, expected, policy, "torch"))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_policy_object(backend):
    class LeastConfident:
        def select(self, scores, state):
            return scores.confidence.where(scores.masked, 2).argmin()

    tokens = torch.tensor([1, MASK, MASK])
    assert unmask(peaked([2, 3, 4], [1, 5, 3]), tokens, LeastConfident(), backend).tolist() == [False, False, True]
    assert tokens.tolist() == [1, MASK, 4]


def test_a_loop_with_state_gives_the_conformance_tokens():
    cases = map(json.loads, (DATA / "policy_cases.jsonl").read_text().splitlines())
    cases = [case for case in cases if case["policy"].startswith("dico") and case["gen_length"] <= 48]
    assert any(case["block_length"] < case["gen_length"] for case in cases)
    for case in cases:
        chain, length, state = Chain(**case["chain"]), case["gen_length"], {}
        ids = torch.tensor([case["prompt"] + [MASK_ID] * length])
        for start in range(len(case["prompt"]), ids.shape[1], case["block_length"]):
            block = slice(start, start + case["block_length"])
            while (ids[:, block] == MASK_ID).any():
                logits = chain(ids).logits[:, block]
                dlmfast.unmask(logits, ids[:, block], MASK_ID, case["policy"], state=state, gen_length=length)
        assert ids[0, -length:].tolist() == case["tokens"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_state_carries_each_rows_memory_and_previous_logits(backend):
    seen = []

    class Watcher:
        needs = frozenset({"kl"})

        def select(self, scores, state):
            state.memory["calls"] = state.memory.get("calls", 0) + 1
            seen.append((state.memory["calls"], state.steps, state.block_start, scores.kl[0].item()))
            return []

    tokens, state = torch.tensor([[MASK, MASK], [1, MASK]]), {}
    even, skewed = with_confidences([0.5, 0.5]).expand(2, 2, 8), with_confidences([0.75, 0.75]).expand(2, 2, 8)
    unmask(even, tokens, Watcher(), backend, state=state)
    unmask(skewed, tokens, Watcher(), backend, state=state)
    unmask(even, torch.full((2, 2), MASK), Watcher(), backend, state=state)
    moved = pytest.approx(math.log(4 / 3) / 2, abs=1e-6)
    assert seen == [(1, 0, 0, math.inf)] * 2 + [(2, 1, 0, moved), (3, 2, 2, math.inf), (2, 1, 2, math.inf)]


def test_remasks_are_written_and_end_with_the_budget():
    class Undo:
        def select(self, scores, state):
            return dlmfast.Decision(remask=state.committed)

    logits, tokens, state, seen = peaked([2, 3, 4], [1, 5, 3]), torch.tensor([1, MASK, MASK]), {}, []
    while MASK in tokens:
        unmask(logits, tokens, Undo(), "cpu", state=state)
        seen.append(tokens.tolist())
    assert seen == [[MASK, 3, MASK], [MASK, MASK, 4], [MASK, 3, MASK], [MASK, 3, 4], [2, 3, 4]]


def test_each_step_may_bring_a_new_policy_object():
    class Position:
        def __init__(self, position):
            self.position = position

        def select(self, scores, state):
            return [self.position]

    logits, tokens, state = peaked([2, 3, 4], [1, 5, 3]), torch.full((3,), MASK), {}
    for position in (0, 2):
        unmask(logits, tokens, Position(position), "cpu", state=state)
    assert tokens.tolist() == [2, MASK, 4]


def test_a_state_serves_one_set_of_rows():
    state = {}
    dlmfast.unmask(noise(2, 9, 8), torch.full((2, 9), MASK), MASK, "dico", state=state)
    with pytest.raises(ValueError, match="this state is for policy Dico.* on 2 rows"):
        dlmfast.unmask(noise(3, 9, 8), torch.full((3, 9), MASK), MASK, "dico", state=state)
    with pytest.raises(ValueError, match="unfinished block of 9, but tokens has 4"):
        dlmfast.unmask(noise(2, 4, 8), torch.full((2, 4), MASK), MASK, "dico", state=state)


@pytest.mark.parametrize(
    ("tokens", "options", "cause"),
    [
        (torch.zeros(2, 3).long(), {"policy": "dico"}, "dico keeps state"),
        (torch.zeros(2, 3).long(), {"policy": "klass"}, "klass keeps state"),
        (torch.zeros(2, 3).long(), {"state": []}, "state must be a dict"),
        (torch.zeros(2, 3).long(), {"gen_length": 0}, "gen_length must be"),
        (torch.zeros(2, 4).long(), {}, r"\[2, 4\] and \[2, 3, 8\]"),
        (torch.zeros(2, 3), {}, "int32 or int64"),
        (torch.zeros(1, 3).long().expand(2, 3), {}, "expanded view"),
        (torch.zeros(2, 3, device="meta").long(), {}, "one device"),
        (torch.zeros(2, 3).long(), {"mask_id": 8}, "outside the vocabulary of 8"),
        (torch.zeros(2, 3).long(), {"mask_id": -1}, "mask_id"),
    ],
)
def test_bad_arguments(tokens, options, cause):
    with pytest.raises(ValueError, match=cause):
        dlmfast.unmask(noise(2, 3, 8), tokens, **{"mask_id": MASK, **options})
