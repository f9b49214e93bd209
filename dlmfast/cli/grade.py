"""`dlmfast grade`."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import sys
from typing import Any


def add_code_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    code = parser.add_argument_group("grading")
    code.add_argument("--run-code", action="store_true", help="allow model-written code to run, under bubblewrap")
    code.add_argument(
        "--no-sandbox", dest="sandbox", action="store_false", help="run it without bubblewrap, under rlimits alone"
    )
    return code


def add_grading_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """The flags that `eval` has too."""
    group = parser.add_argument_group("task")
    group.add_argument(
        "--task", required=True, help="gsm8k, math500, humaneval, mbpp, sudoku, countdown, or qa for a file of your own"
    )
    group.add_argument(
        "--data", metavar="FILE", help="JSONL, JSON, CSV, TSV or Parquet (default: the hub, or generated puzzles)"
    )
    group.add_argument("--protocol", default="corrected", help="corrected (the default), or paper: the DiCo authors'")
    add_code_arguments(parser).add_argument(
        "--grader-timeout", type=float, metavar="S", help="seconds for one answer (default: 10; the paper's code: 3)"
    )
    return group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = add_grading_arguments(parser)
    group.add_argument("--outputs", required=True, metavar="FILE", help="rows of index and text, or a samples.jsonl")
    group.add_argument("--seed", type=int, default=0, metavar="N", help="of generated puzzles (default: 0)")


def run(arguments: argparse.Namespace) -> int:
    from ..evaluation.questions import load_questions
    from ..evaluation.settings import MOST_QUESTIONS, check_grading
    from ..evaluation.tables import Columns, brief, read_records
    from ..evaluation.tasks import TASKS
    from ..evaluation.tasks.base import Grading, cut

    check_grading(arguments.task, arguments.protocol, arguments.grader_timeout)
    grading = Grading(arguments.protocol, arguments.run_code, arguments.sandbox, arguments.grader_timeout)
    with contextlib.closing(TASKS[arguments.task](grading)) as task:
        outputs = []
        columns = Columns({"index": ("index",), "text": ("text",)}, {"question": ("question",)})
        for record in read_records(arguments.outputs, columns):
            found = re.fullmatch(r"\s*([0-9]{1,9})(\.0)?\s*", written := record.text("index"))
            if found is None or int(found[1]) >= MOST_QUESTIONS:
                raise record.error(f"the index {brief(written)} is not the number of a data row, from 0")
            outputs.append((record, int(found[1]), record.optional("text")))

        count = max(index for _, index, _ in outputs) + 1
        with contextlib.closing(load_questions(task, arguments.data, arguments.seed, count)) as questions:
            for record, index, _ in outputs:
                if index >= len(questions):
                    raise record.error(f"the index {index} is past the {len(questions)} rows of {questions.source}")
                if record.optional("question").split() not in ([], questions[index].text.split()):
                    raise record.error(
                        f"this question is not the one at index {index} of the data ({questions.source})"
                    )

            correct = errors = 0
            stops = task.paper.stops if task.paper and task.as_paper else ()
            for _, index, text in outputs:
                verdict = task.judge(questions[index], cut(text, stops))
                line: dict[str, Any] = {"index": index, "answer": verdict.answer, "correct": verdict.correct}
                line |= {name: value for name in ("scores", "error") if (value := getattr(verdict, name))}
                print(json.dumps(line), flush=True)
                correct, errors = correct + verdict.correct, errors + bool(verdict.error)
    sandbox = f" sandbox={task.sandbox_level}" if task.sandbox_level else ""
    figures = f"correct={correct}/{len(outputs)} accuracy={100 * correct / len(outputs):.1f} errors={errors}"
    print(f"protocol={arguments.protocol}{sandbox} {figures}", file=sys.stderr)
    return 0
