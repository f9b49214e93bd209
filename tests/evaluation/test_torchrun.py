"""Real torchrun workers, on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from evaluation_support import LLADA, MORTAL, cli, outcomes

from dlmfast.evaluation.workers import Workers

EVAL = ["eval", "--task", "countdown", "--model", LLADA, "--limit", "11", "--gen-length", "8", "--batch-size", "2"]
EVAL += ["--temperature", "1", "--strategy", "self_consistency:traces=2", "--policy", "mortal.Mortal"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("mortal.py").write_text(MORTAL)


def torchrun(command, *nodes, options=(), folders=None, **environment):
    """Starts a torchrun for each node, with so many workers. Returns each one's exit status and output."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback} | environment
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(nodes)}", *options]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    processes = [
        subprocess.Popen(
            [*launcher, f"--node-rank={rank}", f"--nproc-per-node={count}", "-m", "dlmfast", *command, "--device=cpu"],
            env=environment,
            cwd=folders and folders[rank],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank, count in enumerate(nodes)
    ]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.terminate()
    return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


def workers(out):
    return json.loads(Path(out, "summary.json").read_text())["workers"]


@pytest.mark.heavy
def test_two_nodes_lose_a_worker_and_one_node_resumes(capsys):
    (first, said), (second, _) = torchrun([*EVAL, "--out", "out"], 1, 1, DIE_RANK="1", DIE_AT="45")
    assert first and second and "a worker was lost" in said and not Path("out/summary.json").exists()
    survivor, victim = (Path("out", name).read_text().splitlines() for name in ("samples.jsonl", "samples.1.jsonl"))
    assert len(survivor) == 6 and 1 <= len(victim) < 5

    ((status, said),) = torchrun([*EVAL, "--out", "out"], 3)
    assert status == 0 and said.count("accuracy % ") == 1, said
    assert {*survivor, *victim} < set(Path("out/samples.jsonl").read_text().splitlines())
    assert workers("out").keys() == {"0", "1", "2"} and sum(workers("out").values()) == 11
    cli(capsys, *EVAL, "--out", "alone", "--device=cpu")
    assert outcomes("out") == outcomes("alone")


@pytest.mark.slow
def test_torchrun_restarts_after_the_first_worker_dies(capsys):
    ((status, said),) = torchrun([*EVAL, "--out", "out"], 2, options=["--max-restarts=1"], DIE_RANK="0", DIE_AT="45")
    assert status == 0 and "samples were in out already" in said, said
    cli(capsys, *EVAL, "--out", "alone", "--device=cpu")
    assert outcomes("out") == outcomes("alone")


@pytest.mark.slow
def test_a_sweep_on_two_nodes_goes_on_past_a_failure(capsys):
    grid = f'model = {json.dumps(LLADA)}\ntask = ["qa", "sudoku"]\nlimit = 5\ngen_length = 8\npolicy = ["topk", "dico"]'
    Path("grid.toml").write_text(grid)
    (_, said), _ = torchrun(["sweep", "grid.toml", "--out", "out"], 1, 1)
    assert "2 of 4 runs failed" in said, said
    cli(capsys, "sweep", "grid.toml", "--out", "alone", "--device=cpu")
    runs = [path.parent for path in Path("alone").glob("*/summary.json")]
    assert len(runs) == 2
    for alone in runs:
        assert outcomes(Path("out", alone.name)) == outcomes(alone)
        assert workers(Path("out", alone.name)) == {"0": 3, "1": 2}


@pytest.mark.slow
def test_nodes_without_a_shared_folder_are_told_so(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    results = torchrun(["eval", "--task", "sudoku", "--out", "out"], 1, 1, folders=[tmp_path, tmp_path / "elsewhere"])
    assert all(status and "all need one shared folder" in said for status, said in results), results


def test_each_worker_takes_a_gpu_of_its_own(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.set_device", lambda index: None)
    assert [Workers(3, 4, 1).device(device) for device in ("auto", "cuda", "cpu")] == ["cuda:1", "cuda:1", "cpu"]
    with pytest.raises(ValueError, match="has 2 GPUs"):
        Workers(2, 3, 2).device("auto")
