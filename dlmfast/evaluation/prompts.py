"""Builds each question's prompt. It depends on the question and its row alone, never on the batch or the worker."""

from __future__ import annotations

import hashlib
import json
import random

from ..utils.files import read_text
from .questions import QuestionSet, download, generate, read_questions
from .settings import Settings
from .tasks.base import Question, Task

SHOT_SEED = 1234  # lm-eval's


class Prompter:
    def __init__(self, task: Task, settings: Settings, questions: QuestionSet) -> None:
        self.task, self.paper = task, task.paper if task.as_paper else None
        self.count = settings.shots if settings.shots is not None else self.paper.shots if self.paper else 0
        if settings.shots_file is not None and not self.count:
            raise ValueError("--shots-file is given, but no shots are asked for; add --shots N")
        self.own_rows: list[int] = []  # rows of the data that serve as shots, and so cannot be questions
        self.pool = self._read_pool(settings, questions) if self.count else []
        self.system = None if settings.system_file is None else read_text(settings.system_file)
        if self.paper and self.paper.system and self.system is None:
            raise ValueError(
                f"the paper's {task.name} protocol has a system message; name a text file that holds it with "
                f"--system-file (the authors' is in {self.paper.source})"
            )
        self.stops = self._stops()
        self._rng, self._drawn = random.Random(SHOT_SEED), 0

    def prompt(self, index: int, question: Question) -> str:
        task, shots = self.task, self._shots(index)
        if self.paper:
            worked = [task.paper_prompt(shot) + self.paper.gap + shot.solution for shot in shots]
            return "\n\n".join([*worked, task.paper_prompt(question)])
        if task.template:
            gap = "" if task.template.text[-1].isspace() else " " if task.template.text.endswith(":") else "\n"
            worked = [task.fill_template(shot) + gap + shot.solution for shot in shots]
            return "\n\n".join([*worked, task.fill_template(question)])
        if not shots:
            return task.instruction + task.body(question)
        worked = [f"Question:\n{task.body(shot)}\nAnswer:\n{shot.solution}\n\n" for shot in shots]
        return f"{task.instruction}{''.join(worked)}Question:\n{task.body(question)}\nAnswer:\n"

    def digest(self) -> str:
        """A hash of all that goes into a prompt besides the question."""
        wording = self.task.template.text if self.task.template else self.task.instruction
        content = [wording, self.system, [vars(shot) for shot in self.pool]]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def _stops(self) -> tuple[str, ...]:
        """After shots a model may go on to a question of its own, which begins as the shots do."""
        if self.paper:
            return self.paper.stops
        opening = self.task.template.opening if self.task.template else "Question:"
        return (f"\n{opening}",) if self.count and opening else ()

    def _shots(self, index: int) -> list[Question]:
        if not (self.count and self.task.random_shots):
            return self.pool
        # One process of lm-eval draws for each question in turn, so row i gets the i-th draw of that one stream.
        if index < self._drawn:
            self._rng, self._drawn = random.Random(SHOT_SEED), 0
        while self._drawn <= index:
            shots = self._rng.sample(self.pool, self.count)
            self._drawn += 1
        return shots

    def _read_pool(self, settings: Settings, questions: QuestionSet) -> list[Question]:
        task = self.task
        wanted = task.shot_ids[: self.count]
        if settings.shots_file is not None:
            source, pool = str(settings.shots_file), list(read_questions(task, settings.shots_file))
        elif wanted and all(number in questions.rows_by_id for number in wanted):
            self.own_rows = [questions.rows_by_id[number] for number in wanted]
            source, pool = questions.source, [questions[row] for row in self.own_rows]
        elif task.hub and task.hub.shots:
            source = task.hub.repository
            pool = list(read_questions(task, download(source, task.hub.shots, "--shots-file")))
        elif task.generates and not self.paper:
            source, pool = "the generator", list(generate(task, f"shot {settings.seed}", range(self.count)))
        else:
            where = f" (the authors' are in {self.paper.source})" if self.paper and self.paper.source else ""
            raise ValueError(f"{task.name} with {self.count} shots needs --shots-file: solved rows of the task{where}")

        by_id = {shot.details.get("id"): shot for shot in pool}
        if len(wanted) == self.count and all(number in by_id for number in wanted):
            pool = [by_id[number] for number in wanted]
        if len(pool) < self.count:
            raise ValueError(f"{self.count} shots are asked for, and {source} has {len(pool)}")
        pool = pool if task.random_shots else pool[: self.count]
        if not all(shot.solution for shot in pool):
            raise ValueError(f"{source} cannot give shots: a row has no worked solution")
        return pool
