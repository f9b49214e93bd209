"""Tools, reasoning and chat templates, through `LLM`."""

import json
import shutil

import jsonschema
import pytest
from chat_support import CALL, LIGHT, ROOM, TOOLS, WEATHER, Parrot, tokenizer_with, tool, user
from hypothesis import given
from hypothesis import strategies as st
from support import CHECKPOINTS, DATA, loaded

import dlmfast
from dlmfast.cli import main
from dlmfast.text.reply import Reply, ReplyFormat, ReplyParser
from dlmfast.text.tools import read_tool_choice

THINK = ("<think>", "</think>")
FAST = {"gen_length": ROOM, "policy": "topk:k=30"}
PAST_CALL = {"id": "call_1", "type": "function", "function": {"name": "light", "arguments": '{"on": true}'}}
HISTORY = [
    *user("Light, please."),
    {"role": "assistant", "content": None, "tool_calls": [PAST_CALL, PAST_CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "done"},
    {"role": "tool", "tool_call_id": "call_1", "content": [{"type": "text", "text": "again"}]},
]


def saying(words, *special, template=None, **options):
    tokenizer = tokenizer_with(*special, template=template)
    return dlmfast.LLM(Parrot(tokenizer, words), tokenizer, **options)


def prompt_of(llm, messages, **options):
    return llm.tokenizer.decode(llm.chat(messages, **FAST | options)[0].prompt_token_ids)


def calls_of(output):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in output.tool_calls]


def parse(text, form, size):
    parser = ReplyParser(form)
    seen = [parser.update(text[:end]) for end in range(0, len(text) + 1, size)]
    last = parser.update(text, last=True)
    for each in seen:
        assert last.text.startswith(each.text) and (last.reasoning or "").startswith(each.reasoning or "")
        assert last.tool_calls[: len(each.tool_calls)] == each.tool_calls
    return last._replace(tool_calls=[tuple(call["function"].values()) for call in last.tool_calls])


BOTH = ReplyFormat(read_tool_choice(TOOLS, "auto", True), THINK)
ON = ("light", '{"on": true}')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"<think>a < b</think>\n\nSure.\n{CALL}\n{CALL}\n", Reply("a < b", "Sure.", [ON, ON])),
        (f" <think>{CALL}</think>no ", Reply(CALL, "no ", [])),
        ("<think>cut off</thi", Reply("cut off</thi", "", [])),
        ("a <think>b</think>", Reply(None, "a <think>b</think>", [])),
        (
            '<tool_call>{"arguments": {"n":1e999}, "name": "light"}</tool_call>',
            Reply(None, "", [("light", '{"n":1e999}')]),
        ),
        ('<tool_call>{"name": "light", "arguments": "{}"}</tool_call> ok', Reply(None, " ok", [("light", "{}")])),
        ('<tool_call>{"name": "light"}</tool_call>', Reply(None, "", [("light", "{}")])),
        (CALL.replace("true", '"</tool_call>"'), Reply(None, "", [("light", '{"on": "</tool_call>"}')])),
        (f"<tool_call>{{oops</tool_call> {CALL}", Reply(None, "<tool_call>{oops</tool_call>", [ON])),
    ],
)
def test_an_answers_parts(text, expected):
    assert parse(text, BOTH, 1) == parse(text, BOTH, 1000) == expected


@pytest.mark.parametrize(
    "broken",
    [
        CALL[:-1],
        CALL.replace("light", "dark"),
        CALL.replace("true", "NaN"),
        CALL.replace('{"on": true}', "[1]"),
        CALL.replace("arguments", "parameters"),
        CALL.replace('"light"', '["light"]'),
        CALL.replace("true", "[" * 5000),
        CALL.replace('"on"', '"on'),
    ],
    ids=range(8),
)
def test_a_broken_call_stays_text(broken):
    assert parse(f"a {broken}", BOTH, 7) == Reply(None, f"a {broken}", [])


@given(st.lists(st.sampled_from([*THINK, CALL, CALL[:20], CALL[20:], "<", '"', "\\", " ", "\n", "a"]), max_size=8))
def test_any_chunks_give_the_same_parts(pieces):
    assert parse("".join(pieces), BOTH, 1) == parse("".join(pieces), BOTH, 5) == parse("".join(pieces), BOTH, 10_000)


