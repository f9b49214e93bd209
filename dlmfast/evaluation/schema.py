"""The fields of stored results that are read again. docs/results.md lists all that are written.

A record is checked against its schema and then used as the dict that it is, so fields that are unknown here survive.
A field with a default is one that an earlier release did not store, and `upgrade` gives it its value.
"""

from __future__ import annotations

import json
import reprlib
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import Field

from ..sampling import policies
from ..utils.files import read_json
from ..utils.limits import MAX_DOCUMENT_LENGTH, MAX_QUESTIONS
from .config import filled
from .upgrade import upgrade

FORMAT_VERSION = 1

# The bounds keep NaN out, and sums finite.
Figure = Annotated[float, Field(ge=0, lt=1e30)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Questions = Annotated[int, Field(ge=1, le=MAX_QUESTIONS)]


class Record(pydantic.BaseModel):
    # pydantic before 2.10 would keep the prefix "model_" for itself.
    model_config = pydantic.ConfigDict(strict=True, protected_namespaces=())


class Config(Record):
    """The options that it also holds are checked by `options.py`."""

    task: str
    protocol: str
    questions: Questions
    shots: Count
    data_digest: str
    prompt_digest: str
    model_digest: str
    dtype: str
    policy: str
    strategy: str
    strategy_parameters: dict[str, Any]
    gen_length: int
    block_length: int
    seed: int
    batch_size: int
    grader_timeout: float | None
    sampled_digest: str = ""
    tokenizer_digest: str | None = None
    adapter_digest: str | None = None
    policy_digest: str | None = None
    grader_version: int = 1


class RunFile(Record):
    config: Config


class Counts(Record):
    """What a sample's results and a summary have in common."""

    traces: Count
    budget: Count
    positions: Count
    tokens: Count
    steps: Count
    forwards: Count
    early_stops: Count
    confidence_stops: Count
    cut_off: Count = 0
    seconds: Figure
    tflops: Figure | None
    tflops_2n: Figure | None
    min_conf: Figure | None
    mean_conf: Figure | None
    max_conf: Figure | None


class Results(Counts):
    unique_answers: Count
    consensus_strength: Figure
    scores: dict[str, bool]
    worker: Count
    device: str
    backend: str | None

    @pydantic.model_validator(mode="after")
    def _null_only_without_traces(self) -> Results:
        for name in ("min_conf", "mean_conf", "max_conf", "backend") if self.traces else ():
            if getattr(self, name) is None:
                raise ValueError(f"{name} is null, although there are traces")
        return self


class Sample(Record):
    class Error(Record):
        kind: str

    class Trace(Record):
        text: str
        num_tokens: Count
        weight: Figure
        stopped: str | None

    class Metadata(Record):
        class Settings(Record):
            batch_size: Count
            grader_version: int = 1

        config: Settings
        results: Results

    index: Count
    correct: bool
    error: Error | None
    all_traces: list[Trace]
    metadata: Metadata


class Summary(Counts, RunFile):
    class Model(Record):
        name: str
        precision: str | None
        chat_template: bool
        adapter: str | None = None

    class Hardware(Record):
        devices: list[str]
        backends: list[str]

    class Dataset(Record):
        source: str
        shots_file: str | None
        system_file: str | None

    task: str
    protocol: str
    policy: Annotated[str, pydantic.AfterValidator(policies.split)]
    model: Model
    hardware: Hardware
    dataset: Dataset
    questions: Questions
    correct: Count
    errors: Count
    error_kinds: dict[str, Count]
    scores: dict[str, Figure]
    accuracy: Figure
    accuracy_interval: Annotated[list[Figure], Field(min_length=2, max_length=2)]
    srr: Figure | None
    tps: Figure | None
    tokens_per_forward: Figure | None
    answer_tps: Figure | None
    positions_per_step: Figure | None
    token_efficiency: Figure | None
    early_stop_rate: Figure | None
    confidence_stop_rate: Figure | None
    average_tokens: Figure | None
    unique_answers: Figure | None
    consensus_strength: Figure | None
    batch_sizes: list[Count] = []


class SweepIndex(Record):
    class Run(Record):
        ablations: dict[str, list[str]]  # by the name of each sweep file that has the run
        error: str | None  # of its last attempt

    runs: dict[str, Run]  # by folder


def read(path: Path, schema: type[Record]) -> dict[str, Any]:
    """A JSON file of any release, in today's form."""
    record = read_json(path, MAX_DOCUMENT_LENGTH)
    # The version comes first, since a later format may have other fields.
    if not isinstance(record, dict) or type(record.get("format_version")) is not int:
        raise ValueError(f"{path} is not a result of dlmfast: it has no format_version")
    if record["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {record['format_version']}, from a later release; upgrade dlmfast")
    try:
        return _checked(record, schema)
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def parse_sample(line: bytes) -> dict[str, Any]:
    """A line of samples.jsonl of any release, in today's form."""
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    return _checked(record, Sample)


def _checked(record: Any, schema: type[Record]) -> dict[str, Any]:
    try:
        schema.model_validate(record)
    except pydantic.ValidationError as errors:
        error = errors.errors()[0]
        field = ".".join(map(str, error["loc"])) or "it"
        if error["type"] == "missing":
            raise ValueError(f"{field} is missing") from None
        raise ValueError(f"{field} is {reprlib.repr(error['input']):.60} ({error['msg']})") from None
    upgrade(record, schema.__name__)
    if issubclass(schema, RunFile):
        record["config"] = filled(record["config"])
    return record
