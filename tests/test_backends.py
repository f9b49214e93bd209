"""Choosing a back end, checking it, and the C++ binding's own guards."""

import os
import re
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from support import BACKENDS, backend_of, device_of

import dlmfast
from dlmfast import _native
from dlmfast.cli import main
from dlmfast.ops import backends, cases
from dlmfast.ops.interface import Backend
from dlmfast.ops.triton import TritonBackend


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
@pytest.mark.parametrize("dtype", cases.VOCABULARIES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_each_case_agrees_with_the_reference(backend, dtype, case):
    cases.check(backend_of(backend), device_of(backend), dtype, [case])


def test_the_cases_call_every_triton_kernel():
    spy = mock.Mock(wraps=Backend())
    for case in cases.CASES:
        list(case(spy, cases.CPU, torch.float16))
    operations = {name for name in vars(TritonBackend) if callable(vars(Backend).get(name))}
    assert {call[0] for call in spy.mock_calls} >= operations and len(operations) > 10


@pytest.fixture
def fresh_choice():
    backends._usable.cache_clear()
    yield
    backends._usable.cache_clear()


def break_decide(monkeypatch, kind, fault):
    decide = kind.decide

    def broken(self, job, rule=None):
        if fault == "raises":
            raise RuntimeError("ptxas fell over")
        output = decide(self, job, rule)
        output.values[0] *= 1.001
        return output

    monkeypatch.setattr(kind, "decide", broken)


@pytest.mark.kernels
@pytest.mark.parametrize(("fault", "cause"), [("raises", "ptxas fell over"), ("differs", "where the reference has")])
def test_auto_warns_once_and_uses_the_reference_if_a_kernel_fails(monkeypatch, fresh_choice, fault, cause):
    break_decide(monkeypatch, TritonBackend, fault)
    if not torch.cuda.is_available():
        checked = backends._checked
        monkeypatch.setattr(backends, "_checked", lambda backend, _: checked(backend, torch.device("cpu")))
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        assert [backends.resolve("auto", torch.device("cuda", 0)).name for _ in range(2)] == ["torch"] * 2
    assert len([each for each in caught if "dlmfast" in str(each.message)]) == 1


@pytest.mark.slow
@pytest.mark.kernels
def test_doctor_passes_here(capsys):
    assert main(["doctor"]) == 0
    output = capsys.readouterr().out
    assert "ok      triton on" in output and f"kernels, torch.float16, {_native.simd_targets()[-1]}" in output
    assert "absent" not in output and torch.__version__ in output


def test_doctor_fails_on_a_mismatch_and_goes_on(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    break_decide(monkeypatch, type(backends.host()), "differs")
    assert main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "FAILED  cpu on cpu: kernels" in output and "triton on" in output


def test_a_named_back_end_that_cannot_run_is_an_error(monkeypatch):
    with pytest.raises(ValueError, match="takes CPU tensors, and these are on cuda"):
        backends.resolve("cpu", torch.device("cuda", 0))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        dlmfast.score(torch.ones(2), "triton")
    monkeypatch.setenv("DLMFAST_SIMD", "mmx")
    with pytest.raises(ValueError, match="DLMFAST_SIMD.*'mmx'"):
        dlmfast.score(torch.ones(2), "cpu")


def native_score(**changes):
    arguments = {
        "logits": np.zeros((1, 2, 5), np.float32),
        "source": np.array([[0, 1]]),
        **{"mask_id": -1, "banned": [], "uniform": None, "scales": np.ones(1, np.float32), "given": None},
        **{"token": np.zeros((1, 2), np.int64), "values": np.zeros((4, 1, 2), np.float32)},
        **{"target": _native.simd_targets()[0], "threads": 1},
    } | changes
    _native.score(**arguments)
    return arguments["token"].tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {"source": np.array([[0, 2]])},
        {"source": np.array([[0, 1], [0, 1]])},
        {"logits": np.zeros((1, 2, 10), np.float32)[..., ::2]},
        {"logits": np.zeros((1, 2, 0), np.float32)},
        {"logits": np.zeros((1, 2, 5), np.int8)},
        {"logits": np.zeros((2, 5), np.float32)},
        {"token": np.zeros((1, 1), np.int64)},
        {"token": np.zeros((1, 2), np.int32)},
        {"values": np.zeros((3, 1, 2), np.float32)},
        {"uniform": np.zeros((1, 1))},
        {"uniform": np.zeros((1, 2)), "scales": np.ones(2, np.float32)},
        {"uniform": np.zeros((1, 2)), "scales": None},
        {"given": np.zeros((1, 1), np.int64)},
        {"target": "mmx"},
    ],
)
def test_the_binding_refuses_what_would_go_out_of_bounds(changes):
    with pytest.raises((ValueError, TypeError)):
        native_score(**changes)


def test_the_binding_survives_wild_values():
    assert native_score(mask_id=2**62, banned=[2**62, -(2**62), 0], threads=-5) == [[1, 1]]
    assert native_score(given=np.array([[5, -9]])) == [[-2, -2]]
    assert native_score(uniform=np.array([[-1.0, np.nan]]), threads=2**31 - 1) == [[0, 4]]
    with pytest.raises(ValueError, match="picked"):
        _native.select(
            "topk", 1, 1, np.zeros((1, 2), np.int64), np.zeros((4, 1, 2), np.float32), np.zeros((1, 1), bool)
        )


def test_score_releases_the_gil():
    """With no switching by the clock, the other thread can only run while the call has let go."""
    ticks, stop, interval = [], threading.Event(), sys.getswitchinterval()

    def tick():
        while not stop.is_set():
            ticks.append(1)
            time.sleep(0.0001)

    logits = np.broadcast_to(np.zeros(100_000, np.float32), (1, 2000, 100_000))
    outputs = {"token": np.zeros((1, 2000), np.int64), "values": np.zeros((4, 1, 2000), np.float32)}
    source, thread = np.arange(2000)[None], threading.Thread(target=tick)
    sys.setswitchinterval(100)
    try:
        thread.start()
        before = len(ticks)
        native_score(logits=logits, source=source, **outputs)
        assert len(ticks) > before
    finally:
        stop.set()
        sys.setswitchinterval(interval)
        thread.join()


def peak_growth(function):
    """How far, in MB, the call raises this process's resident memory."""

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1000

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak to the present size
    before = peak()
    function()
    return peak() - before


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's /proc")
def test_score_needs_no_vocabulary_sized_memory():
    logits = torch.ones(256, 126464, dtype=torch.bfloat16)  # 65 MB
    dlmfast.unmask(logits[:2], torch.zeros(2, dtype=torch.int64), 0, backend="cpu")
    assert peak_growth(lambda: dlmfast.unmask(logits, torch.zeros(256, dtype=torch.int64), 0, backend="cpu")) < 8
    assert peak_growth(lambda: backends.host().kl(logits, logits)) < 8
    assert peak_growth(logits.clone) > 50  # the measure does see a copy
