import contextlib
import json
import random
import shutil
import socket
import time

import hypothesis
import hypothesis.strategies as st
import pytest
from evaluation_support import ROWS, cli, refusal, write_rows

from dlmfast.evaluation.graders import GraderError, answers
from dlmfast.evaluation.graders.sandbox import Sandbox
from dlmfast.evaluation.tables import Record
from dlmfast.evaluation.tasks import TASKS, sudoku
from dlmfast.evaluation.tasks.base import Grading
from dlmfast.utils.text import before_stop

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


@pytest.fixture(scope="module")
def judge():
    tasks = {}

    def judge(name, row, text, protocol="corrected"):
        if (name, protocol) not in tasks:
            tasks[name, protocol] = TASKS[name](Grading(protocol, run_code=True, sandbox=bool(shutil.which("bwrap"))))
        task = tasks[name, protocol]
        row = ROWS[name][row] if isinstance(row, int) else row
        cells = list(row.values())
        question = task.read(Record("row", {key: cells[at] for key, at in task.columns.find(row, "row").items()}))
        return task.judge(question, before_stop(text, task.paper.stops) if task.as_paper else text)

    yield judge
    for task in tasks.values():
        task.close()


FINAL = "Final Answer: The final answer is ${}$. I hope it is correct."
ROOT = "def root(x):\n    return math.sqrt(x)\n"
ADD = "def add(x):\n    return x + 2\n"
# Task, row, text, and its verdict under `corrected` and under `paper`.
CASES = [
    ("gsm8k", 0, "3 * 19 = 57\n#### 57", True, True),
    ("gsm8k", 0, "She has \\boxed{57.00}", True, False),
    ("gsm8k", 0, "\\boxed{57 \\text{ pens}} in 3 boxes", True, False),
    ("gsm8k", 0, "#### 57\n\nQuestion: And 4 boxes?\n#### 76", True, True),
    ("gsm8k", 0, "#### 1. Multiply\nThe answer is **57** pens, in 3 boxes.", True, False),
    ("gsm8k", 0, "<answer>In 3 boxes she has 57 pens.</answer>", True, True),
    ("gsm8k", 0, "57 pens, so \\boxed{3 \\times 19 = 58}", False, False),
    ("gsm8k", 0, "I cannot say.", False, False),
    ("gsm8k", 1, "They take $2,125.", True, True),
    ("gsm8k", 1, "\\boxed{2{,}125}", True, False),
    ("gsm8k", 2, "It is -3 degrees", True, True),
    ("gsm8k", 2, "It is 6-3", False, True),
    ("gsm8k", 3, "\\boxed{\\frac{14}{2}}", True, False),
    ("math500", 0, "So \\boxed{\\sqrt{45}}.", True, True),
    ("math500", 0, "3\\sqrt{5}", True, False),
    ("math500", 0, "\\boxed{3}", False, False),
    ("math500", 1, "First \\boxed{2}, but rather \\boxed{0.5}", True, False),
    ("math500", 1, "The result is $\\frac{2}{4}$.", True, True),
    ("math500", 2, "\\boxed{{(2, 1)}}", True, False),
    ("math500", 2, "\\boxed{(1,2)}", False, False),
    ("math500", 3, "\\boxed{11_7}", False, True),
    ("humaneval", 0, "    return math.sqrt(x)\n\nprint(root(", True, True),
    ("humaneval", 0, "    return math.sqrt(x)\n```\nThat is all.", True, False),
    ("humaneval", 0, f"Here it is:\n```python\n{ROOT}```\nUse it so:\n```\n>>> root(4)\n```", True, False),
    ("humaneval", 0, f"```python\n{ROOT}\nif __name__ == '__main__':\n    input()", True, False),
    ("humaneval", 0, "    return helper(x)\n\ndef helper(x):\n    return x ** 0.5\n", True, False),
    ("humaneval", 0, "    return x / 2\n", False, False),
    ("humaneval", 0, "    raise SystemExit(0)\n", False, False),
    ("mbpp", 1, f"{ADD}[DONE] and more", True, True),
    ("mbpp", 1, f"1. The code:\n   ```python\n   {ADD.replace('    ', '       ')}   ```", True, False),
    ("mbpp", 0, ADD.replace("2", "11"), True, False),
    ("mbpp", 1, f"{ADD}import os\nos._exit(0)", False, False),
    ("mbpp", 1, "", False, False),
    ("sudoku", 0, "1234\n3412\n2143\n4321\n", True, True),
    ("sudoku", 0, "The 4x4 grid:\n| 1 | 2 | 3 | 4 |\n|---|---|\n3 4 1 2\nRow 3: 2,1,4,3\n[4, 3, 2, 1]", True, False),
    ("sudoku", 0, "<answer>1234341221434321</answer> solves 0034001221004300", True, False),
    ("sudoku", 1, "1234341221434321", True, True),
    ("sudoku", 3, "1243\n2134\n3421\n4312", False, False),
    ("sudoku", 3, "3412\n2134\n3421\n1243", False, False),
    ("sudoku", 1, "1243\n3412\n2134\n4321", True, False),
    ("sudoku", 0, "4312213434211243", False, False),
    ("sudoku", 0, "12343412214343211", False, False),
    ("countdown", 0, "The answer is: 3*5=15,15+7=22.", True, True),
    ("countdown", 0, "The answer is: [5 * 3 = 15, 7 + 15 = 22]", True, False),
    ("countdown", 0, "\\boxed{(3 \\times 5) + 7 = 22}", True, False),
    ("countdown", 1, "\\boxed{\\frac{8}{2} + 6}", True, False),
    ("countdown", 2, "The answer is: 4-9=-5,1--5=6", True, False),
    ("countdown", 0, "The answer is: 3+5=15,15+7=22", False, False),
    ("countdown", 0, "The answer is 3*5 = 15, and then 15+7 = 22.", True, False),
    ("countdown", 0, "\\boxed{22}", False, False),
    ("countdown", 1, "\\boxed{8 + 2}", False, False),
    ("countdown", 1, "\\boxed{8 + 2 + 6 - 6}", False, False),
    ("countdown", 2, "\\boxed{9**9**9**9}", False, False),
    ("countdown", 2, "\\boxed{9 / (1 - 1)}", False, False),
]


