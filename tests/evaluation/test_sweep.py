import json
import re
import shutil
from pathlib import Path

import pytest
from evaluation_support import DREAM, LLADA, ROWS, SDAR, cli, outcomes, refusal, write_rows

from dlmfast.evaluation.settings import policy_name
from dlmfast.experiments.analysis import published
from dlmfast.experiments.grid import Overrides, read_grid
from dlmfast.experiments.sweep import labels
from dlmfast.loading import api as loading

CONFIGS = Path(__file__).parents[2] / "configs"
GRID = f"""
model = [{json.dumps(LLADA)}, {json.dumps(DREAM)}]
task = "countdown"
limit = 3
gen_length = 8
cache = ["none", "dual"]
policy = ["topk:k=1", "topk", {{ name = "threshold", threshold = 0.5 }}]
"""


@pytest.fixture
def loads(monkeypatch):
    names, load = [], loading.load

    def counted(name, *arguments, **options):
        names.append(Path(name).name)
        return load(name, *arguments, **options)

    monkeypatch.setattr(loading, "load", counted)
    return names


def write(path, text):
    path.write_text(text)
    return str(path)


def test_a_sweep_loads_each_model_once_skips_and_resumes(capsys, tmp_path, loads):
    command = ["sweep", write(tmp_path / "grid.toml", GRID), "--out", (out := tmp_path / "out")]
    listed = [line.split("\t") for line in cli(capsys, *command, "--dry-run").out.splitlines()]
    assert [state for state, *_ in listed] == ["new"] * 8 and not out.exists() and not loads
    assert cli(capsys, *command).status == 0 and loads == ["llada-tiny", "dream-tiny"]
    folders = [out / folder for *_, folder in listed]
    assert json.loads((folders[0] / "summary.json").read_text())["config_path"] == command[1]

    whole = outcomes(last := folders[-1])
    (last / "summary.json").unlink()
    (last / "samples.jsonl").write_text(first := (last / "samples.jsonl").read_text().splitlines(True)[0])
    assert re.findall(r"(?m)^\w+", cli(capsys, *command, "--dry-run").out) == ["finished"] * 7 + ["started"]
    assert cli(capsys, *command).err.count("finished already") == 7 and loads[2:] == ["dream-tiny"]
    assert outcomes(last) == whole and (last / "samples.jsonl").read_text().startswith(first)

    write(tmp_path / "grid.toml", GRID.replace('"none"', '"prefix", "none"') + "temperature = 0\n")
    assert cli(capsys, *command, "--dry-run").out.count("finished") == 8


def test_a_sweep_goes_on_past_failures(capsys, tmp_path, loads, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "faulty.py", "class Faulty:\n    def select(self, scores, state):\n        return 1 / 0\n")
    (tmp_path / "empty").mkdir()
    grid = f"""
    model: [empty, {json.dumps(LLADA)}]
    task: [qa, sudoku]
    policy: [faulty.Faulty, topk]
    limit: 2
    gen_length: 4
    per_task: {{qa: {{data: absent.csv}}}}
    """
    result = cli(capsys, "sweep", write(tmp_path / "grid.yaml", grid), "--out", tmp_path / "out")
    assert result.status == 1 and "7 of 8 runs failed" in result.err and "sudoku topk" in result.out
    assert "ZeroDivisionError" in result.err and f"{tmp_path}/absent.csv cannot be read" in result.err
    assert loads == ["empty", "llada-tiny"]
    assert cli(capsys, "report", tmp_path / "out").out.count("| failed: ") == 7


def test_the_most_specific_setting_wins(tmp_path):
    grid = """
    task = ["sudoku", "countdown"]
    gen_length = 1
    limit = 5
    per_task.countdown.gen_length = [3, 4]
    [[grid]]
    [[grid]]
    gen_length = 2
    """
    path = write(tmp_path / "grid.toml", grid)
    entries = read_grid(path, Overrides({"limit": 6, "sudoku.limit": 7}))
    runs = {(entry.settings.task, entry.settings.gen_length, entry.settings.limit) for entry in entries}
    assert runs == {("sudoku", 1, 7), ("sudoku", 2, 7), ("countdown", 3, 6), ("countdown", 4, 6)} and len(entries) == 4


