"""Finds the stored runs under some folders, and tells those that are whole from those that are not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..evaluation import config as configs
from ..evaluation.folder import RUN, SAMPLES, SUMMARY, journals, read_samples, read_stored
from ..evaluation.metrics import Totals, is_figure
from ..sampling import policies
from .sweep import INDEX, read_index

# The summary's figures that a report shows. Each may be null.
FIGURES = (
    "srr",
    "tps",
    "tokens_per_forward",
    "answer_tps",
    "average_tokens",
    "tflops",
    "seconds",
    "positions_per_step",
)


class Unfinished(ValueError):
    """A run has no summary yet, and nothing in its folder is damaged."""


@dataclass(frozen=True)
class Setup:
    """Runs stand in one section of a report only if all of this is equal."""

    model: str
    content: str  # the digests of the weights, the tokenizer and the adapter
    precision: str
    altered: bool  # whether the model was quantised or given an adapter
    protocol: str
    hardware: str
    batch_size: int


@dataclass(frozen=True)
class AskedQuestions:
    """Runs are compared with each other only if all of this is equal too."""

    task: str
    count: int
    shots: int
    chat: bool
    data: str
    prompt: str
    grader: str
    grader_code: str
    grader_timeout: str


@dataclass(eq=False)
class StoredRun:
    folder: str
    summary: dict[str, Any]
    config: dict[str, Any]  # the stored one, with what its release did not know filled in
    setup: Setup
    questions: AskedQuestions
    lengths: tuple[int, int]  # gen_length and block_length
    policy: str
    options: dict[str, str]  # the decoding options that are not at their default, without the seed
    seed: int
    interval: tuple[float, float]
    figures: dict[str, float | None]  # FIGURES, `accuracy`, `errors` and `cut_off`
    verdicts: list[bool] | None = None  # in the order of the questions; None if samples.jsonl is not whole
    ablations: Sequence[str] = ()  # "" stands for the main tables


def collect(roots: Sequence[str]) -> tuple[list[StoredRun], list[tuple[str, str]]]:
    """The finished runs, and for each folder that is not whole, what is wrong with it."""
    problems: list[tuple[str, str]] = []
    planned: dict[Path, dict[str, Any]] = {}
    folders: dict[Path, Path] = {}
    for root in (Path(each).expanduser() for each in roots):
        if not root.is_dir():
            raise NotADirectoryError(f"{root} is not a folder; give the --out folder of dlmfast eval or sweep")
        found = []
        for path in sorted(root.rglob(INDEX)):
            try:
                entries = read_index(path)
            except (ValueError, OSError) as error:
                problems.append((str(path.parent), str(error)))
                continue
            found += [path.parent / name for name in entries]
            planned |= {(path.parent / name).resolve(): entry for name, entry in entries.items()}
        found += sorted({path.parent for name in (RUN, SUMMARY, SAMPLES) for path in root.rglob(name)})
        if not found:
            raise ValueError(problems[-1][1] if problems else f"{root} holds no results of dlmfast eval or sweep")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)

    runs, damaged = [], list(problems)
    for place, folder in folders.items():
        entry = planned.get(place, {})
        try:
            run = _read(folder, entry.get("error"))
        except (ValueError, OSError) as error:
            problems.append((str(folder), str(error)))
            damaged += [] if isinstance(error, Unfinished) else problems[-1:]
            continue
        run.ablations = sorted({name for names in entry["ablations"].values() for name in names}) if entry else [""]
        runs.append(run)
        if entry.get("error"):
            problems.append((str(folder), f"its summary is shown, but the last sweep failed: {entry['error']}"))
        try:
            _add_samples(run, folder / SAMPLES)
        except (ValueError, OSError) as error:
            problems.append((str(folder), f"its summary is shown, but it is in no paired test: {error}"))
    if damaged and not runs:
        raise ValueError(f"there is no whole run to report: {damaged[0][1]}")
    _join_models(runs)
    _join_generated(runs)
    return runs, problems


def _read(folder: Path, failure: Any) -> StoredRun:
    if not (folder / SUMMARY).exists():
        done = {sample["index"] for file in journals(folder) for _, _, sample in read_samples(file) if sample}
        total = read_stored(folder / RUN)["config"].get("questions") if (folder / RUN).exists() else "its"
        progress = f"unfinished: {len(done)} of {total} questions are done" if done else "not started"
        raise Unfinished(f"failed: {failure}" + (f" ({progress})" if done else "") if failure else progress)
    summary = read_stored(folder / SUMMARY)
    try:
        return _from_summary(folder, summary)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(f"{folder / SUMMARY} is damaged: a field is missing or wrong ({error})") from None


def _from_summary(folder: Path, summary: dict[str, Any]) -> StoredRun:
    config, model, hardware = configs.filled(summary["config"]), summary["model"], summary["hardware"]
    devices = " + ".join(hardware["devices"]) + "".join(f", {name} back end" for name in hardware["backends"])
    policies.split(summary["policy"])
    low, high = map(_figure, summary["accuracy_interval"])
    figures: dict[str, float | None] = {"accuracy": _figure(summary["accuracy"])}
    figures |= {name: None if summary[name] is None else _figure(summary[name]) for name in FIGURES}
    setup = Setup(
        model=str(model["name"]) + (f" + {Path(model['adapter']).name}" if model.get("adapter") else ""),
        content=" ".join(filter(None, map(config.get, ("model_digest", "tokenizer_digest", "adapter_digest")))),
        precision=str(model["precision"]) + (f" with {config['quantize']} weights" if config["quantize"] else ""),
        altered=bool(config["quantize"] or config["adapter_digest"]),
        protocol=str(summary["protocol"]),
        hardware=devices + (", no CUDA graphs" if config["graphs"] is False else ""),
        batch_size=int(config["batch_size"]),
    )
    counts = int(_figure(summary["questions"])), int(config["shots"]), bool(model["chat_template"])
    names = ("data_digest", "prompt_digest", "grader", "grader_digest", "grader_timeout")
    return StoredRun(
        folder=str(folder),
        summary=summary,
        config=config,
        setup=setup,
        questions=AskedQuestions(str(summary["task"]), *counts, *(str(config[name]) for name in names)),
        lengths=(int(config["gen_length"]), int(config["block_length"])),
        policy=summary["policy"],
        options=configs.method_options(config),
        seed=int(config["seed"]),
        interval=(low, high),
        figures=figures | {"errors": int(_figure(summary["errors"])), "cut_off": None},
    )


def _figure(value: Any) -> float:
    if not is_figure(value):
        raise ValueError(f"{value!r} is not a figure")
    return float(value)


def _add_samples(run: StoredRun, file: Path) -> None:
    if not file.exists():
        raise ValueError(f"{SAMPLES} is missing")
    verdicts, totals = {}, Totals()
    for line, _, sample in read_samples(file):
        if sample is None:
            raise ValueError(f"line {line} of {SAMPLES} is damaged")
        verdicts[sample["index"]] = sample["correct"]
        totals.add(sample)
    if len(verdicts) != run.questions.count or not verdicts:
        raise ValueError(f"{SAMPLES} has {len(verdicts)} of {run.questions.count} questions")
    if sum(verdicts.values()) != run.summary.get("correct"):
        raise ValueError(f"{SAMPLES} and {SUMMARY} disagree on how many answers are correct")
    # By rank, since the same questions have other row numbers in a file that holds further splits.
    run.verdicts = [verdicts[index] for index in sorted(verdicts)]
    run.figures["cut_off"] = totals.sums["cut_off"]


def _join_models(runs: Sequence[StoredRun]) -> None:
    """Gives all runs of one model the same name and content, whatever path or release they came from."""
    contents: dict[str, set[str]] = {}
    for run in runs:
        if run.setup.content:
            contents.setdefault(str(run.config["sampled_digest"]), set()).add(run.setup.content)
    names: dict[str, str] = {}
    for run in runs:
        # An older run has only a sampled digest. It joins newer runs if that digest fits exactly one model.
        fitting = contents.get(sampled := str(run.config["sampled_digest"]), set())
        content = run.setup.content or (min(fitting) if len(fitting) == 1 else sampled)
        run.setup = replace(run.setup, model=names.setdefault(content, run.setup.model), content=content)


def _join_generated(runs: Sequence[StoredRun]) -> None:
    """A seed also picks the generated puzzles and their shots, so runs of several seeds are made one question set."""
    first: dict[tuple[AskedQuestions, int], AskedQuestions] = {}
    for run in runs:
        dataset = run.summary.get("dataset")
        if isinstance(dataset, dict) and str(dataset.get("source")).startswith("generated with seed"):
            joined = replace(run.questions, data="generated")
            if run.questions.shots and not dataset.get("shots_file"):
                joined = replace(joined, prompt=f"generated {dataset.get('system_file')}")
            if first.setdefault((joined, run.seed), run.questions) == run.questions:
                run.questions = joined
