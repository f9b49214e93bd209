"""The drop-in functions. Dream's own options are in test_compat_dream.py."""

import inspect
import itertools
import math

import pytest
import torch
from plain import OfficialDream, OfficialLlada
from support import BACKENDS, HAS_GPU, HOST_BACKENDS, Scripted, device_of, peaked, random_prompts, sampler_cases, tiny

import dlmfast
from dlmfast.compat import dream, fast_dllm

FUNCTIONS = {"llada": dlmfast, "dream": dream, "fast_dllm": fast_dllm}
FAST = [fast_dllm.generate, fast_dllm.generate_with_prefix_cache, fast_dllm.generate_with_dual_cache]
PROMPT = torch.tensor(random_prompts(7))
MASK = 7
# The interpreter has time for one of each kind.
INTERPRETED_CASES = ["llada-both-eos-flags", "dream-top-p", "fast-dual-threshold-early-finish"]


def check_case(case, model, **options):
    family, name = case["function"].split(".")
    if "attention_mask" in case:
        options["attention_mask"] = torch.tensor(case["attention_mask"])
    output = getattr(FUNCTIONS[family], name)(model, torch.tensor(case["prompt"]), **case["kwargs"], **options)
    ids, nfe = output if family == "fast_dllm" else (output, None)
    assert (ids.dtype, ids.tolist(), nfe) == (torch.int64, case["expected"], case.get("nfe"))


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("case", sampler_cases())
def test_conformance(case, backend):
    check_case(case, tiny(case["checkpoint"]), backend=backend)


@pytest.mark.kernels
@pytest.mark.parametrize("case", [case for case in sampler_cases() if HAS_GPU or case.id in INTERPRETED_CASES])
def test_conformance_on_triton(case):
    check_case(case, tiny(case["checkpoint"], "triton"), backend="triton")


@pytest.mark.parametrize("case", sampler_cases())
def test_conformance_on_official_objects(case):
    model = OfficialDream() if case["checkpoint"] == "dream-tiny" else OfficialLlada(honours_mask=False)
    check_case(case, model, **({"eot_id": case["special_ids"]["eot"]} if "special_ids" in case else {}))


def test_signatures_are_upstreams():
    def positional(function):
        return [name for name, p in inspect.signature(function).parameters.items() if p.kind != p.KEYWORD_ONLY]

    shared = ["steps", "gen_length", "block_length", "temperature"]
    flags = ["logits_eos_inf", "confidence_eos_eot_inf"]
    assert positional(dlmfast.generate) == [
        "model",
        "prompt",
        "attention_mask",
        *shared,
        "cfg_scale",
        "remasking",
        "mask_id",
        *flags,
    ]
    for function in FAST:
        assert positional(function) == ["model", "prompt", *shared, "remasking", "mask_id", "threshold", "factor"]


def test_the_older_form_with_steps_third():
    model = tiny("llada-tiny")
    expected = dlmfast.generate(model, PROMPT, steps=4, gen_length=16, block_length=8, cfg_scale=0.5)
    assert torch.equal(dlmfast.generate(model, PROMPT, 4, 16, 8, 0.0, 0.5, "low_confidence", 495), expected)
    assert torch.equal(dlmfast.generate(model, PROMPT, None, 4, 16, 8, 0.0, 0.5), expected)


@pytest.mark.parametrize("options", [{"policy": "dico"}, {"policy": "factor", "cache": "dual"}])
def test_policy_and_cache_keywords(options):
    model = tiny("llada-tiny")
    answer = dlmfast.decode(model, PROMPT, 16, 8, stop_at_eos=False, **options).tokens
    assert torch.equal(
        dlmfast.generate(model, PROMPT, gen_length=16, block_length=8, **options), torch.cat([PROMPT, answer], 1)
    )


def commits(model):
    """How many positions each step of one row filled."""
    masks = [int((ids[0] == MASK).sum()) for ids in model.calls] + [0]
    return [before - after for before, after in itertools.pairwise(masks)]


@pytest.mark.parametrize(
    ("steps", "gen_length", "block_length", "expected"),
    [
        (6, 14, 7, [3, 2, 2] * 2),
        (99, 3, 3, [1] * 3),
        (5, 10, 4, [2] * 5),
        (1, 6, 2, [2] * 3),
        (3, 8, 4, [4, 2, 2]),
        (2, 3, 128, [2, 1]),
    ],
)
def test_quotas_also_where_lengths_do_not_divide(steps, gen_length, block_length, expected):
    model = Scripted(peaked([MASK] * 15, [50] * 15))  # and the mask always wins
    ids = dlmfast.generate(model, [[1]], None, steps, gen_length, block_length, mask_id=MASK)
    assert commits(model) == expected and ids.tolist() == [[1] + [0] * gen_length]