@pytest.mark.parametrize("special", [(), ("<tool_call>",), ("<tool_call>", "</tool_call>")])
def test_a_call_is_read_from_the_text(special):
    llm = saying(f"On. {CALL}{CALL}", *special)
    (output,) = llm.chat(user("a"), tools=TOOLS, **FAST)
    assert (output.text, output.finish_reason, calls_of(output)) == ("On.", "tool_calls", [("light", {"on": True})] * 2)
    assert len({call["id"] for call in output.tool_calls}) == 2
    assert "".join(llm.stream(user("a"), tools=TOOLS, **FAST)) == "On."
    assert len(llm.chat(user("a"), tools=TOOLS, parallel_tool_calls=False, **FAST)[0].tool_calls) == 1
    (output,) = llm.chat(user("a"), tools=TOOLS, tool_choice="none", **FAST)
    assert (output.tool_calls, output.finish_reason) == ([], "stop") and '"light"' in output.text


def test_a_required_call_matches_its_schema_whatever_the_model_says():
    llm, schemas = dlmfast.LLM(*loaded("llada-tiny")), {each["function"]["name"]: each["function"] for each in TOOLS}
    options = {"tools": TOOLS, "gen_length": 96, "policy": "topk:k=24", "temperature": 1.0, "seed": 0, "n": 4}
    for choice, names in [
        ("required", set(schemas)),
        ({"type": "function", "function": {"name": "weather"}}, {"weather"}),
    ]:
        for output in llm.chat(user("a"), tool_choice=choice, **options):
            assert (output.text, output.finish_reason) == ("", "tool_calls") and output.tool_calls
            for name, arguments in calls_of(output):
                assert name in names
                jsonschema.validate(arguments, schemas[name]["parameters"])
    with pytest.raises(ValueError, match="the shortest needs"):
        llm.chat(user("a"), tools=TOOLS, tool_choice="required", gen_length=8)


def test_a_constraint_holds_after_the_reasoning_and_leaves_room_for_calls():
    llm = saying(f"[T]hm[/T]\n{CALL}\n{CALL}", "[T]", "[/T]", "<tool_call>", reasoning_tags=("[T]", "[/T]"))
    (output,) = llm.chat(user("a"), tools=[LIGHT], tool_choice="required", **FAST)
    assert (output.reasoning_content, output.text, len(output.tool_calls)) == ("hm", "", 2)
    either = {"tools": [LIGHT], "json_schema": {"type": "string"}, **FAST}
    assert len(llm.chat(user("a"), **either)[0].tool_calls) == 2
    llm.model.words = '[T]hm[/T]\n\n"a"'
    (output,) = llm.chat(user("a"), **either)
    assert (output.reasoning_content, output.text, output.tool_calls) == ("hm", '"a"', [])


def test_reasoning_that_the_prompt_opens_or_closes():
    template = "{{ messages[-1].content }}{{ ending }}"
    llm = saying("12</think>7", template=template, reasoning_tags=THINK, chat_template_kwargs={"ending": "<think>\n"})
    digit = dlmfast.Constraint(llm.tokenizer, regex="[0-9]")
    for options in ({}, {"constraint": digit}):
        (output,) = llm.chat(user("a"), **FAST, **options)
        assert (output.reasoning_content, output.text) == ("12", "7")
    begun = [*user("a"), {"role": "assistant", "content": "<think>So"}]
    assert llm.chat(begun, continue_final_message=True, **FAST)[0].reasoning_content == "12"
    llm.model.words = "<think>12</think>7"
    (output,) = llm.chat(user("a"), chat_template_kwargs={"ending": "<think></think>"}, constraint=digit, **FAST)
    assert output.reasoning_content is None and len(output.text) == len(output.token_ids) == 1
    assert llm.chat(user("a"), reasoning_tags=None, **FAST)[0].text == "<think>12</think>7"


def test_a_special_token_that_a_constraint_spells_stays_in_the_text():
    assert saying("<go>", "<go>").generate("a", choices=["<go>"], **FAST)[0].text == "<go>"


