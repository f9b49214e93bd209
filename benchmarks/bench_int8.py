"""int8 and 16-bit weights on a CPU: speed at LLaDA-8B's width, accuracy on real weights, and a full-size load.

The timings run in processes of their own, since oneDNN and MKL read their instruction set once, at the start.
"""

import functools
import json
import os
import re
import resource
import shutil
import statistics
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from new_process import in_new_process
from safetensors.torch import load_file, save_file
from workloads import CPU, TINY_LLADA, llada_8b_layers, tiled_model, write_random_checkpoint

import dlmfast
from dlmfast import _native
from dlmfast.bench.comparison import Comparison
from dlmfast.models.families import FAMILIES
from dlmfast.models.formats.float import FloatLinear
from dlmfast.models.forward_batch import Segment, forward_batch, pack
from dlmfast.models.synthetic import LLADA_8B, llada_config
from dlmfast.ops.cpu import CpuBackend

pytestmark = pytest.mark.usefixtures("on_a_cpu")

PROMPT, BLOCK, TOKENS_A_STEP = 128, 32, 4
# What holds torch to the same instructions. Its fp32 products never use VNNI.
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}


def decode(model, tokens_a_step=TOKENS_A_STEP, **options):
    prompt, policy = [list(range(PROMPT))], f"topk:k={tokens_a_step}"
    return dlmfast.decode(model, prompt, BLOCK, BLOCK, policy, cache="dual", stop_at_eos=False, **options)


def time_decodes(tiny, targets):
    """The int8 model is what a bf16 checkpoint loads as, so its activations are bf16."""
    config = TINY_LLADA if tiny else llada_8b_layers(3)
    quantized = tiled_model(config, torch.bfloat16, int8=True)

    def on_target(target, model):
        os.environ["DLMFAST_SIMD"] = target
        decode(model)

    variants = {f"int8, {target}": functools.partial(on_target, target, quantized) for target in targets}
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        variants[name] = functools.partial(on_target, targets[0], tiled_model(config, dtype))
    facts = {"case": "decode", "simd": targets[0], "layers": config["n_layers"], "tokens_a_step": TOKENS_A_STEP}
    comparison = Comparison("int8", facts, variants, CPU)
    for _ in range(1 if tiny else 4):  # the best of the rounds leaves out the cold one
        comparison.time_once(variants)
    return comparison.record()


@pytest.mark.parametrize("vectors", ["native", "avx2"])
def test_decode(benchmark, keep, tiny, vectors):
    available = _native.simd_targets()
    if vectors == "native":
        targets, env = [available[0], *({"avx512", "neon"} & set(available[1:]))], {}
    elif "avx2" in available:
        targets, env = ["avx2"], AVX2
    else:
        pytest.skip("this processor has no AVX2")
    keep(benchmark.pedantic(in_new_process, (time_decodes, tiny, targets), {"env": env}) | {"vectors": vectors})


@pytest.mark.parametrize("tokens", [BLOCK, PROMPT + BLOCK])
def test_product_beside_onednn(run_comparison, tiny, tokens):
    """The MLP's first product. oneDNN's is exact only with VNNI or AMX."""
    outputs, inputs = (96, 64) if tiny else (2 * 12288, 4096)
    x, weight = torch.randint(-127, 128, (tokens + outputs, inputs), dtype=torch.int8).split([tokens, outputs])
    scales, zeros = torch.ones(outputs), torch.zeros(outputs, dtype=torch.int64)
    packed = functools.cache(lambda: torch.ops.onednn.qlinear_prepack(weight, None))
    variants = {
        "dlmfast": lambda: CpuBackend().int8_linear((x, torch.ones(tokens)), (weight, scales), None, torch.float32),
        "oneDNN, packed": lambda: torch.ops.onednn.qlinear_pointwise(
            x.view(torch.uint8), 1.0, 0, packed(), scales, zeros, None, 1.0, 0, torch.float32, "none", [], ""
        ),
    }
    run_comparison(Comparison("int8", {"case": "product", "rows": tokens}, variants, CPU, rounds=5))


def test_bf16_product_of_many_tokens(run_comparison, tiny):
    """As in a pass without a cache, where arithmetic is the bound, and reading half the bytes gains nothing."""
    tokens, width = (8, 64) if tiny else (512, 4096)
    x, weight = torch.randn(tokens + width, width).split([tokens, width])
    variants = {
        name: functools.partial(FloatLinear.of(weight, None, dtype), x.to(dtype), CpuBackend())
        for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32))
    }
    run_comparison(Comparison("int8", {"case": "bf16 product", "rows": tokens}, variants, CPU))


