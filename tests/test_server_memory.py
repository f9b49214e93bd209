"""The server's KV cache: its size, the prefixes that it keeps, and how requests take turns in it."""

import contextlib

import pytest
from server_support import COMPLETIONS, serving, wait_for
from support import DATA

from dlmfast.server.sizing import describe_sizes

SDAR = ["--model", DATA / "families" / "sdar-tiny", "--max-model-len", 1024, "--kv-cache-tokens", 600]


@pytest.fixture(scope="module")
def sdar():
    with serving(*SDAR, "--batch-size", 2) as running:
        yield running


def test_the_sizes_are_fixed_at_the_start(sdar):
    engine = sdar.server.service.worker.engine.engine
    assert engine.kv_pool.allocated == sdar.metric("kv_cache_tokens") == 600
    assert describe_sizes(engine) == "KV cache of 600 tokens (0.5 MB); at most 272 token rows a pass"


def test_cached_tokens_are_reported(sdar):
    names = "prompt_tokens_cached_total", "request_queue_time_seconds_count"
    before, body = list(map(sdar.metric, names)), {"prompt": list(range(1, 43)), "max_tokens": 4}
    first, second = (sdar.call(COMPLETIONS, body)[1] for _ in range(2))
    assert first["choices"] == second["choices"]
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (first, second)] == [0, 40]
    assert [sdar.metric(name) - old for name, old in zip(names, before, strict=True)] == [40, 2]
    assert sdar.metric("kv_cache_usage_perc") == 0 and sdar.metric("prefix_cache_tokens") >= 40


def test_a_request_that_can_never_fit_gets_400_with_the_sizes(sdar):
    status, response = sdar.call(COMPLETIONS, {"prompt": [1] * 596, "max_tokens": 8})
    assert status == 400 and "604 tokens" in response["error"]["message"] and "600" in response["error"]["message"]


def test_a_short_request_does_not_wait_for_all_answers_of_a_large_one(sdar, monkeypatch):
    worker, order = sdar.server.service.worker, []
    advance = worker.engine._advance

    def note(completion, result):
        order.extend([completion.gen_length] * (result is not None))
        advance(completion, result)

    monkeypatch.setattr(worker.engine, "_advance", note)
    with contextlib.ExitStack() as stack:
        # The engine waits until both have arrived, however fast this machine is.
        with worker.engine.exclusive():
            connections = []
            for fields in ({"n": 128, "max_tokens": 8}, {"max_tokens": 4}):
                connection = sdar.send(COMPLETIONS, {"prompt": [1, 2, 3, 4], "eos_id": [], **fields})
                connections.append(stack.enter_context(contextlib.closing(connection)))
                wait_for(lambda: sum(bool(job.completions) for job in list(worker._jobs)) == len(connections))
        assert [each.getresponse().status for each in connections] == [200, 200]
    assert len(order) == 129 and order.index(4) < 8