def test_every_option_is_a_key(tmp_path):
    (tmp_path / "tuned").mkdir()
    grid = """
    task: sudoku
    temperature: 1e-3
    banned_ids: [[], [3, 2]]
    eos_id: [4, 5]
    stop_at_eos: false
    lookahead: 2
    quantize: [none, int8]
    adapter: tuned
    """
    entries = read_grid(write(tmp_path / "grid.yaml", grid), Overrides())
    assert {(entry.settings.banned_ids, entry.loading.quantize) for entry in entries} == {
        (ids, quantize) for ids in ((), (2, 3)) for quantize in (None, "int8")
    }
    settings = entries[0].settings
    assert (settings.temperature, settings.eos_id, settings.stop_at_eos, settings.lookahead) == (
        0.001,
        (4, 5),
        False,
        2,
    )
    assert len(entries) == 4 and entries[0].loading.adapter == str(tmp_path / "tuned")


def test_a_familys_defaults_name_its_runs(tmp_path):
    grid = 'task = "countdown"\n[[grid]]\n[[grid]]\npolicy = "dico"\n[[grid]]\ncache = "none"'
    path = write(tmp_path / "grid.toml", grid)
    assert labels(read_grid(path, Overrides({"model": LLADA}))) == ["countdown dico"]
    assert labels(read_grid(path, Overrides({"model": SDAR}))) == [
        "countdown threshold",
        "countdown dico",
        "countdown threshold cache=none",
    ]


def test_a_dry_run_names_the_missing_files(capsys, tmp_path):
    grid = write(tmp_path / "grid.toml", 'task = "qa"\ndata = "rows.csv"\nsystem_file = "system.txt"')
    error = refusal(capsys, "sweep", grid, "--dry-run")
    assert f"{tmp_path}/rows.csv cannot be read" in error and f"{tmp_path}/system.txt cannot be read" in error
    assert "./gone is not a folder" in refusal(capsys, "sweep", grid, "--dry-run", "--model", "./gone")


def test_a_run_whose_every_sample_failed_is_a_failed_run(capsys, tmp_path):
    grid = write(tmp_path / "grid.toml", f'task = "sudoku"\nlimit = 1\ngen_length = 5000\nmodel = {json.dumps(LLADA)}')
    result = cli(capsys, "sweep", grid, "--out", tmp_path / "out")
    assert result.status == 1 and "every sample failed (too_long)" in result.err


def test_a_file_from_windows_names_the_same_runs(tmp_path):
    (tmp_path / "windows.toml").write_bytes(GRID.replace("\n", "\r\n").encode("utf-16"))
    paths = write(tmp_path / "grid.toml", GRID), str(tmp_path / "windows.toml")
    clean, windows = ([entry.folder for entry in read_grid(path, Overrides())] for path in paths)
    assert clean == windows


TASK = 'task = "sudoku"\n'
MISTAKES = [
    ("a.toml", TASK + 'polcy = "topk"', "unknown key 'polcy' (did you mean 'policy'?)"),
    ("a.toml", 'tasks = ["sudoku"]', "did you mean 'task'"),
    ("a.toml", 'task = ["sudoku", "gsm8"]', "unknown task 'gsm8' (did you mean 'gsm8k'?)"),
    ("a.toml", TASK + 'policy = ["topk", "treshold"]', "did you mean 'threshold'"),
    ("a.toml", TASK + 'policy = {name = "dico", alfa = [1]}', "did you mean 'alpha'"),
    ("a.toml", TASK + "policy = {seeds = 1}", "needs a name"),
    ("a.toml", TASK + "[[grid]]\nblock_lenght = 4", "key of grid 1 'block_lenght' (did you mean 'block_length'?)"),
    ("a.toml", TASK + "[per_task.suduko]\nlimit = 4", "did you mean 'sudoku'"),
    ("a.toml", TASK + 'cache = "duel"', "did you mean 'dual'"),
    ("a.toml", TASK + 'dtype = "bfloat"', "did you mean 'bfloat16'"),
    ("a.toml", TASK + "gen_length = [8, 0]", "gen_length must be an integer of at least 1"),
    ("a.toml", TASK + "model = 3", "model must be text"),
    ("a.toml", TASK + "seed = [[1]]", "flat list"),
    ("a.toml", TASK + "policy = []", "policy is an empty list"),
    ("a.toml", TASK + "grid = []", "grid must be a list of tables"),
    ("a.toml", "", "the grid is empty"),
    ("a.toml", 'policy = "topk"', "has no task"),
    (
        "a.toml",
        TASK + f"seed = {list(range(200))}\nlimit = {list(range(1, 201))}",
        "40,000 runs, and the limit is 10,000",
    ),
    ("a.toml", TASK + "run_code = true", "pass --run-code"),
    ("a.toml", 'task = ["sudoku", "mbpp"]', "--run-code"),
    ("a.toml", TASK + "format_version = 2", "upgrade"),
    ("a.toml", TASK + "limit = ", "not valid TOML"),
    ("a.yaml", "task: sudoku\ntask: gsm8k", "task is given twice"),
    ("a.yaml", "task: [sudoku", "not valid YAML"),
    ("a.yaml", "- sudoku", "must hold keys"),
    ("a.yaml", "task: sudoku\npolicy:", "policy must be"),
    ("a.toml", TASK + 'stop_at_eos = "false"', "stop_at_eos must be true or false"),
    ("a.toml", TASK + "gen_length = 1000000000", "gen_length must be at most"),
    ("a.toml", TASK + 'banned_ids = ["x"]', "banned_ids must be an integer"),
    ("a.toml", TASK + "seed = " + "[" * 2000, "nested deeper"),
    ("a.yaml", "task: sudoku\nrevision: 2020-01-01", "revision must be text"),
    ("a.ini", TASK, "must end in .toml"),
]


