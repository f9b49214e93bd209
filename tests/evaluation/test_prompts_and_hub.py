import contextlib
import hashlib
import http.server
import json
import os
import random
import subprocess
import sys
import threading

import pyarrow
import pyarrow.parquet
import pytest
from evaluation_support import ROWS, write_rows

from dlmfast import bundled
from dlmfast.evaluation.plan import Plan
from dlmfast.evaluation.settings import Settings
from dlmfast.evaluation.source import Source


@pytest.fixture
def plan(tmp_path):
    with contextlib.ExitStack() as stack:

        def plan(task, rows=None, model="org/Model-Instruct", **settings):
            data = write_rows(tmp_path / "data.jsonl", rows or ROWS[task])
            return Plan(Settings(task=task, data=data, run_code=True, sandbox=False, **settings), Source(model), stack)

        yield plan


def prompt(plan, index):
    return plan.prompter.prompt(index, plan.questions[index])


def test_the_papers_prompts(plan, tmp_path):
    (tmp_path / "system.txt").write_text("\nBe brief.\n")
    files = {"protocol": "paper", "shots": 1, "shots_file": tmp_path / "data.jsonl"}
    system = {"system_file": tmp_path / "system.txt"}
    assert prompt(plan("math500", **files), 1) == (
        "Problem:\nSimplify $\\sqrt{45}$.\n\nSolution: It is $\\boxed{3\\sqrt{5}}$.\n\n"
        "Problem:\nHalve $1$.\n\nSolution:"
    )
    assert prompt(plan("countdown", **files, **system), 1) == (
        "Question: 3,5,7,22\nSolution: 3*5=15,15+7=22\n\nQuestion: 8,2,6,10\nSolution:"
    )
    assert prompt(puzzles := plan("sudoku", **files, **system), 1) == (
        "Puzzle:\n0034\n0012\n2100\n4300\n\nSolution:\n 1234\n3412\n2143\n4321\n\n"
        "Puzzle:\n1200\n3400\n0000\n0021\n\nSolution:\n"
    )
    assert puzzles.prompter.system == "\nBe brief.\n"
    assert prompt(plan("humaneval", protocol="paper"), 0) == ROWS["humaneval"][0]["prompt"]
    opening = "You are an expert Python programmer, and here is your task: Write a function to add"
    assert prompt(plan("mbpp", protocol="paper", shots=1), 0) == (
        f"{opening} 2. Your code should pass these tests:\n\nassert add(1) == 3\nassert add(0) == 2\n"
        "[BEGIN]\ndef add(x):\n  return x + 2\n[DONE]\n\n"
        f"{opening} 11. Your code should pass these tests:\n\nassert add(one) == 12\nassert add(0) == 11\n[BEGIN]\n"
    )


def test_gsm8k_shots_follow_the_row_in_any_order(plan, tmp_path):
    train = [{"question": f"What is {n}?", "answer": f"#### {n}"} for n in range(50)]
    paper = plan("gsm8k", protocol="paper", shots_file=write_rows(tmp_path / "train.jsonl", train))
    stream = random.Random(1234)
    draws = [stream.sample(range(50), 4) for _ in range(4)]
    for index in (3, 1, 1, 2, 0):
        shots = "".join(f"Question: What is {n}?\nAnswer: #### {n}\n\n" for n in draws[index])
        assert prompt(paper, index) == f"{shots}Question: {ROWS['gsm8k'][index]['question']}\nAnswer:"


def test_the_paper_uses_the_template_for_instruct_models_but_never_on_humaneval(plan):
    paper = {"protocol": "paper", "shots": 0}
    assert plan("gsm8k", **paper).chat and plan("gsm8k", model="org/Base").chat
    assert not plan("gsm8k", model="org/Base", **paper).chat and not plan("humaneval", **paper).chat
    assert plan("gsm8k", model="org/Base", chat=True, **paper).chat


def test_corrected_prompts(plan, tmp_path):
    assert prompt(plan("sudoku"), 0) == bundled.sudoku_prompt(ROWS["sudoku"][0]["Puzzle"])
    assert prompt(plan("qa", ROWS["gsm8k"]), 3) == "What is half of 14?"
    shots = write_rows(tmp_path / "shots.jsonl", [{"question": "One?", "answer": "1"}])
    assert prompt(plan("qa", ROWS["gsm8k"], shots=1, shots_file=shots), 3) == (
        "Question:\nOne?\nAnswer:\n1\n\nQuestion:\nWhat is half of 14?\nAnswer:\n"
    )
    assert prompt(plan("countdown", shots=2), 0).count("Target:") == 3


def test_all_of_mbpp_in_one_file_gives_its_test_split(plan):
    whole = plan("mbpp", [ROWS["mbpp"][1] | {"task_id": number} for number in range(1, 601)], protocol="paper")
    assert list(whole.indices) == list(range(10, 510))
    assert list(plan("mbpp").indices) == [0, 1, 2, 3]
    assert list(plan("mbpp", protocol="paper").indices) == [0]


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("math500", {"protocol": "paper"}, "needs --shots-file.*JustTheice/DiCo"),
        ("sudoku", {"protocol": "paper", "shots": 0}, "--system-file.*dllm-research"),
        ("gsm8k", {"shots_file": "data.jsonl"}, "add --shots N"),
        ("gsm8k", {"shots_file": "data.jsonl", "shots": 5}, "5 shots are asked for, and data.jsonl has 4"),
    ],
)
def test_missing_shots_and_messages_are_named(plan, task, settings, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        plan(task, **settings)


@pytest.fixture
def hub():
    """A stand-in on loopback for the hub's file downloads."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = files.get(self.path.partition("?")[0], b"")
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", files
        server.shutdown()


def test_data_comes_from_the_hub_by_default(hub, tmp_path):
    endpoint, files = hub
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS["gsm8k"]), tmp_path / "test.parquet")
    outputs = write_rows(tmp_path / "outputs.jsonl", [{"index": 3, "text": "7"}])
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": endpoint, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}

    def grade(home):
        command = [sys.executable, "-m", "dlmfast", "grade", "--task", "gsm8k", "--outputs", outputs]
        return subprocess.run(command, env=environment | {"HF_HOME": str(home)}, capture_output=True, text=True)

    absent = grade(tmp_path / "first")
    assert absent.returncode == 2 and "openai/gsm8k" in absent.stderr and "--data" in absent.stderr
    address = "/datasets/openai/gsm8k/resolve/main/main/test-00000-of-00001.parquet"
    files[address] = (tmp_path / "test.parquet").read_bytes()
    assert json.loads(grade(tmp_path / "second").stdout) == {"index": 3, "answer": "7", "correct": True}
