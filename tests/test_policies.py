import copy
import functools
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from chain import MASK_ID, Chain
from hypothesis import given, settings
from hypothesis import strategies as st
from support import BACKENDS, DATA, HAS_GPU, HOST_BACKENDS, Scripted, device_of, peaked, tiny

import dlmfast
from dlmfast.ops import backends
from dlmfast.ops.buffers import BLANK
from dlmfast.sampling.policies import Dico, resolve
from dlmfast.sampling.scores import BlockScores

CASES = [json.loads(line) for line in (DATA / "policy_cases.jsonl").read_text().splitlines()]
# The interpreter has time for the short cases only.
TRITON_CASES = [case for case in CASES if HAS_GPU or case["gen_length"] <= 32]
# From the KLASS authors' LLaDA sampler (shkim0116/KLASS, ad87ecb) on the same chains.
KLASS_CASES = [json.loads(line) for line in (DATA / "klass_cases.jsonl").read_text().splitlines()]
CASES += KLASS_CASES
TRITON_CASES += KLASS_CASES if HAS_GPU else [min(KLASS_CASES, key=lambda case: case["steps"])]


@functools.lru_cache(2)
def remembering_chain(**settings):
    """The chain is most of a case's time, and each back end in turn asks it for the same logits."""
    chain = Chain(**settings)
    return functools.cache(lambda ids: chain(torch.tensor([ids])).logits)


def check_case(case, backend):
    logits, device, calls = remembering_chain(**case["chain"]), device_of(backend), []

    def model(ids):
        calls.append(ids)
        (row,) = ids.tolist()
        return logits(tuple(row)).to(device, copy=True)

    prompt = torch.tensor(case["prompt"], device=device)
    lengths = case["gen_length"], case["block_length"]
    result = dlmfast.decode(model, prompt, *lengths, case["policy"], mask_id=MASK_ID, backend=backend)
    assert result.tokens.tolist() == [case["tokens"]]
    assert result.order.tolist() == [case["order"]]
    assert result.steps.tolist() == [case["steps"]]
    assert result.forwards.tolist() == [len(calls)] == [max(case["order"]) + 1]
    assert result.backend == backend


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_conformance(case, backend):
    check_case(case, backend)


@pytest.mark.kernels
@pytest.mark.parametrize("case", TRITON_CASES, ids=range(len(TRITON_CASES)))
def test_conformance_on_triton(case):
    check_case(case, "triton")


unit = st.sampled_from([0.0, 0.2, 0.3, 0.5, 0.6, 0.8, 0.95, 1.0])
DICOS = st.builds(
    Dico,
    seeds=st.integers(1, 12),
    rule=st.sampled_from(["factor", "threshold"]),
    factor=st.floats(0.1, 5),
    guidance=st.sampled_from(["exponential", "linear", "none"]),
    seeding=st.sampled_from(["soft_nms", "regular"]),
    tolerance=st.integers(0, 4),
    divide_steps=st.integers(0, 12),
    margin=st.sampled_from([0.0, 3.0, float("inf")]),
    **dict.fromkeys(["threshold", "alpha", "beta", "seed_threshold", "low", "sure", "gate"], unit),
)


@settings(max_examples=300)
@given(DICOS, st.lists(st.integers(1, 40), min_size=1, max_size=3), st.booleans(), st.integers(0, 2**31))
def test_native_dico_follows_the_reference(params, blocks, ties, seed):
    random = np.random.default_rng(seed)
    machines = [params.on(backends.resolve(name, torch.device("cpu"))) for name in HOST_BACKENDS]
    steps, unmasked, memories = 0, 0, [{}, {}]
    for length in blocks:
        masked = random.random(length) < 0.9
        while masked.any():
            odds = random.normal(1, 3, length).round(0 if ties else 9).astype(np.float32)
            values = np.stack([1 / (1 + np.exp(-odds)), np.abs(odds), np.ones_like(odds), odds])
            block = BlockScores(np.where(masked, 3, -1), np.where(masked, values, np.float32(BLANK)[:, None]))
            # The originals take the step first. Their copies must be untouched by that, and carry on alike.
            choices, originals, memories = [], memories, copy.deepcopy(memories)
            for machine, memory in zip(machines * 2, originals + memories, strict=True):
                choice = machine.select(block, dlmfast.RowState(sum(blocks), 0, unmasked, steps, memory))
                choices.append((sorted(choice.picks), choice.steps, choice.phase, choice.zones))
            assert choices == choices[:1] * 4
            picks, taken = choices[0][:2]
            assert len(picks) and masked[picks].all()
            masked[picks], steps, unmasked = False, steps + taken, unmasked + len(picks)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ("dicco", "unknown policy 'dicco' .did you mean 'dico'"),
        ("", "unknown policy ''"),
        ("dico:sedes=3", "unknown dico parameter 'sedes' .did you mean 'seeds'"),
        ("topk:threshold=0.5", "unknown topk parameter 'threshold'"),
        ("topk:k=0", "k must be an integer of at least 1"),
        ("topk:k=1.5", "k must be an integer"),
        ("topk:k=99999999999", "k must be at most"),
        ("topk:3", "write '3' as key=value"),
        ("topk:k=1,k=2", "k is given twice"),
        ("threshold:threshold=1.1", r"threshold must be a number in \[0, 1\]"),
        ("threshold:threshold=nan", "threshold must be"),
        ("threshold:threshold=high", "not 'high'"),
        ("factor:factor=-1", "factor must be"),
        ("entropy_bound:gamma=-1", "gamma must be"),
        ("dico:guidance=cubic", "unknown guidance 'cubic'"),
        ("dico:gate=2", "gate must be"),
        ("dico:seeds=0", "seeds must be"),
        ("dico:tolerance=-1", "tolerance must be"),
        ("klass:history_length=0", "history_length must be"),
        ("klass:kl_threshold=-1", "kl_threshold must be"),
        ("random:k=0", "k must be"),
        ("os.system:command=true", "unknown policy 'os.system'"),
        (3, "select"),
    ],
)
def test_bad_policies(policy, cause):
    with pytest.raises(ValueError, match=cause):
        resolve(policy)