@pytest.mark.parametrize(("name", "content", "message"), MISTAKES, ids=[case[2] for case in MISTAKES])
def test_a_mistake_is_refused_before_anything_starts(name, content, message, capsys, tmp_path, loads):
    assert message in refusal(capsys, "sweep", write(tmp_path / name, content), "--out", tmp_path / "out")
    assert not loads and not (tmp_path / "out").exists()


def test_mistakes_in_the_flags(capsys):
    command = "sweep", CONFIGS / "dico-main.toml", "--dry-run"
    assert "did you mean 'limit'" in refusal(capsys, *command, "--set", "gsm8k.limt=3")
    assert "unknown model to replace 'LLaDA'" in refusal(capsys, *command, "--model", "LLaDA=here")
    assert "--set seed is nested deeper" in refusal(capsys, *command, "--set", "seed=" + "[" * 2000)
    assert "--out" in refusal(capsys, *command[:2])


def test_the_studys_configs_hold_every_published_row():
    def rows(config):
        return {
            (Path(entry.model).name, s.task, str(s.gen_length), str(s.block_length), policy_name(s.policy))
            for entry in read_grid(str(CONFIGS / config), Overrides())
            if (s := entry.settings).protocol == "paper"
        }

    main, ablations = rows("dico-main.toml"), rows("dico-ablations.toml")
    assert len(main) == 2 * 6 * 2 * 5 and len(published()) == 105
    for row in published():
        key = tuple(row[name] for name in ("model", "task", "gen_length", "block_length", "policy"))
        assert key in (main if row["table"] == "main" else ablations), row


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_study_runs_on_the_tiny_checkpoints(capsys, tmp_path):
    """With short answers, and one of the policies for MATH-500, whose grader takes a second to start."""
    flags = ["--limit", 1, "--run-code", "--out", tmp_path / "out", "--set", "gen_length=4", "--set", "shots=1"]
    flags += ["--model", f"GSAI-ML/LLaDA-8B-Instruct={LLADA}", "--model", f"Dream-org/Dream-v0-Instruct-7B={DREAM}"]
    flags += ["--set", "math500.policy=dico", "--set", "math500.block_length=128"]
    for task, rows in ROWS.items():
        data = write_rows(tmp_path / f"{task}.jsonl", rows)
        flags += ["--set", f"{task}.data={data}", "--set", f"{task}.shots_file={data}"]
    flags += ["--set", f"system_file={write(tmp_path / 'system.txt', 'Be brief.')}"]
    assert cli(capsys, "sweep", CONFIGS / "dico-main.toml", *flags).status == 0
    assert len(list(tmp_path.glob("out/*/summary.json"))) == 102
    result = cli(capsys, "sweep", CONFIGS / "dico-ablations.toml", *flags)
    assert result.status == 0 and "finished already" in result.err
