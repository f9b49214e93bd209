"""Small samples of each task, and a model that says what a test tells it to."""

import json
from pathlib import Path
from types import SimpleNamespace

import torch

from dlmfast.cli import main
from dlmfast.loading.tokenizer import load_tokenizer

CHECKPOINTS = Path(__file__).parents[1] / "data" / "checkpoints"
LLADA, DREAM = str(CHECKPOINTS / "llada-tiny"), str(CHECKPOINTS / "dream-tiny")
SDAR = str(CHECKPOINTS.parent / "families" / "sdar-tiny")

ROWS = {
    "gsm8k": [
        {"question": "Zoë has 3 boxes of 19 pens. How many pens?", "answer": "3 * 19 = 57\n#### 57"},
        {"question": 'A "big" lorry takes 425 crates; how many do 5 take?', "answer": "5 * 425 = 2125\n#### 2,125"},
        {"question": "It is 2 degrees, and gets 5 colder. How warm is it?", "answer": "2 - 5 = -3\n#### -3"},
        {"question": "What is half of 14?", "answer": "14 / 2 = 7\n#### 7"},
    ],
    "math500": [
        {"problem": "Simplify $\\sqrt{45}$.", "solution": "It is $\\boxed{3\\sqrt{5}}$.", "answer": "3\\sqrt{5}"},
        {"problem": "Halve $1$.", "solution": "We get $\\boxed{\\frac{1}{2}}$.", "answer": "\\frac{1}{2}"},
        {"problem": "Reflect $(1,2)$ in $y=x$.", "solution": "Swap them: $\\boxed{(2,1)}$.", "answer": "(2,1)"},
        {"problem": "Write nine in base 8.", "solution": "It is $\\boxed{11_8}$.", "answer": "11_8"},
    ],
    "humaneval": [
        {
            "task_id": "Sample/0",
            "prompt": 'import math\n\n\ndef root(x):\n    """The square root."""\n',
            "entry_point": "root",
            "canonical_solution": "    return math.sqrt(x)\n",
            "test": "def check(candidate):\n    assert candidate(9) == 3\n",
        }
    ],
    "mbpp": [
        {
            "task_id": number,
            "text": f"Write a function to add {number}.",
            "code": f"def add(x):\n  return x + {number}",
            "test_setup_code": "one = 1" if number == 11 else "",
            "test_list": [f"assert add({'one' if number == 11 else 1}) == {number + 1}", f"assert add(0) == {number}"],
        }
        for number in (11, 2, 3, 4)
    ],
    "sudoku": [
        {"Puzzle": "0034001221004300", "Solution": "1234341221434321"},
        {"Puzzle": "1200340000000021", "Solution": "1234341221434321"},
        {"Puzzle": "4300210000210043", "Solution": "4312213434211243"},
        {"Puzzle": "0000213434210000", "Solution": "4312213434211243"},
    ],
    "countdown": [
        {"input": "3,5,7,22", "output": "3*5=15,15+7=22"},
        {"input": "8,2,6,10", "output": "8/2=4,4+6=10"},
        {"input": "9,4,1,6", "output": "9-4=5,5+1=6"},
    ],
}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def outcomes(folder):
    """What a run answered, without its timings."""
    return [
        (sample["index"], sample["correct"], [trace["text"] for trace in sample["all_traces"]])
        for sample in read_rows(Path(folder, "samples.jsonl"))
    ]


def cli(capsys, *arguments):
    status = main([str(argument) for argument in arguments])
    return SimpleNamespace(status=status, **capsys.readouterr()._asdict())


def refusal(capsys, *arguments):
    result = cli(capsys, *arguments)
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1), result
    return result.err


class Parrot(torch.nn.Module):
    """Answers every prompt with `reply(prompt)`, then end tokens, and is sure of it."""

    def __init__(self, reply, gen_length, positions=None):
        super().__init__()
        self.tokenizer, self.reply, self.gen_length = load_tokenizer(Path(LLADA)), reply, gen_length
        stored = json.loads(Path(LLADA, "config.json").read_text())
        self.config = SimpleNamespace(
            vocab_size=len(self.tokenizer),
            mask_token_id=stored["mask_token_id"],
            eos_token_id=stored["eos_token_id"],
            eot_token_id=self.tokenizer.convert_tokens_to_ids("<|eot_id|>"),
            max_position_embeddings=positions,
        )
        self.prompts = set()

    def forward(self, ids):
        logits = torch.zeros(*ids.shape, self.config.vocab_size)
        for row, line in zip(logits, ids, strict=True):
            self.prompts.add(prompt := self.tokenizer.decode(line[: -self.gen_length]))
            answer = self.tokenizer(self.reply(prompt), add_special_tokens=False)["input_ids"]
            answer = (answer + [self.config.eos_token_id] * self.gen_length)[: self.gen_length]
            row[-self.gen_length :].scatter_(1, torch.tensor(answer)[:, None], 20.0)
        return logits

    @property
    def pair(self):
        return self, self.tokenizer


MORTAL = '''
import os, signal

class Mortal:
    """One token a step. Kills its own process at step DIE_AT, if that is worker DIE_RANK's first life."""
    steps = 0

    def select(self, scores, state):
        Mortal.steps += 1
        doomed = os.getenv("RANK") == os.getenv("DIE_RANK") and os.getenv("TORCHELASTIC_RESTART_COUNT", "0") == "0"
        if doomed and os.getenv("DIE_AT") == str(Mortal.steps):
            os.kill(os.getpid(), signal.SIGKILL)
        return []
'''
