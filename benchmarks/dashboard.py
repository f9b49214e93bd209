"""Makes docs/benchmarks.md and its plots from the stored results: python benchmarks/dashboard.py"""

from __future__ import annotations

import argparse
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import plots
from runs import Run, stored_runs
from targets import TARGETS, Record, Target, select

HERE = Path(__file__).resolve().parent

INTRODUCTION = """# Benchmarks

`benchmarks/dashboard.py` writes this page from the files in `benchmarks/results/`. Do not edit it by hand.
"""

METHOD = """## Method and limits

- The variants of a case take turns within one run, and each figure is the best of its rounds. Compare figures
  within a table, not across tables: the machine is shared, and its speed drifts.
- CPU figures are for one thread unless they say otherwise. Logits that fit in the CPU's caches stay there between
  rounds, as they would after the head's product. On a GPU, times come from events, and the L2 cache is flushed first.
- `torch` is softmax, argmax and gather in the logits' dtype, as in LLaDA and DiCo; `torch float64` is Fast-dLLM's
  form. `torch.compile` gets the fastest form that we found for it, written as plain reductions. They give token and
  confidence; `dlmfast` also gives margin and entropy. `read` is torch's sum of the same bytes, and is the ceiling. In
  a decision the rivals apply a threshold, whatever the policy.
- Whole decodes use random weights, except roberta-base. Their confidences mean nothing, so the schedule is fixed at
  4 tokens a step. They measure the cost of a step, not how many steps a policy takes. In fp32 the run checks that
  dlmfast and the baseline give the same tokens.
- The baseline is `benchmarks/baseline.py`: our own plain eager model and loop, which do the work that the public
  decoders do. It is not their code.
- Memory is the peak that torch's allocator sees above the weights.
- A model of a few layers has the real one's width, and the same share of its vocabulary as of its layers.
- A comparison with another commit runs the same measuring code in both, in processes that take turns.
- The host's gap is a step's time without the profiler, less the time in which the profiler saw the device busy. Where
  two kernels overlap, the time counts for the earlier one.
- The server's clients run on the same two cores as the server.
- The real LLaDA and Dream weights have not been run. On a GPU, a vocabulary or row stride that is not a multiple of
  16 loses the 128-bit loads.

## Regenerating

```sh
make bench                                    # this machine, into benchmarks/results/cpu.json, then this page
python benchmarks/gpu_check.py --out DIR      # on a GPU; then copy DIR/results.json into benchmarks/results/
python benchmarks/dashboard.py                # this page alone
dlmfast bench                                 # the kernels only, from an installed copy
```

To measure some cases again and keep the rest, add them to the stored file. A new figure replaces that of the same case,
and keeps its own processor and commit.

```sh
pytest benchmarks/bench_prefixes.py --device=cpu --results=benchmarks/results/cpu.json
python benchmarks/dashboard.py
```

`make bench` starts that file anew, and skips the cases that need one of these options, unless `PYTEST_ADDOPTS` has it.

| Option | Meaning |
| --- | --- |
| `--beside=PATH` | `bench_release.py`, against the checkout there, built with `python setup.py build_ext --inplace` |
| `--beside-commit=COMMIT` | that checkout's commit, if it lacks git's files |
| `--full-size` | loading LLaDA-8B's shape and serving SDAR-8B's, from random checkpoints of 16 GB |
| `--command=PATH` | an installed `dlmfast` command, to serve that checkpoint with |
"""

# Contender: how it is described, and the contender that it adds one gain to.
GAINS = {
    "no cache": {
        "baseline": ("baseline", None),
        "fused decision": ("+ fused decision, on masked rows", "baseline"),
        "lean layer": ("+ lean layer and matrix path", "fused decision"),
        "dlmfast": ("+ logits and last layer only at masked positions (**dlmfast**)", "lean layer"),
    },
    "dual cache": {
        "baseline": ("baseline with a dual cache", None),
        "eager": ("dlmfast without graphs", "baseline"),
        "dlmfast": ("**dlmfast**, dual cache", "eager"),
        "early stop": ("+ early stop, for an answer that ends in its first block", "dlmfast"),
        "prefix cache": ("dlmfast, prefix cache instead", None),
    },
    "masked LM": {
        "baseline": ("baseline", None),
        "dlmfast": ("**dlmfast**: logits and last MLP only at masked positions, fused decision", "baseline"),
    },
}