def write_smollm_as_llada(folder):
    from huggingface_hub import snapshot_download

    source = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))
    # Dream has Llama's names.
    ours, theirs, tensors = FAMILIES["llada"].names, FAMILIES["dream"].names, load_file(source / "model.safetensors")
    names = {theirs[role].format(layer): ours[role].format(layer) for role in ours for layer in range(30)}
    renamed = {names[name.removesuffix(".weight")] + ".weight": tensor for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    config = llada_config(576, 30, 9, 1536, 49152) | {"n_kv_heads": 3, "weight_tying": True, "rope_theta": 1e5}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)


def as_q8_0(x):
    """What llama.cpp's Q8_0 keeps of weights and activations: int8 in groups of 32, each with an fp16 scale."""
    groups = x.unflatten(1, (-1, 32))
    scales = groups.abs().amax(2, keepdim=True) / 127
    return ((groups / scales).nan_to_num().round() * scales.half().float()).flatten(1)


def causal_log_probabilities(model, ids):
    """SmolLM2 was trained to attend to earlier tokens only."""
    batch = forward_batch(pack([Segment(np.array(ids), 0, len(ids), range(len(ids)), block_length=1)]), model.device)
    return model.logits(batch, CpuBackend()).float().log_softmax(1)


def divergences(folder, text):
    model, tokenizer = dlmfast.load(folder, "cpu", "float32")
    ids = tokenizer(text)["input_ids"][:768]
    exact = causal_log_probabilities(model, ids)
    model.head = FloatLinear.of(model.embedding.weight, None, model.dtype)
    for layer in (module for module in model.modules() if isinstance(module, FloatLinear)):
        layer.write_rows(0, as_q8_0(layer.state_dict()["weight"]))
        layer.register_forward_pre_hook(lambda _, inputs: (as_q8_0(inputs[0]), *inputs[1:]))
    models = {
        "Q8_0": model,
        "int8": dlmfast.load(folder, "cpu", quantize="int8")[0],
        "int8, fp32 activations": dlmfast.load(folder, "cpu", "float32", quantize="int8")[0],
        "bf16": dlmfast.load(folder, "cpu")[0],
    }
    kl, agreement = {}, {}
    for name, each in models.items():
        actual = causal_log_probabilities(each, ids)
        kl[name] = (exact.exp() * (exact - actual)).sum(1).mean().item()
        agreement[name] = (exact.argmax(1) == actual.argmax(1)).float().mean().item()
    return {"tokens": len(ids), "values": kl, "same_top_token": agreement}


@pytest.mark.hub
def test_kl_on_real_weights(benchmark, keep, tiny, tmp_path):
    if tiny:
        pytest.skip("a benchmark on real weights")
    write_smollm_as_llada(tmp_path)
    # A text that is in every checkout, and never changes.
    text = re.sub(r"\s+", " ", (Path(__file__).parent.parent / "LICENSE").read_text())
    keep({"group": "int8", "case": "kl", "device": "cpu", **benchmark.pedantic(divergences, (tmp_path, text))})


def drop_from_the_file_cache(paths):
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # pages that wait to be written would stay
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_read(paths):
    """The seconds to read the files into one small buffer, so without keeping them."""
    buffer, start = bytearray(1 << 20), time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start


def load_and_decode(folder):
    shards = sorted(Path(folder).glob("*.safetensors"))
    drop_from_the_file_cache(shards)
    read = plain_read(shards)
    drop_from_the_file_cache(shards)
    start = time.perf_counter()
    model, _ = dlmfast.load(folder, "cpu", quantize="int8")
    stamps = [time.perf_counter()]
    decode(model, 2, on_step=lambda _: stamps.append(time.perf_counter()))
    first, *cached = np.diff(stamps)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    seconds = {"load": stamps[0] - start, "first step": first, "cached step": statistics.median(cached)}
    return {"threads": torch.get_num_threads(), "values": {"peak bytes": peak, "plain read": read, **seconds}}


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="cannot drop files from the cache")
def test_full_size_load(benchmark, keep, request, tiny, tmp_path):
    if not (tiny or request.config.getoption("--full-size")):
        pytest.skip("needs --full-size, 16 GB of disk and 11 GB of memory")
    try:
        write_random_checkpoint(tmp_path, TINY_LLADA if tiny else LLADA_8B)
        figures = benchmark.pedantic(in_new_process, (load_and_decode, str(tmp_path)))
    finally:
        shutil.rmtree(tmp_path)
    keep({"group": "int8", "case": "full size", "device": "cpu", **figures})
