"""Ordinary answers, cut off or with broken markup, under the `corrected` protocol."""

import pytest
from evaluation_support import ROWS

from dlmfast.evaluation.graders import python_code
from dlmfast.evaluation.tables import Record
from dlmfast.evaluation.tasks import TASKS
from dlmfast.evaluation.tasks.base import Grading


@pytest.fixture(scope="module")
def judge():
    tasks = {}

    def judge(name, row, text):
        if name not in tasks:
            tasks[name] = TASKS[name](Grading(run_code=True, sandbox=False))
        task, cells = tasks[name], list(row.values())
        record = Record("row", {field: cells[at] for field, at in task.columns.find(row, "row").items()})
        return task.judge(task.read(record), text)

    yield judge
    for task in tasks.values():
        task.close()


EIGHTEEN = [
    *(r"\boxed{9 \times 2}", r"\boxed{9 × 2 = 18}", r"\boxed{18 = 9 \cdot 2}", r"\boxed{\frac{36}{2}}"),  # noqa: RUF001
    *(r"\boxed{\$18.00}", r"\boxed{18\%}", r"\boxed{18^\circ}", r"\boxed{18 \text{ cm}^2}", r"\boxed{x = 18}"),
    *(r"\boxed{\textbf{18}}", r"\boxed{\text{18 dollars}}", r"\boxed{\sqrt{324}}", r"\boxed{18 \text{ for 9 eggs}}"),
    *(r"\boxed{18", r"\boxed{18> in 3", r"\boxed{18) in 3", r"$\boxed{18$ in 3", r"\boxed 18 in 3", r"boxed{18} in 3"),
    *(r"\boxed{18} <answer>1", r"\boxed{18}. So \boxed{1", r"\boxed{18} \boxed{}", r"\boxed{{18}} in 3"),
    *("\\boxed{18\n</answer> 3", r"\boxed{16}, no: \boxed{18", r"\boxed{9} eggs. <answer>18</answer>"),
    *("<answer>18</answer> in 3 steps", "<ANSWER> 18 </answer in 3", "<answer\n18\n</answer> 3", "<answer>\n18"),
    *("<answer>\n16 - 7 = 9\n9 * 2 = 18\n</answer> 3", "<think>\\boxed{16}</think> The answer is 18 for 9 eggs"),
    *("#### 18 dollars\nIn 3 steps.", "#### **18**\nIn 3 steps.", "#### 2 Find the total\nIt is 18.", "#### $18"),
    "Answer: 16 - 7 = 9 eggs.\nSo she makes 18 dollars.",
    "Answer: 16 - 7 = 9 eggs. She makes 9 * 2 = 18 dollars.",
    "**Answer:** She has 9 eggs left.\nShe makes $18.",
    "Answer: 9 eggs are left. She sells them for 18 dollars.",
    "Answer: 9 eggs.\nTherefore she makes 18.",
    "Answer: 9 eggs at $2 each make $18.",
    "Answer:\n1. She has 9 eggs.\n2. She makes 18.",
    "The answer is found by taking 7 from 16.\nTwice that is 18.",
    "The answer is 16. Wait, I misread it. It is 18.",
    "\\boxed{16}. Sorry, that is wrong. The answer is 18.",
    "\\boxed{9} eggs are left.\nFinal answer: 18",
    "\\boxed{18}. With one egg more the answer is 20.",
    "<think>The answer is 16.</think> She makes 18.",
    "Final answer: 9 * 2 = 18!\nThat took 3 steps.",
    "So \\boxed{18}.\n<answer>\n\\boxed{18",
    "**Answer: 18** (9 eggs)",
    "The answer is 18 apples, which is 2 more.",
    "\\boxed{9 \\text{ eggs} \\times 2}",
    "The answer is 18. This answer is right for 3 days.",
    "Answer: She sells 9 eggs and since each is $2 she makes 18",
    "The answer is 9 eggs times $2, which is 18.",
    "Answer: **9** * 2 = 18",
    "Answer: 18\nShe sells 9 eggs.",
    "Answer: 18 dollars per day. She sells 9 eggs.",
    "Answer: She makes 18 dollars.\nExplanation: she sells 9 eggs.",
    "The answer is $18, because there are 9 eggs.",
    "The answer is 18 (9 times 2).",
    "### Final Answer\n18\n\nThat took 3 steps.",
    "She makes 18.\n\nQuestion: And with 10 eggs?\nAnswer: 20",
    "\\boxed{18}\nQuestion: And with 10 eggs?\n\\boxed{20}",
    "Question: How much?\nAnswer: 18",
    "Step 1\nProblem: find what she makes.\nShe makes 18.",
    *("Answer: 9 eggs left.\nShe makes 18 dollars.", "Answer: 16 eggs per day.\n16 - 7 = 9.\n9 * 2 = 18."),
    *("The answer is 9 * 2 = 18. She has 9 eggs.", "The answer is 18 dollars. So she sells 9 eggs."),
    *("The answer is 18; 9 eggs.", "The answer is 18: 9 eggs at $2.", "The answer is eighteen.", "18, not 20"),
    *("The answer is 9.\nWe double it, so the answer is 18 dollars per day.", "Answer: 9*2 = <<9*2=18>>18 in all"),
    *("\x08oxed{18} in 3", r"\Boxed{18} in 3", r"\boxed{2(9)}", r"\boxed{\bf 18}", r"\boxed{18\te"),
    *(r"\boxed{9 \div \frac{1}{2}}", r"\boxed{\frac {36} 2}", r"\boxed{36 \over 2}", '{"answer": 18, "steps": 3}'),
    *("18</answer> in 3", "<answer 18</answer> in 3", r"<answer>18<\answer> in 3", "[answer]18[/answer] in 3"),
]
OTHER_NUMBERS = {
    r"\boxed{2\frac{1}{3}}": "7/3",
    r"\boxed{-2\,\tfrac13}": "-7/3",
    "The answer is 2 1/2 cups.": "2.5",
    "It takes 2½": "2.5",
    r"\boxed{2^{10}}": "1024",
    r"\boxed{1.5 \times 10^3}": "1500",
    r"\boxed{\frac{1.5}{3}}": "0.5",
    r"\boxed{1 000}": "1000",
    r"\boxed{007}": "7",
    "It costs Rs.1,00,000.": "100000",
    r"\boxed{2\pi}": r"2\pi",
    r"\boxed{\sqrt{2}}": r"\sqrt{2}",
    "So it is 2^{10}": "1024",
    r"\boxed{x+2}": "x+2",
    r"\boxed{9 \times": "9 *",
    r"\boxed{2x}": "2x",
    r"\boxed{18/x}": "18/x",
    r"\boxed{x > 18}": "x > 18",
    "The answer is not 18.": None,
    r"\boxed{5!}": "5!",
    r"\boxed{3:4}": "3:4",
    r"\boxed{5 or 6}": "5 or 6",
    r"\boxed{9^{9^{9^9}}}": "9^{9^{9^9}}",
}


