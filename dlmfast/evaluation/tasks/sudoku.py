"""4x4 Sudoku. A grid is 16 digits, row by row, with 0 for a blank."""

from __future__ import annotations

import functools
import itertools
import random
import re
from collections.abc import Iterator

from ... import bundled
from ..graders import markup
from ..tables import Columns, Record, brief
from .base import Paper, Question, Task, Verdict

BLANKS = 8
_UNITS = [
    *(range(start, start + 4) for start in (0, 4, 8, 12)),
    *(range(start, 16, 4) for start in range(4)),
    *((corner, corner + 1, corner + 4, corner + 5) for corner in (0, 2, 8, 10)),
]
_AS_TEXT = "a spreadsheet keeps 15 digits of a number, so format the column as text"


class Sudoku(Task):
    name = "sudoku"
    columns = Columns({"puzzle": ("puzzle", "input", "question")}, {"solution": ("solution", "output", "answer")})
    question_field, answer_field = "puzzle", "solution"
    instruction = bundled.SUDOKU_INSTRUCTION
    paper = Paper(
        "Puzzle:\n{}\n\nSolution:\n",
        shots=4,
        stops=("Puzzle:",),
        system=True,
        source="eval/tasks/sudoku/utils.py of github.com/monash-yann/dllm-research",
    )
    generates = True

    def read(self, record: Record) -> Question:
        puzzle = _cells(record, "puzzle")
        solution = _cells(record, "solution") if self.as_paper or "solution" in record.fields else None
        if solution is not None and not solves(solution, "0" * 16):
            hint = f"; {_AS_TEXT}" if solution[15:] == "0" else ""
            raise record.error(f"the solution {solution} is not a solved 4x4 Sudoku{hint}")
        # A spreadsheet drops a number's leading zeros. They are restored only if the solution then fits the clues.
        if len(puzzle) < 16 and (solution is None or puzzle[0] == "0" or not solves(solution, puzzle.zfill(16))):
            raise record.error(
                f"the puzzle {puzzle} has {len(puzzle)} cells, not 16, and no solution in the row confirms that "
                "only leading zeros are missing"
            )
        puzzle = puzzle.zfill(16)
        solution = solution or next((grid for grid in grids() if solves(grid, puzzle)), None)
        if solution is None:
            raise record.error(f"the puzzle {puzzle} has no solution")
        if not solves(solution, puzzle):
            raise record.error(f"the solution {solution} does not keep the clues of the puzzle {puzzle}")
        return _question(puzzle, solution)

    def generate(self, rng: random.Random) -> Question:
        # Only `random()` is promised to give the same stream in every Python release.
        solution = grids()[int(rng.random() * len(grids()))]
        blanks = sorted(range(16), key=lambda _: rng.random())[:BLANKS]
        return _question("".join("0" if at in blanks else digit for at, digit in enumerate(solution)), solution)

    def extract(self, question: Question, text: str) -> str | None:
        if self.as_paper:
            return text.strip().replace("\n", "") or None
        for mark in markup.marks(text):
            if grid := _last_grid(mark.text):
                return grid
            if mark.is_explicit and re.search(r"\d{4}", mark.text):
                # The marked grid is malformed, unless it repeats an earlier one and was cut off.
                grid = _last_grid(text[: mark.start]) if mark.cut_off else None
                return grid if grid and grid.startswith(re.sub(r"\D", "", mark.text)) else None
        return _last_grid(text)

    def check(self, question: Question, text: str, answer: str | None) -> Verdict:
        if self.as_paper:
            return Verdict(answer, answer == question.gold)
        return Verdict(answer, answer is not None and solves(answer, question.text.replace("\n", "")))


def solves(grid: str, puzzle: str) -> bool:
    keeps = len(grid) == 16 and all(clue in ("0", digit) for clue, digit in zip(puzzle, grid, strict=True))
    return keeps and all({grid[at] for at in unit} == set("1234") for unit in _UNITS)


@functools.cache
def grids() -> list[str]:
    """All 288 solved grids."""
    rows = ["".join(row) for row in itertools.permutations("1234")]
    halves = [top + bottom for top in rows for bottom in rows if len({*top[:2], *bottom[:2]}) == 4]
    return [a + b for a in halves for b in halves if all(len({*a[at::4], *b[at::4]}) == 4 for at in range(4))]


def _question(puzzle: str, solution: str) -> Question:
    return Question(bundled.as_rows(puzzle), solution, bundled.as_rows(solution))


def _cells(record: Record, name: str) -> str:
    value = record.fields.get(name)
    written = str(value) if isinstance(value, list) else record.text(name).strip()
    if exponent := re.fullmatch(r"(\d)[.,]?(\d*)[eE]\+?(\d{1,3})", written):
        if len(exponent[2]) != int(exponent[3]):
            raise record.error(f"the {name} {written} has lost digits: {_AS_TEXT}")
        written = exponent[1] + exponent[2]
    # pandas writes a column of numbers that has a gap as floats.
    written = written.removesuffix(".0") if re.fullmatch(r"\d+\.0", written) else written
    cells = re.sub(r"[._]", "0", re.sub(r"[\s,/|'\"\[\]=]", "", written))
    if not re.fullmatch(r"[0-4]{1,16}", cells):
        raise record.error(f"the {name} {brief(written)} is not 16 digits from 0 to 4")
    return cells


def _last_grid(text: str) -> str | None:
    if found := list(_written_grids(text)):
        # A grid with blanks is only the puzzle, repeated.
        return ([grid for grid in found if "0" not in grid] or found)[-1]
    return digits if re.fullmatch(r"[0-9]{16}", digits := "".join(text.split())) else None


def _written_grids(text: str) -> Iterator[str]:
    """Each grid in a text: 16 digits on one line, or four lines of four, with any punctuation between them."""
    rows: list[str] = []
    text = re.sub(r"\\begin\{\w+\}(?:\{[^}]*\})?|\\end\{\w+\}|\\hline|(?m:^[1-4][.)] )", "", text)
    # Words may stand before the first row, and after the last.
    text = re.sub(r"(?<=[a-z] )(?=\d{4}\r?\n\d{4})", "\n", text)
    text = re.sub(r"(\d{4}\r?\n\d{4})(?= [a-z]| ?<)", r"\1\n", text)
    for line in [*text.splitlines(), "end"]:
        cells = re.sub(r"[\W_]", "", line.rpartition(":")[2])
        if re.fullmatch(r"[0-9]{4}", cells):
            rows.append(cells)
        elif re.search(r"[^\W_]", line) or len(rows) == 4:  # a blank line or a table's rule may stand inside a grid
            if len(rows) % 4 == 0:
                yield from ("".join(rows[start : start + 4]) for start in range(0, len(rows), 4))
            rows = []
            for run in re.findall(r"(?<!\w)[0-9](?:[^\w.]*[0-9])*(?!\w)", line):
                if len(digits := re.sub(r"\D", "", run)) == 16:
                    yield digits
