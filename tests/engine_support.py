"""What the engine's tests share: policies of a user's, random settings, and the newer families' tiny models."""

import functools

import torch
from support import DATA, FAMILIES, tiny

import dlmfast
from dlmfast.sampling.policies import STEPWISE

NEMOTRON = "nemotron-labs-diffusion-tiny"
BLOCK_CAUSAL = ["sdar-tiny", "llada2-tiny", "a2d-qwen3-bd3lm-tiny", "fast-dllm-v2-tiny", NEMOTRON]
# Each model with each cache that it can have.
MODELS_AND_CACHES = [(name, cache) for name in FAMILIES for cache in (None, "prefix", "dual")]
MODELS_AND_CACHES += [(name, None) for name in BLOCK_CAUSAL] + [("fast-dllm-v2-tiny", "none")]


def folder_of(name):
    return next(DATA.glob(f"*/{name}"))


@functools.cache
def load(name):
    return dlmfast.load(folder_of(name), "cpu")


def model_of(name):
    return tiny(name) if name in FAMILIES else load(name)[0]


class Doubter:
    """Commits the two best positions, and takes back an earlier commit on every other step."""

    def select(self, scores, state):
        best = scores.log_odds.argsort(descending=True, stable=True)[:2]
        return dlmfast.Decision(best, state.committed.nonzero()[: state.steps % 2, 0])


class TopFive:
    needs = frozenset({"logits", "kl"})

    def select(self, scores, state):
        mass = scores.logits.softmax(-1).topk(5).values.sum(-1).cpu()
        return (mass > 0.7) & (scores.kl < 0.5)


def random_options(rng):
    return {
        "gen_length": rng.randint(1, 14),
        "block_length": rng.randint(2, 9),
        "sub_block_length": rng.choice([None, None, 3]),
        "policy": rng.choice([*STEPWISE, "topk:k=3", "edit:edit_threshold=0.2,max_post_steps=2", Doubter(), TopFive()]),
        "temperature": rng.choice([0, 0, 0.7, 1.5]),
        "top_k": rng.choice([None, 5]),
        "top_p": rng.choice([None, 0.8]),
        "cfg_scale": rng.choice([0, 0, 0.5]),
        "banned_ids": rng.sample(range(490), rng.choice([0, 200])),
        "eos_id": rng.choice([None, rng.sample(range(490), 40)]),
        "stop_at_eos": rng.random() < 0.8,
        "seed": rng.randrange(100),
    }


def finish(engine):
    results = {}
    while engine.busy:
        results.update(engine.step())
    return results


def assert_same(actual, expected, fields=("tokens", "order", "steps", "forwards")):
    for field in fields:
        assert torch.equal(getattr(actual, field), getattr(expected, field)), field
