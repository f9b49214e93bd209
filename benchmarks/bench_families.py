"""The newer families on a CPU, against plain eager loops that do the work of their upstream samplers.

Each model has a share of the real one's layers, and the same share of its vocabulary, so the ratios carry over.
"""

import copy
import dataclasses
import functools
import itertools

import plain_families as plain
import pytest
import torch
from torch.nn import functional

import dlmfast
from dlmfast.bench.comparison import Comparison
from dlmfast.models import synthetic
from dlmfast.models.transformer import Transformer

CPU = torch.device("cpu")
PROMPT, BLOCK = 128, 32
# Each family's real shape, and the layers of it that run.
SHAPES = {
    "a2d-qwen3-mdlm": (synthetic.QWEN3_06B, 7),
    "a2d-qwen3-bd3lm": (synthetic.QWEN3_06B, 7),
    "llada2": (synthetic.LLADA2_MINI, 4),
    "llada2.1": (synthetic.LLADA2_MINI, 4),
    "nemotron": (synthetic.NEMOTRON_8B, 4),
    "illada": (synthetic.ILLADA_8B, 4),
    "llada-moe": (synthetic.LLADA_MOE_7B, 4),
    "sdar-moe": (synthetic.SDAR_30B, 4),
}
# The family, its upstream loop, the policy, the loop's number for it, the block's length and the answer's.
DECODES = [
    ("a2d-qwen3-mdlm", plain.uncached, "topk:k=8", 8, BLOCK, 64),
    ("a2d-qwen3-bd3lm", plain.cache_for_each_block, "topk:k=4", 4, BLOCK, 64),
    ("a2d-qwen3-bd3lm", plain.cache_for_each_block, "topk:k=1", 1, BLOCK, 64),
    ("llada2", plain.uncached, "topk:k=8", 8, BLOCK, 64),
    ("llada2.1", plain.editing, "edit:threshold=0,edit_threshold=0,max_post_steps=3", 4, BLOCK, 64),
    ("nemotron", plain.growing_cache, "topk:k=8", 8, BLOCK, 64),
    ("nemotron", plain.speculating, "speculate", 0, BLOCK, 6),
    ("illada", plain.uncached, "topk:k=8", 8, BLOCK, 32),
    ("llada-moe", plain.uncached, "topk:k=8", 8, BLOCK, 64),
    ("sdar-moe", plain.growing_cache, "topk:k=2", 2, 4, 64),
]
TINY = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 96, "vocab_size": 300, "mask_token_id": 299}

pytestmark = pytest.mark.usefixtures("on_a_cpu")


@functools.lru_cache(maxsize=1)
def models(family, tiny):
    """Our model and the plain one, in fp32."""
    config, layers = SHAPES[family]
    vocab = config["vocab_size"] * layers // config["num_hidden_layers"]
    # Where a layer is far larger than any cache, one can stand for all, or two if the last one differs.
    count = 1 if "llada2" in family else layers if "qwen3" in family else 2
    stored = [*(index % max(count - 1, 1) for index in range(layers - 1)), count - 1]
    config = config | {"num_hidden_layers": count, "first_k_dense_replace": 0, "dlmfast_family": family}
    config |= {"vocab_size": vocab, "mask_token_id": vocab - 1}
    if tiny:
        config |= TINY | {key: 8 for key in config if key.endswith("_intermediate_size")}
        config |= {"head_dim": None} if family == "llada-moe" else {}
    weights = synthetic.RandomWeights(config, CPU, torch.float32)
    model = Transformer(config, weights)
    model.layers = torch.nn.ModuleList(copy.copy(model.layers[index]) for index in stored)
    for layer in model.layers[:-1]:
        layer.is_last = False
    model.arch = dataclasses.replace(model.arch, layers=layers)
    return model, plain.PlainModel(weights, model, stored)


@pytest.mark.parametrize("case", DECODES, ids=[f"{case[0]}-{case[2].partition(',')[0]}" for case in DECODES])
def test_against_the_upstream_loop(run_comparison, tiny, case):
    family, loop, policy, number, block, length = case
    (model, plain_model), prompt, answers = models(family, tiny), torch.arange(PROMPT), {}

    def ours():
        answers["ours"] = dlmfast.decode(model, prompt, length, block, policy, stop_at_eos=False).tokens[0]

    @torch.no_grad()
    def upstream():
        tokens = functional.pad(prompt, (0, length), value=plain_model.mask_id)
        loop(plain_model, tokens, range(PROMPT, len(tokens), block), block, number)
        answers["plain"] = tokens[PROMPT:]

    facts = {"case": "decode", "family": family, "layers": model.arch.layers, "policy": policy}
    comparison = Comparison("families", facts, {"dlmfast": ours, "upstream loop": upstream}, CPU, rounds=2)
    run_comparison(comparison, warm_up=False)  # the best of the rounds leaves out the cold one
    assert torch.equal(answers["ours"], answers["plain"])


def test_a_step_after_a_long_prompt(run_comparison, tiny):
    """Only attention should take longer. Each call times one step inside a block."""
    model, _ = models("a2d-qwen3-bd3lm", tiny)

    def stepper(length):
        engine = dlmfast.Engine(model, batch_size=1)
        prompt = list(itertools.islice(itertools.cycle(range(PROMPT)), length))
        engine.add(prompt, gen_length=32 * BLOCK, policy="topk:k=1", stop_at_eos=False)
        engine.step()
        return engine.step

    variants = {f"prompt {length}": stepper(length) for length in (PROMPT, 8 * PROMPT)}
    run_comparison(Comparison("families", {"case": "step", "layers": model.arch.layers}, variants, CPU, rounds=9))
