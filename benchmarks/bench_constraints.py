"""What a constraint adds to a step beside `score`, and what it does for answers."""

import itertools
import random
import string
import time

import numpy as np
import pytest
import torch

import dlmfast
from dlmfast import bundled
from dlmfast.bench.comparison import Comparison
from dlmfast.evaluation.tasks.sudoku import grids, solves
from dlmfast.ops import backends
from dlmfast.ops.buffers import SamplerInput
from dlmfast.sampling.sampler import Sampler
from dlmfast.sampling.scores import BlockScores
from dlmfast.utils.text import encode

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
    greedy, sampler = Sampler(), Sampler(0.7)
    variants = {
        "dlmfast": lambda: bound.apply(*step, greedy),
        "score": lambda: dlmfast.score(logits, mask_id=mask),
        "read by class": lambda: backend.score_classes(logits, rows, bound.classes, 1.0),
        "sampled": lambda: bound.apply(*step, sampler, uniform),
    }
    facts = {
        "case": case,
        "dtype": str(dtype).removeprefix("torch."),
        "states": len(bound.graph.first_edge) - 1,
        "classes": bound.classes.count,
        "transitions": len(bound.graph.target),
        "build_seconds": build_seconds,
    }
    run_comparison(Comparison("constraint", facts, variants, device, rounds=30))


@pytest.mark.parametrize("policy", ["threshold:threshold=0.3", "factor", "threshold"])
def test_sudoku(keep, device, tiny, policy):
    """The bundled model on random puzzles of eight clues. Neither constraint knows a puzzle's clues."""
    model, tokenizer = dlmfast.load("bundled", device=device)
    generator, puzzles = random.Random(0), []
    for grid in generator.choices(grids(), k=4 if tiny else 500):
        clues = generator.sample(range(16), 8)
        puzzles.append("".join(digit if cell in clues else "0" for cell, digit in enumerate(grid)))
    prompts = [encode(tokenizer, bundled.sudoku_prompt(puzzle)) for puzzle in puzzles]
    row = "|".join(map("".join, itertools.permutations("1234")))
    constraints = {
        "none": None,
        "rows": dlmfast.Constraint(tokenizer, regex=rf"({row})(\n({row})){{3}}"),
        "grids": dlmfast.Constraint(tokenizer, choices=list(map(bundled.as_rows, grids()))),
    }
    for name, constraint in constraints.items():
        options = {"policy": policy, "constraint": constraint, "batch_size": 32}
        result = dlmfast.decode(model, prompts, bundled.SUDOKU_LENGTH, **options)
        answers = [text.replace("\n", "") for text in tokenizer.batch_decode(result.tokens, skip_special_tokens=True)]
        solved = float(np.mean(list(map(solves, answers, puzzles))))
        passes = float(result.order.amax(1).float().mean()) + 1
        print(f"\n{policy}, constraint {name}: {solved:.1%} solved, {passes:.2f} passes a puzzle")
        facts = {"case": name, "policy": policy, "solved": solved, "passes": passes}
        keep({"group": "constrained sudoku", "device": device.type, **facts})
