"""Requests that are bad, too large, or abandoned: each is refused or fails alone."""

import contextlib
import json
import socket
import sys

import pytest
import torch
from server_support import CHAT, COMPLETIONS, ENDLESS, HELLO, TINY, chat, openai, serving
from support import loaded

import dlmfast
from dlmfast.utils import limits

# The client marks the plain completions endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def tiny():
    with serving(*TINY) as running:
        yield running


@pytest.fixture(scope="module")
def llm():
    return dlmfast.LLM(*loaded("llada-tiny"))


@pytest.mark.parametrize(
    ("path", "param"),
    [*((CHAT, name) for name in ("stop", "messages", "tools", "tool_choice")), (COMPLETIONS, "prompt")],
)
def test_an_error_names_its_field(tiny, path, param):
    status, response = tiny.call(path, ({"messages": HELLO} if path == CHAT else {}) | {param: 5})
    assert (status, response["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, {"frequency_penalty": 0.5}, 400, "frequency_penalty is not supported"),
        (CHAT, {"tools": [{"type": "function"}]}, 400, "tools[0] must be"),
        (CHAT, {"top_logprobs": 3}, 400, "top_logprobs needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, 400, "top_logprobs must be at most 20"),
        (CHAT, {"suffix": "a"}, 400, "suffix is not supported here"),
        (CHAT, {"cfg_scale": 1e38}, 400, "cfg_scale must be"),
        (CHAT, {"priority": 0.5}, 400, "priority must be"),
        (CHAT, {"stop_token_ids": [10**6]}, 400, "stop_token_ids 1000000 is outside"),
        (CHAT, {"add_generation_prompt": False}, 400, "false with continue_final_message"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "cannot set chat_template"),
        (CHAT, {"reasoning_tags": ["a", "b"]}, 400, "unknown field"),
        (CHAT, {"structured_outputs": {"grammar": "root ::= a"}}, 400, "structured_outputs.grammar"),
        (CHAT, {"metadata": [[]] * 10**6}, 400, "opening brackets, over the limit"),
        (CHAT, {"user": "," * 2_000_000}, 400, "commas, over the limit"),
        (COMPLETIONS, {"tools": [{}]}, 400, "tools is not supported here"),
        (COMPLETIONS, {"suffix": "b", "regex": "a"}, 400, "suffix cannot be combined"),
        ("/tokenize", {"messages": HELLO}, 400, "either prompt or messages"),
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
        (CHAT, {"messages": [{"role": "function", "content": "a"}]}, 400, "unknown role"),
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
        (CHAT, {"choices": ["é"], "max_tokens": 1, "stream": True}, 400, "max_tokens=1: the shortest needs 2"),
        (COMPLETIONS, {"echo": True}, 400, "echo is not supported"),
        (COMPLETIONS, {"logprobs": 21}, 400, "logprobs: Input should be less than or equal to 20"),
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


def test_headers_that_do_not_end_get_400(tiny):
    with socket.create_connection(("127.0.0.1", tiny.port), timeout=60) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nX-Long: ".ljust(limits.MAX_HEADER_BYTES + 1, b"a"))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")
    assert tiny.call("/health", **{"X-Long": "a" * (limits.MAX_HEADER_BYTES // 2)})[0] == 200


@pytest.mark.heavy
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


def test_a_request_whose_logits_go_bad_fails_alone(tiny, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SERVED_CFG_SCALE", 1e300)
    with contextlib.closing(tiny.send(COMPLETIONS, ENDLESS)):
        tiny.wait_until(running=1)
        with pytest.raises(openai.InternalServerError, match="logits for this answer .* NaN"):
            chat(tiny, max_tokens=4, extra_body={"cfg_scale": 1e300})
        assert tiny.metric("num_requests_running") == 1
    tiny.wait_until(running=0)


def test_a_pass_that_runs_out_of_memory_fails_only_its_longest_request(tiny, llm, monkeypatch):
    engine = tiny.server.service.worker.engine.engine
    launch = engine._runner.launch

    def launch_unless_shared(batch):
        if len(batch.segments) > 1:
            raise torch.cuda.OutOfMemoryError()
        return launch(batch)

    monkeypatch.setattr(engine._runner, "launch", launch_unless_shared)
    long = tiny.client.completions.create(model="tiny", prompt="a", stream=True, extra_body=ENDLESS)
    assert chat(tiny, max_tokens=4).choices[0].message.content == llm.chat(HELLO, gen_length=4)[0].text
    with pytest.raises(openai.APIError, match="^the server ran out of memory; try again, or with a shorter prompt"):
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
