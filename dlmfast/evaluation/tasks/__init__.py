"""The tasks, by name."""

from __future__ import annotations

from ...utils.checks import one_of
from .base import Grading, Task
from .choice import MultipleChoice
from .countdown import Countdown
from .math500 import Math500
from .programs import HumanEval, Mbpp
from .short_answers import Gsm8k, Qa
from .sudoku import Sudoku

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Gsm8k, Math500, HumanEval, Mbpp, Sudoku, Countdown, Qa, MultipleChoice)
}


def check_options(task: str, grading: Grading) -> None:
    """Refuses a bad option without starting the task's sandbox or worker."""
    one_of("task", task, TASKS)
    TASKS[task].check_options(grading)