@pytest.mark.parametrize(("task", "row", "text", "corrected", "paper"), CASES)
def test_verdicts(judge, task, row, text, corrected, paper):
    assert (judge(task, row, text).correct, judge(task, row, text, "paper").correct) == (corrected, paper)


def test_the_paper_has_two_graders_on_gsm8k_and_math(judge):
    assert judge("gsm8k", 0, "It is 57.", "paper").scores == {"flexible-extract": True, "strict-match": False}
    assert judge("gsm8k", 0, "#### 57 in 3", "paper").scores == {"flexible-extract": False, "strict-match": True}
    assert judge("math500", 1, FINAL.format("\\frac12"), "paper").scores == {"math_verify": True, "exact_match": True}
    assert judge("math500", 1, "$\\boxed{\\frac12}$", "paper").scores == {"math_verify": True, "exact_match": False}
    assert not judge("math500", 2, FINAL.format("(2,1)"), "paper").scores["exact_match"]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (r"\frac{1}{2^{99}}", "2^{-99}", r"\frac{1}{2^{98}}"),
        (r"\frac{1}{2^{9999}}", r"\frac{2}{4^{5000}}", "0.0"),
        (r"1-\frac{1}{2^{99}}", r"\frac{2^{99}-1}{2^{99}}", r"1-\frac{1}{2^{98}}"),
        (r"\frac{1}{50!}", r"\frac{1}{50 \cdot 49!}", r"\frac{1}{49!}"),
        (r"(1, \frac{\sqrt2}{2^{99}})", r"(1, \frac{1}{2^{98}\sqrt2})", r"(1, \frac{\sqrt3}{2^{99}})"),
        (r"\frac{x}{3^{70}}", "3^{-70}x", r"\frac{x}{3^{71}}"),
        (r"\frac{3}{10^{30}}", r"3.0 \times 10^{-30}", r"3.5 \times 10^{-30}"),
        (r"\sqrt{3+2\sqrt2}", r"1+\sqrt2", r"1+\sqrt2+e^{-100}"),
    ],
)
def test_exact_values_are_compared_exactly(judge, gold, right, wrong):
    row = {"problem": "?", "answer": gold}
    assert [judge("math500", row, rf"\boxed{{{each}}}").correct for each in (right, wrong)] == [True, False]


