"""Data as people save it gives the clean file's questions, or a message with file, line and cause."""

import csv
import gzip
import io
import json

import hypothesis
import hypothesis.strategies as st
import pyarrow
import pyarrow.parquet
import pytest
from evaluation_support import ROWS, write_rows

from dlmfast.evaluation.questions import read_questions
from dlmfast.evaluation.tables import Columns, read_records
from dlmfast.evaluation.tasks import TASKS
from dlmfast.evaluation.tasks.base import Grading
from dlmfast.utils.limits import MAX_TEXT_LENGTH


def questions(task, path):
    return list(read_questions(TASKS[task](Grading(run_code=True, sandbox=False)), path))


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


def shouted(rows):
    return [{f" {key.upper()} ": value for key, value in row.items()} for row in rows]


SAVED = {
    "bom.jsonl": lambda rows: as_jsonl(rows).encode("utf-8-sig"),
    "crlf.jsonl": lambda rows: ("\n" + as_jsonl(rows).replace("\n", "\r\n\r\n")).encode(),
    "utf16.jsonl": lambda rows: as_jsonl(rows).encode("utf-16"),
    "lines.jsonl.gz": lambda rows: gzip.compress(as_jsonl(shouted(rows)).encode()),
    "array.json": lambda rows: json.dumps(rows).encode(),
    "wrapped.json": lambda rows: json.dumps({"name": "mine", "data": rows}, indent=2).encode(),
    "spread.json": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    "plain.csv": lambda rows: as_csv(rows).encode(),
    "excel.csv": lambda rows: f"sep=;\n{as_csv(shouted(rows), ';')};;\n".replace("\n", "\r\n").encode("utf-8-sig"),
    "title.csv": lambda rows: f"[draft] My questions, v2\n\n{as_csv(rows)}\n\n".encode(),
    "unicode.txt": lambda rows: as_csv(rows, "\t").encode("utf-16"),
    "big_endian.tsv": lambda rows: as_csv(rows, "\t").encode("utf-16-be"),
    "table.csv.gz": lambda rows: gzip.compress(as_csv(rows).encode()),
    "table.parquet": as_parquet,
}


@pytest.mark.parametrize("task", ROWS)
def test_every_way_of_saving_gives_the_same_questions(task, tmp_path):
    clean = questions(task, write_rows(tmp_path / "clean.jsonl", ROWS[task]))
    assert len(clean) == len(ROWS[task])
    for name, save in SAVED.items():
        (tmp_path / name).write_bytes(save(ROWS[task]))
        assert questions(task, tmp_path / name) == clean, name


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize("save", [as_csv, as_jsonl, as_parquet])
def test_a_sudoku_gets_its_leading_zeros_back(save, kind, tmp_path):
    content = save([{key: kind(value) for key, value in row.items()} for row in ROWS["sudoku"]])
    (tmp_path / "numbers").write_bytes(content if isinstance(content, bytes) else content.encode())
    puzzles = [question.text.replace("\n", "") for question in questions("sudoku", tmp_path / "numbers")]
    assert puzzles == [row["Puzzle"] for row in ROWS["sudoku"]]


def test_a_long_json_number_keeps_every_digit(tmp_path):
    (tmp_path / "long.jsonl").write_text(f'{{"question": "?", "answer": {7**77}}}')
    assert questions("qa", tmp_path / "long.jsonl")[0].gold == str(7**77)


