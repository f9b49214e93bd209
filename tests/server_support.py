"""A real server on a free port of 127.0.0.1, and the clients that drive it."""

import argparse
import contextlib
import http.client
import json
import re
import threading
import time

import pytest
from support import CHECKPOINTS

from dlmfast.cli import serve

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")

PUZZLE, SOLVED = "1034301221034320", "1234\n3412\n2143\n4321"
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# A thousand passes: it runs until the test ends it.
ENDLESS = {"prompt": "a", "max_tokens": 1000, "block_length": 2, "policy": "topk", "eos_id": []}
TINY = ["--model", CHECKPOINTS / "llada-tiny", "--served-model-name", "tiny", "--max-model-len", 1024]


class Running:
    def __init__(self, port, server=None):
        self.port, self.server = port, server
        plain = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0, timeout=60, http_client=plain
        )

    def send(self, path, body=None, **headers):
        """Sends a request, and leaves its response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def call(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            data = response.read().decode()
        return response.status, json.loads(data) if data.startswith("{") else data

    def metric(self, name):
        found = re.search(rf"^dlmfast_{re.escape(name)} (.*)", self.call("/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_until(self, running, waiting=0):
        names = "num_requests_running", "num_requests_waiting"
        wait_for(lambda: tuple(map(self.metric, names)) == (running, waiting))


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(*flags, api_key=None):
    serve.add_arguments(parser := argparse.ArgumentParser())
    server = serve.build_server(parser.parse_args(["--device", "cpu", *map(str, flags)]), api_key)
    with serve.bind("127.0.0.1", 0) as listener:
        listener.listen()
        running = Running(listener.getsockname()[1], server)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield running
        finally:
            running.client.close()
            server.should_exit = True
            thread.join()


def chat(running, messages=HELLO, **fields):
    return running.client.chat.completions.create(model="tiny", messages=messages, **fields)


# What OpenAI's OpenAPI specification (August 2026) requires of each object, by the field that holds it. The client's
# own types let a field that may be null be absent.
REQUIRED = {
    "choices": {"index", "finish_reason", "logprobs"},
    "message": {"role", "content", "refusal"},
    "logprobs": {"content", "refusal"},
    "content": {"token", "logprob", "bytes", "top_logprobs"},
    "top_logprobs": {"token", "logprob", "bytes"},
    "tool_calls": {"id", "type", "function"},
    "function": {"name", "arguments"},
    "usage": {"prompt_tokens", "completion_tokens", "total_tokens"},
}


def valid(response):
    """The client builds its objects without checking them, so check them against its types here."""

    def check(name, value):
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, dict) and not (name == "logprobs" and "tokens" in each):  # the older endpoint's
                assert REQUIRED.get(name, set()) <= each.keys(), name
                for pair in each.items():
                    check(*pair)

    type(response).model_validate(fields := response.to_dict())
    check("", fields)
    return response
