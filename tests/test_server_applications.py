"""What applications ask of the server: tools, reasoning, infilling, vLLM's fields, and a browser's access."""

import contextlib
import json
import logging
import os

import psutil
import pytest
from chat_support import CALL, LIGHT, ROOM, TOOLS, Parrot, tokenizer_with
from server_support import CHAT, COMPLETIONS, ENDLESS, HELLO, TINY, chat, openai, serving, valid, wait_for
from support import loaded

import dlmfast
from dlmfast.cli import main

# The client marks the plain completions endpoint as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def tiny():
    with serving(*TINY, "--suffix-window", 1000, "--allowed-origins", ORIGIN) as running:
        yield running


@pytest.fixture(scope="module")
def llm():
    return dlmfast.LLM(*loaded("llada-tiny"))


@pytest.fixture(scope="module")
def parrot():
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ mood }}"
    model = Parrot(tokenizer_with("[THINK]", "[/THINK]", template=template))
    flags = ["--reasoning-tags", "[THINK]", "[/THINK]", "--chat-template-kwargs", '{"mood": "!"}']
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dlmfast.cli.options.load_model", lambda _: (model, model.tokenizer))
        with serving(*TINY, "--gen-length", ROOM, "--policy", "topk:k=3", *flags) as running:
            patch.undo()
            running.model = model
            yield running


def test_reasoning_text_and_calls_whole_and_streamed(parrot):
    parrot.model.words = f"[THINK]12[/THINK]On.\n{CALL}\n{CALL}"
    (choice,) = valid(chat(parrot, tools=TOOLS)).choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == ("12", "On.", "tool_calls")
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [
        ("light", '{"on": true}')
    ] * 2

    chunks = [valid(chunk).choices[0] for chunk in chat(parrot, tools=TOOLS, stream=True)]
    deltas = [chunk.delta.to_dict() for chunk in chunks]
    assert ["".join(each.get(name, "") for each in deltas) for name in ("reasoning_content", "content")] == [
        "12",
        "On.",
    ]
    calls = [call for each in deltas for call in each.get("tool_calls", ())]
    assert [(call["index"], call["function"]) for call in calls] == [
        (i, message.tool_calls[0].function.to_dict()) for i in (0, 1)
    ]
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["tool_calls"]

    # The answer goes back as the client holds it.
    parrot.model.words = CALL
    results = [{"role": "tool", "tool_call_id": call.id, "content": "done"} for call in message.tool_calls]
    assert valid(chat(parrot, [*HELLO, message, *results], tools=TOOLS)).choices[0].message.content is None


def test_a_named_tool_is_always_called(tiny):
    (choice,) = valid(
        chat(tiny, tools=TOOLS, tool_choice=LIGHT, max_tokens=64, extra_body={"policy": "topk:k=32"})
    ).choices
    (call,) = choice.message.tool_calls
    assert call.function.name == "light" and json.loads(call.function.arguments) in ({"on": True}, {"on": False})


def test_tokenize_gives_the_prompt_that_the_model_gets(parrot, tiny, llm):
    def spelled(**fields):
        return parrot.model.tokenizer.decode(parrot.call("/tokenize", {"messages": HELLO, **fields})[1]["tokens"])

    assert (spelled(), spelled(chat_template_kwargs={"mood": "?"})) == ("Hello!", "Hello?")
    assert spelled(continue_final_message=True, add_generation_prompt=False) == "Hello"
    fields = {"messages": HELLO, "tools": [LIGHT]}
    answer = tiny.call(CHAT, fields | {"max_tokens": 1, "return_token_ids": True})[1]
    assert tiny.call("/tokenize", fields)[1]["tokens"] == answer["prompt_token_ids"]
    ids = llm.tokenizer("a é")["input_ids"]
    expected = {"count": len(ids), "max_model_len": 1024, "tokens": ids, "token_strs": llm.tokenizer.tokenize("a é")}
    assert tiny.call("/tokenize", {"prompt": "a é", "return_token_strs": True}) == (200, expected)


def test_a_token_has_its_own_bytes(parrot):
    parrot.model.words = "é"
    first, second = valid(chat(parrot, logprobs=True, top_logprobs=2)).choices[0].logprobs.content
    assert [(each.token, each.bytes) for each in (first, second)] == [("", [0xC3]), ("é", [0xA9])]
    assert first.top_logprobs[0].bytes == [0xC3] and len(first.top_logprobs) == 2


def test_top_logprobs_on_both_endpoints(tiny, llm):
    (output,) = llm.chat(HELLO, gen_length=6, ignore_eos=True, top_logprobs=5)
    response = valid(chat(tiny, max_tokens=6, logprobs=True, top_logprobs=5, extra_body={"ignore_eos": True}))
    for token, likeliest in zip(response.choices[0].logprobs.content, output.top_logprobs, strict=True):
        assert [each.logprob for each in token.top_logprobs] == pytest.approx(
            [value for _, value in likeliest], abs=1e-4
        )
        assert token.top_logprobs[0].token == token.token
    fields = {"model": "tiny", "prompt": output.prompt_token_ids, "max_tokens": 6, "extra_body": {"ignore_eos": True}}
    logprobs = valid(tiny.client.completions.create(logprobs=5, **fields)).choices[0].logprobs
    assert [len(each) for each in logprobs.top_logprobs] == [5] * 6