@pytest.mark.parametrize(("text", "number"), [*((text, "18") for text in EIGHTEEN), *OTHER_NUMBERS.items()])
def test_the_number_of_an_answer(judge, text, number):
    assert judge("gsm8k", {"question": "How much?", "answer": "18"}, text).answer == number


def test_millions_may_be_counted_in_either_way(judge):
    golds = ("3", "3000000", "3000")
    verdicts = [judge("gsm8k", {"question": "?", "answer": gold}, r"\boxed{3 \text{ million}}") for gold in golds]
    assert [verdict.correct for verdict in verdicts] == [True, True, False]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            ".0000672",
            [r"\boxed{0.0000672}", r"\boxed{6.72 \times 10^{-5}}"],
            [r"\boxed{0.0000671}", r"\boxed{0.000067}"],
        ),
        (r"\frac{1}{3000000}", [], [r"\boxed{0.0}", r"\boxed{0.0000004}"]),
        (r"\frac{1}{3}", [r"\boxed{0.333333}", r"\boxed{\frac{1}{3", r"#### \frac13"], [r"\boxed{0.3333334}"]),
        (r"\frac{1}{10}", [r"\boxed{0.1}", r"\boxed{\frac{1}{10}} so \boxed{\frac{1}{"], [r"\boxed{0.1000001}"]),
        (
            "2",
            [r"\boxed{2.0}", "Answer: 4 - 1 = 3.\nSo we get $2$."],
            [r"\boxed{2.0000001}", r"\boxed{3} or \boxed{2}"],
        ),
        (r"3\sqrt{13}", [r"The answer is 3\sqrt{13}.", r"Final Answer: $3\sqrt{13}$. It took $2$."], ["#### 3"]),
        ("1,-2", [r"$x = \boxed{1}$ and $x = \boxed{-2}$", r"<answer>-2, 1</answer> 3"], [r"\boxed{-2}"]),
        (r"\pi", [r"Answer: The graph of $y = a \sin(bx + c) + d$ is a wave. So $c$ is $\pi$."], []),
        ("10^{-20}", [r"\boxed{1e-20}"], [r"\boxed{2 \times 10^{-20}}", r"\boxed{0.0}"]),
        (
            "18",
            [r"\boxed{18 dollars}", "Answer: 9 eggs.\nSo she makes 18.", "The answer is $18$ cups, in 2 bowls."],
            [r"\boxed{18 million}", "The answer is 18. Wait, it is 9."],
        ),
        (r"\text{east}", ["The answer is east."], ["The answer is west."]),
        ("(1,2]", [r"\[\boxed{(1,2]\]", r"\(\boxed{(1,2]>\)"], []),
    ],
)
def test_math(judge, gold, right, wrong):
    row = {"problem": "Find it.", "answer": gold}
    assert [text for text in right + wrong if judge("math500", row, text).correct] == right


