"""`LLM`, against `decode` on the same ids."""

import copy
import gc
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file
from support import CHECKPOINTS, DATA, FAMILIES, Scripted, loaded, peaked

import dlmfast
from dlmfast import bundled
from dlmfast.utils import text

PUZZLE, SOLVED = "1034301221034320", "1234\n3412\n2143\n4321"
SHORT = {"gen_length": 16, "block_length": 8, "policy": "topk:k=2"}


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture
def llm():
    return dlmfast.LLM(*loaded("llada-tiny"), batch_size=3)


def speaking(words, prompt="a"):
    """An LLM that answers `prompt` with `words`, surest of the leftmost token, and the answer's length."""
    tokenizer = loaded("llada-tiny")[1]
    answer = tokenizer(words)["input_ids"]
    tokens = tokenizer(prompt)["input_ids"] + answer
    model = Scripted(peaked(tokens, [12 - i / 8 for i in range(len(tokens))], vocab=500))
    model.mask_token_id, model.eos_token_id = tokenizer.mask_token_id, tokenizer.eos_token_id
    return dlmfast.LLM(model, tokenizer), {"gen_length": len(answer), "policy": "topk"}


@pytest.mark.parametrize("name", FAMILIES)
def test_generate_and_chat_give_the_tokens_of_decode(name):
    model, tokenizer = loaded(name)
    llm, prompts = dlmfast.LLM(CHECKPOINTS / name, device="cpu", cache="dual", batch_size=2), ["one", "a b c", "Why?"]
    rendered = [tokenizer.apply_chat_template(user(p), add_generation_prompt=True, tokenize=False) for p in prompts]
    outputs = llm.generate(prompts, **SHORT) + llm.chat([user(prompt) for prompt in prompts], **SHORT)
    for prompt, output in zip(prompts + rendered, outputs, strict=True):
        ids = tokenizer(prompt)["input_ids"]
        result, count = dlmfast.decode(model, ids, cache="dual", **SHORT), len(output.token_ids)
        assert output.prompt_token_ids == ids
        assert output.token_ids == text.before_end(result.tokens[0].tolist(), llm.engine.info.end_ids)
        assert output.text == text.to_plain_text(tokenizer, output.token_ids)
        assert output.finish_reason == ("length" if count == 16 else "stop")
        assert (output.order, output.forwards) == (result.order[0, :count].tolist(), int(result.forwards))
        assert output.logprobs == pytest.approx(result.confidence[0, :count].log().tolist(), abs=1e-4)
    assert llm.generate([]) == [] and [each.text for each in llm.chat(user("one"), **SHORT)] == [outputs[3].text]


def test_an_answer_ends_at_an_end_token_a_stop_string_or_its_length():
    llm, options = speaking("é one two<|endoftext|> three")
    (ended,), (stopped,) = llm.generate("a", **options), llm.generate("a", stop=["zzz", "ne"], **options)
    (cut,) = llm.generate("a", **options | {"gen_length": 2})
    assert (ended.text, ended.finish_reason, ended.forwards) == ("é one two", "stop", len(ended.token_ids) + 1)
    assert llm.generate("a", stop_at_eos=False, **options)[0].token_ids == ended.token_ids
    assert (cut.text, cut.finish_reason, cut.order) == ("é", "length", [0, 1])
    assert (stopped.text, stopped.finish_reason) == ("é o", "stop")
    assert stopped.forwards == len(llm.tokenizer("é one")["input_ids"]) and not llm.engine.busy
    assert stopped.text.startswith(llm.tokenizer.decode(stopped.token_ids))
    assert len(stopped.token_ids) == len(stopped.logprobs) == len(stopped.order)
    assert llm.generate("a", eos_id=ended.token_ids[2], **options)[0].text == "é"


def test_a_stream_yields_whole_characters_and_no_part_of_a_stop_string():
    llm, options = speaking("中🙂<<<END>>x")
    stream = llm.stream("a", stop="<END>", **options)
    assert list(stream) == ["中", "🙂", "<", "<"]
    assert (stream.output.text, stream.output.finish_reason) == ("中🙂<<", "stop")


class Regretful:
    """Commits the leftmost mask, and on every third step takes back the block's first token."""

    def select(self, scores, state):
        masked = scores.masked.nonzero().flatten()
        regrets = state.steps % 3 == 2 and not scores.masked[0]
        return dlmfast.Decision(commit=masked[:1], remask=[0] if regrets else [])


