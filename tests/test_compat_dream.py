import json
import math

import pytest
import torch
from plain import OfficialDream
from scipy import stats
from support import BACKENDS, CHECKPOINTS, DATA, Scripted, device_of, peaked, random_prompts, tiny

from dlmfast.compat.dream import diffusion_generate

PROMPT = torch.tensor(random_prompts(6))
GREEDY = {"alg": "entropy", "temperature": 0.0}
HISTORY = {"return_dict_in_generate": True, "output_history": True}
MASK = 7
# From Fast-dLLM's two Dream samplers (NVlabs/Fast-dLLM, 24cc59e) on dream-tiny, in fp32, with ties going to the left.
# For `eos_penalty` a logits hook added Dream-Coder's term. `masks` is how many each entry of the history holds.
FORK_CASES = [json.loads(line) for line in (DATA / "dream_fork_cases.jsonl").read_text().splitlines()]


def scripted(table, rows=1, **options):
    """The history [steps, rows, length] of a decode whose logits are `table`. Row i predicts the token after it."""
    options = {"max_new_tokens": len(table), "steps": len(table), "mask_token_id": MASK, **HISTORY, **options}
    model = Scripted(torch.cat([table, table[:1] * math.nan]))
    return torch.stack(diffusion_generate(model, torch.zeros(rows, 1).long(), **options).history).cpu()[..., 1:]


@pytest.mark.parametrize(("length", "steps", "counts"), [(32, 8, [3, 4, 4, 4, 4, 4, 4, 5]), (5, 5, [0, 1, 1, 1, 2])])
def test_counts_and_history(length, steps, counts):
    output = tiny("dream-tiny").diffusion_generate(PROMPT, max_new_tokens=length, steps=steps, **GREEDY, **HISTORY)
    masks = torch.tensor([length] + [int((x == 504).sum()) for x in output.history])
    assert (-masks.diff()).tolist() == counts
    assert torch.equal(output.history[-1], output.sequences) and output["sequences"] is output.sequences


def test_the_real_defaults_not_the_documented_ones():
    model = tiny("dream-tiny")
    spelled_out = {"max_new_tokens": 20, "steps": 512, "alg": "origin", "temperature": 1.0, "top_k": 50}
    assert torch.equal(
        model.diffusion_generate(PROMPT, seed=1), model.diffusion_generate(PROMPT, seed=1, **spelled_out)
    )
    assert model.diffusion_generate(PROMPT, max_length=9, return_dict_in_generate=True).history is None
    assert model.diffusion_generate(PROMPT, max_length=9).shape == (1, 9)
    assert model.diffusion_generate(PROMPT, max_length=9, max_new_tokens=1).shape == (1, 7)
    drawn = scripted(torch.linspace(0, -0.1, 200)[None], rows=600, mask_token_id=199, seed=0)
    assert set(drawn.flatten().tolist()) == set(range(50))


def test_the_checkpoints_own_generation_config_works():
    config = json.loads((CHECKPOINTS / "dream-tiny" / "generation_config.json").read_text())
    actual = diffusion_generate(tiny("dream-tiny"), PROMPT, config, steps=4, alg="entropy")
    assert torch.equal(actual, diffusion_generate(tiny("dream-tiny"), PROMPT, steps=4, top_k=None, **GREEDY))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("alg", ["maskgit_plus", "topk_margin"])
@pytest.mark.parametrize(("dtype", "first"), [(torch.bfloat16, 0), (torch.float32, 3)])
def test_confidences_that_tie_in_the_logits_dtype_commit_left_to_right(backend, alg, dtype, first):
    table = peaked([1] * 4, [2, 2.25, 2.5, 2.75]).to(device_of(backend), dtype)
    history = scripted(table, alg=alg, temperature=0.2, seed=0, backend=backend)
    assert (history[1, 0] != MASK).nonzero().flatten().tolist() == [first]


def test_entropy_ties_left_to_right_under_a_tight_top_p():
    history = scripted(peaked([1] * 4, [2, 3, 4, 5]).bfloat16(), alg="entropy", temperature=0.2, top_p=0.95, seed=0)
    assert (history[:, 0] != MASK).long().tolist() == [[0, 0, 0, 0], [1, 0, 0, 0], [1, 1, 0, 0], [1, 1, 1, 1]]


def test_topk_margin_ranks_on_the_top_two_whatever_is_drawn():
    table = torch.tensor([[0.5, 0.45, 0.05], [0.4, 0.3, 0.3], [0.34, 0.33, 0.33]]).log()
    table = torch.cat([table, torch.full((3, 5), -math.inf)], dim=1)
    assert (scripted(table, rows=50, alg="topk_margin", seed=0)[1, :, 1] != MASK).all()


