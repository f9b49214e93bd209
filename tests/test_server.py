"""A real server on a free port of 127.0.0.1, driven with the official client."""

import argparse
import contextlib
import http.client
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import CHECKPOINTS, loaded

import dlmfast
from dlmfast.cli import main, serve
from dlmfast.utils import limits

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
# The client marks the plain completions endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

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


@pytest.fixture(scope="module")
def tiny():
    with serving(*TINY) as running:
        yield running


@pytest.fixture(scope="module")
def llm():
    return dlmfast.LLM(*loaded("llada-tiny"))


def chat(running, messages=HELLO, **fields):
    return running.client.chat.completions.create(model="tiny", messages=messages, **fields)


def valid(response):
    """The client builds its objects without checking them, so check them against its types here."""
    type(response).model_validate(response.to_dict())
    return response


def test_chat(tiny, llm):
    outputs = llm.chat(HELLO, n=2, gen_length=12, temperature=0.8, top_p=0.9, seed=5, banned_ids=[494, 498])
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    fields = {"n": 2, "max_completion_tokens": 12, "max_tokens": 3, "temperature": 0.8, "top_p": 0.9, "seed": 5}
    fields["extra_body"] = {"banned_ids": [494, 498]}
    response = valid(chat(tiny, parts, logprobs=True, **fields))
    assert (response.model, [choice.index for choice in response.choices]) == ("tiny", [0, 1])
    for choice, output in zip(response.choices, outputs, strict=True):
        assert (choice.message.content, choice.finish_reason) == (output.text, output.finish_reason)
        assert [token.logprob for token in choice.logprobs.content] == pytest.approx(output.logprobs, abs=1e-4)
        assert b"".join(bytes(token.bytes) for token in choice.logprobs.content).decode() == output.text
    counts = len(outputs[0].prompt_token_ids), sum(len(output.token_ids) for output in outputs)
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (*counts, sum(counts))

    stream = chat(tiny, stream=True, stream_options={"include_usage": True}, logprobs=True, **fields)
    *chunks, last = map(valid, stream)
    assert (last.choices, last.usage) == ([], usage) and len({chunk.id for chunk in chunks}) == 1
    for index, output in enumerate(outputs):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert own[0].delta.role == "assistant" and "".join(each.delta.content for each in own) == output.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [output.finish_reason]
        assert len(own[-1].logprobs.content) == len(output.token_ids)


