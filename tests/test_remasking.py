"""Policies that remask, or that need logits and KL, through the whole engine."""

import math
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from support import BACKENDS, DATA, FAMILIES, HAS_GPU, HOST_BACKENDS, Scripted, device_of, peaked, random_prompts, tiny

import dlmfast
from dlmfast import Decision
from dlmfast.cli import main

MASK = 7


class Script:
    """Returns the listed answers in turn, then nothing, which commits the most confident position."""

    def __init__(self, *answers):
        self.answers = answers

    def select(self, scores, state):
        return self.answers[state.steps] if state.steps < len(self.answers) else []


class RemaskAll:
    def select(self, scores, state):
        return Decision(remask=torch.ones_like(scores.masked))


def run(policy, block_length=4, **options):
    """The answer is always 1, 2, 3, 4. By confidence its positions rank 1, 3, 2, 0."""
    model = Scripted(peaked([0, 1, 2, 3, 4], [1, 2, 5, 3, 4]))
    result = dlmfast.decode(model, [0], 4, block_length, policy, mask_id=MASK, **options)
    return result, [ids[0, 1:].tolist() for ids in model.calls]


def test_order_records_the_last_commit():
    result, seen = run(Script([0, 1], Decision(commit=[2, 3], remask=[0])))
    assert seen == [[MASK] * 4, [1, 2, MASK, MASK], [MASK, 2, 3, 4]]
    assert result.order.tolist() == [[2, 0, 1, 1]] and result.tokens.tolist() == [[1, 2, 3, 4]]


def test_a_masked_position_is_not_remasked_nor_a_committed_one_committed():
    _, seen = run(Script([0], Decision(commit=[0, 1], remask=[0, 1, 2])))
    assert seen[2] == [MASK, 2, MASK, MASK]


@pytest.mark.parametrize("block_length", [4, 2])
def test_the_budget_ends_every_decode(block_length):
    result, seen = run(RemaskAll(), block_length)
    assert result.tokens.tolist() == [[1, 2, 3, 4]]
    assert len(seen) == 8  # one commit a pass: the four positions, and the four remasked


def test_the_last_remask_is_cut_to_the_budget():
    again = Decision(commit=[3], remask=[0, 1, 2])
    _, seen = run(Script([0, 1, 2], again, [0, 1], Decision(commit=[2], remask=[0, 1, 3])))
    assert seen[-1] == [MASK, 2, 3, 4] and len(seen) == 5


def test_a_finished_block_stays():
    _, seen = run(Script([0, 1], [0], Decision(remask=[0, 1])), block_length=2)
    assert seen[1:] == [[1, 2, MASK, MASK], [1, 2, 3, MASK], [1, 2, MASK, 4]]


def test_infill_never_remasks_a_given_token():
    model = Scripted(peaked([0, 1, 2, 3, 4], [1, 2, 5, 3, 4]))
    result = dlmfast.infill(model, [MASK, 6, MASK, 5, MASK], policy=RemaskAll(), mask_id=MASK)
    assert result.tokens.tolist() == [0, 6, 2, 5, 4] and len(model.calls) == 8
    assert all(ids[0, 1::2].tolist() == [6, 5] for ids in model.calls)


def test_an_end_token_that_may_be_taken_back_does_not_stop_the_row():
    def model(ids):
        # Position 0 is the end token until position 1 is known.
        return peaked([0, 5 if ids[0, 2] == MASK else 1, 2, 3, 4], [9] * 5)[None]

    def tokens(*answers):
        return dlmfast.decode(model, [0], 4, 2, Script(*answers), mask_id=MASK, eos_id=5).tokens.tolist()

    assert tokens(Decision([0]), Decision([1], remask=[0])) == [[1, 2, 3, 4]]
    assert tokens(Decision([0]), Decision([1])) == [[5, 2, 5, 5]]  # it stops once the block is full
    assert tokens([0]) == [[5, 5, 5, 5]]  # and at once, under a policy that only commits


