"""`speculate`: whatever it drafts, its answer is that of left-to-right decoding."""

import random

import pytest
import torch
from engine_support import NEMOTRON, assert_same, finish, load, model_of, random_options
from support import noise, random_prompts

import dlmfast


def test_the_answer_is_greedy_left_to_right_decoding():
    model, (prompt,) = model_of(NEMOTRON), random_prompts(5)
    tokens, logprobs = list(prompt), []
    for _ in range(14):
        # An open block of one token is causal too.
        best = model(torch.tensor([tokens]), block_length=1).logits[0, -1].log_softmax(0).max(0)
        tokens.append(int(best.indices))
        logprobs.append(float(best.values))
    for block_length in (1, 2, 5, 32):
        result = dlmfast.decode(model, prompt, 14, block_length, "speculate", stop_at_eos=False)
        assert result.tokens[0].tolist() == tokens[5:]
        assert result.logprobs[0].tolist() == pytest.approx(logprobs, abs=1e-3)


def test_random_requests_in_a_mixed_batch_do_not_depend_on_their_drafts():
    (model, tokenizer), rng = load(NEMOTRON), random.Random(0)
    engine, expected = dlmfast.Engine(model, batch_size=6, lookahead=2, max_batch_tokens=40), {}
    letters = dlmfast.Constraint(tokenizer, regex="[a-f]{2,9}")
    for index, prompt in enumerate(random_prompts(*range(1, 31))):
        options = random_options(rng) | (
            {"constraint": letters, "banned_ids": (), "eos_id": None} if index % 5 == 0 else {}
        )
        options |= {"policy": "speculate", "gen_length": options["gen_length"] + 2} if index % 3 else {"gen_length": 9}
        alone = options | {"block_length": 1} if index % 3 else options
        expected[engine.add(prompt, **options)] = dlmfast.decode(model, prompt, cache="none", **alone)
    results = finish(engine)
    for request, result in expected.items():
        assert_same(results[request], result, ["tokens"])
        assert request.finish_reason == result.finish_reasons[0]
    assert engine.kv_pool.in_use == 0


def test_drafts_are_never_shown():
    model = model_of(NEMOTRON)
    engine, whole = dlmfast.Engine(model), dlmfast.decode(model, [1, 2], 12, 4, "speculate").tokens[0].tolist()
    request = engine.add([1, 2], gen_length=12, block_length=4, policy="speculate")
    while engine.busy:
        engine.step()
        settled = request.settled()
        assert settled == whole[: len(settled)]
        assert request.last_step().tokens[0].tolist() == settled + [505] * (12 - len(settled))


def test_a_diffusion_blocks_first_token_is_drawn():
    first = dlmfast.decode(model_of(NEMOTRON), [[1, 2]] * 8, 1, temperature=5.0, seed=0).tokens
    assert len(first.unique()) > 1


def test_where_it_cannot_work_it_is_refused_by_name():
    with pytest.raises(ValueError, match="speculate needs a model"):
        dlmfast.decode(model_of("sdar-tiny"), [1], 4, policy="speculate")
    with pytest.raises(ValueError, match="speculate continues a prompt"):
        dlmfast.infill(model_of(NEMOTRON), [1, 505, 2], policy="speculate")
    with pytest.raises(ValueError, match="speculate continues a prompt"):
        dlmfast.decode(model_of(NEMOTRON), [[]], 4, policy="speculate")
    for policy in ("speculate", "edit"):
        with pytest.raises(ValueError, match=f"{policy} .* unmask cannot run it"):
            dlmfast.unmask(noise(2, 5), torch.zeros(2, dtype=torch.int64), 0, policy)
