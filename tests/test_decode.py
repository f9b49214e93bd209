import math

import numpy as np
import pytest
import torch
from support import BACKENDS, FAMILIES, Scripted, device_of, noise, peaked, random_prompts, tiny

import dlmfast
from dlmfast.sampling.policies import STEPWISE

MASK, END = 7, 6


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("policy", STEPWISE)
def test_ends_when_the_mask_wins_and_nothing_is_confident(backend, policy):
    table = noise(7, 8) * 0.1
    table[:, MASK] = 150
    model = Scripted(table.to(device_of(backend)))
    result = dlmfast.decode(model, [1, 2], 5, 3, policy, mask_id=MASK, backend=backend)
    assert result.tokens.tolist() == [table[2:, :MASK].argmax(-1).tolist()]
    assert len(model.calls) <= 5


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("policy", ["topk", "dico:seeds=1"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_bad_logits_name_the_row_and_the_step(backend, policy, value):
    def model(ids):
        logits = peaked([1] * 5, [9] * 5).repeat(2, 1, 1).to(ids.device)
        logits[:, 0] = math.nan  # the prompt's are not read
        if ids[1, 1] != MASK:
            logits[1, 4, slice(None) if value < 0 else 2] = value
        return logits

    prompt = torch.ones(2, 1, dtype=torch.int64, device=device_of(backend))
    with pytest.raises(ValueError, match=r"row 1 at step 1 \(answer position 3\)"):
        dlmfast.decode(model, prompt, 4, 4, policy, mask_id=MASK, backend=backend)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("cache", [None, "prefix", "dual"])
@pytest.mark.parametrize(("gen_length", "block_length"), [(1, 128), (5, 128), (10, 4), (3, 1)])
@pytest.mark.parametrize(
    "prompt", [[], [[], [3]], torch.zeros(1, 0, dtype=torch.int64)], ids=["list", "lists", "tensor"]
)
def test_any_lengths(name, cache, gen_length, block_length, prompt):
    model = tiny(name)
    result = dlmfast.decode(model, prompt, gen_length, block_length, cache=cache, stop_at_eos=False)
    assert result.tokens.shape == (max(len(prompt), 1), gen_length)
    assert (result.tokens != model.config.mask_token_id).all() and (result.order >= 0).all()


@pytest.mark.parametrize(
    "form", [torch.tensor, lambda p: torch.tensor([p], dtype=torch.int32), np.array, tuple, lambda p: [torch.tensor(p)]]
)
def test_forms_of_a_prompt(form):
    model = tiny("llada-tiny")
    result = dlmfast.decode(model, form([5, 6, 7]), 8)
    assert result.tokens.dtype == torch.int64
    assert torch.equal(result.tokens, dlmfast.decode(model, [[5, 6, 7]], 8).tokens)


def test_a_mask_in_the_prompt_is_never_written():
    model, prompt, mask = (
        Scripted(peaked([1] * 6, [30, 30, 30, 1, 2, 3])),
        torch.tensor([[2, MASK, 3]]),
        torch.ones(1, 3),
    )
    result = dlmfast.decode(model, prompt, 3, policy="topk", mask_id=MASK, attention_mask=mask)
    assert result.order.tolist() == [[2, 1, 0]]
    assert prompt.tolist() == [[2, MASK, 3]] and mask.tolist() == [[1, 1, 1]]
    assert all(ids[0, :3].tolist() == [2, MASK, 3] for ids in model.calls)


def test_a_model_that_writes_to_its_input_does_no_harm():
    def vandal(ids):
        ids.zero_()
        return peaked([1, 2, 3], [1, 2, 3])[None]

    assert dlmfast.decode(vandal, [4], 2, policy="topk", mask_id=MASK).tokens.tolist() == [[2, 3]]


def test_result_figures():
    table = peaked([0, 1, 2, 3, 4], [0, 9, 9, 1, 2])
    result = dlmfast.decode(Scripted(table), [[0], [0]], 4, policy="threshold", mask_id=MASK)
    assert result.order.tolist() == [[0, 0, 2, 1]] * 2
    assert result.steps.tolist() == result.forwards.tolist() == [3, 3]
    torch.testing.assert_close(result.confidence[1], table[1:].softmax(-1).amax(-1))
    assert (result.srr, result.tps, result.backend) == (8 / 6, 8 / result.seconds, "cpu")


@pytest.mark.parametrize("eos_id", [END, [5, END], torch.tensor([END])])
def test_stops_once_no_mask_precedes_an_end_token(eos_id):
    model = Scripted(peaked([1, 2, END, 3, 4, 1, 1], [7, 5, 9, 1, 6, 9, 9]))
    result = dlmfast.decode(model, [], 7, 5, "topk", mask_id=MASK, eos_id=eos_id)
    assert result.tokens.tolist() == [[1, 2, END, END, 4, END, END]]
    assert result.order.tolist() == [[1, 3, 0, -1, 2, -1, -1]]
    assert result.confidence[0, 3] == 0 and result.srr == 1 and len(model.calls) == 4
    whole = dlmfast.decode(model, [], 7, 5, "topk", mask_id=MASK, eos_id=eos_id, stop_at_eos=False)
    assert whole.tokens.tolist() == [[1, 2, END, 3, 4, 1, 1]]


@pytest.mark.parametrize(("name", "ends"), [("llada-tiny", [494, 498]), ("dream-tiny", [500, 502])])
def test_the_checkpoints_end_tokens_stop_it_and_change_no_answer(name, ends):
    prompts = random_prompts(*[9] * 24)
    early, whole = (dlmfast.decode(tiny(name), prompts, 32, 8, "factor", stop_at_eos=stop) for stop in (True, False))
    is_end = torch.isin(whole.tokens, torch.tensor(ends))
    answer = is_end.cumsum(1) - is_end.long() == 0
    assert torch.equal(early.tokens[answer], whole.tokens[answer])
    assert set(early.tokens[early.order < 0].tolist()) == set(ends)
    assert early.forwards.sum() < whole.forwards.sum()


def test_on_step_streams_each_commit():
    steps = []
    model = Scripted(peaked([0, 1, 2, 3], [0, 2, 3, 1]))
    result = dlmfast.decode(model, [0], 3, policy="topk", mask_id=MASK, on_step=steps.append)
    assert [step.tokens.tolist() for step in steps] == [[[MASK, 2, MASK]], [[1, 2, MASK]], [[1, 2, 3]]]
    assert [step.committed.nonzero().tolist() for step in steps] == [[[0, 1]], [[0, 0]], [[0, 2]]]
    assert [(step.rows, step.done) for step in steps] == [([0], [False]), ([0], [False]), ([0], [True])]
    assert all(torch.equal(step.confidence, result.confidence) for step in steps)  # these logits never change


def test_on_step_tells_dicos_phases_and_zones_in_the_callers_layout():
    steps, model = [], Scripted(peaked([1] * 9, [9, 9, 3, 3, 3, 3, 3, 0, 0]))
    tokens, mask = [[0, 1, 1] + [MASK] * 7], [[0] + [1] * 9]
    dlmfast.infill(model, tokens, attention_mask=mask, policy="dico:seeds=1", mask_id=MASK, on_step=steps.append)
    # Guided, the confidences are 0.74, 0.45 and 0.27 from position 3 on, so the first seed's zone ends at 4.
    assert (steps[0].phases, steps[0].zones) == (["divide"], [[(3, 4)]])
    assert steps[0].committed.nonzero().tolist() == [[0, 3]]
    assert (steps[-1].phases, steps[-1].zones) == (["finalize"], [[]])


def test_infill_keeps_shape_and_known_tokens_and_never_stops_early():
    model = Scripted(peaked([0, END, 0, 2, 3, 0], [9, 5, 9, 1, 7, 9]))
    tokens = torch.tensor([5, MASK, 5, MASK, MASK, 5])
    result = dlmfast.infill(model, tokens, policy="topk", mask_id=MASK, eos_id=END)
    assert result.tokens.tolist() == [5, END, 5, 2, 3, 5] and result.order.tolist() == [-1, 1, -1, 2, 0, -1]
    assert result.srr == 1 and tokens.tolist() == [5, MASK, 5, MASK, MASK, 5]
    blocks = dlmfast.infill(model, tokens[None], policy="topk", mask_id=MASK, block_length=1)
    assert blocks.order.tolist() == [[-1, 0, -1, 1, 2, -1]] and blocks.forwards.tolist() == [3]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("cache", [None, "dual", "prefix"])
def test_infill_rows_are_independent(name, cache):
    model = tiny(name)
    m = model.config.mask_token_id
    rows = [[m, 4, m, m, 9, 8, m, 3], [1, 2, 3], [7, m, m, m, m, 5]]
    together = dlmfast.infill(model, rows, cache=cache, block_length=3)
    for row, tokens in zip(rows, together.tokens, strict=True):
        alone = dlmfast.infill(model, row, cache=cache, block_length=3).tokens.tolist()
        assert tokens.tolist() == alone + [model.config.pad_token_id] * (8 - len(row))
    assert together.forwards[1] == 0 and m not in together.tokens


def test_infill_of_a_suffix_is_decode():
    model = tiny("dream-tiny")
    filled = dlmfast.infill(model, [[0, 0, 4, 5] + [504] * 9], attention_mask=[[0, 0] + [1] * 11])
    assert filled.tokens.tolist() == [
        [0, 0, 4, 5, *dlmfast.decode(model, [4, 5], 9, stop_at_eos=False).tokens[0].tolist()]
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gen_length": 0}, "gen_length"),
        ({"gen_length": 2.0}, "gen_length"),
        ({"block_length": -1}, "block_length"),
        ({"policy": "best"}, "unknown policy"),
        ({"cache": "kv"}, "unknown cache 'kv'"),
        ({"backend": "cuda"}, "unknown backend"),
        ({"prompt": [1, 503]}, "id 503, outside the vocabulary of 503"),
        ({"prompt": [[1], [-1]]}, "row 1 of the prompt holds the id -1"),
        ({"prompt": [1.0]}, "integer token ids"),
        ({"prompt": "Hello"}, "tokenize it first"),
        ({"prompt": ["Hello"]}, "tokenize it first"),
        ({"prompt": {"input_ids": [1]}}, "input_ids"),
        ({"prompt": torch.ones(1, 1, 1).long()}, "shape"),
        ({"prompt": torch.ones(0, 3).long()}, "empty batch"),
        ({"attention_mask": [1, 1]}, "attention_mask must have the shape"),
        ({"attention_mask": [1, 0, 1]}, "padding between"),
        ({"attention_mask": [1, 2, 1]}, "other than 0 and 1"),
        ({"mask_id": 503}, "mask_id 503 is outside"),
        ({"eos_id": [1, 600]}, "eos_id 600 is outside"),
        ({"eos_id": 495}, "is the mask token"),
        ({"banned_ids": [503]}, "banned_ids 503 is outside"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_p": -0.1}, "top_p"),
        ({"top_k": 0}, "top_k"),
        ({"cfg_scale": -1}, "cfg_scale"),
        ({"seed": [1, 2]}, "one for each of the 1 rows"),
        ({"batch_size": 0}, "batch_size"),
        ({"on_step": 3}, "on_step"),
    ],
)
def test_bad_arguments_cost_no_forward_pass(monkeypatch, options, cause):
    model = tiny("llada-tiny")
    monkeypatch.setattr(type(model), "logits", lambda *_: pytest.fail("the model ran"))
    with pytest.raises(ValueError, match=cause):
        dlmfast.decode(model, **{"prompt": [1, 2, 3], **options})


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (Scripted(noise(4, 8)), {"mask_id": None}, "pass mask_id"),
        (Scripted(noise(4, 8)), {"mask_id": 8}, "mask_id .*8 is outside the vocabulary of 8"),
        (Scripted(noise(4, 8)), {"prompt": [9]}, "id 9 is outside the vocabulary of 8"),
        (torch.nn.Embedding(8, 8), {"prompt": [9]}, "ids up to 9; is an id outside its vocabulary"),
        (Scripted(noise(4, 8)), {"cache": "dual"}, "cannot have a cache"),
        (Scripted(noise(4, 8)), {"graphs": True}, "graphs=True needs"),
        (Scripted(noise(2, 8)), {}, r"logits of shape \[1, 4, V\]"),
        (lambda ids: None, {}, "returned a NoneType"),
        ("GSAI-ML/LLaDA-8B-Instruct", {}, "dlmfast.load"),
    ],
)
def test_bad_models(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        dlmfast.decode(model, **{"prompt": [1], "gen_length": 3, "mask_id": MASK, **options})


def test_past_the_nominal_length_only_warns(monkeypatch):
    model = tiny("llada-tiny")
    monkeypatch.setattr(model.config, "max_sequence_length", 4)
    with pytest.warns(UserWarning, match="5 tokens long, past the model's nominal length of 4"):
        assert dlmfast.decode(model, [1, 2], 3).tokens.shape == (1, 3)
