"""A rollout's fields give its log-probabilities back, as docs/rollouts.md says, for every family."""

import pytest
import torch
from engine_support import NEMOTRON, load
from support import DATA

import dlmfast

NAMES = sorted(path.parent.name for path in DATA.glob("*/*-tiny/config.json"))
BLOCK, LENGTH, PROMPT = 4, 11, [5, 6, 7, 8, 9, 10, 11, 12]


def logits_at(model, row, position, speculated):
    decoding = model.arch.decoding
    if not decoding.block_causal:
        return model(row[None]).logits[0, position - decoding.shift]
    start = position - (position - decoding.grid_origin(len(PROMPT))) % BLOCK
    if not decoding.token_causal:
        return model(row[None, : start + BLOCK], block_length=BLOCK).logits[0, position - decoding.shift]
    if speculated or position == start:
        return model(row[None, :position], block_length=1).logits[0, -1]
    return model(row[None, : start + BLOCK], block_length=len(row[start : start + BLOCK])).logits[0, position]


@pytest.mark.parametrize(("name", "policy"), [*((name, "topk:k=2") for name in NAMES), (NEMOTRON, "speculate")])
def test_a_replay_gives_every_log_probability(name, policy):
    model, tokenizer = load(name)
    # A fifth of the tokens end an answer, so that some answers end, with tokens committed behind the end.
    options = {"gen_length": LENGTH, "block_length": BLOCK, "policy": policy, "eos_id": range(0, 490, 5), "seed": 0}
    outputs = dlmfast.LLM(model, tokenizer, lookahead=1).generate([PROMPT], n=8, temperature=1.5, top_p=0.95, **options)
    for output in outputs:
        tokens, order = torch.tensor(output.all_token_ids), torch.tensor(output.all_order)
        assert len(tokens) == LENGTH + (model.arch.decoding.block_grid == "absolute")
        assert output.all_token_ids[: len(output.token_ids)] == output.token_ids
        replayed = [0.0] * len(tokens)
        for at in (order >= 0).nonzero()[:, 0].tolist():
            hidden = (order < 0) | (order >= order[at])
            seen = tokens if policy == "speculate" else tokens.masked_fill(hidden, model.config.mask_token_id)
            logits = logits_at(model, torch.cat([torch.tensor(PROMPT), seen]), len(PROMPT) + at, policy == "speculate")
            replayed[at] = float(logits.log_softmax(0)[tokens[at]])
        assert output.all_logprobs == pytest.approx(replayed, abs=1e-3)
    assert any(each.finish_reason == "stop" and each.all_order[len(each.token_ids)] >= 0 for each in outputs)
