"""What the evaluation layer costs on top of decoding. Tiny models are the hard case: their passes are short."""

import gc
import itertools
import os
import statistics
import time
import tracemalloc
from pathlib import Path

import pytest

import dlmfast
from dlmfast import bundled
from dlmfast.evaluation import digests, evaluate
from dlmfast.utils import text

TINY = Path(__file__).parents[1] / "tests" / "data" / "checkpoints" / "llada-tiny"


@pytest.mark.parametrize(
    ("folder", "questions", "gen_length", "policy"),
    [(TINY, 32, 256, "dico"), (bundled.FOLDER, 128, 20, "topk"), (bundled.FOLDER, 128, 20, "dico")],
    ids=["tiny-256-dico", "bundled-20-topk", "bundled-20-dico"],
)
def test_overhead(benchmark, tmp_path, folder, questions, gen_length, policy):
    """A whole `evaluate`, with its files and its warm-up, against `decode` on the same prompts, in turns."""
    model, tokenizer = pair = dlmfast.load(folder)
    settings = {"gen_length": gen_length, "block_length": min(gen_length, 128), "policy": policy, "batch_size": 8}
    samples, folders, ratios, shares, costs = [], itertools.count(), [], [], []
    evaluate("sudoku", pair, limit=questions, on_sample=samples.append, **settings)
    prompts = [text.encode(tokenizer, bundled.SUDOKU_INSTRUCTION + sample["question"]) for sample in samples]

    def both():
        bare = dlmfast.decode(model, prompts, **settings).seconds
        started = time.perf_counter()
        summary = evaluate("sudoku", pair, limit=questions, out=tmp_path / str(next(folders)), **settings)
        whole = time.perf_counter() - started
        ratios.append(whole / bare)
        # Both times come from one call, so this ratio is steady on a busy machine too.
        shares.append(whole / summary["seconds"])
        costs.append(1000 * (whole - summary["seconds"]) / questions)

    benchmark.pedantic(both, rounds=3)
    figures = {"against_decode": ratios, "against_own_decoding": shares, "added_ms_per_question": costs}
    benchmark.extra_info.update({name: round(statistics.median(values), 3) for name, values in figures.items()})
    print(f"\n{benchmark.name}: {benchmark.extra_info}")


def test_memory(benchmark, tmp_path):
    """The peak of Python's and numpy's allocations. Only offsets into files are kept for each question."""
    pair, counts = dlmfast.load(bundled.FOLDER), (500, 4000)

    def peak(questions):
        gc.collect()
        tracemalloc.start()
        evaluate("sudoku", pair, limit=questions, out=tmp_path / str(questions), policy="topk:k=4", gen_length=4)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(8)
    few, many = benchmark.pedantic(lambda: [peak(questions) for questions in counts], rounds=1)
    benchmark.extra_info.update(peak_bytes={counts[0]: few, counts[1]: many})
    print(f"\n{benchmark.name}: {benchmark.extra_info}")
    assert (many - few) / (counts[1] - counts[0]) < 64


def test_weights_digest(benchmark, tmp_path):
    """Identifying a checkpoint, against a plain read of the same files. Both come from the page cache."""
    shards, piece, ratios, speeds = (
        [tmp_path / f"{number}.safetensors" for number in range(4)],
        os.urandom(1 << 20),
        [],
        [],
    )
    for shard in shards:
        with shard.open("wb") as file:
            file.writelines([piece] * 128)
    size = sum(shard.stat().st_size for shard in shards)

    def both():
        started, buffer = time.process_time(), bytearray(1 << 20)
        for shard in shards:
            with shard.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        middle = time.process_time()
        digests.of_files(shards)
        seconds = time.process_time() - middle
        ratios.append(seconds / (middle - started))
        speeds.append(size / 1e9 / seconds)

    benchmark.pedantic(both, rounds=5)
    figures = {"against_read": ratios, "gb_per_cpu_second": speeds}
    benchmark.extra_info.update({name: round(statistics.median(values), 2) for name, values in figures.items()})
    print(f"\n{benchmark.name}: {benchmark.extra_info}")
    for shard in shards:
        shard.unlink()