def test_spaces_in_a_policy_are_ignored():
    assert resolve(" dico: seeds = 8, margin=inf, ") == Dico(seeds=8, margin=float("inf"))


class Returns:
    def __init__(self, answer=()):
        self.answer = answer

    def select(self, scores, state):
        return self.answer


class Broken(Returns):
    def __init__(self):
        self.answer = 1 / 0


def run(policy, backend="cpu", rows=1, block_length=4):
    model = Scripted(peaked([0, 1, 2, 3, 4], [1, 2, 5, 3, 4]).to(device_of(backend)))
    return dlmfast.decode(model, [[0]] * rows, 4, block_length, policy, mask_id=7, backend=backend)


@pytest.mark.parametrize(
    ("answer", "order"),
    [
        ([], [3, 0, 2, 1]),  # top-1 each time
        ([0, 2], [0, 1, 0, 2]),  # then these are no longer masked
        (torch.tensor([True, False, True, False]), [0, 1, 0, 2]),
        (np.arange(4), [0, 0, 0, 0]),
        (range(4), [0, 0, 0, 0]),
    ],
)
def test_forms_of_a_policy_objects_answer(answer, order):
    assert run(Returns(answer)).order.tolist() == [order]


@pytest.mark.parametrize("answer", [[4], [-1], [0.5], [True], None])
def test_a_policy_objects_bad_answer(answer):
    with pytest.raises(ValueError, match="Returns.select must return a bool mask of length 4"):
        run(Returns(answer))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_policy_object_has_state_for_each_row(backend):
    seen = []

    class Leftmost:
        def select(self, scores, state):
            state.memory["calls"] = state.memory.get("calls", 0) + 1
            seen.append((state.memory["calls"], state.steps, state.block_start, state.unmasked, scores.token.tolist()))
            return scores.masked.nonzero()[0]

    assert run(Leftmost(), backend, rows=2, block_length=2).order.tolist() == [[0, 1, 2, 3]] * 2
    expected = [(1, 0, 0, 0, [1, 2]), (2, 1, 0, 1, [-1, 2]), (3, 2, 2, 2, [3, 4]), (4, 3, 2, 3, [-1, 4])]
    assert seen[::2] == seen[1::2] == expected


def test_a_policy_named_by_its_class():
    assert run("test_policies.Returns:answer=2").order.tolist() == [[3, 1, 0, 2]]
    for text, cause in [
        ("nowhere.X", "could not import"),
        ("os.system", "no class"),
        ("test_policies.Returns:x=1", "'x'"),
        ("test_policies.Broken", "policy 'test_policies.Broken': ZeroDivisionError"),
    ]:
        with pytest.raises(ValueError, match=cause):
            resolve(text)


def test_the_random_policy_ignores_the_scores_and_follows_the_seed():
    def order(seed, **options):
        model = tiny("llada-tiny")
        return dlmfast.decode(model, [5, 6], 8, block_length=4, policy="random:k=3", seed=seed, **options).order[0]

    orders = torch.stack([order(seed, stop_at_eos=False) for seed in range(24)])
    assert (orders.sort().values == torch.tensor([0, 0, 0, 1, 2, 2, 2, 3])).all()
    assert set(orders[:, :4].argmax(1).tolist()) == {0, 1, 2, 3}
    assert torch.equal(order(3, stop_at_eos=False), orders[3])
    assert torch.equal(order(3, temperature=1.0), order(3, temperature=1.0, lookahead=2))


def test_naming_a_policy_does_not_import_torch():
    program = """
import sys
from dlmfast import Decision
from dlmfast.sampling import policies
for name in policies.BUILT_IN:
    policies.resolve(name)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_built_in_names_only(tmp_path, monkeypatch):
    (tmp_path / "must_not_run.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="unknown policy 'must_not_run.Mine'.*choose from: topk"):
        resolve("must_not_run.Mine", imports=False)
    assert resolve("topk:k=2", imports=False) == resolve("topk:k=2")
