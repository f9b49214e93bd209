import io
import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from support import CHECKPOINTS, DATA, loaded

import dlmfast
from dlmfast import bundled
from dlmfast.cli import COMMANDS, main
from dlmfast.utils import text

LLADA, DREAM = (str(CHECKPOINTS / name) for name in ("llada-tiny", "dream-tiny"))
PUZZLE, SOLVED = "1034301221034320", "1234\n3412\n2143\n4321"


@pytest.fixture
def run(capsys, monkeypatch):
    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        try:
            status = main([str(each) for each in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS if name != "lm-eval")])
def test_help_does_not_import_torch(command):
    program = (
        "import sys, atexit, dlmfast.cli; atexit.register(lambda: print('torch' in sys.modules)); dlmfast.cli.main()"
    )
    output = subprocess.check_output([sys.executable, "-c", program, *command, "--help"], text=True)
    assert output.startswith("usage: dlmfast") and output.endswith("False\n")


@pytest.mark.parametrize("name", ["llada-tiny", "dream-tiny"])
def test_generate_uses_the_chat_template(run, name):
    model, tokenizer = loaded(name)
    messages = [{"role": "user", "content": "How many?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    result = dlmfast.decode(model, prompt, 12, 6, "factor", "dual")
    flags = ["--gen-length", 12, "--block-length", 6, "--policy", "factor", "--cache", "dual", "--device", "cpu"]
    status, out, err = run("generate", "How many?", "--model", CHECKPOINTS / name, *flags, "--json")
    record = json.loads(out)
    assert status == 0 and record["tokens"] and record["tokens"] == result.tokens[0, : len(record["tokens"])].tolist()
    assert err.startswith(f"backend=cpu steps={int(result.steps)} ") and f"SRR={result.srr:.2f} TPS=" in err
    assert (
        run("generate", "How many?", "--model", CHECKPOINTS / name, *flags)[1] == text.printable(record["text"]) + "\n"
    )


def test_generate_with_a_system_message_and_stop_strings(run):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "How many?"}]
    (whole,) = dlmfast.LLM(*loaded("llada-tiny")).chat(messages, gen_length=24, block_length=4, banned_ids=[494, 498])
    flags = ["generate", "How many?", "--system", "Be brief.", "--model", LLADA, "--device", "cpu", "--json"]
    flags += ["--gen-length", 24, "--block-length", 4, "--banned-ids", "494,498"]
    _, out, err = run(*flags)
    assert (json.loads(out)["text"], json.loads(out)["finish_reason"]) == (whole.text, "length")
    assert err.endswith("dlmfast: warning: the answer was cut off at 24 tokens; raise --gen-length\n")

    stop = whole.text[8:11]
    _, out, err = run(*flags, f"--stop={stop}", "--stop", "never said")
    record = json.loads(out)
    assert (record["text"], record["finish_reason"]) == (whole.text.partition(stop)[0], "stop")
    assert record["forwards"] < whole.forwards and "cut off" not in err


def test_generate_seeds_its_prompts_as_decode_does(run):
    model, tokenizer = loaded("llada-tiny")
    result = dlmfast.decode(model, [text.encode(tokenizer, "a")] * 2, 6, temperature=1, seed=3, banned_ids=[494, 498])
    flags = ["--model", LLADA, "--device", "cpu", "--gen-length", 6, "--temperature", 1, "--seed", 3, "--json"]
    out = run("generate", *flags, "--banned-ids", "494,498", stdin=b"a\na")[1]
    assert [json.loads(line)["tokens"] for line in out.splitlines()] == result.tokens.tolist()


def test_generate_under_a_constraint(run, tmp_path):
    schema = json.dumps({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]})
    (tmp_path / "schema.json").write_text(schema, "utf-16")
    flags = ["generate", "Well?", "--model", LLADA, "--gen-length", 16]
    status, out, _ = run(*flags, "--json-schema", schema)
    assert status == 0 and json.loads(out) in ({"ok": True}, {"ok": False})
    assert run(*flags, "--json-schema", tmp_path / "schema.json")[1] == out
    assert run("generate", PUZZLE, "--model", "bundled", "--regex", r"([1-4]{4}\n){3}[1-4]{4}")[1] == SOLVED + "\n"


def test_chat_remembers_its_turns_until_clear(run):
    llm, messages, answers = dlmfast.LLM(*loaded("dream-tiny")), [{"role": "system", "content": "Be brief."}], []
    for message in ("one", "two"):
        messages.append({"role": "user", "content": message})
        answers.append(llm.chat(messages, gen_length=8, banned_ids=[500, 502])[0].text)
        messages.append({"role": "assistant", "content": answers[-1]})
    flags = ["--model", DREAM, "--device", "cpu", "--system", "Be brief.", "--gen-length", 8, "--banned-ids", "500,502"]
    status, out, err = run("chat", *flags, stdin=b"one\r\n\r\ntwo\n/clear\none\n/exit\nnever read")
    assert (status, out) == (0, "".join(f"{text.printable(answers[i])}\n\n" for i in (0, 1, 0)))
    assert err.count("cut off") == 3 and err.count("with no cache") == 1


