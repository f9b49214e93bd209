"""The server's answers, its key, and its start and end."""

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
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from server_support import (
    CHAT,
    COMPLETIONS,
    ENDLESS,
    HELLO,
    PUZZLE,
    SOLVED,
    TINY,
    Running,
    chat,
    serving,
    valid,
    wait_for,
)
from support import loaded

import dlmfast
from dlmfast.cli import main, serve

# The client marks the plain completions endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def tiny():
    with serving(*TINY) as running:
        yield running


@pytest.fixture(scope="module")
def llm():
    return dlmfast.LLM(*loaded("llada-tiny"))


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
        spelled = b"".join(bytes(token.bytes) for token in choice.logprobs.content)
        assert spelled.decode(errors="replace") == output.text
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


def test_a_request_may_set_a_suffix_window(tiny, llm):
    options = {"block_length": 4, "eos_id": [], "suffix_window": 0}
    (windowed,), (whole,) = (llm.chat(HELLO, gen_length=24, **options | own) for own in ({}, {"suffix_window": None}))
    assert chat(tiny, max_tokens=24, extra_body=options).choices[0].message.content == windowed.text != whole.text
    status, response = tiny.call(CHAT, {"messages": HELLO, "refresh_every": 2})
    assert status == 400 and "refresh_every=2 needs cache" in response["error"]["message"]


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


def test_structured_output(tiny):
    import pydantic

    class Verdict(pydantic.BaseModel):
        ok: bool

    parsed = tiny.client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, max_tokens=16)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    anything = chat(tiny, max_tokens=12, response_format={"type": "json_object"})
    assert isinstance(json.loads(anything.choices[0].message.content), dict)
    assert chat(tiny, max_tokens=4, extra_body={"choices": ["é"]}).choices[0].message.content == "é"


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


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]], ids=["term", "ctrl-c twice"])
@pytest.mark.heavy
def test_a_signal_ends_the_command_cleanly(signals):
    command = [sys.executable, "-m", "dlmfast", "serve", "--port", "0", "--device", "cpu"]
    command += ["--shutdown-timeout", "0.5" if len(signals) == 1 else "1000"]
    env = {**os.environ, serve.KEY_VARIABLE: "key"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env) as process:
        try:
            running = Running(int(re.search(r"http://127\.0\.0\.1:(\d+)/v1", process.stdout.readline())[1]))
            assert running.call("/v1/models")[0] == 401
            messages = [{"role": "user", "content": f"Solve this Sudoku: {PUZZLE}"}]
            answer = running.client.chat.completions.create(model="bundled", messages=messages)
            assert answer.choices[0].message.content == SOLVED

            fields = ENDLESS | {"prompt": PUZZLE, "max_tokens": 300, "n": 64}
            building = {"prompt": PUZZLE, "regex": "(1|2)*1(1|2){30}"}
            with (
                contextlib.closing(running.send(COMPLETIONS, fields, Authorization="Bearer key")) as busy,
                contextlib.closing(running.send(CHAT, b"{", Authorization="Bearer key", **{"Content-Length": "9"})),
                contextlib.closing(running.send(COMPLETIONS, building, Authorization="Bearer key")),
            ):
                running.wait_until(running=8, waiting=56)
                wait_for(psutil.Process(process.pid).children)
                builders = psutil.Process(process.pid).children()
                for number in signals:
                    process.send_signal(number)
                    time.sleep(0.2)
                assert busy.getresponse().status == 503
                assert process.wait(30) == 0
            log = process.stdout.read()
            statuses = re.findall(r"^[\d :,-]+ INFO 127.0.0.1 \w+ /v1/\S+ status=(\d+) ", log, re.MULTILINE)
            assert statuses[:2] == ["401", "200"] and "503" in statuses and len(statuses) == 5
            wait_for(lambda: all(map(has_ended, builders)))
            assert log.count("\n") == 5 and PUZZLE not in log and "prompt_tokens=22 completion_tokens=19" in log
        finally:
            process.kill()
