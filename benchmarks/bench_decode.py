"""Whole decodes beside the baseline. Random weights make confidences meaningless, so the schedule is fixed."""

import functools
import statistics
import time
from types import SimpleNamespace

import pytest
import torch
from baseline import PlainModel, plain_decode

import dlmfast
from dlmfast.bench.comparison import Comparison
from dlmfast.bench.kernels import compare_decision
from dlmfast.models.formats.float import FloatLinear
from dlmfast.models.synthetic import DREAM_7B, LLADA_8B, RandomWeights, dream_config, llada_config, random_model
from dlmfast.ops.interface import Backend

TOKENS_A_STEP = 4


@pytest.fixture(scope="module", params=["LLaDA", "Dream"])
def case(request, device, tiny):
    """On a GPU the real shapes in bf16; on a CPU, LLaDA's proportions scaled down, in fp32."""
    llada = request.param == "LLaDA"
    if tiny:
        config = llada_config(32, 2, 2, 64, 300) if llada else dream_config(32, 2, 2, 1, 64, 300)
        name, dtype, lengths = f"tiny {request.param}", torch.float32, (12, 16, 8)
    elif device.type == "cuda":
        name, config = ("LLaDA-8B", LLADA_8B) if llada else ("Dream-7B", DREAM_7B)
        dtype, lengths = torch.bfloat16, (1000, 256, 32)
    elif llada:
        name, config = "LLaDA scaled down", llada_config(768, 12, 6, 2304, 8960)
        dtype, lengths = torch.float32, (256, 64, 32)
    else:
        pytest.skip("Dream's shapes are measured on a GPU")
    prompts = torch.randint(config["vocab_size"] - 1, (8, lengths[0]), generator=torch.Generator().manual_seed(0))
    facts = dict(zip(["prompt", "answer", "block"], lengths, strict=True))
    return SimpleNamespace(
        facts={"model": name, "dtype": str(dtype).removeprefix("torch."), **facts, "tokens_a_step": TOKENS_A_STEP},
        model=random_model(config, device, dtype),
        plain=functools.cache(lambda: PlainModel(RandomWeights(config, device, dtype))),
        prompts=prompts.to(device),
        lengths=lengths[1:],
        mask_id=config["mask_token_id"],
        shift=int(not llada),
    )


def ours(case, model=None, rows=1, **options):
    options = {"policy": f"topk:k={TOKENS_A_STEP}", "mask_id": case.mask_id, "stop_at_eos": False, **options}
    return lambda: dlmfast.decode(model or case.model, case.prompts[:rows], *case.lengths, **options).tokens


def baseline(case, model, **options):
    return functools.partial(
        plain_decode, model, case.prompts[:1], *case.lengths, TOKENS_A_STEP, case.mask_id, case.shift, **options
    )


def as_callable(case, function):
    """A callable that dlmfast knows nothing of, but for its device and Dream's shift."""
    function = functools.partial(function)
    function.device, function.model_type = case.prompts.device, "Dream" if case.shift else None
    return function


def products_alone(case, decode):
    """The matrix products that `decode` makes, and nothing else, on each fp32 path that torch offers."""
    calls, layers = [], [module for module in case.model.modules() if isinstance(module, FloatLinear)]
    hooks = [
        layer.register_forward_pre_hook(lambda m, x: calls.append((m, x[0].shape[:-1].numel()))) for layer in layers
    ]
    decode()
    for hook in hooks:
        hook.remove()
    plain = {layer: layer.state_dict()["weight"] for layer in layers}
    inputs = {(layer, rows): torch.randn(rows, plain[layer].shape[1]) for layer, rows in set(calls)}
    paths = {"F.linear": lambda layer, rows: torch.nn.functional.linear(inputs[layer, rows], plain[layer])}
    if any(layer.weight.is_mkldnn for layer in layers):
        paths["oneDNN, packed"] = lambda layer, rows: layer(inputs[layer, rows], Backend())
    if torch.backends.mkl.is_available():
        packed = {(layer, rows): torch.ops.mkl._mkl_reorder_linear_weight(plain[layer], rows) for layer, rows in inputs}
        paths["MKL, packed for each row count"] = lambda layer, rows: torch.ops.mkl._mkl_linear(
            inputs[layer, rows], packed[layer, rows], plain[layer], None, rows
        )

    def replay(path):
        for call in calls:
            path(*call)

    return {f"products alone: {name}": functools.partial(replay, path) for name, path in paths.items()}


