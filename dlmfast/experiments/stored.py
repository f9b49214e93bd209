"""Finds the stored runs under some folders, and tells those that are whole from those that are not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from ..evaluation import schema, upgrade
from ..evaluation.config import method_options
from ..evaluation.folder import RUN, SAMPLES, SUMMARY, journals, read_config, read_samples
from ..evaluation.metrics import Totals
from .sweep import INDEX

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
    precision: str
    altered: bool  # whether the model was quantised or given an adapter
    protocol: str
    hardware: str
    batch_size: int
    content: str = ""  # the digests of the weights, the tokenizer and the adapter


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
                entries = schema.read(path, schema.SweepIndex)["runs"]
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
        done = {sample["index"] for file in journals(folder) for _, sample in read_samples(file)}
        total = read_config(folder)["questions"] if (folder / RUN).exists() else "its"
        progress = f"unfinished: {len(done)} of {total} questions are done" if done else "not started"
        raise Unfinished(f"failed: {failure}" + (f" ({progress})" if done else "") if failure else progress)
    summary = schema.read(folder / SUMMARY, schema.Summary)
    config, model, hardware = summary["config"], summary["model"], summary["hardware"]
    devices = " + ".join(hardware["devices"]) + "".join(f", {name} back end" for name in hardware["backends"])
    setup = Setup(
        model=model["name"] + (f" + {Path(model['adapter']).name}" if model["adapter"] else ""),
        precision=str(model["precision"]) + (f" with {config['quantize']} weights" if config["quantize"] else ""),
        altered=bool(config["quantize"] or config["adapter_digest"]),
        protocol=summary["protocol"],
        hardware=devices + (", no CUDA graphs" if config["graphs"] is False else ""),
        batch_size=config["batch_size"],
    )
    counts = summary["questions"], config["shots"], model["chat_template"]
    names = ("data_digest", "prompt_digest", "grader", "grader_digest", "grader_timeout")
    return StoredRun(
        folder=str(folder),
        summary=summary,
        config=config,
        setup=setup,
        questions=AskedQuestions(summary["task"], *counts, *(str(config[name]) for name in names)),
        lengths=(config["gen_length"], config["block_length"]),
        policy=summary["policy"],
        options=method_options(config),
        seed=config["seed"],
        interval=tuple(summary["accuracy_interval"]),
        figures={name: summary[name] for name in ("accuracy", *FIGURES, "errors")} | {"cut_off": None},
    )


def _add_samples(run: StoredRun, file: Path) -> None:
    def refuse(cause: str) -> NoReturn:
        raise ValueError(cause)

    if not file.exists():
        refuse(f"{SAMPLES} is missing")
    verdicts, totals = {}, Totals()
    for _, sample in read_samples(file, refuse):
        verdicts[sample["index"]] = sample["correct"]
        totals.add(sample)
    if len(verdicts) != run.questions.count:
        refuse(f"{SAMPLES} has {len(verdicts)} of {run.questions.count} questions")
    if sum(verdicts.values()) != run.summary["correct"]:
        refuse(f"{SAMPLES} and {SUMMARY} disagree on how many answers are correct")
    # By rank, since the same questions have other row numbers in a file that holds further splits.
    run.verdicts = [verdicts[index] for index in sorted(verdicts)]
    run.figures["cut_off"] = totals.sums["cut_off"]


def _join_models(runs: Sequence[StoredRun]) -> None:
    """Gives all runs of one model the same name and content, whatever path or release they came from."""
    names: dict[str, str] = {}
    for run, content in zip(runs, upgrade.model_contents([run.config for run in runs]), strict=True):
        run.setup = replace(run.setup, model=names.setdefault(content, run.setup.model), content=content)


def _join_generated(runs: Sequence[StoredRun]) -> None:
    """A seed also picks the generated puzzles and their shots, so runs of several seeds are made one question set."""
    first: dict[tuple[AskedQuestions, int], AskedQuestions] = {}
    for run in runs:
        dataset = run.summary["dataset"]
        if dataset["source"].startswith("generated with seed"):
            joined = replace(run.questions, data="generated")
            if run.questions.shots and not dataset["shots_file"]:
                joined = replace(joined, prompt=f"generated {dataset['system_file']}")
            if first.setdefault((joined, run.seed), run.questions) == run.questions:
                run.questions = joined