# The groups of records that are listed as they are, and their headings.
FEATURES = {
    "throughput": "Tokens a second through `Engine`, with the passes over the prompts",
    "prefix": "Shared prefixes of a block-causal model",
    "opening": "`suffix_window` and `refresh_every`, with the dual cache",
    "release": "Beside another commit",
    "served": "A full-size checkpoint through `dlmfast serve`",
    "engine step": "A step of `Engine` with the dual cache",
    "engine": "The host's share of a step",
    "int8": "int8 and 16-bit weights (bare numbers are nats of KL, bytes or seconds)",
    "families": "The block-causal and mixture-of-experts families",
    "lookahead": "Lookahead: forward passes by the number of drafts, and the cost of `auto`",
    "constraint": "A constraint's added work in a step",
    "transducer": "`TransducedLM`",
    "server": "The server",
    "server latency": "The server: time to the first text, and processor time",
}
# The groups that get a table of times, with its heading and the facts that label its rows.
SWEEPS = {
    "product": ("The int8 product beside torch's, at LLaDA-8B's layers", ["case", "outputs", "inputs", "rows"]),
    "attention": ("Attention beside torch's, in bf16", ["case", "heads", "kv_heads", "keys", "rows"]),
}
NOT_THE_CASE = ("group", "device", "tiny", "bytes")
SHOWN_KERNELS = 10


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def ms(seconds: float | None) -> str:
    return "did not run" if seconds is None else f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"


def describe_case(record: Record) -> str:
    facts = {name: value for name, value in record.items() if name not in NOT_THE_CASE and isinstance(value, str | int)}
    if facts.get("threads") == 1:
        del facts["threads"]
    return ", ".join(str(value) if name in ("case", "model") else f"{name} {value}" for name, value in facts.items())


def describe_figures(record: Record) -> str:
    figures = [f"{name}: {ms(time)} ms" for name, time in record.get("seconds", {}).items()]
    figures += [f"{name}: {size / 1e6:,.1f} MB" for name, size in record.get("bytes", {}).items()]
    values = record.get("values", {}).items()
    figures += [f"{name}: {value:,.0f}" if value >= 1000 else f"{name}: {value:.4g}" for name, value in values]
    return "<br>".join(figures)


def describe_kernels(record: Record) -> str:
    longest_first = list(record["kernels"].items())
    lines = [f"`{name}`: {ms(time)} ms" for name, time in longest_first[:SHOWN_KERNELS]]
    if rest := longest_first[SHOWN_KERNELS:]:
        lines.append(f"{len(rest)} others: {ms(sum(time for _, time in rest))} ms")
    return "<br>".join(lines)


def page(runs: dict[str, Run], folder: Path | None) -> str:
    """The plots go into `folder`/benchmarks; None makes the text alone."""
    on_gpu = [run for run in runs.values() if select(run["records"], device="cuda", tiny=None)]
    last = max(on_gpu, key=lambda run: run["date"], default=None)
    status = "**No commit has run on a real GPU.** Every GPU figure below is marked as not measured.\n"
    if last:
        status = f"The last commit that ran on a real GPU is `{last['commit']}`, on {last['hardware']['gpu']}.\n"
    parts = [INTRODUCTION, status, "## Targets\n", targets_table(runs)]
    for name, run in runs.items():
        parts += machine_section(name, run, folder and folder / "benchmarks")
    return "\n".join([*parts, METHOD])


def targets_table(runs: dict[str, Run]) -> str:
    oldest_first = sorted(runs.values(), key=lambda run: run["date"])
    rows = [[target.text, target.show_goal(), *reached(target, oldest_first)] for target in TARGETS]
    return table(["Case", "Target", "Reached", "", "Measured on"], rows)


def reached(target: Target, oldest_first: list[Run]) -> list[str]:
    """The figure of the newest run that has one, its verdict, and where it was taken."""
    on_gpu = target.facts["device"] == "cuda"
    for run in reversed(oldest_first):
        processor = run["hardware"]["gpu" if on_gpu else "cpu"] or ""
        # The GPU targets are an H100's.
        if (not on_gpu or "H100" in processor) and (figure := target.figure(run["records"])) is not None:
            verdict = target.verdict(figure)
            verdict = f"**missed**. {target.limit}".rstrip() if verdict == "missed" else verdict
            processor = processor.replace("(R)", "").replace(" Processor", "")
            return [target.show(figure), verdict, f"{processor}, `{run['commit']}`"]
    return ["not measured", "", ""]


