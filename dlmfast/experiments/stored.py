"""Finds the stored runs under some folders, and tells those that are whole from those that are not."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import policies
from ..evaluation.folder import RUN, SAMPLES, SUMMARY, journals, read_samples, read_stored
from .sweep import INDEX, read_index

# The settings that make a method, with the values that go without saying.
PLAIN = {"cache": None, "strategy": "single", "temperature": 0, "top_p": None, "top_k": None, "cfg_scale": 0, "seed": 0}


@dataclass(frozen=True)
class Setup:
    """Runs stand in one table only if all of this is equal."""

    model: str
    model_digest: str
    precision: str
    protocol: str
    hardware: str
    batch_size: int


@dataclass(frozen=True)
class Questions:
    """And in one column, or one paired test, only if all of this is."""

    task: str
    count: int
    shots: int
    chat: bool
    data_digest: str
    prompt_digest: str
    grader_timeout: str


@dataclass(eq=False)
class Result:
    folder: str
    summary: dict[str, Any]
    setup: Setup
    questions: Questions
    lengths: tuple[int, int]
    policy: str
    options: dict[str, Any]  # those of PLAIN that differ from it
    accuracy: float
    interval: tuple[float, float]
    speeds: dict[str, float | None]
    errors: int
    verdicts: dict[int, bool] | None = None  # None if samples.jsonl is not whole
    ablations: Sequence[str] = ()  # "" stands for the main tables
    repeated: bool = False  # another folder holds a run with the same settings

    @property
    def family(self) -> str:
        """The method without its policy's parameters: one curve of accuracy against speed."""
        return self._named(policies.split(self.policy)[0])

    @property
    def method(self) -> str:
        return self._named(self.policy) + (f" ({self.folder})" if self.repeated else "")

    def _named(self, policy: str) -> str:
        return " ".join([policy, *(f"{key}={value}" for key, value in self.options.items())])


def collect(roots: Sequence[str]) -> tuple[list[Result], list[tuple[str, str]]]:
    """The whole runs, and for each of the others its folder and what is wrong."""
    problems: list[tuple[str, str]] = []
    planned: dict[Path, dict[str, Any]] = {}
    folders: dict[Path, Path] = {}
    for root in (Path(each).expanduser() for each in roots):
        if not root.is_dir():
            raise NotADirectoryError(f"{root} is not a folder; give the --out folder of dlmfast eval or sweep")
        found = []
        for path in sorted(root.rglob(INDEX)):
            try:
                runs = read_index(path)
            except (ValueError, OSError) as error:
                problems.append((str(path.parent), str(error)))
                continue
            found += [path.parent / name for name in runs]
            planned |= {(path.parent / name).resolve(): run for name, run in runs.items()}
        found += sorted({path.parent for name in (RUN, SUMMARY, SAMPLES) for path in root.rglob(name)})
        if not found:
            raise ValueError(f"{root} holds no results of dlmfast eval or sweep")
        for folder in found:
            folders.setdefault(folder.resolve(), folder)

    results = []
    for place, folder in folders.items():
        plan = planned.get(place, {})
        try:
            result = _read(folder, plan.get("error"))
        except (ValueError, OSError) as error:
            problems.append((str(folder), str(error)))
            continue
        result.ablations = sorted({name for names in plan["ablations"].values() for name in names}) if plan else [""]
        results.append(result)
        if plan.get("error"):
            problems.append((str(folder), f"an earlier result is shown, since the last sweep failed: {plan['error']}"))
        try:
            result.verdicts = _verdicts(folder / SAMPLES, result)
        except (ValueError, OSError) as error:
            problems.append((str(folder), f"its summary is shown, but it is in no paired test: {error}"))
    _mark_repeats(results)
    return results, problems


def _read(folder: Path, failure: Any) -> Result:
    if not (folder / SUMMARY).exists():
        done = {sample["index"] for file in journals(folder) for _, _, sample in read_samples(file) if sample}
        total = read_stored(folder / RUN)["config"].get("questions") if (folder / RUN).exists() else "its"
        progress = f"unfinished: {len(done)} of {total} questions are done" if done else "not started"
        raise ValueError(f"failed: {failure}" + (f" ({progress})" if done else "") if failure else progress)
    summary = read_stored(folder / SUMMARY)
    try:
        return _result(folder, summary)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ValueError(f"{folder / SUMMARY} is damaged: a field is missing or wrong ({error})") from None


def _result(folder: Path, summary: dict[str, Any]) -> Result:
    config, model, hardware = summary["config"], summary["model"], summary["hardware"]
    # A run on several kinds of device is a kind of its own.
    devices = " + ".join(hardware["devices"]) + "".join(f", {name} back end" for name in hardware["backends"])
    devices += ", no CUDA graphs" if config["graphs"] is False else ""
    options = {key: config[key] for key, plain in PLAIN.items() if config[key] != plain}
    if config["strategy_parameters"]:
        options["strategy"] += ":" + ",".join(f"{key}={value}" for key, value in config["strategy_parameters"].items())
    policies.split(summary["policy"])
    low, high = map(_number, summary["accuracy_interval"])
    speeds = ("srr", "tps", "tokens_per_forward", "answer_tps", "average_tokens", "tflops", "seconds")
    setup = Setup(
        model=str(model["name"]),
        model_digest=str(config["model_digest"]),
        precision=str(model["precision"]),
        protocol=str(summary["protocol"]),
        hardware=devices,
        batch_size=int(config["batch_size"]),
    )
    counts = (int(summary["questions"]), int(config["shots"]), bool(model["chat_template"]))
    digests = (str(config[key]) for key in ("data_digest", "prompt_digest", "grader_timeout"))
    return Result(
        folder=str(folder),
        summary=summary,
        setup=setup,
        questions=Questions(str(summary["task"]), *counts, *digests),
        lengths=(int(config["gen_length"]), int(config["block_length"])),
        policy=summary["policy"],
        options=options,
        accuracy=_number(summary["accuracy"]),
        interval=(low, high),
        speeds={name: None if summary[name] is None else _number(summary[name]) for name in speeds},
        errors=int(summary["errors"]),
    )


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value) or value < 0:
        raise ValueError(f"{value!r} is not a figure")
    return float(value)


def _verdicts(file: Path, result: Result) -> dict[int, bool]:
    if not file.exists():
        raise ValueError(f"{SAMPLES} is missing")
    verdicts = {}
    for line, _, sample in read_samples(file):
        if sample is None:
            raise ValueError(f"line {line} of {SAMPLES} is damaged")
        verdicts[sample["index"]] = sample["correct"]
    if len(verdicts) != result.questions.count:
        raise ValueError(f"{SAMPLES} has {len(verdicts)} of {result.questions.count} questions")
    if sum(verdicts.values()) != result.summary.get("correct"):
        raise ValueError(f"{SAMPLES} and {SUMMARY} disagree on how many answers are correct")
    return verdicts


def _mark_repeats(results: Sequence[Result]) -> None:
    # One checkpoint may have been named by two paths.
    names: dict[str, str] = {}
    first: dict[Any, Result] = {}
    for result in results:
        name = names.setdefault(result.setup.model_digest, result.setup.model)
        result.setup = replace(result.setup, model=name)
        key = result.setup, result.questions, result.lengths, result.policy, json.dumps(result.options)
        if (twin := first.setdefault(key, result)) is not result:
            twin.repeated = result.repeated = True