@pytest.mark.parametrize("policy", ["dico", "topk:k=3", Regretful()])
def test_the_pieces_add_up_to_the_text(llm, policy):
    options = {"gen_length": 24, "block_length": 6, "policy": policy, "temperature": 1.0, "seed": 4, "eos_id": []}
    pieces = list(llm.stream(user("Hello"), **options))
    assert len(pieces) > 1 and all(pieces) and "".join(pieces) == llm.chat(user("Hello"), **options)[0].text


@pytest.mark.parametrize("name", ["sdar-tiny", "fast-dllm-v2-tiny", "llada2-tiny"])
def test_a_block_causal_model_streams_the_same_text_with_lookahead(name):
    llm, options = dlmfast.LLM(DATA / "families" / name, device="cpu"), {"gen_length": 21, "eos_id": []}
    (whole,) = llm.chat(user("Hello"), block_length=4, **options)
    stop = whole.text[-4:-1]
    stream = llm.stream(user("Hello"), block_length=4, stop=stop, lookahead=2, **options)
    assert len(whole.token_ids) == 21 and "".join(stream) == whole.text.partition(stop)[0]


def test_closing_or_dropping_a_stream_frees_its_request(llm):
    with llm.stream("a", gen_length=64, block_length=2, eos_id=[]) as stream:
        assert next(stream) and llm.engine.busy
    assert not llm.engine.busy and list(stream) == []
    stream = llm.stream("a", **SHORT)
    del stream
    gc.collect()
    assert not llm.engine.busy


def test_streams_calls_and_threads_share_one_engine(llm):
    prompts = ["one", "two", "three", "four"]
    alone = [llm.generate(prompt, **SHORT)[0].text for prompt in prompts]
    first, second = (llm.stream(prompt, **SHORT) for prompt in prompts[:2])
    opening = next(first)
    assert llm.generate(prompts[2], **SHORT)[0].text == alone[2]
    assert ["".join(second), opening + "".join(first)] == [alone[1], alone[0]]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, **SHORT)[0].text, prompts)) == alone


def test_samples_are_independent_across_prompts_and_nearby_seeds(llm):
    options = {"gen_length": 8, "policy": "topk:k=8", "temperature": 3.0, "eos_id": []}

    def samples(prompts, **more):
        return [tuple(output.token_ids) for output in llm.generate(prompts, **options, **more)]

    drawn = [samples(["a", "a"], n=3, seed=seed) for seed in range(4)]
    assert len({sample for each in drawn for sample in each}) == 24 and len(set(samples("a", n=4))) == 4
    assert samples("a", n=2, seed=1) == drawn[1][:2]
    assert samples(["a", "a"], n=3, seed=[2, 0]) == drawn[2][:3] + drawn[0][:3]
    first = dlmfast.decode(llm.model, llm.tokenizer("a")["input_ids"], seed=3, **options)
    assert drawn[3][0] == tuple(first.tokens[0].tolist())


def test_a_call_may_change_an_option_of_the_engine(llm):
    cached = dlmfast.LLM(llm.model, llm.tokenizer, cache="dual").generate("a b c", **SHORT)
    assert llm.generate("a b c", cache="dual", **SHORT)[0].token_ids == cached[0].token_ids
    assert llm.generate("a b c", **SHORT)[0].token_ids != cached[0].token_ids


def test_constraints(llm):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    options = {"gen_length": 16, "temperature": 1.0, "seed": 0}
    for output in llm.chat(user("Well?"), n=3, json_schema=schema, **options):
        assert json.loads(output.text) in ({"ok": True}, {"ok": False}) and output.finish_reason == "stop"
    assert re.fullmatch("[é中]{2} , [0-9]", "".join(llm.stream("a", regex="[é中]{2} , [0-9]", **options)))
    (full,) = llm.generate("a", choices=["é"], gen_length=2)
    assert (full.text, full.finish_reason) == ("é", "stop")


def test_a_constrained_answer_ends_at_the_tokenizers_end_token_if_no_other_is_named(llm):
    (output,) = llm.generate("a", choices=["7"], gen_length=8, eos_id=[])
    assert (output.text, output.token_ids) == ("7", llm.tokenizer("7")["input_ids"])


def test_a_prompt_may_be_token_ids(llm):
    ids = llm.tokenizer(["a b", "one"])["input_ids"]

    def tokens(prompts):
        return [(output.prompt_token_ids, output.token_ids) for output in llm.generate(prompts, **SHORT)]

    expected = tokens(["a b", "one"])
    assert tokens(ids) == tokens([torch.tensor(ids[0]), "one"]) == expected
    for one in (ids[0], tuple(ids[0]), torch.tensor(ids[0]), torch.tensor(ids[:1]).numpy(), list(torch.tensor(ids[0]))):
        assert tokens(one) == expected[:1]
    assert "".join(llm.stream(ids[0], **SHORT)) == llm.generate("a b", **SHORT)[0].text