def test_steps_show_a_remask():
    steps = []
    run(Script([0, 1], Decision(commit=[2], remask=[0])), on_step=steps.append)
    assert steps[1].tokens.tolist() == [[MASK, 2, 3, MASK]]
    assert steps[1].committed.tolist() == [[False, False, True, False]]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (torch.ones(3, dtype=torch.bool), r"a mask of shape \[3\]"),
        (torch.ones(4, 8, dtype=torch.bool), r"a mask of shape \[4, 8\]"),
        (torch.ones(4, 2, dtype=torch.int64), r"indices of shape \[4, 2\]"),
        ([0, 4], "index 4, which is out of range"),
        ([[0], [1, 2]], "neither bools nor integers"),
        (torch.ones(4, dtype=torch.bfloat16), "neither bools nor integers"),
        (Decision(commit=[9]), "as `commit` index 9"),
        (Decision(remask=[-1]), "as `remask` index -1"),
    ],
)
def test_a_bad_answer_names_the_policy_and_the_cause(answer, cause):
    with pytest.raises(ValueError, match=rf"(?s)Script\.select must return .*{cause}"):
        run(Script(answer))


@pytest.mark.parametrize("needs", [{"kl", "logit"}, "logit", ["reverse_kl"], 3])
def test_an_unknown_need_is_refused_before_any_pass(needs):
    policy = Script()
    policy.needs = needs
    with pytest.raises(ValueError, match=r"unknown need of policy Script: .*choose from: logits, kl"):
        dlmfast.decode(lambda ids: pytest.fail("a pass"), [0], 4, 4, policy, mask_id=MASK)


class Reconsider:
    """Uses all that a policy can ask for, and records what it saw."""

    def __init__(self, needs=("logits", "kl")):
        self.needs, self.seen = set(needs), []

    def select(self, scores, state):
        self.seen.append((scores, state))
        if scores.logits is None:
            return []
        held = scores.logits.float().log_softmax(-1).cpu().gather(1, state.tokens[:, None])[:, 0]
        calm = scores.masked & (scores.kl < scores.kl[scores.masked].median())
        worst = held.where(state.committed, math.inf).argmin()
        return Decision(commit=calm, remask=worst if state.steps % 2 else [])


@pytest.mark.parametrize("backend", BACKENDS if HAS_GPU else HOST_BACKENDS)  # the interpreter would take a minute
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_kl_at_every_position_of_the_block(family, backend):
    model, (prompt,), policy, steps = tiny(family, backend), random_prompts(5), Reconsider(), []
    options = {"backend": backend, "stop_at_eos": False, "banned_ids": [3], "on_step": steps.append}
    dlmfast.decode(model, prompt, 7, 4, policy, **options)
    answers = [[model.config.mask_token_id] * 7] + [step.tokens[0].tolist() for step in steps]
    previous = {}
    for (scores, state), answer in zip(policy.seen, answers[:-1], strict=True):
        block = slice(state.block_start, state.block_start + 4)
        logits = model(torch.tensor([prompt + answer], device=device_of(backend))).logits[0]
        logits = (logits[4:-1] if family == "dream-tiny" else logits[5:])[block].clone()
        logits[:, 3] = -math.inf
        torch.testing.assert_close(scores.logits, logits, atol=1e-3, rtol=1e-3)
        assert state.tokens.tolist() == answer[block]
        now = torch.distributions.Categorical(logits=scores.logits.double().cpu())
        before = previous.get(state.block_start)
        kl = [math.inf] * len(logits) if before is None else torch.distributions.kl_divergence(before, now).tolist()
        assert scores.kl.tolist() == pytest.approx(kl, rel=1e-4, abs=1e-5)
        previous[state.block_start] = now


def test_a_policy_gets_only_what_it_names():
    for needs in ((), ("kl",), ("random",)):
        policy = Reconsider(needs)
        run(policy)
        scores, state = policy.seen[0]
        assert scores.logits is None
        assert (scores.kl is not None, state.random is not None) == ("kl" in needs, "random" in needs)


