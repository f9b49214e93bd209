"""A user's own file: `qa`, `choice`, the column flags, a template and a chosen grader."""

import importlib
import json
import sys

import numpy as np
import pytest
from evaluation_support import LLADA, Parrot, cli, refusal, write_rows

from dlmfast.evaluation import evaluate
from dlmfast.evaluation.content import of_code
from dlmfast.evaluation.questions import generate, read_questions
from dlmfast.evaluation.tables import Record
from dlmfast.evaluation.tasks import TASKS
from dlmfast.evaluation.tasks.base import Grading

CITIES = ["Lyon", "Paris", "New York", "York"]
CAPITAL = {"question": "The capital of France?", "choices": CITIES, "answer": "B"}


def judge(task, row, text, **options):
    task = TASKS[task](Grading(**options))
    return task.judge(task.read(Record("row", row)), text)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "Paris",
            [
                *("The capital of France is Paris.", "Paris is the capital.", "Sure! It's **Paris**, on the Seine."),
                *("Paris, France", "The answer is Paris, of course.", "If I am not mistaken, Paris", "Paris, not Lyon"),
                *(
                    "Answer: Paris\nLyon is smaller.",
                    "<answer>paris",
                    "#### Paris",
                    "The answer is easy. It is Paris.",
                    "None other than Paris!",
                    "Paris is not only the capital but also the largest city.",
                    "It is Paris. I hope this answer is useful!",
                    "It is Paris. Ask again if the answer is unclear.",
                    "Paris, or the City of Light",
                    "Paris.\n\nQuestion: And Spain?\nAnswer: Madrid",
                    "Answer: Let me think.\nIt is Paris.",
                    "\\boxed{\\text{Paris}}",
                ),
            ],
            [
                "It is Lyon, not Paris.",
                "Paris or Lyon",
                "Parisian",
                "Paris, Lyon or Nice",
                "I don't think it's Paris.",
                "The answer is Lyon. Paris is big.",
                "It isn't Paris",
                "It cannot be Paris.",
                "",
            ],
        ),
        ("yes", ["Yes indeed", "Yes 7 is prime."], ["Yes or no?"]),
        ("false", ["That is not true."], ["It is not false."]),
        ("seven", ["There are 7."], ["There are 17."]),
        ("5 kg", ["5kg"], ["15kg"]),
        ("1969", ["On July 20, 1969, Apollo 11 landed.", "First seen in 1969"], ["1968 or 1969", "1970, not 1969"]),
        ("8", ["Spiders have eight legs, in 4 pairs.", "8 legs, 2 more than ants."], ["8 legs. So it has 16 knees."]),
        ("The Beatles", ["That was by Beatles."], ["The Beat"]),
        ("J. K. Rowling", ["The answer is J.K. Rowling."], []),
        ("Washington, D.C.", ["It is Washington, D.C., of course."], []),
        ("A", ["It is type A."], ["It is a B."]),
        ("x^2", ["It is $x^{2}$.", "x**2", "**x ^ 2**"], ["x + 2", "x/2"]),
        ("2x + 1", ["The slope is 2x+1."], ["2x - 1", "2x/1"]),
        ("a - b", ["It is a \u2212 b."], ["a + b"]),
        ("x > 3", ["So x>3"], ["x < 3", "x = 3"]),
        ("x-ray", ["An X ray."], []),
        ("C++", ["It is written in C++."], ["It is written in C."]),
        ("北京", ["中国的首都是北京。"], []),
        (
            "no",
            ["No, it is not.", "The answer is no", "No it isn't"],
            ["There is no doubt: yes.", "Yes. No one denies it."],
        ),
        (
            "51",
            [
                "17 times 3 is 51.",
                "It is 51 (17 x 3).",
                "51, because 51 / 3 = 17",
                "Fifty-one.",
                "It is 51. Fun since 1990!",
            ],
            ["It is not 51, it is 52.", "First 51, then 54.", "510", "It is 51. The answer is 52."],
        ),
    ],
)
def test_qa_reads_a_chatty_answer(gold, right, wrong):
    row = {"question": "What is 17 times 3?", "answer": gold}
    assert [text for text in right + wrong if judge("qa", row, text).correct] == right