def test_an_output_has_every_position():
    llm, options = speaking("one<|endoftext|> two three")
    (ended,), (whole,) = llm.generate("a", **options), llm.generate("a", ignore_eos=True, top_logprobs=2, **options)
    count, rest = len(ended.token_ids), options["gen_length"] - len(ended.token_ids) - 1
    assert ended.all_token_ids == ended.token_ids + [494] * (rest + 1) and not ended.truncated
    assert ended.all_order == [*range(count + 1), *[-1] * rest] and ended.all_logprobs[count] < 0
    assert (whole.text, whole.truncated, whole.all_token_ids) == ("one two three", True, whole.token_ids)
    assert [each[0][0] for each in whole.top_logprobs] == whole.token_ids and ended.top_logprobs == []

    causal = dlmfast.LLM(DATA / "families" / "sdar-tiny", device="cpu")
    (output,) = causal.generate([[5, 6]], gen_length=3, ignore_eos=True)
    assert (len(output.token_ids), len(output.all_token_ids), min(output.all_order)) == (3, 6, 0)
    with pytest.raises(ValueError, match="suffix cannot be used with a block-causal model"):
        causal.generate("a", suffix="b")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_suffix_makes_the_answer_what_infill_puts_between(name):
    llm = dlmfast.LLM(*loaded(name))
    before, after = llm.tokenizer(["def f(", "): pass"])["input_ids"]
    result = dlmfast.infill(llm.model, [*before, *[llm.tokenizer.mask_token_id] * 8, *after])
    (output,) = llm.generate("def f(", suffix="): pass", gen_length=8, ignore_eos=True)
    assert output.token_ids == output.all_token_ids == result.tokens[len(before) : -len(after)].tolist()
    assert output.order == result.order[len(before) : -len(after)].tolist()
    both = llm.generate([before, "def f("], suffix=[after, ""], gen_length=8, ignore_eos=True)
    (plain,) = llm.generate("def f(", gen_length=8, ignore_eos=True)
    assert [each.token_ids for each in both] == [output.token_ids, plain.token_ids]


def test_the_lowest_priority_starts_first():
    llm, options = dlmfast.LLM(*loaded("llada-tiny"), batch_size=1), {"gen_length": 1, "ignore_eos": True}
    streams = [llm.stream("a", priority=priority, **options) for priority in (0, 2**40, -1, 0, 1)]
    ended = []
    while llm.engine.busy:
        llm._text_engine.step()
        ended += [i for i, stream in enumerate(streams) if stream.output and i not in ended]
    assert ended == [2, 0, 3, 4, 1]


def test_content_parts_and_the_developer_role(llm):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    given = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": parts, "name": "Ann", "sent": object()},
    ]
    plain = [{"role": "system", "content": "Be brief."}, *user("one\ntwo")]
    first, second = llm.chat([given, plain], gen_length=1)
    assert first.prompt_token_ids == second.prompt_token_ids


