"""The small model that ships in the wheel, and the two prompts that it can read. model/README.md is its card."""

from __future__ import annotations

import random
import re
from pathlib import Path
from typing import Any

NAME = "bundled"
FOLDER = Path(__file__).with_name("model")

# Each instruction is one token of the model's vocabulary, so it must be matched to the letter.
SUDOKU_INSTRUCTION = (
    "Solve this 4x4 Sudoku, where 0 is a blank. Each row, column and 2x2 box holds the digits 1 to 4 once. "
    "Answer with the four rows of the solution.\n\n"
)
DIVIDE_INSTRUCTION = "Divide by 7: "
DIVIDE_DIGITS = 65

EXAMPLE = "0030400002000001"

# Values of `gen_length` that hold the answer and a few end tokens. Larger ones work, but spend steps on padding.
SUDOKU_LENGTH = 20
DIVIDE_LENGTH = 72


def sudoku_prompt(puzzle: str) -> str:
    """`puzzle` is 16 digits, row by row."""
    return SUDOKU_INSTRUCTION + as_rows(puzzle)


def random_division(rng: random.Random) -> tuple[str, str]:
    """A multiple of 7, and its seventh, which is one digit shorter."""
    quotient = rng.randrange(10 ** (DIVIDE_DIGITS - 1) // 7 + 1, 10 ** (DIVIDE_DIGITS - 1))
    return str(7 * quotient), str(quotient)


def as_rows(grid: str) -> str:
    return "\n".join(grid[start : start + 4] for start in range(0, 16, 4))


def owns(tokenizer: Any) -> bool:
    """Whether this is the bundled model's tokenizer, however it was loaded."""
    return SUDOKU_INSTRUCTION in tokenizer.get_added_vocab()


def read_prompt(text: str) -> tuple[str, int]:
    """The prompt as the model was trained on it, and a `gen_length` that fits the answer.

    The instruction may be left out. A Sudoku may have separators, dots or underscores as blanks, and any words
    round it that include "Sudoku".
    """
    body = text.replace("\r\n", "\n").strip().removeprefix(SUDOKU_INSTRUCTION).removeprefix(DIVIDE_INSTRUCTION)
    if len(grids := _grids(body)) == 1 and DIVIDE_INSTRUCTION not in text:
        return sudoku_prompt(grids[0]), SUDOKU_LENGTH
    if re.fullmatch(rf"[1-6][0-9]{{{DIVIDE_DIGITS - 1}}}", body) and int(body) % 7 == 0:
        return DIVIDE_INSTRUCTION + body, DIVIDE_LENGTH
    raise ValueError(
        "the bundled model cannot read this prompt: it knows only a 4x4 Sudoku (16 digits, 0 for a blank) and "
        f"'{DIVIDE_INSTRUCTION}N' (a multiple of 7 of {DIVIDE_DIGITS} digits, the first 1 to 6). For anything else "
        "name a model with --model, such as GSAI-ML/LLaDA-8B-Instruct"
    )


def _grids(text: str) -> list[str]:
    """The Sudokus in a text, each as 16 digits."""
    parts = [text.replace("\\n", "\n")]
    if "sudoku" in text.lower():
        # A dot after a word, or after all 16 digits, ends a sentence. Any other dot is a blank.
        parts = re.split(r"(?:\dx\d|[A-Za-z]+|(?<=\d{16}))[.,]|\dx\d|[A-Za-z]+|[:;?!]", parts[0])
    cells = [re.sub(r"[._]", "0", re.sub(r"[\s,/|]", "", part)) for part in parts]
    return [each for each in cells if re.fullmatch(r"[0-4]{16}", each)]