CHOSEN = {
    "B": [
        *("B", "b", "(b)", "B.", "**B**", "B) Paris", "\\boxed{B}", "\\boxed{\\text{(B) Paris}}", "\\boxed{B"),
        *(
            "The answer is B, not A.",
            "Answer: B\nA is wrong.",
            "<answer>Paris</answer> A",
            "Option B is correct.",
            "A) Lyon is small. B) Paris is right.",
            "B\n\nQuestion: x\nAnswer: C",
        ),
        *("A city on the Seine: Paris.", "I think it is B.", "The correct option is (B).", "It is not A. I pick B."),
        *("A. Lyon is small.\nB. Paris is it.\nSo the answer is B.", "B. Paris\n\nOption A is a smaller city."),
        *("B. Paris\n\nA. Lyon is smaller.\nC. New York is far.", "B, because A and C are small.", "option b"),
        *("A) Lyon is small.\nB) Paris is big.\nTherefore, B.", "The answer is A. Wait, no, it's B.", "答案是B"),
        *('{"reason": "A is small", "answer": "B"}', "The answer is 'B'", "Answer: Lyon is too small.\nSo it is B."),
        *("The answer is a city called Paris.", "The answer is not A, it is B.", "The answer is: B because A is small"),
    ],
    "A": ["A", "A.", "The answer is A because it is big.", "It is Lyon, not Paris.", "Option A seems right."],
    "C": ["It must be New York."],
    None: [
        "",
        "A or B",
        "Not B",
        "The answer is B or C.",
        "\\boxed{E}",
        "A big city.",
        "A. Lyon\nB. Paris\nC. New York\nD. York",
    ],
}


@pytest.mark.parametrize(("text", "letter"), [(text, letter) for letter, texts in CHOSEN.items() for text in texts])
def test_choice_reads_the_option(text, letter):
    verdict = judge("choice", CAPITAL, text)
    assert (verdict.answer, verdict.correct) == (letter, letter == "B")


def test_an_options_wording_may_hold_a_letter_or_a_number():
    row = {"question": "?", "choices": ["Vitamin D", "Vitamin C", "4", "Vitamin A"], "answer": "A"}
    assert [judge("choice", row, text).answer for text in ("It is vitamin D.", "\\boxed{4.0}")] == ["A", "C"]


def read(tmp_path, task, content, **options):
    path = tmp_path / ("data.csv" if isinstance(content, str) else "data.jsonl")
    path.write_text(content) if isinstance(content, str) else write_rows(path, content)
    task = TASKS[task](Grading(**options))
    return task, list(read_questions(task, path))