def test_origin_fills_each_mask_with_the_steps_share():
    history = scripted(peaked([1] * 2000, [9] * 2000), steps=4, temperature=0.0, seed=0)
    assert stats.binomtest(int((history[0] != MASK).sum()), 2000, 0.24975).pvalue > 1e-3
    assert MASK not in history[-1]


def test_alg_temp_draws_positions_by_their_confidence():
    table = peaked([1] * 3, [1, 2, 4])
    history = scripted(table, rows=1500, alg="maskgit_plus", temperature=0.0, alg_temp=0.5, seed=0)
    expected = (table.double().softmax(1)[:, 1] / 0.5).softmax(0) * 1500
    assert stats.chisquare((history[1] != MASK).sum(0).numpy(), expected.numpy()).pvalue > 1e-3


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 0.1}, {"temperature": 1e-38}, {"temperature": 0.0}])
def test_a_winning_mask_is_never_the_token(options):
    table = peaked([MASK] * 3, [80] * 3)
    table[:, 2] = 1
    assert scripted(table, alg="entropy", **options)[-1].tolist() == [[2, 2, 2]]


def test_copies_are_adjacent_and_differ():
    ids = tiny("dream-tiny").diffusion_generate(torch.tensor([[1, 2], [3, 4]]), num_return_sequences=2, steps=4, seed=0)
    assert ids[:, 0].tolist() == [1, 1, 3, 3] and not torch.equal(ids[0], ids[1])


def test_rows_with_unequal_mask_counts_finish_as_they_would_alone():
    model, prompts = tiny("dream-tiny"), torch.tensor([[1, 504, 504, 504, 504, 2], [1, 2, 3, 4, 5, 6]])
    together = model.diffusion_generate(prompts, max_new_tokens=6, steps=3, **GREEDY)
    alone = [model.diffusion_generate(prompt[None], max_new_tokens=6, steps=3, **GREEDY) for prompt in prompts]
    assert 504 not in together and torch.equal(together, torch.cat(alone))


@pytest.mark.parametrize("make", [lambda: tiny("dream-tiny"), OfficialDream])
def test_hooks_see_what_upstream_shows_them(make):
    model, calls = make(), []
    prompts, mask = torch.tensor([[500, 500, 3], [4, 5, 6]]), torch.tensor([[0, 0, 1], [1, 1, 1]])

    def on_logits(step, x, logits):
        calls.append(("logits", step, int((x == 504).sum())))
        raw = tiny("dream-tiny")(x[1:]).logits[0]
        torch.testing.assert_close(logits[1], torch.cat([raw[:1], raw[:-1]]), atol=1e-3, rtol=0)
        return logits

    def on_tokens(step, x, logits):
        calls.append(("tokens", step, None if logits is None else tuple(logits.shape)))
        return x

    options = {"attention_mask": mask, "max_new_tokens": 2, "steps": 2, **GREEDY, **HISTORY}
    hooks = {"generation_logits_hook_func": on_logits, "generation_tokens_hook_func": on_tokens}
    hooked, plain = (
        diffusion_generate(model, prompts, **hooks, **options),
        diffusion_generate(model, prompts, **options),
    )
    shape = (2, 5, 509)
    assert calls == [
        ("tokens", None, None),
        ("logits", 0, 4),
        ("tokens", 0, shape),
        ("logits", 1, 4),
        ("tokens", 1, shape),
    ]
    assert torch.equal(torch.stack(hooked.history), torch.stack(plain.history))


def test_hooks_may_rewrite_logits_and_tokens():
    def on_tokens(step, x, logits):
        if step is None:
            x[:, -2:] = 11  # leaves nothing to do, until
        if step == 1:
            x[:, 0] = 504
        return x

    def on_logits(step, x, logits):
        return logits.index_fill(2, torch.tensor([42]), 1e4)

    hooks = {"generation_logits_hook_func": on_logits, "generation_tokens_hook_func": on_tokens}
    ids = tiny("dream-tiny").diffusion_generate(torch.tensor([[1, 2]]), max_new_tokens=2, steps=3, **hooks)
    assert ids.tolist() == [[42, 2, 11, 11]]


