"""Constraints as a user meets them: through `decode` and `Engine`, on random models."""

import functools
import json
import pickle
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest
import torch
from support import BACKENDS, DATA, FAMILIES, Scripted, device_of, loaded, noise, random_prompts

import dlmfast
from dlmfast.automata import builds
from dlmfast.sampling.policies import STEPWISE
from dlmfast.utils.lru import LruCache


class Person(pydantic.BaseModel):
    név: str = pydantic.Field(min_length=2, max_length=4)
    age: int = pydantic.Field(ge=0, le=120)
    pets: list[bool] = []


SOURCES = {
    "regex": r"(日本|é{2,3}|[😀-😆])+ \d{2}-\w?",
    "json_schema": Person.model_json_schema(),
    "choices": ["yes", "yes, naïvely", "нет"],
}
NEWER_FAMILIES = sorted(path.name for path in (DATA / "families").iterdir() if path.is_dir())
BYTES = [b"a", b"b", b"ab", None, None]
SCRIPTED = {"mask_id": 4, "eos_id": 3, "policy": "topk"}


@functools.cache
def family(name):
    return loaded(name) if name in FAMILIES else dlmfast.load(DATA / "families" / name, device="cpu")


def check_answer(tokenizer, kind, tokens):
    special = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    length = next((i for i, token in enumerate(tokens) if token in special), len(tokens))
    ends = {"<|endoftext|>", "<|eot_id|>", "<|im_end|>", "<|role_end|>"}
    assert set(tokenizer.convert_ids_to_tokens(tokens[length:])) <= ends
    text = tokenizer.decode(tokens[:length], clean_up_tokenization_spaces=False)
    if kind == "json_schema":
        jsonschema.validate(json.loads(text), SOURCES[kind])
    else:
        assert re.fullmatch(SOURCES[kind], text) if kind == "regex" else text in SOURCES[kind], text


def decode_and_check(name, kinds, seed=0, **options):
    model, tokenizer = family(name)
    constraints = [dlmfast.Constraint(tokenizer, **{kind: SOURCES[kind]}) for kind in kinds]
    prompts = random_prompts(*(5, 8, 3)[: len(kinds)], seed=seed)
    options = {"gen_length": 27, "block_length": 8, **options}
    result = dlmfast.decode(model, prompts, constraint=constraints, seed=seed, **options)
    for kind, tokens in zip(kinds, result.tokens.tolist(), strict=True):
        check_answer(tokenizer, kind, tokens)
    return result


class Remasking:
    """Commits the two least sure positions, and takes back a token at every third step."""

    def select(self, scores, state):
        masked, committed = scores.masked.nonzero()[:, 0], (~scores.masked).nonzero()[:, 0]
        commit = masked[scores.log_odds[masked].argsort()[:2]]
        return dlmfast.Decision(commit=commit, remask=committed[: int(state.steps % 3 == 2)])


@pytest.mark.parametrize(
    "policy", [*STEPWISE, "edit:edit_threshold=0", Remasking()], ids=[*STEPWISE, "edit", "remasking"]
)
def test_every_answer_is_valid_under_random_settings(policy):
    generator = random.Random(policy if isinstance(policy, str) else "remasking")
    for name, cache in zip([*FAMILIES, generator.choice(FAMILIES)], [None, "prefix", "dual"], strict=True):
        options = {
            "gen_length": generator.randint(24, 34),
            "block_length": generator.choice([5, 16, 64]),
            "stop_at_eos": generator.random() < 0.5,
            "cfg_scale": generator.choice([0, 1.5]) if cache is None else 0,
            "banned_ids": generator.choice([(), (300, 301, 302)]),
            **generator.choice([{}, {"temperature": 1}, {"temperature": 0.7, "top_p": 0.5, "top_k": 20}]),
        }
        decode_and_check(name, list(SOURCES), generator.randrange(1000), policy=policy, cache=cache, **options)


@pytest.mark.parametrize("name", NEWER_FAMILIES)
def test_every_family_gives_valid_answers(name):
    # The prompts end inside a block, and so does the answer.
    decode_and_check(name, ["regex", "json_schema"])
    decode_and_check(name, ["regex", "json_schema"], temperature=1.0, policy="dico", stop_at_eos=False)