def compare_decodes(run_comparison, case, label, variants, extra=None, rounds=2):
    """In fp32, all `variants` must give the same tokens."""
    answers, device = {}, case.prompts.device
    keeping = {name: lambda name=name, run=run: answers.update({name: run()}) for name, run in variants.items()}
    comparison = Comparison("decode", {"case": label, **case.facts}, keeping | (extra or {}), device, rounds)
    # On a CPU there is nothing to compile, and the best of the rounds leaves out the cold one.
    run_comparison(comparison, warm_up=device.type == "cuda")
    if case.facts["dtype"] == "float32":
        assert all(torch.equal(answer, answers["dlmfast"]) for answer in answers.values()), answers


@pytest.mark.parametrize("cache", ["dual", "prefix", None])
def test_cost_of_each_step(benchmark, keep, case, device, cache):
    stamps = []
    decode = ours(case, cache=cache, on_step=lambda _: stamps.append(time.perf_counter()))
    comparison = Comparison("steps", {}, {"dlmfast": lambda: (stamps.append(time.perf_counter()), decode())}, device)
    if device.type == "cuda":
        comparison.time_once(["dlmfast"])
    benchmark.pedantic(lambda: comparison.time_once(["dlmfast"]), rounds=1)
    count = case.facts["answer"] // TOKENS_A_STEP
    steps = [after - before for before, after in zip(stamps[-count - 1 : -1], stamps[-count:], strict=True)]
    decision = compare_decision(
        "topk:k=4", case.facts["block"], case.model.arch.vocab, case.model.dtype, device, 1
    ).run()
    seconds = {"step": statistics.median(steps), "decision": decision["seconds"]["dlmfast"]}
    keep({**comparison.record(), **case.facts, "case": cache or "none", "seconds": seconds, "steps": steps})


def test_batch(run_comparison, case, device):
    variants = {"dlmfast": ours(case, cache="dual"), "batch 8": ours(case, cache="dual", rows=8)}
    comparison = Comparison(
        "decode", {"case": "batch", **case.facts}, variants, device, rounds=2 if device.type == "cuda" else 1
    )
    run_comparison(comparison, warm_up=device.type == "cuda")


def test_dual_cache(run_comparison, case, device):
    variants = {"dlmfast": ours(case, cache="dual"), "baseline": baseline(case, case.plain(), dual_cache=True)}
    if device.type == "cuda":
        variants["eager"] = ours(case, cache="dual", graphs=False)
    extra = {"prefix cache": ours(case, cache="prefix")}
    # An answer that ends in its first block: the end token is whatever this one has halfway through that block.
    end = int(variants["dlmfast"]()[0, case.facts["block"] // 2])
    extra["early stop"] = ours(case, cache="dual", eos_id=end, stop_at_eos=True)
    extra |= products_alone(case, variants["dlmfast"]) if device.type == "cpu" else {}
    compare_decodes(run_comparison, case, "dual cache", variants, extra, rounds=3)


def test_no_cache(run_comparison, case, device):
    variants = {
        "dlmfast": ours(case),
        "baseline": baseline(case, case.plain()),
        "fused decision": ours(case, as_callable(case, case.plain())),
        "lean layer": ours(case, as_callable(case, case.model)),
    }
    extra = products_alone(case, variants["dlmfast"]) if device.type == "cpu" else {}
    compare_decodes(run_comparison, case, "no cache", variants, extra, rounds=1 if device.type == "cuda" else 2)


@pytest.mark.hub
def test_roberta(run_comparison, device, tiny):
    if tiny or device.type != "cpu":
        pytest.skip("a CPU benchmark on real weights")
    model, tokenizer = dlmfast.load("FacebookAI/roberta-base", "cpu")
    story = "The river ran past the old mill, and the children who lived in the village walked along it to school. "
    prompts = torch.tensor([tokenizer(story * 9)["input_ids"][:96]])
    facts = {"model": "roberta-base", "dtype": "float32", "prompt": 96, "answer": 64, "block": 32, "tokens_a_step": 4}
    case = SimpleNamespace(
        facts=facts, model=model, prompts=prompts, lengths=(64, 32), mask_id=tokenizer.mask_token_id, shift=0
    )
    compare_decodes(
        run_comparison,
        case,
        "masked LM",
        {"dlmfast": ours(case), "baseline": baseline(case, lambda ids: model(ids).logits)},
        rounds=3,
    )
