"""What a constraint adds to a step, beside `score`, and how long it takes to build. It needs the constraints extra."""

import random
import string
import time

import numpy as np
import pytest
import torch

import dlmfast
from dlmfast import backends
from dlmfast.bench.comparison import Comparison
from dlmfast.scoring.buffers import SamplerInput
from dlmfast.scoring.scores import BlockScores

pytest.importorskip("outlines_core")

QWEN_VOCAB, BLOCK, GEN_LENGTH = 151936, 32, 256
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TEN_FIELDS = {
    "name": STRING,
    "age": INTEGER,
    "email": STRING,
    "active": {"type": "boolean"},
    "score": {"type": "number"},
    "city": STRING,
    "role": {"enum": ["admin", "editor", "viewer"]},
    "tags": {"type": "array", "items": STRING},
    "visits": INTEGER,
    "notes": STRING,
}
FIELDS = {"ten fields": TEN_FIELDS, "maxLength": TEN_FIELDS | {"name": {"type": "string", "maxLength": 50}}}


def synthetic_tokens(count):
    """Like a multilingual byte-level BPE: words, other scripts, runs of punctuation and pieces of characters."""
    generator, tokens = random.Random(0), {bytes([byte]): None for byte in range(256)}

    def pick(characters, longest):
        return "".join(generator.choices(characters, k=generator.randint(1, longest)))

    ideographs = [chr(code) for code in range(0x4E00, 0x6000)]
    kinds = {
        lambda: (generator.choice(["", " "]) + pick(string.ascii_lowercase + "aeiost" * 4, 10)).encode(): 62,
        lambda: pick(ideographs, 3).encode(): 31,
        lambda: (pick(string.punctuation + '",:{} ', 4) + generator.choice(["", "", "\n"])).encode(): 6,
        lambda: pick(ideographs, 2).encode()[generator.randrange(2) : -1]: 1,
    }
    while len(tokens) < count:
        tokens.update((make(), None) for make in generator.choices(list(kinds), list(kinds.values()), k=1000))
    return list(tokens)[:count]


@pytest.fixture(scope="module")
def tokens(tiny):
    """The last two are the end token and the mask."""
    return [*synthetic_tokens(1000 if tiny else QWEN_VOCAB - 2), None, None]


@pytest.fixture(scope="module", params=FIELDS)
def built(request, tokens):
    fields, started = FIELDS[request.param], time.perf_counter()
    constraint = dlmfast.Constraint(tokens, json_schema={"properties": fields, "required": list(fields)})
    return request.param, constraint, time.perf_counter() - started


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_step(run_comparison, device, tokens, built, dtype):
    """The first block, wholly masked: no step has more to read, or more paths."""
    case, constraint, build_seconds = built
    vocab, backend = len(tokens), backends.resolve("auto", device)
    end, mask = vocab - 2, vocab - 1
    bound = constraint.bind(gen_length=GEN_LENGTH, block_length=BLOCK, vocab=vocab, mask_id=mask, end_ids=[end])
    logits = (3 * torch.randn(BLOCK, vocab, generator=torch.Generator().manual_seed(0))).to(device, dtype)
    token, values, _ = backend.decide(SamplerInput(logits[None], mask)).read()
    step = (backend, np.full(GEN_LENGTH, mask), 0, BlockScores(token[0], values[:, 0]), logits, np.arange(BLOCK))
    rows, uniform = torch.arange(BLOCK, device=device), np.random.default_rng(0).random(BLOCK)
    variants = {
        "dlmfast": lambda: bound.apply(*step),
        "score": lambda: dlmfast.score(logits, mask_id=mask),
        "read by class": lambda: backend.score_classes(logits, rows, bound.classes, 1.0),
        "sampled": lambda: bound.apply(*step, temperature=1.0, uniform=uniform),
    }
    facts = {
        "case": case,
        "dtype": str(dtype).removeprefix("torch."),
        "states": len(bound.distance),
        "classes": bound.classes.count,
        "transitions": len(bound.graph.target),
        "build_seconds": build_seconds,
    }
    run_comparison(Comparison("constraint", facts, variants, device, rounds=30))
