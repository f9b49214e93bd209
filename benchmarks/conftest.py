"""Runs races under pytest-benchmark, stores them, and closes with the targets. A missed target fails nothing."""

from pathlib import Path

import pytest
import targets
import torch

from dlmfast.bench.store import Store

RECORDS = []


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="add each measurement to this JSON file, for the dashboard")
    parser.addoption("--tiny", action="store_true", help="tiny sizes: checks that the benchmarks run, measures nothing")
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


@pytest.fixture(scope="session")
def keep(request, tiny):
    """Stores a record."""
    path = request.config.getoption("--results")
    store = path and Store(path, Path(__file__).parent, append=True)

    def add(record):
        record = {**record, "tiny": True} if tiny else record
        RECORDS.append(record)
        if store:
            store.add(record)

    return add


@pytest.fixture
def run_race(benchmark, keep, tiny):
    """pytest-benchmark times ours. Before each of its rounds the rivals take their turns."""

    def run(race, warm_up=True):
        ours, *rivals = race.contenders
        if warm_up:
            race.laps(race.contenders)
            race.seconds.clear()
        benchmark.group = race.group
        benchmark.pedantic(
            lambda: race.laps([ours]), setup=lambda: race.laps(rivals), rounds=1 if tiny else race.rounds
        )
        benchmark.extra_info.update(race.record())
        keep(race.record())

    return run


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("targets")
    for target in targets.TARGETS:
        if (figure := target.figure(RECORDS)) is not None:
            terminalreporter.line(f"{target.verdict(figure):<7}{target.text}: {target.show(figure)}")
