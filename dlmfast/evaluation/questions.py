"""A task's questions: from a file, the hub or a generator. All are checked before the first is asked."""

from __future__ import annotations

import hashlib
import json
import os
import random
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence

from ..utils.limits import MAX_QUESTIONS
from .tables import read_records
from .tasks.base import Question, Task

GENERATED = 500  # puzzles, when no limit is given


class QuestionSet:
    """The questions by data row. They are kept in a temporary file, so that a large set costs little memory."""

    def __init__(self, questions: Iterable[Question], source: str) -> None:
        self.source = source
        self.file = tempfile.SpooledTemporaryFile(max_size=1 << 16)  # noqa: SIM115  (`close` closes it)
        self.offsets = array("q")
        self.rows_by_id: dict[int, int] = {}
        try:
            for index, question in enumerate(questions):
                if index == MAX_QUESTIONS:
                    raise ValueError(f"{source} has more rows than the limit of {MAX_QUESTIONS:,}")
                self.offsets.append(self.file.tell())
                self.file.write(json.dumps(vars(question)).encode() + b"\n")
                if question.details.get("id") is not None:
                    self.rows_by_id.setdefault(question.details["id"], index)
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> Question:
        return Question(**json.loads(self._line(index)))

    def digest(self, indices: Iterable[int]) -> str:
        """A hash of these questions as they were read, so it is the same in every file format."""
        digest = hashlib.sha256()
        for index in indices:
            digest.update(self._line(index))
        return digest.hexdigest()

    def close(self) -> None:
        self.file.close()

    def _line(self, index: int) -> bytes:
        self.file.seek(self.offsets[index])
        return self.file.readline()


def load_questions(task: Task, data: str | os.PathLike[str] | None, seed: int, rows: Sequence[int]) -> QuestionSet:
    """`seed` and `rows` are for the puzzles' generators, which make just these rows, or else the usual number."""
    if data is not None:
        return QuestionSet(read_questions(task, data), str(data))
    if task.generates:
        if task.template and task.template.columns:
            raise ValueError(f"the template's {{{task.template.columns[0]}}} names a column, so it needs --data")
        if task.grading.question_column or task.grading.answer_column:
            raise ValueError("--question-column and --answer-column name columns of a file, so they need --data")
        puzzles = generate(task, f"question {seed}", rows or range(GENERATED))
        return QuestionSet(puzzles, f"generated with seed {seed}")
    if task.hub is None:
        raise ValueError(f"the task {task.name} needs --data: a file with a question and an answer in each row")
    path = download(task.hub.repository, task.hub.test, "--data")
    return QuestionSet(read_questions(task, path), f"{task.hub.repository}/{task.hub.test}")


def read_questions(task: Task, path: str | os.PathLike[str]) -> Iterator[Question]:
    return task.read_all(read_records(path, task.columns))


def generate(task: Task, stream: str, rows: Iterable[int]) -> Iterator[Question]:
    """Each puzzle has a seed of its own, so a shorter set is the start of a longer one."""
    return (task.generate(random.Random(f"{stream} {index}")) for index in rows)


def download(repository: str, filename: str, flag: str) -> str:
    import huggingface_hub

    try:
        return huggingface_hub.hf_hub_download(repository, filename, repo_type="dataset")
    except Exception as error:  # the hub's error classes, and its HTTP library, vary between releases
        raise OSError(
            f"{filename} of the data set {repository} could not be fetched from the hub; name a local copy with "
            f"{flag} ({' '.join(str(error).split())})"
        ) from error