GOOD = '{"question": "One?", "answer": "1"}\n'
REFUSED = [
    ("qa", "a.jsonl", GOOD + '\n{"question": "Two?", "ans', "line 3: not valid JSON"),
    ("qa", "a.jsonl", '{"question": "One?" "answer": 1}\n' + GOOD, "line 1: not valid JSON"),
    ("qa", "a.jsonl", GOOD + '{"question": "Two?"}', "line 2: no column is named 'answer'"),
    ("qa", "a.jsonl", GOOD + '{"question": "Two?", "answer": null}', "line 2: answer is missing or empty"),
    ("qa", "a.jsonl", GOOD + '{"question": ["Two?"], "answer": 2}', "line 2: question must be text"),
    ("qa", "a.jsonl", GOOD + '{"question": "\\ud83d", "answer": 2}', "line 2: question holds half"),
    ("qa", "a.jsonl", GOOD + "[1, 2]", "line 2: a row must be a JSON object"),
    ("qa", "a.jsonl", GOOD + "[" * 100_000, "line 2 is nested deeper than the limit"),
    ("qa", "a.jsonl", GOOD + GOOD.replace("One", "x" * MAX_TEXT_LENGTH), "line 2: the row is longer than .* 1,000,000"),
    ("qa", "a.jsonl", GOOD.replace("One", "x" * MAX_TEXT_LENGTH), "line 1: the row is longer"),
    ("qa", "a.json", f'{{"train": [{GOOD}], "test": [{GOOD}]}}', r"several tables \(train, test\)"),
    ("qa", "a.jsonl", "\n \n", "has no rows"),
    ("qa", "a.csv", "question,answer\n", "has no rows"),
    ("qa", "a.csv", "My title\nquestion,reply\nOne?,1\n", "line 2: no column is named 'answer'"),
    ("qa", "a.csv", "question,answer,Answer\nOne?,1,2\n", "line 1: two columns are named 'answer'"),
    ("qa", "a.csv", "question,answer\nOne?,1\nTwo, three?,5\n", "line 3: the row has 3 cells and the header 2"),
    ("qa", "a.csv", 'question,answer\n"One?,1\nTwo?,2\n', "line 2: a quotation mark is not closed"),
    ("qa", "a.csv", "question;answer\nHalf of 7?;3,5\n", "line 2: .*decimal comma"),
    ("qa", "a.csv", "question,answer\nMany?,1.23457E+19\n", "line 2: a spreadsheet has rounded"),
    ("qa", "a.csv", "question,answer\nOne?,1\nCafé?,2\n".encode("cp1252"), "line 3: this is not UTF-8"),
    ("qa", "a.jsonl.gz", gzip.compress(GOOD.encode() * 50)[:-12], "truncated gzip"),
    ("qa", "a.parquet", as_parquet(ROWS["gsm8k"])[:-20], "truncated Parquet"),
    ("qa", "a.parquet", as_parquet([{"question": "Many?", "answer": 7.0**77}]), "row 1: .*lost digits"),
    ("qa", "a.xlsx", b"PK\x03\x04rest", "workbook"),
    ("gsm8k", "a.csv", "question,answer\nWhere?,Paris\n", "line 2: .*not a number.*qa"),
    ("sudoku", "a.csv", "Puzzle,Solution\n3.40012E+13,1.23434E+15\n", "line 2: .*lost digits"),
    ("sudoku", "a.csv", "Puzzle,Solution\n34001221004300,1234341221434320\n", "line 2: .*keeps 15 digits"),
    ("sudoku", "a.csv", "Puzzle,Solution\n120034000000002,1234341221434321\n", "line 2: .*has 15 cells"),
    ("sudoku", "a.csv", "Puzzle\n34001221004300\n", "line 2: .*has 14 cells"),
    ("sudoku", "a.csv", "Puzzle\n1100000000000000\n", "line 2: .*has no solution"),
    ("sudoku", "a.csv", "Puzzle,Solution\n4300210000210043,1234341221434321\n", "line 2: .*keep the clues"),
    ("countdown", "a.csv", 'input,output\n"3,5,7","3*5=15,15+7=22"\n', "line 2: .*neither a target"),
    ("mbpp", "a.csv", "text,test_list\nAdd.,['assert 1' 'assert 2']\n", "line 2: .*not valid Python"),
    ("mbpp", "a.csv", "text,test_list\nAdd.,[]\n", "line 2: test_list is empty"),
]


@pytest.mark.parametrize(("task", "name", "content", "message"), REFUSED, ids=[case[3] for case in REFUSED])
def test_what_is_ambiguous_or_damaged_is_refused(task, name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        questions(task, tmp_path / name)


CELL = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1).filter(str.strip)


@hypothesis.given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_a_csv(tmp_path_factory, pairs, delimiter):
    rows = [{"first": first, "second": second} for first, second in pairs]
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(as_csv(rows, delimiter).encode())
    columns = Columns({"first": ("first",), "second": ("second",)})
    assert [record.fields for record in read_records(path, columns)] == rows
