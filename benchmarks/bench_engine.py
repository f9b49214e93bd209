"""The engine's own costs and gains: host time for a step, and the passes that lookahead saves on real weights."""

import random
import time

import pytest
import torch

import dlmfast
from dlmfast import bundled
from dlmfast.bench.comparison import Comparison
from dlmfast.evaluation.tasks import sudoku
from dlmfast.models.synthetic import llada_config, random_model

DRAFTS = (1, 3, 7)
SENTENCES = [
    "The river ran past the old mill, and the children who lived in the village walked along it to school.",
    "She bought three boxes of pencils for her class and gave two of them to the teacher next door.",
    "After the storm had passed, the farmers went out to see how much of the harvest they had lost.",
    "A train leaves the station at nine in the morning and reaches the coast about four hours later.",
    "The company said on Monday that it would close two of its factories by the end of next year.",
    "If you want to keep the bread fresh for a week, wrap it in a cloth and store it in a cool place.",
    "Most of the people who came to the meeting had never spoken to one another before that evening.",
    "He saved ten dollars every week until he had enough money to buy a new bicycle for his sister.",
    "The museum is open every day except Monday, and children under the age of twelve get in for free.",
    "Scientists have found that birds in large cities sing at a higher pitch than those in the forest.",
    "When the lights went out, we sat in the kitchen with a candle and told stories until midnight.",
    "The team won its last five games of the season, but that was not enough to reach the final.",
]


def sudokus(count):
    """Puzzles as the sudoku task makes them."""
    model, tokenizer = dlmfast.load("bundled", "cpu")
    rng, prompts = random.Random(0), []
    for _ in range(count):
        solution, blanks = rng.choice(sudoku.grids()), rng.sample(range(16), sudoku.BLANKS)
        puzzle = "".join("0" if cell in blanks else digit for cell, digit in enumerate(solution))
        prompts.append(tokenizer(bundled.sudoku_prompt(puzzle))["input_ids"])
    return lambda **options: dlmfast.decode(model, prompts, bundled.SUDOKU_LENGTH, batch_size=16, **options)


def half_masked_sentences(count):
    model, tokenizer = dlmfast.load("FacebookAI/roberta-base", "cpu")
    rng, rows = random.Random(0), []
    for index in range(count):
        ids = tokenizer(SENTENCES[index % len(SENTENCES)])["input_ids"]
        masked = rng.sample(range(1, len(ids) - 1), (len(ids) - 2) // 2)
        rows.append([tokenizer.mask_token_id if at in masked else token for at, token in enumerate(ids)])
    return lambda **options: dlmfast.infill(model, rows, batch_size=8, **options)


@pytest.mark.parametrize(
    ("case", "policy"),
    [
        *(("Sudoku", policy) for policy in ("topk", "threshold", "dico")),
        pytest.param("roberta-base", "threshold", marks=pytest.mark.hub),
    ],
)
def test_passes_saved(keep, device, tiny, case, policy):
    if device.type != "cpu" or (tiny and case != "Sudoku"):
        pytest.skip("counts on real weights, which are the same on any device")
    decode = sudokus(2 if tiny else 200) if case == "Sudoku" else half_masked_sentences(36)
    plain, passes = decode(policy=policy), {}
    for drafts in DRAFTS:
        result = decode(policy=policy, lookahead=drafts)
        assert torch.equal(result.tokens, plain.tokens)
        passes[str(drafts)] = int(result.forwards.sum())
    values = {"0": int(plain.forwards.sum()), **passes}
    keep({"group": "lookahead", "device": "cpu", "case": case, "policy": policy, "values": values})


def test_auto_on_a_cpu(run_comparison, device, tiny):
    if device.type != "cpu":
        pytest.skip("a CPU benchmark")
    decode = sudokus(1 if tiny else 16)
    variants = {
        "dlmfast": lambda: decode(policy="topk", lookahead="auto"),
        "no lookahead": lambda: decode(policy="topk"),
    }
    run_comparison(Comparison("lookahead", {"case": "auto"}, variants, device))


def test_host_time_of_a_step(keep, device, tiny):
    """Processor time for all of a step but the transformer. The vocabulary is small, so scoring takes no time."""
    if device.type != "cpu":
        pytest.skip("a CPU benchmark")
    model, in_model = random_model(llada_config(32, 2, 2, 64, 300), device, torch.float32), []
    logits = model.logits

    def timed(*arguments):
        started = time.thread_time()
        result = logits(*arguments)
        in_model.append(time.thread_time() - started)
        return result

    model.logits, steps = timed, []
    for _ in range(1 if tiny else 20):
        in_model.clear()
        started = time.thread_time()
        dlmfast.decode(model, range(20), 64, 32, "topk", "dual", stop_at_eos=False)
        steps.append((time.thread_time() - started - sum(in_model)) / len(in_model))
    keep({"group": "engine", "device": "cpu", "case": "host time", "seconds": {"step": min(steps)}})