def test_the_manuals_example(tiny, llm, capsys, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    page = (Path(__file__).parents[1] / "docs" / "server.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert "http://127.0.0.1:8000/" in code
    exec(code.replace(":8000/", f":{tiny.port}/").replace("GSAI-ML/LLaDA-8B-Instruct", "tiny"), {})
    (alone,) = llm.chat([{"role": "user", "content": "Why is the sky blue?"}], gen_length=128, policy="threshold")
    assert capsys.readouterr().out == alone.text


def test_completions(tiny, llm):
    prompts = ["one", "two three"]
    outputs = llm.generate(prompts, n=2, gen_length=10, temperature=1.0, seed=2**64 - 1, banned_ids=[494, 498])
    fields = {
        "model": "tiny",
        "n": 2,
        "max_tokens": 10,
        "temperature": 1.0,
        "seed": -1,
        "extra_body": {"banned_ids": [494, 498]},
    }
    for prompt in (prompts, [llm.tokenizer(each)["input_ids"] for each in prompts]):
        response = valid(tiny.client.completions.create(prompt=prompt, logprobs=1, **fields))
        assert [choice.text for choice in response.choices] == [output.text for output in outputs]
    assert response.usage.prompt_tokens == sum(map(len, prompt))
    text, logprobs = response.choices[3].text, response.choices[3].logprobs
    assert logprobs.token_logprobs == pytest.approx(outputs[3].logprobs, abs=1e-4)
    assert "".join(logprobs.tokens) == text and all(map(text.startswith, logprobs.tokens, logprobs.text_offset))

    texts = [""] * 4
    for chunk in tiny.client.completions.create(prompt=prompts, stream=True, **fields):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [output.text for output in outputs]
    assert tiny.call(COMPLETIONS, {"prompt": "a", "max_tokens": 2, "stream": True})[1].endswith("data: [DONE]\n\n")


def test_64_concurrent_requests_each_equal_chat_alone(tiny, llm):
    def case(seed):
        rng = random.Random(seed)
        messages = [
            {"role": "user", "content": " ".join(rng.choices(["one", "by", "field", "é"], k=rng.randint(1, 9)))}
        ]
        options = {
            "block_length": rng.choice([4, 8, 32]),
            "policy": rng.choice(["dico", "topk:k=2", "factor", "margin"]),
        }
        options |= rng.choice([{}, {"temperature": 0.7}, {"temperature": 1.0, "top_p": 0.8}, {"cfg_scale": 0.5}])
        options |= rng.choice([{}, {}, {"n": 2}, {"stop": ["e", " t"]}, {"regex": "[a-z ]+"}, {"banned_ids": [5, 7]}])
        # This model often opens with an end token, so most of the requests go on past it.
        return messages, rng.randint(4, 16), options | {"seed": seed} | ({"eos_id": []} if seed % 5 else {})

    def ask(seed):
        messages, length, options = case(seed)
        response = chat(tiny, messages, max_tokens=length, stream=bool(seed % 2), extra_body=options)
        if not seed % 2:
            return [(choice.message.content, choice.finish_reason) for choice in response.choices]
        answers = [("", None)] * options.get("n", 1)
        for (choice,) in (chunk.choices for chunk in response):
            answers[choice.index] = answers[choice.index][0] + choice.delta.content, choice.finish_reason
        return answers

    alone = [llm.chat(messages, gen_length=length, **options) for messages, length, options in map(case, range(64))]
    before, worker = tiny.metric("forward_passes_total"), tiny.server.service.worker
    with ThreadPoolExecutor(64) as pool:
        # The engine waits until all have arrived, however fast this machine is.
        with worker.engine.exclusive():
            answers = pool.map(ask, range(64))
            wait_for(lambda: len(worker._jobs) == 64)
        assert list(answers) == [[(o.text, o.finish_reason) for o in outputs] for outputs in alone]
    assert tiny.metric("forward_passes_total") - before < sum(o.forwards for outputs in alone for o in outputs) / 2


def test_harmless_fields_are_accepted(tiny):
    fields = {"user": "ann", "store": True, "metadata": {"a": "b"}, "tools": [], "tool_choice": "none", "stop": []}
    fields |= {"frequency_penalty": 0.0, "logit_bias": {}, "top_logprobs": 0, "temperature": None, "top_k": -1}
    fields |= {"response_format": {"type": "text"}, "n": None, "top_p": 1, "audio": None}
    fields |= {"best_of": 1, "priority": 0, "cache_prompt": True, "keep_alive": "5m"}
    assert chat(tiny, max_tokens=6, extra_body=fields).choices == chat(tiny, max_tokens=6).choices
    for logprobs in (False, 0):
        (choice,) = tiny.call(COMPLETIONS, {"prompt": "a", "max_tokens": 2, "logprobs": logprobs})[1]["choices"]
        assert (choice["logprobs"] is None) == (logprobs is False)
    assert len(tiny.call(COMPLETIONS, {"prompt": "a", "max_tokens": 2, "n": 2, "best_of": 2})[1]["choices"]) == 2


def test_a_completion_lists_each_chosen_token_among_its_top_logprobs(tiny):
    logprobs = tiny.client.completions.create(model="tiny", prompt="a", max_tokens=3, logprobs=0).choices[0].logprobs
    pairs = list(zip(logprobs.tokens, logprobs.token_logprobs, strict=True))
    assert len(pairs) == 3 and logprobs.top_logprobs == [dict([pair]) for pair in pairs]


def test_health_takes_head_and_models_a_trailing_slash(tiny):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", tiny.port, timeout=60)) as connection:
        connection.request("HEAD", "/health")
        assert connection.getresponse().status == 200
    assert tiny.call("/v1/models/") == tiny.call("/v1/models")


@pytest.mark.parametrize(("path", "param"), [(CHAT, "stop"), (CHAT, "messages"), (COMPLETIONS, "prompt")])
def test_an_error_names_its_field(tiny, path, param):
    status, response = tiny.call(path, ({"messages": HELLO} if path == CHAT else {}) | {param: 5})
    assert (status, response["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, {"frequency_penalty": 0.5}, 400, "frequency_penalty is not supported"),
        (CHAT, {"tools": [{"type": "function"}]}, 400, "tools is not supported"),
        (CHAT, {"logprobs": True, "top_logprobs": 3}, 400, "top_logprobs is not supported"),
        (CHAT, {"polcy": "dico"}, 400, "did you mean 'policy'"),
        (CHAT, {"gen_length": 4}, 400, "is called max_tokens"),
        (CHAT, {"guided_regex": "a"}, 400, "is called regex"),
        (CHAT, {"response_format": {"type": "json_object", "schema": {}}}, 400, "response_format.schema"),
        (CHAT, {"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, 400, "that type"),
        (COMPLETIONS, {"n": 2, "best_of": 3}, 400, "best_of is not supported"),
        (CHAT, {"mask_id": 3}, 400, "unknown field 'mask_id'"),
        (CHAT, {"adapter": "folder"}, 400, "unknown field 'adapter'"),
        (CHAT, {"\ud800": 1}, 400, "unknown field"),
        (CHAT, {"model": "bundled"}, 404, "the only model is 'tiny'"),
        (CHAT, {"messages": None}, 400, "messages"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, 400, "unknown role"),
        (CHAT, {"messages": [{"role": ["user"], "content": "a"}]}, 400, "unknown role"),
        (CHAT, {"messages": [{"role": "user", "content": "\ud800"}]}, 400, "not valid UTF-8"),
        (CHAT, {"messages": [{"role": "user", "content": "é" * 1000}]}, 400, "maximum context length is 1024"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 10**6}]}, 400, "characters, over the limit"),
        (CHAT, {"max_tokens": 10**30}, 400, "maximum context length"),
        (CHAT, {"max_tokens": 0}, 400, "max_tokens"),
        (CHAT, {"max_tokens": True}, 400, "max_tokens"),
        (CHAT, {"n": 10**6}, 400, "n: "),
        (CHAT, {"stream": "yes"}, 400, "stream"),
        (CHAT, {"temperature": float("nan")}, 400, "temperature must be"),
        (CHAT, {"top_p": [1]}, 400, "top_p must be"),
        (CHAT, {"block_length": 10**6}, 400, "block_length must be at most"),
        (CHAT, {"stop": [1]}, 400, "stop must be"),
        (CHAT, {"policy": {"select": 1}}, 400, "policy must be a string"),
        (CHAT, {"policy": "x" * 10**6}, 400, "policy is limited"),
        (CHAT, {"banned_ids": [10**6], "stream": True}, 400, "outside the vocabulary"),
        (CHAT, {"regex": "a", "response_format": {"type": "json_object"}}, 400, "only one of"),
        (CHAT, {"response_format": {"type": "json_schema"}}, 400, "needs json_schema.schema"),
        (CHAT, {"json_schema": "schema.json"}, 400, "json_schema"),
        (CHAT, {"choices": ["é"], "max_tokens": 1, "stream": True}, 400, "the shortest needs 2 tokens"),
        (COMPLETIONS, {"echo": True}, 400, "echo is not supported"),
        (COMPLETIONS, {"logprobs": 5}, 400, "logprobs: Input should be less than or equal to 1"),
        (COMPLETIONS, {"prompt": []}, 400, "prompt must be"),
        (COMPLETIONS, {"prompt": [[1], [10**6]]}, 400, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": [10**30]}, 400, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 100, "n": 100}, 400, "n times the prompts"),
        (COMPLETIONS, b'{"prompt": ', 400, "not valid JSON"),
        (COMPLETIONS, b"\xff\xfe\xfa", 400, "not valid JSON"),
        (COMPLETIONS, b"[]", 400, "must be a JSON object"),
        pytest.param(COMPLETIONS, b"[" * 100_000, 400, "nested", id="deep"),
        pytest.param(COMPLETIONS, b" " * (limits.MAX_BODY_BYTES + 1), 413, "over the limit", id="large"),
        pytest.param(COMPLETIONS, [b" " * limits.MAX_BODY_BYTES, b"{}"], 413, "over the limit", id="chunked"),
        ("/v1/embeddings", b"{}", 404, "Not Found"),
        ("/chat/completions", b"{}", 404, "answers POST /v1/chat/completions"),
    ],
)
def test_a_bad_request_gets_an_error_in_openais_form(tiny, path, body, status, cause):
    if isinstance(body, dict):
        body = ({"messages": HELLO} if path == CHAT else {"prompt": "a"}) | body
    got, response = tiny.call(path, body)
    assert got == status and cause in response["error"]["message"] and len(response["error"]["message"]) < 1000
    assert set(response["error"]) == {"message", "type", "param", "code"}
    tiny.wait_until(running=0)


def test_a_request_never_imports_a_policy(tiny, tmp_path, monkeypatch):
    (tmp_path / "served_policy.py").write_text("class Mine:\n    def select(self, scores, state): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(openai.BadRequestError, match="unknown policy"):
        chat(tiny, extra_body={"policy": "served_policy.Mine"})
    assert "served_policy" not in sys.modules


def test_structured_output(tiny):
    import pydantic

    class Verdict(pydantic.BaseModel):
        ok: bool

    parsed = tiny.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, max_tokens=16)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    anything = chat(tiny, max_tokens=12, response_format={"type": "json_object"})
    assert isinstance(json.loads(anything.choices[0].message.content), dict)
    assert chat(tiny, max_tokens=4, extra_body={"choices": ["é"]}).choices[0].message.content == "é"


def test_the_server_serves_while_a_pattern_is_refused(tiny):
    with contextlib.closing(tiny.send(CHAT, {"messages": HELLO, "regex": "(a|b)*a(a|b){30}"})) as slow:
        assert chat(tiny, max_tokens=2).choices
        assert tiny.server.service.worker._jobs, "the pattern was refused before the other request was answered"
        response = slow.getresponse()
        assert response.status == 400 and "states" in json.load(response)["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(tiny, stream):
    aborted = tiny.metric('answers_total{finish_reason="abort"}')
    with contextlib.closing(tiny.send(COMPLETIONS, ENDLESS | {"n": 10, "stream": stream})):
        tiny.wait_until(running=8, waiting=2)
    tiny.wait_until(running=0)
    assert tiny.metric('answers_total{finish_reason="abort"}') == aborted + 10


def test_a_client_that_does_not_read_holds_up_nothing(tiny, llm, monkeypatch):
    from dlmfast.server import responses

    # Padded chunks fill the socket's buffers at once.
    monkeypatch.setattr(responses, "event", lambda data: f"data: {json.dumps(data)}{' ' * (8 << 20)}\n\n")
    with contextlib.closing(tiny.send(COMPLETIONS, ENDLESS | {"max_tokens": 60, "stream": True})) as stalled:
        response = stalled.getresponse()
        assert chat(tiny, max_tokens=2).choices
        tiny.wait_until(running=0)
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    (alone,) = llm.generate("a", gen_length=60, block_length=2, policy="topk", eos_id=[])
    assert len(events) < 10 and "".join(event["choices"][0]["text"] for event in events) == alone.text


def test_a_request_whose_logits_go_bad_fails_alone(tiny):
    with contextlib.closing(tiny.send(COMPLETIONS, ENDLESS)):
        tiny.wait_until(running=1)
        with pytest.raises(openai.InternalServerError, match="NaN"):
            chat(tiny, max_tokens=4, extra_body={"cfg_scale": 1e300})
        assert tiny.metric("num_requests_running") == 1
    tiny.wait_until(running=0)


def test_a_pass_that_runs_out_of_memory_fails_only_its_longest_request(tiny, llm, monkeypatch):
    engine = tiny.server.service.worker.engine.engine
    run = engine._runner.run

    def run_unless_shared(states):
        if len(states) > 1:
            raise torch.cuda.OutOfMemoryError()
        return run(states)

    monkeypatch.setattr(engine._runner, "run", run_unless_shared)
    long = tiny.client.completions.create(model="tiny", prompt="a", stream=True, extra_body=ENDLESS)
    assert chat(tiny, max_tokens=4).choices[0].message.content == llm.chat(HELLO, gen_length=4)[0].text
    with pytest.raises(openai.APIError, match="out of memory"):
        list(long)
    assert tiny.call("/health")[0] == 200


def test_a_full_queue_gets_429_until_a_place_is_free():
    with serving(*TINY, "--max-queue", 3, "--batch-size", 1, "--gen-length", 5) as running:
        with contextlib.closing(running.send(COMPLETIONS, ENDLESS | {"n": 3})):
            running.wait_until(running=1, waiting=2)
            with pytest.raises(openai.RateLimitError):
                chat(running)
        running.wait_until(running=0)
        assert chat(running, n=3, extra_body={"eos_id": []}).usage.completion_tokens == 15
        with pytest.raises(openai.BadRequestError, match="never fit"):
            chat(running, n=4)


def test_the_key_guards_all_but_health_and_metrics():
    with serving(api_key="key") as running:
        for path, body in [("/v1/models", None), (CHAT, {}), (COMPLETIONS, {}), ("/v1/other", None), ("/docs", None)]:
            for headers in (
                {},
                {"Authorization": "Bearer ke"},
                {"Authorization": "key"},
                {"Authorization": "Bearer é"},
            ):
                status, response = running.call(path, body, **headers)
                assert (status, response["error"]["code"]) == (401, "invalid_api_key")
        assert running.call("/health")[0] == running.call("/metrics")[0] == 200
        assert [valid(model).id for model in running.client.models.list()] == ["bundled"]
        assert running.client.models.retrieve("bundled").id == "bundled"
        assert running.client.completions.create(model="bundled", prompt=PUZZLE).choices[0].text == SOLVED


def test_a_port_in_use_gets_one_line(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "--port", str(taken.getsockname()[1])]) == 2
    assert re.fullmatch(r"dlmfast: error: cannot listen on '127.0.0.1', port \d+: .*\n", capsys.readouterr().err)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]], ids=["term", "ctrl-c twice"])
def test_a_signal_ends_the_command_cleanly(signals):
    command = [sys.executable, "-m", "dlmfast", "serve", "--port", "0", "--device", "cpu"]
    env = {**os.environ, serve.KEY_VARIABLE: "key"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as process:
        try:
            running = Running(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", process.stdout.readline())[1]))
            assert running.call("/v1/models")[0] == 401
            messages = [{"role": "user", "content": f"Solve this Sudoku: {PUZZLE}"}]
            answer = running.client.chat.completions.create(model="bundled", messages=messages)
            assert answer.choices[0].message.content == SOLVED

            fields = ENDLESS | {"prompt": PUZZLE, "max_tokens": 300, "n": 64}
            with (
                contextlib.closing(running.send(COMPLETIONS, fields, Authorization="Bearer key")) as busy,
                contextlib.closing(running.send(CHAT, b"{", Authorization="Bearer key", **{"Content-Length": "9"})),
            ):
                running.wait_until(running=8, waiting=56)
                for number in signals:
                    process.send_signal(number)
                    time.sleep(0.2)
                assert busy.getresponse().status == 503
                assert process.wait(30) == 0 and process.stdout.read() == ""
        finally:
            process.kill()