def test_the_papers_math_grader_keeps_its_tolerance(judge):
    assert judge(
        "math500", {"problem": "?", "answer": r"\frac{1}{2^{99}}"}, r"\boxed{\frac{1}{2^{98}}}", "paper"
    ).correct


def test_a_countdown_row_may_hold_the_target_alone(judge):
    row = {"input": "3,5,7", "output": "22"}
    assert [judge("countdown", row, text).correct for text in ("7 + 5*3", "3+5+7")] == [True, False]
    with pytest.raises(ValueError, match="only a target"):
        judge("countdown", row, "", "paper")


def test_own_answers_are_numbers_or_words(judge):
    long, city = {"question": "?", "answer": str(7**77)}, {"question": "?", "answer": "São Paulo"}
    assert [judge("qa", long, str(7**77 + error)).correct for error in (0, 1)] == [True, False]
    texts = ("são  paulo.", "I think the answer is: **São Paulo**", "Not São Paulo")
    assert [judge("qa", city, text).correct for text in texts] == [True, True, False]


@hypothesis.given(st.integers(-(10**70), 10**70), st.sampled_from(["{}", "{:,}", "{}.00", "\\${:,}.0", "{}/1"]))
def test_a_number_is_the_same_in_every_spelling(number, spelling):
    assert answers.final_number(f"Step 1 gives \\boxed{{{spelling.format(number)}}} in 2 days") == str(number)


PIECES = [
    "\\boxed{",
    "}",
    "<answer>",
    "#### ",
    "The answer is: ",
    "\n",
    "1234",
    "9" * 5000,
    "1e999",
    "٣",
    *"0-+*/(),.=x ",
]


@hypothesis.given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join))
@hypothesis.settings(max_examples=200)
def test_no_text_breaks_a_grader(judge, text):
    for task, row in (("gsm8k", 1), ("sudoku", 0), ("countdown", 0)):
        assert not judge(task, row, text).correct


def test_generated_puzzles_are_sound():
    assert len(set(sudoku.grids())) == 288
    for name in ("sudoku", "countdown"):
        task = TASKS[name](Grading())
        puzzles = [task.generate(random.Random(seed)) for seed in range(200)]
        assert all(task.judge(puzzle, puzzle.solution).correct for puzzle in puzzles)
        assert len({puzzle.text for puzzle in puzzles}) == 200
        assert name != "sudoku" or {puzzle.text.count("0") for puzzle in puzzles} == {8}


def test_math_verify_is_killed_and_started_again():
    with contextlib.closing(TASKS["math500"](Grading(timeout=1.5))) as task:
        question = task.read(Record("row", ROWS["math500"][1]))
        assert task.judge(question, "\\boxed{9^{9^{9^9}}}").error["kind"] == "timeout"
        assert task.judge(question, "\\boxed{0.5}").correct