@pytest.mark.parametrize("temperature", [0, 1])
def test_lookahead_gives_the_same_answers(temperature):
    options = {"policy": "topk", "temperature": temperature, "cache": "dual"}
    plain, ahead = (decode_and_check("llada-tiny", list(SOURCES), lookahead=n, **options) for n in (0, 3))
    assert torch.equal(plain.tokens, ahead.tokens)


def test_rows_with_different_constraints_or_none_decode_as_they_do_alone():
    model, tokenizer = family("dream-tiny")
    constraints = [None, *(dlmfast.Constraint(tokenizer, **{kind: value}) for kind, value in SOURCES.items())]
    prompts, options = random_prompts(4, 9, 6, 7), {"gen_length": 26, "block_length": 8, "policy": "factor"}
    together = dlmfast.decode(model, prompts, constraint=constraints, seed=5, temperature=0.9, **options)
    engine = dlmfast.Engine(model, batch_size=1)
    for row, (prompt, constraint) in enumerate(zip(prompts, constraints, strict=True)):
        request = engine.add(prompt, constraint=constraint, seed=5 + row, temperature=0.9, **options)
        while engine.busy:
            engine.step()
        assert torch.equal(request.result().tokens[0], together.tokens[row])


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_heaviest_path_beats_the_best_token_at_each_position(backend):
    # "ab" then the end weighs 0.2 * 0.1, and "a" then "b" weighs 0.1 * 0.6; the model's own choice is "b", "b".
    table = torch.tensor([[0.2] * 5, [0.1, 0.6, 0.2, 0.1, 0], [0.2, 0.6, 0.1, 0.1, 0]]).log().to(device_of(backend))
    constraint = dlmfast.Constraint(BYTES, choices=["ab"])
    options = {**SCRIPTED, "policy": "topk:k=2", "backend": backend}
    result = dlmfast.decode(Scripted(table), [0], gen_length=2, constraint=constraint, **options)
    assert result.tokens.tolist() == [[0, 1]]
    assert result.confidence[0].tolist() == pytest.approx([0.75, 0.75])


def test_requests_that_can_have_no_valid_answer_are_refused_before_any_pass():
    model, constraint = Scripted(noise(20, 5)), dlmfast.Constraint(BYTES, regex="(ab){3}")
    for options, message in [
        ({"gen_length": 2}, "gen_length=2: the shortest needs 3 tokens"),
        ({"gen_length": 5, "banned_ids": [2]}, "the shortest needs 6 tokens"),
        ({"gen_length": 9, "banned_ids": [0, 2]}, "every match .* banned"),
        ({"gen_length": 9, "banned_ids": [3]}, "exactly gen_length=9"),
        ({"constraint": "(ab){3}"}, "constraint must be"),
        ({"constraint": [constraint, None]}, "constraint"),
    ]:
        with pytest.raises(ValueError, match=message):
            dlmfast.decode(model, [0], **{**SCRIPTED, "constraint": constraint, **options})
    assert model.calls == []
    assert dlmfast.decode(model, [0], 3, constraint=constraint, **SCRIPTED).tokens.tolist() == [[2, 2, 2]]


