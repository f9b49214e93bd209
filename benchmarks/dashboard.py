"""Makes docs/benchmarks.md and its plots from the stored results: python benchmarks/dashboard.py"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from runs import Run, stored_runs
from sections import COMPARISONS, DETAILS, Row, Section
from targets import TARGETS, Record, Target, select

HERE = Path(__file__).resolve().parent

INTRODUCTION = """# Benchmarks

These figures measure what a forward pass costs, not how many passes a policy needs: the weights are random and a
pass commits a fixed number of tokens, unless a table says otherwise. A model of "4 layers of LLaDA-8B" has the real
one's width, and the same share of its vocabulary as of its layers. "LLaDA scaled down" has 12 layers of width 768 and
a vocabulary of 8,960. A ratio in brackets is a speed over that of the row's first figure.
"""

METHOD = """## Method

- The variants of a case take turns within one run, and a figure is the best of its rounds, unless its table says
  otherwise. Compare figures within a table only: the machines are shared, and their speed drifts.
- A figure describes the commit that is named with it. `31cdfe0` predates the CPU attention kernel and the KV pool.
- A CPU target is for one thread unless it says otherwise. Logits that fit in the CPU's caches stay there between
  rounds, as they would in a decode. On a GPU, kernels are timed by events, after the L2 cache is flushed.
- A decode's memory is the peak that torch's allocator sees above the weights. A load's or a server's is the process's.
- A comparison with a release runs the same measuring code in both checkouts, in processes that take turns.

## Measuring again

`benchmarks/dashboard.py` writes this page from the records in `benchmarks/results/`, so do not edit it by hand. The
records hold more cases than the page shows. A target is one entry in `benchmarks/targets.py`, and a table is one in
`benchmarks/sections.py`. For a GPU, see [the GPU check](gpu.md#checks-on-your-card).

```sh
make bench      # starts benchmarks/results/cpu.json anew, and writes this page

# Or replace some records, each of which keeps its own processor and commit:
pytest benchmarks/bench_prefixes.py --device=cpu --results=benchmarks/results/cpu.json
python benchmarks/dashboard.py
```

`make bench` drops the comparison with Fast-dLLM, and the cases that need one of these options unless
`PYTEST_ADDOPTS` has it.

| Option | Meaning |
| --- | --- |
| `--beside=PATH` | compare with the checkout there, built with `python setup.py build_ext --inplace` |
| `--beside-commit=COMMIT` | that checkout's commit, if it lacks git's files |
| `--full-size` | load LLaDA-8B's shape and serve SDAR-8B's, from random checkpoints of 16 GB |
| `--command=PATH` | an installed `dlmfast` command, to serve that checkpoint with |
"""


class Reached(NamedTuple):
    target: Target
    figure: float
    where: str


def page(runs: dict[str, Run], docs: Path | None) -> str:
    """The plots go under `docs`; None makes the text alone."""
    newest_first = dict(sorted(runs.items(), key=lambda item: item[1]["date"])[::-1])
    parts = [INTRODUCTION, gpu_status(newest_first), "## Comparisons\n"]
    parts += [part for section in COMPARISONS for part in show_section(section, newest_first, docs)]
    parts += [*show_targets(newest_first), "## Further measurements\n"]
    parts += [part for section in DETAILS for part in show_section(section, newest_first, docs)]
    return "\n".join([*parts, METHOD])


def gpu_status(newest_first: dict[str, Run]) -> str:
    for run in newest_first.values():
        if select(run["records"], device="cuda", tiny=None):
            return f"The last commit that ran on a real GPU is `{run['commit']}`, on {run['hardware']['gpu']}.\n"
    return "**No commit has run on a real GPU**, so every figure here is a CPU's.\n"


def show_section(section: Section, newest_first: dict[str, Run], docs: Path | None) -> Iterator[str]:
    """A table for each run that has the section's records."""
    method = None
    for name, run in newest_first.items():
        records = select(run["records"], **section.facts)
        rows = [row for record in records for row in rows_of(section, record)]
        if not (rows or (records and section.plot)):
            continue
        if method is None:
            yield f"### {section.title}\n"
        if (own := section.method.format_map(records[0])) != method:
            yield f"{(method := own)}\n"
        if rows:
            yield table(rows)
        if section.plot:
            yield section.plot.image(records, name, docs)
        device, threads = records[0]["device"], records[0].get("threads")
        on_threads = f", {threads} thread{'s' * (threads > 1)}" if threads and device == "cpu" else ""
        yield f"*{where(run, device)}{on_threads}.*\n"


def rows_of(section: Section, record: Record) -> list[Row]:
    rows = section.rows(record) if section.rows else iter(())
    return [rows] if isinstance(rows, dict) else list(rows)


def show_targets(newest_first: dict[str, Run]) -> Iterator[str]:
    results = [(target, reached(target, newest_first)) for target in TARGETS]
    measured = [result for _, result in results if result]
    missed = [each for each in measured if each.target.verdict(each.figure) == "missed"]
    yield "## Missed targets\n"
    if not missed:
        yield "No target that has been measured is missed.\n"
    for place, own in by_place(missed).items():
        yield f"On {place}:\n"
        yield "".join(
            f"- {' '.join(each.target.describe_miss(each.figure) for each in alike)} {limit}".rstrip() + "\n"
            for limit, alike in itertools.groupby(own, lambda each: each.target.limit)
        )

    yield "## Other targets\n"
    for place, own in by_place([each for each in measured if each not in missed]).items():
        yield f"On {place}:\n"
        yield table([target_row(each, each.show(figure)) | {"": each.verdict(figure)} for each, figure, _ in own])
    for device, place in (("cpu", "a CPU"), ("cuda", "an H100")):
        if left := [target for target, result in results if not result and target.facts["device"] == device]:
            yield f"Still to be measured on {place}:\n"
            yield table([target_row(target, "not measured") for target in left])


def target_row(target: Target, figure: str) -> Row:
    return {"Figure": target.text, "Target": target.show_goal(), "Reached": figure}


def by_place(results: list[Reached]) -> dict[str, list[Reached]]:
    places = sorted({each.where for each in results})
    return {place: [each for each in results if each.where == place] for place in places}


def reached(target: Target, newest_first: dict[str, Run]) -> Reached | None:
    device = target.facts["device"]
    for run in newest_first.values():
        # The GPU targets are an H100's.
        counts = device == "cpu" or "H100" in (run["hardware"]["gpu"] or "")
        if counts and (figure := target.figure(run["records"])) is not None:
            return Reached(target, figure, where(run, device))
    return None


def where(run: Run, device: str) -> str:
    processor = run["hardware"]["gpu" if device == "cuda" else "cpu"].replace("(R)", "").replace(" Processor", "")
    return f"{processor}, commit `{run['commit']}`, torch {run['versions']['torch'].partition('+')[0]}"


def table(rows: list[Row]) -> str:
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings), *([row.get(heading, "") for heading in headings] for row in rows)]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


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
