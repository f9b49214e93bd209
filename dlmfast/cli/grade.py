"""`dlmfast grade`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import re
import sys
from typing import Any


def add_code_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    code = parser.add_argument_group("grading")
    code.add_argument("--run-code", action="store_true", help="allow model-written code to run, under bubblewrap")
    code.add_argument(
        "--no-sandbox",
        dest="sandbox",
        action="store_false",
        help="last resort: run it with your files and network in reach",
    )
    return code


def add_grading_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The flags that `eval` has too."""
    group = parser.add_argument_group("task")
    group.add_argument(
        "--task",
        required=True,
        help="gsm8k, math500, humaneval, mbpp, sudoku or countdown; for a file of your own, qa or choice",
    )
    group.add_argument(
        "--data", metavar="FILE", help="JSONL, JSON, CSV, TSV or Parquet (default: the hub, or generated puzzles)"
    )
    group.add_argument("--protocol", default="corrected", help="corrected (the default), or paper: the DiCo authors'")
    for name, default in (("question", "question"), ("answer", "answer"), ("choices", "choices, or A, B, C, ...")):
        group.add_argument(f"--{name}-column", metavar="NAME", help=f"where --data has the {name} (default: {default})")
    group.add_argument(
        "--template",
        type=_with_newlines,
        metavar="TEXT",
        help=r"the prompt, with {question}, {choices} or {COLUMN}, and \n for a line break; or a file that holds it",
    )
    grading = add_code_arguments(parser)
    grading.add_argument(
        "--grader",
        metavar="NAME",
        help="exact, contains, number, or your module.function(text, gold) (default: the task's own)",
    )
    grading.add_argument(
        "--grader-timeout", type=float, metavar="S", help="seconds for one answer (default: 10; the paper's code: 3)"
    )
    return group


def _with_newlines(template: str) -> str:
    """A shell passes \\n on as two characters. In LaTeX commands such as \\neq they stay."""
    return re.sub(r"\\n(?!(?:e|eq|eg|u|ot|otin|abla)\b)", "\n", template) if "{" in template else template


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = add_grading_arguments(parser)
    group.add_argument("--outputs", required=True, metavar="FILE", help="rows of index and text, or a samples.jsonl")
    group.add_argument("--seed", type=int, default=0, metavar="N", help="of generated puzzles (default: 0)")


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation.questions import load_questions
    from ..evaluation.tables import Columns, brief, read_records
    from ..evaluation.tasks import TASKS, check_options
    from ..evaluation.tasks.base import Grading
    from ..utils.limits import MAX_QUESTIONS
    from ..utils.text import before_stop

    given = vars(arguments) | {"timeout": arguments.grader_timeout}
    grading = Grading(**{field.name: given[field.name] for field in dataclasses.fields(Grading)})
    check_options(arguments.task, grading)
    with contextlib.closing(TASKS[arguments.task](grading)) as task:
        outputs = []
        columns = Columns({"index": ("index",), "text": ("text",)}, {"question": ("question",)})
        for record in read_records(arguments.outputs, columns):
            found = re.fullmatch(r"\s*([0-9]{1,9})(\.0)?\s*", written := record.text("index"))
            if found is None or int(found[1]) >= MAX_QUESTIONS:
                raise record.error(f"the index {brief(written)} is not the number of a data row, from 0")
            outputs.append((record, int(found[1]), record.optional("text")))

        rows = [index for _, index, _ in outputs]
        with contextlib.closing(load_questions(task, arguments.data, arguments.seed, rows)) as questions:
            # Only the puzzles that the outputs answer are generated, in the outputs' order.
            places = range(len(rows)) if task.generates and arguments.data is None else rows
            for (record, index, _), place in zip(outputs, places, strict=True):
                if place >= len(questions):
                    raise record.error(f"the index {index} is past the {len(questions)} rows of {questions.source}")
                if record.optional("question").split() not in ([], questions[place].text.split()):
                    raise record.error(
                        f"this question is not the one at index {index} of the data ({questions.source})"
                    )

            correct = errors = 0
            stops = task.paper.stops if task.paper and task.as_paper else ()
            for (_, index, text), place in zip(outputs, places, strict=True):
                verdict = task.judge(questions[place], before_stop(text, stops))
                line: dict[str, Any] = {"index": index, "answer": verdict.answer, "correct": verdict.correct}
                line |= {name: value for name in ("scores", "error") if (value := getattr(verdict, name))}
                print(json.dumps(line), flush=True)
                correct, errors = correct + verdict.correct, errors + bool(verdict.error)
    sandbox = f" sandbox={task.sandbox_level}" if task.sandbox_level else ""
    figures = f"correct={correct}/{len(outputs)} accuracy={100 * correct / len(outputs):.1f} errors={errors}"
    grader = f" grader={task.grader_name}" if task.grader_name else ""
    print(f"protocol={arguments.protocol}{grader}{sandbox} {figures}", file=sys.stderr)
    if errors == len(outputs) and verdict.error and verdict.error["kind"] == "grader":
        raise ValueError(f"no output could be graded: {verdict.error['message']}")
    return 0
