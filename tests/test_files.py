"""Every user's file is read by the same rules, and a bad one gets an error of one line."""

import gzip
import os
import stat

import pytest

from dlmfast.cli.prompts import read_prompt_file
from dlmfast.utils import files
from dlmfast.utils.limits import MAX_NESTING, MAX_TEXT_LENGTH

READERS = {"txt": files.read_text, "json": files.read_json, "toml": files.read_toml, "yaml": files.read_yaml}
READERS["jsonl"] = lambda path: [prompt for _, prompt in read_prompt_file(str(path))]
CLEAN = [
    ("txt", "café\nb\n", "café\nb\n"),
    ("json", '{"a":\n["café", 1e-3]}\n', {"a": ["café", 0.001]}),
    ("toml", 'a = ["café",\n1e-3]\n', {"a": ["café", 0.001]}),
    ("yaml", "a:\n- café\n- 1e-3\n- 2.5E2\n- '1e3'\n- 1e3x\n", {"a": ["café", 0.001, 250.0, "1e3", "1e3x"]}),
    ("yaml", "a: &x {k: 1}\nb: {<<: *x, k: 2}\n", {"a": {"k": 1}, "b": {"k": 2}}),
    ("jsonl", '"café"\n\n{"prompt": "b"}\n', ["café", "b"]),
]


@pytest.mark.parametrize(("kind", "text", "value"), CLEAN)
def test_every_way_of_saving_gives_the_same_value(kind, text, value, tmp_path):
    saved = [text.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")]
    saved += [text.replace("\n", ending).encode() for ending in ("\r\n", "\r")] + [gzip.compress(text.encode())]
    for content in saved:
        (tmp_path / f"a.{kind}").write_bytes(content)
        assert READERS[kind](tmp_path / f"a.{kind}") == value


def nested(depth):
    return "[" * depth + "]" * depth


def bomb(value):
    return "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {value % ', '.join([f'*a{n}'] * 9)}\n" for n in range(20))


REFUSED = [
    ("txt", b"a\ncaf\xe9\n", "line 2: this is not UTF-8"),
    ("txt", gzip.compress(b"a" * (MAX_TEXT_LENGTH + 1)), "longer than the limit"),
    ("json", '{"a": 1,\n"b" 2}', "line 2: not valid JSON"),
    ("json", "", "not valid JSON"),
    ("json", nested(MAX_NESTING + 1), "nested deeper"),
    ("json", "[" * 2000, "nested deeper"),
    ("jsonl", '"a"\n' + "[" * 2000, "line 2 is nested deeper"),
    ("toml", "a = 1\nb =", "not valid TOML"),
    ("toml", "a = " + nested(2000), "nested deeper"),
    ("toml", "a" + ".a" * 400_000 + " = 1", "nested deeper"),
    ("yaml", "a: [1\nb: 2", "not valid YAML: .*line 2"),
    ("yaml", "a: 1\na: 2", "a is given twice .at line 2"),
    ("yaml", "a: !!bool maybe", "not valid YAML"),
    ("yaml", "a: \x01", "not valid YAML"),
    ("yaml", nested(MAX_NESTING + 1), "nested deeper"),
    ("yaml", "- " * 2000, "nested deeper"),
    ("yaml", "&a [*a]", "nested deeper"),
    ("yaml", bomb("[%s]"), "aliases expand"),
    ("yaml", bomb("{<<: [%s]}"), "aliases expand"),
]


@pytest.mark.parametrize(("kind", "content", "message"), REFUSED, ids=[f"{case[0]} {case[2]}" for case in REFUSED])
def test_a_bad_file_gets_one_line(kind, content, message, tmp_path):
    (tmp_path / f"a.{kind}").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(ValueError, match=f"a.{kind}.*{message}") as caught:
        READERS[kind](tmp_path / f"a.{kind}")
    assert "\n" not in str(caught.value)


def test_nesting_at_the_limit_is_read():
    assert str(files.parse_json(nested(MAX_NESTING), "a")) == nested(MAX_NESTING)
    assert str(files.parse_yaml(nested(MAX_NESTING), "a")) == nested(MAX_NESTING)


def test_a_write_goes_through_a_symlink_and_keeps_the_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    link.symlink_to("target")
    files.write_whole(link, [b"old"])
    target.chmod(0o600)
    files.write_whole(link, [b"new"])
    assert link.is_symlink() and target.read_bytes() == b"new" and stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_write_goes_through_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_whole(tmp_path / "pipe", [b"a", b"b"])
        assert reader.read() == b"ab" and (tmp_path / "pipe").is_fifo()


def test_a_failed_write_leaves_the_old_file_and_names_the_path(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(TypeError):
        files.write_whole(tmp_path / "a", [b"new", None])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
    with pytest.raises(FileNotFoundError, match="missing/a'"):
        files.write_whole(tmp_path / "missing" / "a", [b""])