@pytest.mark.parametrize("flags", [[], ["--model", DREAM, "--cache", "dual"], ["--model", DATA / "families/sdar-tiny"]])
def test_chat_advises_a_cache_only_where_one_would_help(run, flags):
    assert run("chat", "--device", "cpu", *flags) == (0, "", "")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.heavy
def test_chat_in_a_terminal_shows_the_live_view_and_outlives_a_mistake():
    import pty

    screen, terminal = pty.openpty()
    os.write(screen, f"hello\n{PUZZLE}\n/exit\n".encode())
    command, env = [sys.executable, "-m", "dlmfast", "chat"], {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    out = subprocess.check_output(command, stdin=terminal, stderr=terminal, env=env, timeout=120)
    shown = os.read(screen, 65536).decode(errors="replace")
    assert out.decode() == SOLVED + "\n\n" and "not answered: the bundled model" in shown and "confidence" in shown


def test_ctrl_c_at_the_chat_prompt_drops_only_the_line(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", Mock(isatty=lambda: True))
    monkeypatch.setattr("builtins.input", Mock(side_effect=[KeyboardInterrupt, PUZZLE, EOFError]))
    assert main(["chat", "--device", "cpu"]) == 0
    assert capsys.readouterr().out == SOLVED + "\n\n"


def test_infill_keeps_the_text(run):
    status, out, _ = run("generate", "--model", LLADA, "--infill", "the [MASK][MASK] field runs", "--json")
    record = json.loads(out)
    assert status == 0 and record["text"].startswith("the") and record["text"].endswith(" field runs")
    assert 495 not in record["tokens"] and record["forwards"] <= 2


@pytest.mark.hub
@pytest.mark.heavy
def test_roberta_fills_a_real_sentence(run):
    sentence = "The capital of France is {}, and the capital of {} is Berlin."
    flags = ["--model", "FacebookAI/roberta-base", "--device", "cpu", "--infill"]
    status, out, err = run("generate", *flags, sentence.format("[MASK]", "[MASK]"))
    assert (status, out) == (0, sentence.format("Paris", "Germany") + "\n") and "backend=cpu steps=" in err


@pytest.mark.parametrize(
    "prompt", [PUZZLE, "1.34 3.12 21.3 432.", "1034\n3012\n2103\n4320", bundled.sudoku_prompt(PUZZLE)]
)
def test_the_bundled_model_solves_a_sudoku_as_people_write_it(run, prompt):
    assert run("generate", prompt)[:2] == (0, SOLVED + "\n")


def test_the_bundled_model_divides(run):
    quotient = int("31415926" * 8)
    assert run("generate", f"Divide by 7: {7 * quotient}", "--policy", "threshold")[:2] == (0, f"{quotient}\n")


def test_no_prompt_solves_an_example(run):
    status, out, err = run("generate")
    assert status == 0 and bundled.EXAMPLE in err
    assert all(given in ("0", found) for given, found in zip(bundled.EXAMPLE, out.replace("\n", ""), strict=True))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompts_from_a_file_or_stdin(run, tmp_path, encoding):
    lines = f"{PUZZLE}\r\n\r\n  {PUZZLE[::-1]} \r\n".encode(encoding)
    (tmp_path / "prompts.txt").write_bytes(lines)
    records = [json.dumps({"prompt": bundled.as_rows(PUZZLE)}), json.dumps(PUZZLE[::-1])]
    (tmp_path / "prompts.jsonl").write_text("\n".join(records), encoding)
    expected = (0, f"{SOLVED}\n\n{SOLVED[::-1]}\n\n")
    assert run("generate", stdin=lines)[:2] == run("generate", "--file", "-", stdin=lines)[:2] == expected
    assert all(run("generate", "--file", path)[:2] == expected for path in tmp_path.iterdir())


def test_json_has_a_line_for_each_prompt_and_policy(run):
    _, out, _ = run("generate", "--json", "--policy", "topk", "--policy", "threshold", stdin=f"{PUZZLE}\n".encode() * 2)
    records = [json.loads(line) for line in out.splitlines()]
    assert [(r["policy"], r["index"]) for r in records] == [(p, i) for p in ("topk", "threshold") for i in (0, 1)]
    assert {(r["version"], r["text"]) for r in records} == {(1, SOLVED)} and records[0]["srr"] == 1 < records[2]["srr"]


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        (["generate", "What is 2 + 2?"], b"", "--model"),
        (["generate"], f"{PUZZLE}\nhello".encode(), "stdin, line 2: the bundled model cannot read"),
        (["generate", "--infill", "a [MASK]"], b"", "--model"),
        (["generate"], b"caf\xe9 au lait", "not UTF-8"),
        (["generate", "--model", LLADA], b"", "no prompt"),
        (["generate", "x", "--file", "y"], b"", "not both"),
        (["generate", "--file", "nowhere.txt"], b"", "nowhere.txt"),
        (["generate", "--file", "prompts.json"], b"", "save it as .txt"),
        (["generate", "caf\udce9", "--model", LLADA], b"", "not valid UTF-8"),
        (["generate", "x", "--model", LLADA, "--infill"], b"", "no [MASK]"),
        (["generate", "[MASK]", "--model", LLADA, "--infill", "--gen-length", "3"], b"", "does not apply"),
        (["generate", "x", "--model", "/no/such/folder"], b"", "not a folder"),
        (["generate", PUZZLE, "--policy", "dico:seed=1"], b"", "did you mean 'seeds'"),
        (["generate", PUZZLE, "--gen-length", "0"], b"", "gen_length"),
        (["generate", PUZZLE, "--gen-length", "many"], b"", "--gen-length"),
        (["generate", PUZZLE, "--gen", "3"], b"", "unrecognized"),
        (["generate", PUZZLE, "--dtype", "int4"], b"", "dtype"),
        (["generate", PUZZLE, "--trace", "/no/such/page.html"], b"", "--trace"),
        (["generate", PUZZLE, "--system", "Be brief."], b"", "cannot read a system message"),
        (["generate", PUZZLE, "--stop", ""], b"", "none of them empty"),
        (["generate", "[MASK]", "--model", LLADA, "--infill", "--stop", "x"], b"", "--stop does not apply"),
        (["generate", PUZZLE, "--regex", "1", "--choices", "1"], b"", "not allowed with"),
        (["generate", PUZZLE, "--regex", "(1"], b"", "regex"),
        (["generate", PUZZLE, "--json-schema", "{'type': 1}"], b"", "not valid JSON"),
        (["generate", PUZZLE, "--json-schema", "nowhere.json"], b"", "nowhere.json"),
        (["generate", PUZZLE, "--trace", "page.html", "--lookahead", "2"], b"", "--lookahead"),
        (["chat"], b"hello", "the bundled model cannot read"),
        (["chat"], b"caf\xe9 au lait", "not UTF-8"),
        (["chat", "--banned-ids", "99"], b"", "outside the vocabulary"),
        (["serve", "--port", "70000"], b"", "--port"),
        (["serve", "--port", "0", "--api-key", ""], b"", "the API key is empty"),
        (["serve", "--port", "0", "--max-queue", "0"], b"", "--max-queue"),
        (["serve", "--port", "0", "--policy", "dicco"], b"", "did you mean 'dico'"),
        (["serve", "--port", "0", "--eos-id", "99"], b"", "outside the vocabulary"),
        (["bench", "--rows", "300"], b"", "multiple"),
        (["bench", "--rows", "1048576", "--vocab", "1000000000", "--device", "cpu"], b"", "no memory"),
        (["genrate"], b"", "invalid choice"),
        ([], b"", "COMMAND"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(run, arguments, stdin, cause):
    status, out, err = run(*arguments, stdin=stdin)
    assert (status, err.count("\n")) == (2, 1) and cause in err and (not out or "bench" in arguments)


def test_escape_codes_stay_text(run):
    _, out, _ = run("generate", "--model", DREAM, "--infill", "\x1b[2J[red]\x9b\r [MASK]")
    assert out.startswith("\\x1b[2J[red]\\x9b\\r")


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.heavy
def test_a_terminal_gets_the_live_view_and_a_pipe_plain_text():
    import pty

    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "dlmfast", "generate", "--model", DREAM, "--infill", "\x1b]0;x\x07[bold] [MASK]"]
    out = subprocess.check_output(command, stderr=terminal, env={**os.environ, "TERM": "xterm", "NO_COLOR": ""})
    shown = os.read(screen, 65536).decode()
    assert b"\x1b" not in out and "\x1b]0" not in shown
    assert "\\x1b]0;x\\x07[bold]" in shown and "\x1b[32m" in shown and "pass 1" in shown


def test_demo(run):
    status, out, _ = run("demo")
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if "%" in line}
    assert status == 0 and list(rows) == ["topk", "threshold", "factor", "dico"] and "\x1b" not in out
    assert float(rows["topk"][0][:-1]) >= 98 and float(rows["topk"][1]) == 1
    assert float(rows["threshold"][0][:-1]) >= 95 and float(rows["threshold"][1]) >= 2


def test_bench_stores_what_it_prints_and_overwrites_nothing(run, tmp_path):
    flags = ["--rows", 2, "--vocab", 99, "--dtype", "bfloat16", "--rounds", 1, "--out", tmp_path / "run.json"]
    status, out, _ = run("bench", *flags)
    stored = json.loads((tmp_path / "run.json").read_text())
    assert status == 0 and stored["version"] == 1 and stored["versions"]["dlmfast"] == dlmfast.__version__
    assert [record.get("policy") for record in stored["records"]] == [None, "threshold", "dico"]
    assert all(
        f"{seconds * 1e3:.3f} ms" in out for record in stored["records"] for seconds in record["seconds"].values()
    )
    assert run("bench", *flags)[0] == 2 and json.loads((tmp_path / "run.json").read_text()) == stored
