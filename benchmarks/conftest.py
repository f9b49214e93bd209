"""Runs comparisons under pytest-benchmark, stores them, and prints the targets. A missed target fails nothing."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import targets
import torch
from runs import Recorder

RECORDS = []


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="add each measurement to this JSON file, for the dashboard")
    parser.addoption("--tiny", action="store_true", help="tiny sizes: checks that the benchmarks run, measures nothing")
    parser.addoption("--full-size", action="store_true", help="also load and serve random checkpoints of 16 GB")
    parser.addoption("--command", help="an installed `dlmfast` command, to serve the full-size checkpoint with")
    parser.addoption("--beside", type=Path, help="another checkout, built in place, to compare this one with")
    parser.addoption("--beside-commit", help="that checkout's commit, if it lacks git's files")
    parser.addoption("--schemas", type=Path, help="JSON schemas with their instances, as bench_schemas.py reads them")
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu")


def pytest_configure(config):
    # dlmfast warns when it falls back to the reference or to eager steps. Such a time must never be stored.
    for message in ("dlmfast is using", "a step runs eagerly"):
        config.addinivalue_line("filterwarnings", f"error:{message}")


@pytest.fixture(scope="session")
def tiny(request):
    return request.config.getoption("--tiny")


@pytest.fixture(scope="session")
def device(request):
    return torch.empty(0, device=request.config.getoption("--device")).device


@pytest.fixture
def on_a_cpu(device):
    if device.type != "cpu":
        pytest.skip("a CPU benchmark")


@pytest.fixture(scope="session")
def beside(request):
    """The other checkout's path and commit."""
    path, commit = request.config.getoption("--beside"), request.config.getoption("--beside-commit")
    if path is None:
        pytest.skip("needs --beside, with another checkout")
    if (path / ".git").exists():
        commit = subprocess.check_output(["git", "-C", path, "rev-parse", "HEAD"], text=True)
    if not commit:
        pytest.fail(f"{path} is not a git checkout; name its commit with --beside-commit", pytrace=False)
    return SimpleNamespace(path=path.resolve(), commit=commit[:7])


@pytest.fixture(scope="session")
def keep(request, tiny):
    """Stores a record."""
    path = request.config.getoption("--results")
    recorder = path and Recorder(path)

    def add(record):
        record = {**record, "tiny": True} if tiny else record
        RECORDS.append(record)
        if recorder:
            recorder.add(record)

    return add


@pytest.fixture
def run_comparison(benchmark, keep, tiny):
    """pytest-benchmark times dlmfast. Before each of its rounds the baselines take their turns."""

    def run(comparison, warm_up=True):
        ours, *baselines = comparison.variants
        if warm_up:
            comparison.time_once(comparison.variants)
            comparison.seconds.clear()
        benchmark.group = comparison.group
        benchmark.pedantic(
            lambda: comparison.time_once([ours]),
            setup=lambda: comparison.time_once(baselines),
            rounds=1 if tiny else comparison.rounds,
        )
        benchmark.extra_info.update(comparison.record())
        keep(comparison.record())

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("targets")
    for target in targets.TARGETS:
        if (figure := target.figure(RECORDS)) is not None:
            terminalreporter.line(f"{target.verdict(figure):<7}{target.text}: {target.show(figure)}")