def test_a_constraint_for_another_tokenizer_is_refused():
    constraint = dlmfast.Constraint(family("llada-tiny")[1], regex=SOURCES["regex"])
    with pytest.raises(ValueError, match="only 18 tokens; build it with this model's tokenizer"):
        dlmfast.decode(dlmfast.load("bundled", device="cpu")[0], [1], constraint=constraint)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of regex, json_schema and choices, not none"),
        ({"regex": "a", "choices": ["a"]}, "not regex and choices"),
        ({"regex": b"a"}, "regex must be a string"),
        ({"regex": "a" * 1_000_001}, "above the limit of 1,000,000"),
        ({"choices": "ab"}, "list of strings, not str"),
        ({"choices": ["a", 1]}, "holds 1"),
        ({"choices": []}, "choices is empty"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": [1]}, "must be a dict"),
        ({"json_schema": {"const": float("nan")}}, "not JSON"),
        ({"json_schema": json.loads('{"items":' * 150 + "{}" + "}" * 150)}, "nest"),
        ({"regex": "("}, "regex '\\(' is invalid"),
        ({"regex": "abc"}, "matches nothing that this tokenizer's tokens can spell"),
        ({"regex": "a{50001}"}, "50,002 states, above the limit of 50,000"),
        ({"regex": "a{1000000000}"}, "too many states: .* limit of"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        dlmfast.Constraint(BYTES, **arguments)


@pytest.mark.heavy
def test_an_explosive_pattern_is_refused_while_others_are_built():
    with ThreadPoolExecutor(1) as pool:
        explosive = pool.submit(dlmfast.Constraint, BYTES, regex="(a|b)*a(a|b){30}")
        assert dlmfast.Constraint(BYTES, regex="(a|b)*a(a|b){3}").source == {"regex": "(a|b)*a(a|b){3}"}
        assert not explosive.done()
        with pytest.raises(ValueError, match="too many states: .* limit of"):
            explosive.result()


def test_a_block_too_long_for_its_automaton_is_refused():
    constraint = dlmfast.Constraint(BYTES, regex="a{0,4000}")
    with pytest.raises(ValueError, match="4,002 states .* limit on block_length is 4192, not 5000"):
        constraint.bind(gen_length=5000, block_length=5000, vocab=5, mask_id=4, end_ids=[3])


def test_equal_sources_are_built_once(monkeypatch):
    tokenizer = family("llada-tiny")[1]
    first = dlmfast.Constraint(tokenizer, json_schema=Person)
    monkeypatch.delattr(builds, "_Build")
    assert dlmfast.Constraint(tokenizer, json_schema=json.dumps(SOURCES["json_schema"])) == first
    assert pickle.loads(pickle.dumps(first)) == first


def test_matches_says_what_the_tokens_can_spell():
    constraint = dlmfast.Constraint([b"a", b"abc", b"cd", b"ab", None], regex="[a-e]{2,5}")
    assert [constraint.matches(text) for text in ("abcd", "aabc", "a", "ae", "aaaaaa", "\ud800")] == [True] * 2 + [
        False
    ] * 4
    with pytest.raises(ValueError, match="text must be a string"):
        constraint.matches(b"aa")
    tokenizer = family("llada-tiny")[1]
    with pytest.warns(UserWarning, match="did you mean 'minLength'"):
        constraint = dlmfast.Constraint(tokenizer, json_schema={"maxLength": 300, "minlength": 2})
    assert [constraint.matches(f'"{"é" * length}"') for length in (0, 300, 301)] == [True, True, False]


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "policy": "threshold"}], ids=["greedy", "sampled"])
def test_a_model_that_would_write_on_stops_at_max_length(options):
    tokens = [b'"', b"a", b"aaaaaaa", b"[", b"]", b",", None, None]
    schema = {"items": {"type": "string", "maxLength": 50}, "minItems": 2}
    table = noise(41, 8) + torch.tensor([0, 2, 9, 0, 0, 0, 0, 0])
    constraint = dlmfast.Constraint(tokens, json_schema=schema)
    result = dlmfast.decode(Scripted(table), [0], 40, 8, mask_id=7, eos_id=6, constraint=constraint, seed=0, **options)
    value = json.loads(b"".join(tokens[token] or b"" for token in result.tokens[0].tolist()))
    jsonschema.validate(value, schema)
    assert max(map(len, value)) >= 49


def test_a_bound_out_of_reach_costs_nothing():
    def bound(**lengths):
        constraint = dlmfast.Constraint(family("llada-tiny")[1], json_schema={"type": "string", **lengths})
        return constraint.bind(gen_length=256, block_length=32, vocab=None, mask_id=495)

    assert bound(maxLength=1_000_000).cost(32) == bound().cost(32) < bound(maxLength=200).cost(32)


def test_the_cache_drops_the_least_recently_used():
    cache = LruCache(3)
    for key in "abcad":
        if cache.get(key) is None:
            cache.add(key, key, 1)
    assert [cache.get(key) for key in "bcad"] == [None, "c", "a", "d"]
    cache.add("d", "again", 1)
    cache.add("large", "large", 2)
    assert [cache.get(key) for key in ("c", "a", "d", "large")] == [None, None, "again", "large"]


def test_the_tokenizers_end_token_ends_the_answer_of_a_model_that_names_none():
    model, tokenizer = family("llada-tiny")
    constraint = dlmfast.Constraint(tokenizer, choices=["yes", "no"])
    result = dlmfast.decode(lambda ids: model(ids).logits, [1, 2], 8, 4, mask_id=495, constraint=constraint)
    assert result.finish_reasons == ("stop",) and result.order[0, 4:].tolist() == [-1] * 4