def test_random_remasking_is_uniform_and_follows_torchs_seed():
    def first_filled():
        model = Scripted(peaked([1] * 4, [9, 1, 1, 1]))
        dlmfast.generate(model, torch.zeros(400, 0).long(), None, 4, 4, remasking="random", mask_id=MASK)
        return (model.calls[1] != MASK).sum(0).tolist()

    torch.manual_seed(0)
    counts = first_filled()
    torch.manual_seed(0)
    assert first_filled() == counts and sum(counts) == 400 and min(counts) > 70


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("temperature", "filled"), [(0.0, [[MASK, MASK, 1], [5, MASK, 1]]), (1e-6, [[5, MASK, MASK], [5, MASK, 1]])]
)
def test_end_tokens_are_committed_last(backend, temperature, filled):
    """When sampling, upstream leaves EOS ranked."""
    model = Scripted(peaked([5, 6, 1], [9, 9, 1]).to(device_of(backend)))
    options = {"confidence_eos_eot_inf": True, "mask_id": MASK, "eos_id": 5, "eot_id": 6, "backend": backend}
    assert dlmfast.generate(model, [[]], None, 3, 3, 3, temperature, **options).tolist() == [[5, 6, 1]]
    assert [ids[0].tolist() for ids in model.calls[1:]] == filled


def test_a_right_padded_batch_gives_the_left_padded_answers():
    model, options = tiny("llada-tiny"), {"steps": 4, "gen_length": 8, "cfg_scale": 1.0}
    left = dlmfast.generate(model, [[494, 5, 6], [1, 2, 3]], [[0, 1, 1], [1, 1, 1]], **options)
    right = dlmfast.generate(model, [[5, 6, 494], [1, 2, 3]], [[1, 1, 0], [1, 1, 1]], **options)
    assert torch.equal(left[:, 3:], right[:, 3:]) and right[0, :3].tolist() == [5, 6, 494]


@pytest.mark.parametrize("function", FAST)
def test_few_steps_and_a_threshold_still_finish_every_row(function):
    model, prompts = tiny("llada-tiny"), torch.tensor(random_prompts(7, 7, 7))
    ids, nfe = function(model, prompts, steps=2, gen_length=16, block_length=8, threshold=0.8)
    alone = [
        function(model, prompt[None], steps=16, gen_length=16, block_length=8, threshold=0.8) for prompt in prompts
    ]
    assert 495 not in ids and torch.equal(ids, torch.cat([each for each, _ in alone]))
    assert max(count for _, count in alone) <= nfe <= 16


@pytest.mark.parametrize("function", FAST)
def test_fast_dllm_takes_padded_rows(function):
    model, options = tiny("llada-tiny"), {"gen_length": 8, "block_length": 4, "threshold": 0.5}
    ids, _ = function(model, [[494, 5, 6], [1, 2, 3]], attention_mask=[[0, 1, 1], [1, 1, 1]], **options)
    alone = [function(model, [prompt], **options)[0][0].tolist() for prompt in ([5, 6], [1, 2, 3])]
    assert ids.tolist() == [[494, *alone[0]], alone[1]]


def two_way(confidences):
    c = torch.tensor(confidences, dtype=torch.float64)[:, None]
    return Scripted(torch.cat([c, 1 - c, torch.zeros(len(c), 6)], dim=1).log().float())


@pytest.mark.parametrize(
    ("confidences", "options", "expected"),
    [
        ([0.5, 0.5, 0.5], {"threshold": 0.5}, [3]),  # >=, where our own policy has >
        ([0.6, 0.7], {"threshold": 1.5}, [1, 1]),
        ([0.9, 0.9, 0.6], {"factor": 1.0, "threshold": 1.0}, [3]),  # only the last rank fails
        ([0.9, 0.9, 0.6, 0.6], {"factor": 1.0}, [2, 2]),
    ],
)
def test_fast_dllms_comparisons(confidences, options, expected):
    model = two_way(confidences)
    _, nfe = fast_dllm.generate(model, [[]], gen_length=len(confidences), mask_id=MASK, **options)
    assert commits(model) == expected and nfe == len(expected)


@pytest.mark.parametrize("function", [dlmfast.generate, *FAST])
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": math.inf}, "temperature"),
        ({"steps": 0}, "steps"),
        ({"remasking": "high_confidence"}, "remasking 'high_confidence'"),
        ({"top_p": 0.9}, "top_p"),
        ({"prompt": [[1], [1, 2]]}, "one length"),
    ],
)
def test_refused_by_name(function, options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        function(tiny("llada-tiny"), **{"prompt": PROMPT, **options})


def test_lladas_ids_are_the_defaults_for_a_model_that_tells_none():
    logits = torch.zeros(2, 126464)
    logits[:, [126081, 126336, 9]] = torch.tensor([3.0, 2.0, 1.0])
    assert dlmfast.generate(Scripted(logits), [[1]], gen_length=1, logits_eos_inf=True).tolist() == [[1, 9]]
    with pytest.raises(ValueError, match="eot_id 126348 is outside"):
        dlmfast.generate(OfficialLlada(honours_mask=True), PROMPT, confidence_eos_eot_inf=True)