@pytest.mark.parametrize(
    "content",
    [
        [{"question": "?", "choices": ["x", "y"], "answer": answer} for answer in (1, 0)],
        [{"question": "?", "options": ["A) x", "B) y"], "answer": answer} for answer in ("B) y", "a")],
        [{"question": "?", "options": {"a": "x", "b": "y"}, "label": answer} for answer in ("Y", "x")],
        [{"question": "?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": key} for key in "21"],
        "Question,A,B,C,Answer\n?,x,y,,(B)\n?,x,y,,A\n",
        "question;Option 1;Option 2;correct\n?;x;y;2\n?;x;y;1\n",
        'question,choices,answer\n?,"[""x"", ""y""]",1\n?,"[\'x\', \'y\']",0\n',
        "question,choices,answer\n?,['x' 'y'],1\n?,\"['x'\n 'y']\",0\n",
        [
            {"question": {"stem": "?", "choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}]}}
            | {"answerKey": key}
            for key in "BA"
        ],
        "question,choices,answer\n?,x | y,y\n?,x;y,x\n",
    ],
)
def test_every_layout_of_choices_gives_the_same_questions(tmp_path, content):
    task, questions = read(tmp_path, "choice", content)
    assert [(task.body(question), question.gold) for question in questions] == [("?\nA. x\nB. y", g) for g in "BA"]


@pytest.mark.parametrize("answer", ["B", "y", "(B) y"])
@pytest.mark.parametrize("text", ["Which? (A) x (B) y", "Which?\na) x\nb) y", "Plan A. Which?\nA. x\nB. y\nAnswer:"])
def test_options_may_stand_in_the_question(tmp_path, text, answer):
    task, [question] = read(tmp_path, "choice", [{"question": text, "answer": answer}])
    assert task.body(question) == text
    assert [task.judge(question, reply).correct for reply in ("I pick (B).", "It is y.", "x")] == [True, True, False]


def test_places_with_no_zero_among_them_get_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="counted from 0"):
        assert read(tmp_path, "choice", [CAPITAL | {"answer": 1}])[1][0].gold == "B"


@pytest.mark.parametrize(
    ("task", "content", "options", "message"),
    [
        ("choice", [CAPITAL | {"answer": "E"}], {}, "line 1: .*not a letter from A to D"),
        ("choice", [CAPITAL | {"answer": 4}], {}, "counted from 0"),
        ("choice", [CAPITAL | {"choices": [1, 2, 3], "answer": 2}], {}, "text or its place"),
        ("choice", [CAPITAL | {"choices": ["x"]}], {}, "2 to 26 options"),
        ("choice", [CAPITAL | {"choices": ["x"] * 27}], {}, "this one has 27"),
        ("choice", "question,A,B,C,answer\n?,x,,z,A\n", {}, "option B is empty"),
        ("choice", "question,answer\n?,A\n", {}, "has no options"),
        ("choice", "What is 2+2?,3,4,5,6,B\n", {}, "If the file has no header"),
        ("qa", [CAPITAL], {"answer_column": "gold"}, "no column is named 'gold'"),
        ("qa", [CAPITAL], {"question_column": "q", "answer_column": "Q"}, "cannot hold both"),
        ("qa", [CAPITAL], {"question_column": 3}, "name of a column"),
        ("qa", [CAPITAL], {"choices_column": "choices"}, "takes no choices_column"),
        ("qa", [CAPITAL], {"template": "{questoin}"}, "no column is named 'questoin'"),
        ("qa", [CAPITAL], {"template": "Be brief."}, "has no {question}"),
        ("qa", [CAPITAL], {"template": "{{question}}"}, "has no {question}"),
        ("qa", [CAPITAL], {"template": "{question} {answer}"}, "show the model the answer"),
        ("qa", [CAPITAL], {"template": "{question} {choices}"}, "needs the task choice"),
        ("qa", [CAPITAL], {"grader": "exakt"}, "did you mean 'exact'"),
        ("qa", [CAPITAL], {"grader": "absent.grade"}, "could not import absent"),
        ("qa", [CAPITAL], {"grader": "math.grade"}, "no such function"),
        ("qa", [CAPITAL], {"grader": lambda text: True}, r"takes \(text, gold\)"),
        ("qa", [CAPITAL], {"grader": "number"}, "line 1: --grader number needs numbers"),
        ("gsm8k", [CAPITAL], {"grader": "exact", "protocol": "paper"}, "fixes the prompt and the grader"),
        ("mbpp", [CAPITAL], {"grader": "exact"}, "graded by its tests"),
        *(
            ("qa", f"question;answer\n?;{number}\n", {}, "line 2: .*decimal comma")
            for number in ("1.250,5", "-1 250,5", "1'250,50", "1.250.000", "1.250", "3,5 €", "12,5%", "1,5E-03")
        ),
    ],
)
def test_a_mistake_is_named(tmp_path, task, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, task, content, **options)


def test_a_template_keeps_other_braces_and_the_rows_own(tmp_path):
    rows = [{"q": "Is {context} set?", "Context": "C", "a": "x", "b": "y", "gold": "A", "answer": "unused"}]
    template = r'{context}: {question}|{choices}|\boxed{letter} \boxed{{}} {"k": 1}'
    task, [question] = read(tmp_path, "choice", rows, question_column="Q", answer_column="gold", template=template)
    assert task.fill_template(question) == 'C: Is {context} set?|A. x\nB. y|\\boxed{letter} \\boxed{} {"k": 1}'
    (tmp_path / "template.txt").write_bytes("Q: {question}\r\nA:\r\n".encode("utf-16"))
    task, [question] = read(tmp_path, "choice", [CAPITAL | {"choices": ["x", "y"]}], template=tmp_path / "template.txt")
    assert task.fill_template(question) == "Q: The capital of France?\nA. x\nB. y\nA:"


def test_the_built_in_graders():
    texts = ["007", "The answer is 007.", "Agent 007 it is", "7.0", "1007"]
    row = {"question": "?", "answer": "007"}
    passed = {
        grader: [text for text in texts if judge("qa", row, text, grader=grader).correct]
        for grader in ("exact", "contains", "number")
    }
    assert passed == {"exact": texts[:2], "contains": texts[:3], "number": texts[:4]}


def test_a_users_grader_must_return_a_bool():
    assert judge("choice", CAPITAL, "b?", grader=lambda text, gold: np.bool_((text, gold) == ("b?", "B"))).correct
    for grader, message in (
        (lambda text, gold: "no", "True or False"),
        (lambda text, gold: 1 / 0, "ZeroDivisionError"),
        (lambda text, gold: sys.exit(), "SystemExit"),
    ):
        verdict = judge("choice", CAPITAL, "B", grader=grader)
        assert not verdict.correct and message in verdict.error["message"]


def test_grade_takes_the_columns_and_a_users_grader(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_grader.py").write_text("def backwards(text, gold):\n    print(1)\n    return text[::-1] == gold\n")
    data = write_rows(tmp_path / "data.jsonl", [{"ask": "?", "want": "Abc"}])
    outputs = write_rows(tmp_path / "outputs.jsonl", [{"index": 0, "text": text} for text in ("cbA", "Abc")])
    command = "grade", "--task", "qa", "--data", data, "--outputs", outputs
    assert "no column is named 'question'" in refusal(capsys, *command)
    columns = "--question-column", "ask", "--answer-column", "want"
    result = cli(capsys, *command, *columns, "--grader", "own_grader.backwards")
    assert [json.loads(line)["correct"] for line in result.out.splitlines()] == [True, False]


def test_a_graders_module_that_exits_is_refused(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "a_script.py").write_text("raise SystemExit(0)\n")
    with pytest.raises(ValueError, match="could not import a_script: SystemExit"):
        evaluate("sudoku", grader="a_script.grade")


def test_an_edited_module_that_was_not_reloaded_gets_a_digest_of_its_own(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "edited.py").write_text("def grade(text, gold):\n    return True\n")
    module = importlib.import_module("edited")
    digests = [of_code(module.grade)]
    path.write_text("def grade(text, gold):\n    return False\n")
    with pytest.warns(UserWarning, match="its old code runs"):
        digests.append(of_code(module.grade))
    assert len({*digests, of_code(importlib.reload(module).grade)}) == 3


def test_grade_generates_only_the_puzzles_that_it_needs(capsys, tmp_path):
    rows = [9_999_999, 2]
    puzzles = generate(TASKS["sudoku"](Grading()), "question 0", rows)
    outputs = [{"index": row, "text": puzzle.solution} for row, puzzle in zip(rows, puzzles, strict=True)]
    command = "grade", "--task", "sudoku", "--outputs", write_rows(tmp_path / "outputs.jsonl", outputs)
    assert "correct=2/2" in cli(capsys, *command).err
    assert "need --data" in refusal(capsys, *command, "--answer-column", "key")


def test_a_pair_in_the_wrong_order_is_refused():
    with pytest.raises(ValueError, match="must be a tokenizer"):
        evaluate("sudoku", Parrot(lambda prompt: "", 16).pair[::-1])


def test_evaluate_takes_the_columns_a_template_with_shots_and_a_function(tmp_path):
    rows = [{"ask": f"Is {n} odd?", "opts": ["yes", "no"], "key": "BA"[n % 2]} for n in (1, 2)]
    data = write_rows(tmp_path / "data.jsonl", rows)
    model = Parrot(lambda prompt: "A\nQ: B", 16)
    options = {"data": data, "question_column": "ask", "answer_column": "key", "choices_column": "opts"}
    options |= {"template": "Q: {question}\nPick:", "shots": 1, "shots_file": data, "gen_length": 16, "chat": False}
    assert evaluate("choice", model.pair, **options)["accuracy"] == 50
    wanted = "Q: Is 1 odd?\nA. yes\nB. no\nPick: \\boxed{A}\n\nQ: Is 2 odd?\nA. yes\nB. no\nPick:"
    assert any(prompt.endswith(wanted) for prompt in model.prompts)
    assert evaluate("choice", model.pair, grader=lambda text, gold: text == "A", **options)["accuracy"] == 100


def test_a_sweep_compares_graders_and_finds_its_template_file(capsys, tmp_path):
    write_rows(tmp_path / "data.jsonl", [{"ask": "Which?", "answer": "x"}])
    (tmp_path / "prompt.txt").write_text("Q: {question}")
    (tmp_path / "grid.yaml").write_text(
        f"task: qa\nmodel: {LLADA}\ndata: data.jsonl\nquestion_column: ask\ntemplate: prompt.txt\n"
        "grader: [exact, contains]\ngen_length: 4\npolicy: topk\n"
    )
    result = cli(capsys, "sweep", tmp_path / "grid.yaml", "--out", tmp_path / "runs")
    assert result.status == 0, result.err
    stored = [json.loads(path.read_text()) for path in (tmp_path / "runs").glob("*/summary.json")]
    assert sorted(summary["config"]["grader"] for summary in stored) == ["contains", "exact"]
