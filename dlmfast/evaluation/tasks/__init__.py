"""The tasks, by name."""

from __future__ import annotations

from .base import Task
from .countdown import Countdown
from .math500 import Math500
from .programs import HumanEval, Mbpp
from .sudoku import Sudoku
from .words import Gsm8k, OwnQuestions

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Gsm8k, Math500, HumanEval, Mbpp, Sudoku, Countdown, OwnQuestions)
}