def test_a_suffix_is_filled_up_to_although_the_server_has_a_window(tiny, llm):
    (output,) = llm.generate("def f(", suffix="):", gen_length=8, ignore_eos=True)
    fields = {"model": "tiny", "prompt": "def f(", "suffix": "):", "extra_body": {"ignore_eos": True}}
    response = valid(tiny.client.completions.create(max_tokens=8, **fields))
    assert response.choices[0].text == output.text
    assert response.usage.prompt_tokens == len(llm.tokenizer("def f(")["input_ids"] + llm.tokenizer("):")["input_ids"])
    stream = tiny.client.completions.create(max_tokens=8, stream=True, **fields)
    assert "".join(chunk.choices[0].text for chunk in stream) == output.text
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        tiny.client.completions.create(max_tokens=1025 - response.usage.prompt_tokens, **fields)


def test_vllms_fields(tiny, llm):
    def choice(**fields):
        return tiny.call(COMPLETIONS, {"prompt": "a", "max_tokens": 8, "return_token_ids": True} | fields)[1][
            "choices"
        ][0]

    ends = {"logit_bias": {"494": 100}}
    assert (choice(**ends)["token_ids"], choice(ignore_eos=True, **ends)["token_ids"]) == ([], [494] * 8)
    whole = choice(ignore_eos=True)
    ids = whole["token_ids"]
    assert (whole["prompt_token_ids"], whole["finish_reason"]) == (llm.tokenizer("a")["input_ids"], "length")
    assert choice(ignore_eos=True, temperature=2.0, top_p=0)["token_ids"] == ids
    stopped = choice(ignore_eos=True, stop_token_ids=ids[-1:])
    assert (stopped["token_ids"], stopped["finish_reason"]) == (ids[: ids.index(ids[-1])], "stop")
    for length, truncated in ((2, True), (8, False)):
        forced = choice(structured_outputs={"choice": ["é"]}, max_tokens=length)
        assert (forced["text"], forced["finish_reason"], forced["truncated"]) == ("é", "stop", truncated)


def test_a_browser_may_call_from_an_allowed_origin(tiny, capsys):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        connection = tiny.send("/health", Origin=origin)
        with contextlib.closing(connection):
            (plain := connection.getresponse()).read()
            connection.request("OPTIONS", CHAT, headers=headers | {"Access-Control-Request-Headers": "authorization"})
            return {each.getheader("Access-Control-Allow-Origin") for each in (plain, connection.getresponse())}

    assert (allowed(ORIGIN), allowed("https://other.example")) == ({ORIGIN}, {None})
    assert main(["serve", "--port", "0", "--allowed-origins", "app.example"]) == 2
    assert "such as https://example.com" in capsys.readouterr().err


def test_the_log_tells_how_a_stream_ended_and_holds_no_prompt(tiny, caplog):
    with caplog.at_level(logging.INFO, "dlmfast.server"):
        with contextlib.closing(
            tiny.send(f"{COMPLETIONS}?q=secret", ENDLESS | {"prompt": "secret", "stream": True})
        ) as left:
            left.getresponse()
            tiny.wait_until(running=1)
        wait_for(lambda: any(COMPLETIONS in line for line in caplog.messages))
    (line,) = caplog.messages
    assert "status=200" in line and "ended=499" in line and "secret" not in line


def test_a_log_that_nobody_reads_does_not_stop_the_server():
    from dlmfast.server.request_log import NonBlockingHandler

    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w") as writer:
        handler, record = NonBlockingHandler(writer), logging.makeLogRecord({"msg": "a" * 999})
        while not handler.dropped:
            handler.handle(record)
        os.read(reader.fileno(), 1 << 20)
        handler.handle(record)
        assert "1 lines were dropped" in reader.readline()


def test_a_build_ends_with_its_client_and_holds_up_no_known_pattern(tiny):
    known, before = {"messages": HELLO, "structured_outputs": {"choice": ["é"]}, "max_tokens": 2}, builders()
    assert tiny.call(CHAT, known)[0] == 200
    with contextlib.ExitStack() as stack:
        for count in range(31, 36):
            stack.enter_context(
                contextlib.closing(tiny.send(CHAT, {"messages": HELLO, "regex": f"(a|b)*a(a|b){{{count}}}"}))
            )
        wait_for(lambda: len(builders() - before) == 4)
        started = builders() - before
        assert tiny.call(CHAT, known)[0] == 200 and started <= builders()
    wait_for(lambda: builders() <= before)


def builders():
    return {child.pid for child in psutil.Process().children()}