def test_countdown(judge):
    right = [
        *(r"\boxed{48 + 29 + 16>", r"\boxed{(48 + 29) + 16", "<boxed{48+29+16}", "#### 48 + 29 + 16"),
        *(r"48 + 29 + 16 = \boxed{93}", r"<answer>48 + 29 + 16</answer> \boxed{93}", r"\boxed{48+29+16} \boxed{48+2"),
        "The answer is:\n48+29=77\n77+16=93\nAnd 1+1=2 as well.",
        "The answer is: 48+29=77,77+16=93\nTo check, the answer is 77+16=93.",
        *("Answer: 48 - 29 = 19, no.\nSo 48 + 29 + 16 = 93.", "First 48 + 29 = 77. Then 77 + 16 = 93."),
        *("48 + 29 + 16 = 93. The answer is 93.", "1. 48 + 29 = 77\n2. 77 + 16 = 93", r"\boxed{48+29=77 \\ 77+16=93}"),
        "The answer is: 29+16=45,45+48=93\n\nQuestion: 1,2,3\nThe answer is: 1+2=3",
    ]
    wrong = [r"\boxed{48 + 29>", r"\boxed{93}", r"48 + 29 + 16, no, \boxed{48 + 29 - 16"]
    row = {"input": "48,29,16,93", "output": "48+29=77,77+16=93"}
    assert [text for text in right + wrong if judge("countdown", row, text).correct] == right


def test_sudoku(judge):
    grid, other = "1234\n3412\n2143\n4321", "4312213434211243"
    right = [
        *(
            "12343412\n21434321",
            "\\boxed{1234341221434321>",
            f"<answer>\n{grid}",
            f"#### 1234341221434321\nNot {other}",
        ),
        f"{grid}\n\nPuzzle:\n4300\n2100\n0021\n0043\n\nSolution:\n{other}",
        *(f"{grid}\n<answer>12343", f"The solution is {grid}", f"{grid} is the solution.", f"{grid}</answer>"),
        *("1. 1234\n2. 3412\n3. 2143\n4. 4321", f"{grid}\n\nDigits: 1234"),
        f"A 4x4 grid.\nPuzzle:\n0034\n0012\n2100\n4300\n\nSolution:\n{grid}",
    ]
    wrong = [f"{grid}\nThe answer is {other}", f"{grid}\n<answer>43122", f"{grid}\n1234"]
    assert [text for text in right + wrong if judge("sudoku", ROWS["sudoku"][0], text).correct] == right


ROOT = "def root(x):\n    return isqrt(x)\n"
IMPORT = "from math import isqrt\n"


def test_programs(judge):
    right = [
        f"First:\n```python\n{IMPORT}print(input())\n```\nThen:\n```python\n{ROOT}```",
        f"```python\n{IMPORT}{ROOT}``` Hope this helps!",
        f"Sure: ```py\n{IMPORT}{ROOT.rstrip()}```. Done",
        f"{IMPORT}{ROOT}```\nThat is all.",
        f"Here you go:\n\n{IMPORT}{ROOT}\nIt uses isqrt, which is exact.",
        f"<answer>\n{IMPORT}{ROOT}</answer>",
        f"~~~python\n{ROOT}~~~\nwith\n~~~\ndef isqrt(x):\n    return half(x) - 1\nhalf = lambda x: x // 2\n~~~",
        f"```\nimport absent\ndef root(x):\n    return absent.f(x)\n```\nBetter:\n```\n{IMPORT}{ROOT}```",
        f"```python\n{IMPORT}{ROOT}```\nAgain:\n```python\ndef root(x):\n    return (",
        f"```python\n{IMPORT}```\nThe body:\n```python\nreturn isqrt(x)\n```",
        f"```python\n{IMPORT}{ROOT}assert root(9) == 4\nprint(root(int(input())))\nDone\n",
        f"```\ntry:\n    {IMPORT}except OSError:\n    pass\n```\n```\nfrom __future__ import annotations\n{ROOT}```",
        f"```\n{IMPORT}```\n```\ndef same(isqrt):\n    return isqrt\n{ROOT}```\nIn short:\n```\ndef root(x): ...\n```",
        f"{IMPORT}\nNow the function:\n\n{ROOT}",
        "    return math.sqrt(x)\n\nThis takes the root.",
        "    return math.sqrt(x)\n\nprint(root(-1))\n",
    ]
    wrong = [f"```python\n{ROOT}```", f"```python\n{IMPORT}{ROOT}    if x <", "I cannot return that."]
    assert [text for text in right + wrong if judge("humaneval", ROWS["humaneval"][0], text).correct] == right


def test_backticks_in_a_string_are_no_fence():
    program = "def add(x):\n    return '```' + x\n"
    assert python_code.find_program(f"```python\n{program}```", ["add"]).strip() == program.strip()