@pytest.mark.parametrize("load", [lambda: ["bundled"], lambda: dlmfast.load(bundled.FOLDER)], ids=["name", "loaded"])
def test_the_bundled_model_reads_an_ordinary_sudoku(load):
    llm = dlmfast.LLM(*load())
    history = [{"role": "system", "content": "Be brief."}, *user(bundled.EXAMPLE), {"role": "assistant", "content": ""}]
    outputs = llm.generate([PUZZLE, f"<|startoftext|>{bundled.sudoku_prompt(PUZZLE)}<|answer|>"])
    outputs += llm.chat(history + user(f"Solve this Sudoku: {PUZZLE}"))
    assert {(output.text, output.finish_reason) for output in outputs} == {(SOLVED, "stop")}
    with pytest.raises(ValueError, match="the bundled model cannot read"):
        llm.chat(user("Hello"))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_update_weights_changes_the_next_answer_or_nothing(quantize):
    llm = dlmfast.LLM(CHECKPOINTS / "dream-tiny", device="cpu", quantize=quantize)
    name = "model.layers.0.mlp.down_proj.weight"
    weight = load_file(CHECKPOINTS / "dream-tiny" / "model.safetensors")[name]
    before = llm.generate("a b", **SHORT)
    for wrong in ({"nowhere.weight": weight}, {"model.norm.weight": weight}):
        with pytest.raises(ValueError):
            llm.update_weights({name: -weight, **wrong})
    with llm.stream("a", **SHORT), pytest.raises(ValueError, match="still being decoded"):
        llm.update_weights({name: -weight})
    assert llm.generate("a b", **SHORT) == before
    llm.update_weights([(name, -weight)])
    assert llm.generate("a b", **SHORT)[0].token_ids != before[0].token_ids
    llm.update_weights({name: weight})
    assert llm.generate("a b", **SHORT) == before


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate(["a", 3]), "must be a string"),
        (lambda llm: llm.generate(user("a")), "messages go to chat"),
        (lambda llm: llm.generate("caf\udce9"), "not valid UTF-8"),
        (lambda llm: llm.generate("a" * 1_000_001), "over the limit"),
        (lambda llm: llm.generate([[1, 2.0]]), "list of token ids"),
        (lambda llm: llm.generate([True]), "list of token ids"),
        (lambda llm: llm.generate([[]]), "non-empty list"),
        (lambda llm: llm.generate([[1], [10**6]]), "outside the vocabulary"),
        (lambda llm: llm.generate("a", suffix="<|mdm_mask|>"), "holds the mask token"),
        (lambda llm: llm.generate("a", tools=[]), "messages only"),
        (lambda llm: llm.generate("a", n=0), "n must be"),
        (lambda llm: llm.generate("a", n=10**9), "n must be at most"),
        (lambda llm: llm.generate("a", stop=["x", ""]), "none of them empty"),
        (lambda llm: llm.generate("a", stop=["x"] * 1000), "stop is limited"),
        (lambda llm: llm.generate("a", temprature=1), "did you mean 'temperature'"),
        (lambda llm: llm.generate("a", max_tokens=4), "is called gen_length"),
        (lambda llm: llm.generate(["a", "b"], seed=[1]), "one for each of the 2 prompts"),
        (lambda llm: llm.generate(["a", "b"], seed=-1), "seed must be"),
        (lambda llm: llm.generate("a", regex="a", choices=["a"]), "exactly one"),
        (lambda llm: llm.generate(["a", "b"], constraint=[None, "a"]), "constraint"),
        (lambda llm: llm.chat("a"), "messages must be"),
        (lambda llm: llm.chat([]), "messages must be"),
        (lambda llm: llm.chat([{"role": "usr", "content": "a"}]), "did you mean 'user'"),
        (lambda llm: llm.chat([{"role": "user"}]), r"content of messages\[0\]"),
        (lambda llm: llm.chat(user([{"type": "image_url"}])), "reads only text"),
        (lambda llm: llm.stream("a", n=2), "n must be 1"),
        (lambda llm: llm.stream("a", policy="dicco"), "did you mean 'dico'"),
        (lambda llm: dlmfast.LLM(llm.model), "its tokenizer"),
        (lambda llm: dlmfast.LLM(llm.model, llm.tokenizer, dtype="bf16"), "already loaded"),
        (lambda llm: dlmfast.LLM("/no/such/model", cache="both"), "unknown cache"),
    ],
)
def test_a_mistake_is_refused_before_any_pass(llm, call, cause):
    with pytest.raises(ValueError, match=cause):
        call(llm)
    assert not llm.engine.busy and not llm.engine.stepped


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{{ raise_exception('no users') }}", "refused.*no users"), ("{{ 1/0 }}", "by zero")],
)
def test_chat_needs_a_template_that_takes_the_messages(llm, template, cause):
    tokenizer = copy.deepcopy(llm.tokenizer)
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match=cause):
        dlmfast.LLM(llm.model, tokenizer).chat(user("a"))


def test_a_failure_drops_the_call_and_leaves_the_llm_usable():
    llm, options = speaking("one two three")
    healthy = llm.model.table
    llm.model.table = torch.full_like(healthy, torch.nan)
    for call in (lambda: llm.generate(["a"] * 20, **options), lambda: list(llm.stream("a", **options))):
        with pytest.raises(ValueError, match="NaN"):
            call()
        assert not llm.engine.busy
    llm.model.table = healthy
    assert llm.generate("a", **options)[0].text == "one two three"


def test_a_stream_whose_request_was_lost_raises_and_does_not_wait(llm):
    stream = llm.stream("a", **SHORT)
    llm.engine.abort_all()
    with pytest.raises(RuntimeError, match="interrupted"):
        next(stream)


def test_a_terminal_gets_a_progress_bar_and_a_log_does_not(llm, capsys, monkeypatch):
    monkeypatch.setattr("dlmfast.text.text_engine.PROGRESS_DELAY_SECONDS", 0)
    llm.generate("a", n=4, gen_length=2)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    llm.generate("a", n=4, gen_length=2, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate("a", n=4, gen_length=2)
    assert "0/4" in capsys.readouterr().err