def test_editing_the_logits_leaves_the_kl_alone():
    class Vandal(Reconsider):
        def select(self, scores, state):
            scores.logits.zero_()
            self.seen.append(scores.kl.tolist())
            return []

    run(policy := Vandal())
    assert policy.seen == [[math.inf] * 4] + [[0] * 4] * 3


def test_a_policys_random_stream_follows_the_seed():
    class Shuffle:
        needs = frozenset({"random"})

        def select(self, scores, state):
            return state.random.choice(scores.masked.nonzero()[:, 0].numpy())

    orders = [run(Shuffle(), seed=seed)[0].order.tolist() for seed in (1, 1, 2, 3, 4)]
    assert orders[0] == orders[1] and orders != orders[:1] * 5


OWN_AND_KLASS = pytest.mark.parametrize(
    "policy", [Reconsider(), "klass:conf_threshold=0.1,kl_threshold=0.5"], ids=["own", "klass"]
)


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("cache", [None, "prefix", "dual"])
@pytest.mark.parametrize("family", FAMILIES)
@OWN_AND_KLASS
def test_a_row_in_a_batch_with_graphs_and_lookahead_equals_the_row_alone(policy, family, cache, backend):
    prompts = random_prompts(3, 9, 6)
    options = {"gen_length": 10, "block_length": 4, "policy": policy, "cache": cache, "backend": backend}
    options |= {"cfg_scale": 0.5, "temperature": 0.7} if backend == "torch" else {}
    together = dlmfast.decode(tiny(family), prompts, batch_size=2, graphs=True, lookahead=3, seed=5, **options)
    for row, prompt in enumerate(prompts):
        alone = dlmfast.decode(tiny(family), prompt, seed=5 + row, **options)
        assert torch.equal(together.tokens[row], alone.tokens[0]) and torch.equal(together.order[row], alone.order[0])


@pytest.mark.parametrize("family", ["sdar-tiny", "a2d-qwen3-bd3lm-tiny", "fast-dllm-v2-tiny"])
@OWN_AND_KLASS
def test_a_block_causal_models_cache_stays_exact(policy, family):
    model, prompts = dlmfast.load(DATA / "families" / family, "cpu")[0], [[5, 6, 7], [8, 9, 10, 11, 12, 13]]
    options = {"gen_length": 13, "block_length": 8, "sub_block_length": 4, "policy": policy, "stop_at_eos": False}
    cached = dlmfast.decode(model, prompts, lookahead=3, **options)
    plain = dlmfast.decode(model, prompts, cache="none", **options)
    assert torch.equal(cached.tokens, plain.tokens) and torch.equal(cached.order, plain.order)
    assert (plain.order >= 0).all()


@pytest.mark.heavy
def test_the_manual_goes_from_a_policy_to_its_table(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parent.parent / "docs" / "custom-policies.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    namespace = {}
    for language, filename, code in re.findall(r"(?ms)^```(\w+) ?(\S*)\n(.*?)^```", page):
        if filename:
            Path(filename).write_text(code)
        elif language == "python":
            exec(code, namespace)
        else:
            assert all(main(shlex.split(line)[1:]) == 0 for line in code.splitlines())
    del sys.modules["mine"]
    assert len(Path("mine.py").read_text().splitlines()) < 25

    def table(text):
        rows = re.findall(r"(?m)^\| (topk|threshold|threshold 0.3|mine.Recheck) +\| +([\d.]+) \| +([\d.]+) \|", text)
        return [float(figure) for _, *figures in rows[:4] for figure in figures]

    # Another processor's rounding may change a Sudoku or two.
    assert len(table(page)) == 8 and table(capsys.readouterr().out) == pytest.approx(table(page), rel=0.03)


def test_the_surplus_of_a_block_causal_models_last_block_adds_nothing_to_the_budget():
    model, _ = dlmfast.load(DATA / "families" / "sdar-tiny", "cpu")
    result = dlmfast.decode(model, [1], 2, 8, RemaskAll(), stop_at_eos=False)
    assert result.forwards.tolist() == [7 + 2]  # one commit a pass: the block's seven masks, and the two remasked