def machine_section(name: str, run: Run, folder: Path | None) -> Iterator[str]:
    hardware, records = run["hardware"], run["records"]
    title = hardware["gpu"] if select(records, device="cuda") else f"{hardware['cpu']}, {hardware['simd']}"
    versions = ", ".join(f"{package} {version}" for package, version in run["versions"].items() if version)
    yield f"## {title}\n\n{hardware['cores']} cores. Commit `{run['commit']}`, {run['date']}; {versions}.\n"
    yield from decode_tables(records)
    for group, title in FEATURES.items():
        if found := select(records, group=group):
            yield f"### {title}\n"
            yield table(["Case", "Figures"], [[describe_case(record), describe_figures(record)] for record in found])
    if profiles := select(records, group="profile"):
        yield "### A step after the prompt's pass: its kernels, and the gap that the host leaves\n"
        rows = [[describe_case(record), describe_figures(record), describe_kernels(record)] for record in profiles]
        yield table(["Case", "Figures", "Kernels"], rows)
    for group, (title, keys) in SWEEPS.items():
        if found := select(records, group=group):
            yield f"### {title}, ms\n"
            yield times_table(sorted(found, key=lambda record: [record[key] for key in keys]), keys)

    if steps := select(records, group="steps"):
        yield "### A step, and the decision's share of it\n"
        yield "A faster kernel can only shrink this share: a kernel's ratio is not a decode's.\n"
        rows = [(r["model"], r["case"], r["seconds"]["step"], r["seconds"]["decision"]) for r in steps]
        headings = ["Model", "Cache", "Median step, ms", "Decision, ms", "Share"]
        yield table(headings, [[model, cache, ms(a), ms(b), f"{100 * b / a:.2f}%"] for model, cache, a, b in rows])
        yield plots.image(plots.steps, steps, folder, f"{name}-steps.png", "Time of each step over a decode")

    for record in select(records, group="score", case="headline"):
        yield f"### `score`, [{record['rows']}, {record['vocab']}], {record['dtype']}\n"
        yield side_by_side(record)
    for record in select(records, group="threads"):
        yield "### `score` on two threads, float32\n"
        yield side_by_side(record)
    if sweep := select(records, case="by vocabulary"):
        yield f"### `score` against the vocabulary's size, {sweep[0]['rows']} rows, {sweep[0]['dtype']}\n"
        yield "A slope under 1 shows a fixed cost at the small end; one over 1, logits that outgrow a cache.\n"
        yield plots.image(plots.vocabulary, sweep, folder, f"{name}-vocabulary.png", "Time against vocabulary size")
    if sweep := select(records, case="by rows"):
        yield f"### `score` and the `factor` decision against rows, vocabulary {sweep[0]['vocab']}, ms\n"
        yield times_table(sweep, ["rows"])
    for case, heading in (("fresh", "all positions masked"), ("by policy", "half the positions masked")):
        if decisions := select(records, group="decision", case=case):
            yield f"### The whole decision, {heading}, vocabulary {decisions[0]['vocab']}, ms\n"
            yield times_table(decisions, ["policy", "rows", "dtype"])
    if memory := select(records, group="memory"):
        titles = {
            "logits": "Prompt 1000, answer 256, block 32, vocabulary 126464",
            "prompt": "Prompt 300 (short) or 3000",
            "block-causal prompt": "Block-causal prompt 1200 (short) or 12000",
        }
        rows = [(titles[r["case"]], who, f"{size / 1e6:,.1f}") for r in memory for who, size in r["bytes"].items()]
        yield "### Memory\n\n" + table(["Case", "", "Peak, MB"], rows)


def decode_tables(records: list[Record]) -> Iterator[str]:
    for record in sorted(select(records, group="decode"), key=lambda r: (r["model"], r["case"]), reverse=True):
        seconds, sizes = record["seconds"], ", ".join(f"{key} {record[key]}" for key in ("prompt", "answer", "block"))
        yield f"### Whole decode: {record['model']}, {record['dtype']}, {record['case']}\n\n{sizes.capitalize()}.\n"
        if record["case"] == "batch":
            timed = [(size, seconds[name]) for size, name in ((1, "dlmfast"), (8, "batch 8")) if name in seconds]
            yield table(
                ["Batch, dual cache", "ms", "TPS"], [[n, ms(t), f"{n * record['answer'] / t:.1f}"] for n, t in timed]
            )
            continue
        rows = []
        for name, (text, before) in GAINS[record["case"]].items():
            if name in seconds:
                earlier = seconds.get(before, seconds.get("baseline")) if before else None
                ratios = [f"{t / seconds[name]:.2f}x" if t else "" for t in (earlier, seconds.get("baseline"))]
                rows.append([text, ms(seconds[name]), *ratios])
        rows += [[name, ms(time), "", ""] for name, time in seconds.items() if name.startswith("products")]
        yield table(["", "ms", "This gain", "Over the baseline"], rows)


def side_by_side(record: Record) -> str:
    seconds, rows = record["seconds"], []
    for name, time in seconds.items():
        moved = record["bytes"] * (2 if name == "copy" else 1)
        share = 100 * (moved / time) / (record["bytes"] / seconds["read"])
        rows.append([name, ms(time), f"{moved / time / 1e9:.3g}", f"{share:.0f}%", f"{time / seconds['dlmfast']:.2f}x"])
    rows += [[name, "did not run", "", "", ""] for name in record["failed"]]
    return table(["", "ms", "GB/s", "Share of the read", "Time over dlmfast's"], rows)


def times_table(records: list[Record], keys: list[str]) -> str:
    names = list(dict.fromkeys(name for record in records for name in (*record["seconds"], *record["failed"])))
    names.sort(key=lambda name: ("decision" in name, "dlmfast" not in name))

    def cell(record: Record, name: str) -> str:
        return ms(record["seconds"].get(name)) if name in record["seconds"] or name in record["failed"] else ""

    return table([*keys, *names], [[*(r[key] for key in keys), *(cell(r, name) for name in names)] for r in records])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "results", help="a folder of stored runs")
    parser.add_argument("--docs", type=Path, default=HERE.parent / "docs")
    arguments = parser.parse_args()
    try:
        (arguments.docs / "benchmarks.md").write_text(page(stored_runs(arguments.results), arguments.docs), "utf-8")
    except (ValueError, OSError) as error:
        parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()