@pytest.mark.parametrize("case", FORK_CASES, ids=range(len(FORK_CASES)))
def test_fast_dllms_and_dream_coders_tokens_alone_and_in_a_batch(case):
    model, prompt, (longer,) = tiny("dream-tiny"), case["prompt"], random_prompts(10)
    output = model.diffusion_generate([prompt], **case["kwargs"], **HISTORY)
    assert output.sequences.tolist() == output.history[-1].tolist() == [prompt + case["expected"]]
    if "masks" in case:
        assert [int((x == 504).sum()) for x in output.history] == case["masks"]
    padding = len(longer) - len(prompt)
    mask = [[1] * len(longer), [0] * padding + [1] * len(prompt)]
    batch = model.diffusion_generate([longer, [500] * padding + prompt], attention_mask=mask, **case["kwargs"])
    assert batch[1].tolist() == [500] * padding + prompt + case["expected"]


@pytest.mark.parametrize("case", FORK_CASES[:5], ids=range(5))
def test_fast_dllms_and_dream_coders_tokens_on_the_official_object(case):
    options = case["kwargs"] | HISTORY
    if "block_length" not in options:
        options["generation_tokens_hook_func"] = lambda step, x, logits: x
    output = diffusion_generate(OfficialDream(), [case["prompt"]], **options)
    assert output.sequences.tolist() == [case["prompt"] + case["expected"]]
    if "masks" in case:
        assert [int((x == 504).sum()) for x in output.history] == case["masks"]


def test_which_keywords_choose_the_cached_sampler():
    def filled(**options):
        output = tiny("dream-tiny").diffusion_generate(
            PROMPT, max_new_tokens=40, steps=2, **GREEDY, **HISTORY, **options
        )
        assert 504 not in output.sequences
        return [(x[0, 6:] != 504).sum().item() for x in output.history]

    assert filled() == filled(dual_cache=False, threshold=0.9) == [19, 40]
    assert filled(block_length=None) == [1, 40]
    assert filled(dual_cache=True) == [1, 32, 33, 40]  # blocks of 32, though neither length nor steps divide


def test_a_threshold_where_the_steps_do_not_divide_the_masks():
    table, options = peaked([1] * 5, [9] * 5), {"alg": "confidence_threshold", "temperature": 0.0}
    assert (scripted(table, steps=2, **options) != MASK).sum((1, 2)).tolist() == [3, 5]
    assert (scripted(table, steps=7, **options) != MASK).sum((1, 2)).tolist() == [1, 2, 3, 4, 5, 5, 5]


def test_the_eos_penalty_fades_with_time():
    """Token 2 leads by 1. The penalty 3 log(1 - t + eps) is -20.7, -4.1, -2.1 and -0.9 in the four steps."""
    table = peaked([2] * 8, [6] * 8) + peaked([1] * 8, [5] * 8)
    history = scripted(table, steps=4, eos_penalty=3.0, pad_token_id=2, **GREEDY)
    assert sorted(history[-2, 0].tolist()) == [1] * 5 + [MASK] * 3 and history[-1, 0].tolist().count(2) == 3
    with pytest.raises(ValueError, match="pass pad_token_id"):
        scripted(table, eos_penalty=3.0)


def test_the_special_ids_change_nothing():
    model, options = tiny("dream-tiny"), {"steps": 4, **GREEDY}
    ids = {"pad_token_id": 500, "bos_token_id": 1, "eos_token_id": [500, 502]}
    assert torch.equal(model.diffusion_generate(PROMPT, **options, **ids), model.diffusion_generate(PROMPT, **options))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"repetition_penalty": 1.2}, "keyword 'repetition_penalty'"),
        ({"input_ids": PROMPT}, "did you mean 'inputs'"),
        ({"alg": "best"}, "alg 'best'"),
        ({"temperature": -1}, "temperature"),
        ({"alg_temp": -1}, "alg_temp"),
        ({"top_k": 0}, "top_k"),
        ({"alg": "confidence_threshold", "threshold": "high"}, "threshold must be"),
        ({"block_length": 0}, "block_length"),
        ({"block_length": 4, "generation_tokens_hook_func": print}, "calls no hooks"),
        ({"block_length": 4, "eos_penalty": 1}, "eos_penalty follows Dream's own schedule"),
        ({"eos_penalty": math.nan}, "eos_penalty must be"),
        ({"eos_penalty": 1, "pad_token_id": 509}, "pad_token_id 509 is outside"),
        ({"steps": 0}, "steps"),
        ({"max_length": 6}, "max_length"),
        ({"num_return_sequences": 0}, "num_return_sequences"),
        ({"generation_tokens_hook_func": lambda *_: None}, "generation_tokens_hook_func must return"),
    ],
)
def test_refused_by_name(options, cause):
    with pytest.raises(ValueError, match=cause):
        diffusion_generate(tiny("dream-tiny"), PROMPT, **options)