def test_a_template_that_knows_tools_gets_them_and_every_field():
    template = (
        "{{ tools | map(attribute='function.name') | join(',') }}{% for m in messages %}|{{ m.role }}:{{ m.content }}"
        "{{ m.name }}{{ m.reasoning_content }}{{ m.tool_call_id }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    messages = [HISTORY[0] | {"name": "Ann"}, HISTORY[1] | {"reasoning_content": "hm"}, HISTORY[2]]
    assert prompt_of(saying("", template=template), messages, tools=TOOLS) == (
        'weather,light|user:Light, please.Ann|assistant:hm{"on": true}{"on": true}|tool:donecall_1'
    )


NO_SYSTEM = (
    "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' }}[{{ m.role }}]{{ m.content }}{% endfor %}"
)


@pytest.mark.parametrize(
    "template", [None, NO_SYSTEM, "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"]
)
def test_a_template_that_ignores_tools_has_them_written_in(template):
    prompt = prompt_of(saying("", template=template), HISTORY, tools=[WEATHER])
    results = "<tool_response>\ndone\n</tool_response>\n<tool_response>\nagain\n</tool_response>"
    places = [prompt.index(part) for part in (json.dumps(WEATHER), "Light, please.", f"{CALL}\n{CALL}", results)]
    assert places == sorted(places) and prompt.count('"weather"') == 1


def test_the_users_system_message_keeps_its_place_before_the_tools():
    prompt = prompt_of(saying(""), [{"role": "system", "content": "Be brief."}, *user("a")], tools=TOOLS)
    assert prompt.count("system<") == 1 and "Be brief.\n\nYou can use these tools" in prompt


@pytest.mark.parametrize("name", ["llada-tiny", "dream-tiny"])
def test_the_final_message_may_be_continued(name):
    llm, begun = dlmfast.LLM(*loaded(name)), [*user("Count."), {"role": "assistant", "content": "1, 2,"}]
    opening = prompt_of(llm, begun[:1], gen_length=1)
    assert prompt_of(llm, begun, continue_final_message=True, gen_length=1) == opening + "1, 2,"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": WEATHER}, "tools must be a list"),
        ({"tools": [WEATHER["function"]]}, r"tools\[0\] must be"),
        ({"tools": [LIGHT, LIGHT]}, "two named 'light'"),
        ({"tools": [tool("f", a={"enum": {1}})]}, "must be JSON"),
        ({"tools": [LIGHT] * 1000}, "limited to"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "light"}, "tool_choice must be"),
        ({"tools": [WEATHER], "tool_choice": LIGHT}, "not among the tools: weather"),
        ({"tools": [tool("f", a={"type": "text"})], "tool_choice": "required"}, "the tool 'f'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}]}, "JSON"),
        ({"messages": [{"role": "user", "content": "a", "tool_calls": [PAST_CALL]}]}, "only a message of the assi"),
        ({"chat_template_kwargs": {"tokenize": True}}, "cannot set tokenize"),
        ({"chat_template_kwargs": ["a"]}, "must map names"),
        ({"reasoning_tags": "<think>"}, "an opening and a closing tag"),
        ({"suffix": "b"}, "plain prompt only"),
    ],
)
def test_a_mistake_is_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        dlmfast.LLM(*loaded("llada-tiny")).chat(**{"messages": user("a")} | options)


THINKING = "{{ messages[-1].content }}{% if enable_thinking is defined and not enable_thinking %} quick{% endif %}"


def test_a_familys_template_defaults_yield_to_the_callers(tmp_path, capsys):
    (template := tmp_path / "mine.jinja").write_text(THINKING)
    folder, thinking = DATA / "families" / "a2d-qwen3-mdlm-tiny", {"enable_thinking": True}
    llm = dlmfast.LLM(folder, device="cpu", chat_template=template)
    assert prompt_of(llm, user("a"), gen_length=1) == "a quick"
    assert prompt_of(llm, user("a"), gen_length=1, chat_template_kwargs=thinking) == "a"
    assert (
        prompt_of(dlmfast.LLM(llm.model, llm.tokenizer, chat_template_kwargs=thinking), user("a"), gen_length=1) == "a"
    )

    command = ["generate", "a", "--model", str(folder), "--chat-template", str(template), "--gen-length", "8", "--json"]
    for flags, prompt in [([], "a quick"), (["--chat-template-kwargs", json.dumps(thinking)], "a")]:
        assert main([*command, "--device", "cpu", *flags]) == 0
        assert json.loads(capsys.readouterr().out)["tokens"] == llm.generate(prompt, gen_length=8)[0].token_ids


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.jinja", "{{ messages }}\n{% if %}", "t.jinja, line 2: not a valid Jinja"),
        ("t.jinja", "", "holds no chat template"),
        ("t.json", "{}", "holds no chat template"),
    ],
)
def test_a_bad_template_file_is_refused_before_the_model_loads(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=cause):
        dlmfast.load(tmp_path / "no model", chat_template=tmp_path / name)


def test_a_model_without_a_template_chats_in_chatml_unless_its_settings_are_lost(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "dream-tiny", tmp_path / "model")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": None}))
    with pytest.warns(UserWarning, match="conversations are written in ChatML"):
        llm = dlmfast.LLM(folder, device="cpu")
    expected = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\na<|im_end|>\n"
    assert prompt_of(llm, user("a"), gen_length=1) == expected + "<|im_start|>assistant\n"
    assert dlmfast.load(folder, chat_template="chatml")[1].apply_chat_template(user("a"), tokenize=False) == expected

    (folder / "tokenizer_config.json").unlink()
    with pytest.warns(UserWarning, match="has no tokenizer_config.json"):
        llm = dlmfast.LLM(folder, device="cpu")
    with pytest.raises(ValueError, match="lacks tokenizer_config.json"):
        llm.chat(user("a"))
