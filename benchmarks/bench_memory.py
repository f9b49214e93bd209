"""Peak memory of a decode, above the weights, as torch's allocator counts it."""

import itertools

import torch
from baseline import PlainModel, plain_decode
from workloads import TINY_SDAR

import dlmfast
from dlmfast.models.synthetic import RandomWeights, llada_config, random_model


def peak_bytes(function, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def decode(model, lengths, answer, **options):
    prompts = [[1] * length for length in lengths]
    return lambda: dlmfast.decode(model, prompts, answer, 32, "topk:k=16", stop_at_eos=False, graphs=False, **options)


def test_logits_and_decision(benchmark, keep, device, tiny):
    """The model is narrow, so that its own activations, which this figure includes, are a small part of it."""
    prompt, answer, vocab = (20, 32, 500) if tiny else (1000, 256, 126464)
    config = llada_config(32, 2, 2, 64, vocab)
    ours, plain = (
        decode(random_model(config, device), [prompt], answer),
        PlainModel(RandomWeights(config, device, torch.float32)),
    )
    ids = torch.ones(1, prompt + answer - 32, dtype=torch.int64, device=device)
    benchmark.pedantic(ours, rounds=1)
    figures = {
        "dlmfast": peak_bytes(ours, device),
        "baseline": peak_bytes(lambda: plain_decode(plain, ids, 32, 32, 32, vocab - 1), device),
    }
    keep({"group": "memory", "case": "logits", "device": device.type, "bytes": figures})


def test_ten_times_the_prompt(benchmark, keep, device, tiny):
    """A padded batch with a cache: the case in which an attention mask could make memory quadratic."""
    model, short = random_model(llada_config(128, 2, 4, 384, 512), device), 10 if tiny else 300
    runs = {name: decode(model, [n, n - 7], 32, cache="dual") for name, n in (("short", short), ("long", 10 * short))}
    benchmark.pedantic(runs["long"], rounds=1)
    figures = {name: peak_bytes(run, device) for name, run in runs.items()}
    keep({"group": "memory", "case": "prompt", "device": device.type, "bytes": figures})


def test_ten_times_a_block_causal_prompt(benchmark, keep, device, tiny):
    """Each block sees other keys, so a mask for the whole prompt would be quadratic."""
    model, short = random_model(TINY_SDAR, device), 12 if tiny else 1200
    runs = {name: decode(model, [n], 32) for name, n in (("short", short), ("long", 10 * short))}
    benchmark.pedantic(runs["short"], rounds=1)
    figures = {name: peak_bytes(run, device) for name, run in runs.items()}
    keep({"group": "memory", "case": "block-causal prompt", "device": device.type, "bytes": figures})