@pytest.mark.parametrize("isolate", [pytest.param(True, marks=needs_bubblewrap), False])
def test_the_limits_hold(isolate, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    sandbox = Sandbox(isolate, 5)
    assert sandbox.run(["import os; assert 'HF_TOKEN' not in os.environ; open('notes', 'w').write('x')"]) is None
    assert sandbox.run(["data = bytearray(3 << 30)"]) == "MemoryError"
    assert "too large" in sandbox.run(["while True: print('x' * 9999)"])
    assert sandbox.run(["import os; os._exit(0)", "assert False"]) == "the program ended before its tests did"
    sandbox.seconds = 0.3
    for program in ("while True: pass", "import time; time.sleep(60)"):
        with pytest.raises(GraderError, match=r"more than 0\.3 s"):
            sandbox.run([program])


@needs_bubblewrap
def test_bubblewrap_keeps_a_program_from_files_and_the_network(tmp_path):
    (tmp_path / "mine").write_text("private")
    sandbox = Sandbox(True, 5)
    assert sandbox.run([f"open({str(tmp_path / 'mine')!r}).read()"]).startswith("FileNotFoundError")
    assert sandbox.run([f"open({str(tmp_path / 'new')!r}, 'w')"]) and not (tmp_path / "new").exists()
    assert sandbox.run(["import os, sys; assert not os.access(sys.prefix + '/lib', os.W_OK)"]) is None
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"import socket; socket.create_connection({server.getsockname()})"
        assert sandbox.run([program]).startswith("ConnectionRefusedError")
        assert Sandbox(False, 5).run([program]) is None


def test_a_child_does_not_outlive_its_program(tmp_path):
    late = f"import os, time\nif not os.fork():\n    time.sleep(0.5)\n    open({str(tmp_path / 'late')!r}, 'w')"
    assert Sandbox(False, 5).run([late]) is None
    time.sleep(0.8)
    assert not (tmp_path / "late").exists()


def grade_command(tmp_path, task, outputs):
    data = write_rows(tmp_path / "data.jsonl", ROWS[task])
    return "grade", "--task", task, "--data", data, "--outputs", write_rows(tmp_path / "outputs.jsonl", outputs)


def test_grade_prints_a_line_for_each_output(capsys, tmp_path):
    outputs = [{"index": 3, "text": "7.0"}, {"index": 0, "text": ""}, {"index": 3, "text": "8"}]
    result = cli(capsys, *grade_command(tmp_path, "gsm8k", outputs))
    assert list(map(json.loads, result.out.splitlines())) == [
        {"index": 3, "answer": "7", "correct": True},
        {"index": 0, "answer": None, "correct": False},
        {"index": 3, "answer": "8", "correct": False},
    ]
    assert "protocol=corrected correct=1/3" in result.err


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ({"index": 4}, "past the 4 rows"),
        ({"index": -1}, "not the number of a data row"),
        ({"index": True}, "not the number of a data row"),
        ({"index": 1, "question": "Another?"}, "not the one at index 1"),
    ],
)
def test_grade_checks_all_outputs_first(capsys, tmp_path, output, message):
    error = refusal(capsys, *grade_command(tmp_path, "gsm8k", [{"index": 0, "text": "57"}, output | {"text": "1"}]))
    assert "outputs.jsonl, line 2" in error and message in error


def test_code_runs_only_after_each_explicit_choice(capsys, tmp_path, monkeypatch):
    command = grade_command(tmp_path, "mbpp", [{"index": 1, "text": ADD}])
    assert "--run-code" in refusal(capsys, *command, "--no-sandbox")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "install it" in (error := refusal(capsys, *command, "--run-code")) and "--no-sandbox" in error
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: no user namespaces' >&2\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    assert "does not work here (bwrap: no user namespaces)" in refusal(capsys, *command, "--run-code")
    result = cli(capsys, *command, "--run-code", "--no-sandbox")
    assert json.loads(result.out)["correct"] and "sandbox=rlimits" in result.err


def fake_bwrap(folder, monkeypatch, script):
    (folder / "bwrap").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


@needs_bubblewrap
def test_a_bubblewrap_without_size_still_isolates(tmp_path, monkeypatch):
    refuse = "echo 'bwrap: Unknown option --size' >&2; exit 1"
    script = f'for each; do if [ "$each" = --size ]; then {refuse}; fi; done\nexec {shutil.which("bwrap")} "$@"'
    fake_bwrap(tmp_path, monkeypatch, script)
    sandbox = Sandbox(True, 5)
    assert sandbox.run(["open('notes', 'w').write('x')"]) is None
    assert sandbox.run([f"open({str(tmp_path / 'bwrap')!r})"]).startswith("FileNotFoundError")


@pytest.mark.parametrize(
    "denial", ["setting up uid map: Permission denied", "loopback: Failed RTM_NEWADDR: Operation not permitted"]
)
def test_apparmor_is_named_before_the_last_resort(denial, tmp_path, monkeypatch):
    fake_bwrap(tmp_path, monkeypatch, f"echo 'bwrap: {denial}' >&2; exit 1")
    with pytest.raises(OSError, match="AppArmor profile.*last resort, --no-sandbox"):
        Sandbox(True, 5)
