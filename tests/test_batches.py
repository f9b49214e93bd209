import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FAMILIES, Scripted, noise, random_prompts, tiny

import dlmfast
from dlmfast.sampling.policies import STEPWISE


@settings(max_examples=50)
@given(
    name=st.sampled_from(FAMILIES),
    lengths=st.lists(st.integers(1, 20), min_size=2, max_size=5),
    batch_size=st.sampled_from([None, 1, 2, 3]),
    graphs=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "cache": st.sampled_from([None, "prefix", "dual"]),
            "policy": st.sampled_from(list(STEPWISE)),
            "block_length": st.integers(3, 9),
            "cfg_scale": st.sampled_from([0, 0, 0.5]),
            "temperature": st.sampled_from([0, 0, 0.7]),
            "top_k": st.sampled_from([None, 5]),
        }
    ),
)
def test_each_row_gives_what_it_gives_alone(name, lengths, batch_size, graphs, options):
    model, prompts = tiny(name), random_prompts(*lengths)
    together = dlmfast.decode(model, prompts, 14, seed=5, batch_size=batch_size, graphs=graphs, **options)
    for i, prompt in enumerate(prompts):
        alone = dlmfast.decode(model, prompt, 14, seed=5 + i, **options)
        for field in ("tokens", "order", "steps", "forwards"):
            assert torch.equal(getattr(together, field)[i], getattr(alone, field)[0]), field


def test_padding_on_either_side_is_ignored():
    model = tiny("dream-tiny")
    padded = dlmfast.decode(model, [[0, 0, 7, 8], [7, 8, -100, -100]], 8, attention_mask=[[0, 0, 1, 1], [1, 1, 0, 0]])
    assert padded.tokens.tolist() == dlmfast.decode(model, [7, 8], 8).tokens.tolist() * 2


@pytest.mark.parametrize("cache", [None, "dual"])
def test_finished_rows_cost_nothing(cache):
    model, rows = copy.deepcopy(tiny("llada-tiny")), []
    logits = model.logits
    model.logits = lambda batch, backend: rows.append(batch.spans.shape[1]) or logits(batch, backend)
    result = dlmfast.decode(model, random_prompts(*[6] * 8), 16, 8, "threshold:threshold=0.5", cache)
    assert len(set(result.forwards.tolist())) > 1
    assert sum(rows) == result.forwards.sum()


def test_prompts_are_grouped_by_length_and_the_batch_stays_full():
    steps, prompts = [], random_prompts(3, 30, 4, 31, 5, 32, 6)
    dlmfast.decode(tiny("llada-tiny"), prompts, 12, policy="factor", batch_size=3, on_step=steps.append)
    assert steps[0].rows == [5, 3, 1]
    finished = 0
    for step in steps:
        assert len(step.rows) == min(3, 7 - finished)
        finished += sum(step.done)
    assert finished == 7


def test_a_callable_never_sees_padding():
    model = Scripted(noise(9, 8))
    together = dlmfast.decode(model, [[1], [1, 2, 3], [4]], 4, mask_id=7)
    assert {tuple(ids.shape) for ids in model.calls} == {(2, 5), (1, 7)}
    assert together.tokens.tolist() == [model.table[start : start + 4, :7].argmax(-1).tolist() for start in (1, 3, 1)]


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_the_model_is_as_new_after_an_interruption(graphs, error):
    model, prompts = copy.deepcopy(tiny("dream-tiny")), random_prompts(5, 9)
    options = {"gen_length": 12, "block_length": 6, "cache": "dual", "graphs": graphs}
    expected, calls = dlmfast.decode(model, prompts, **options).tokens, []

    def sabotage(module, inputs, output):
        calls.append(1)
        if error is ValueError:
            return output * torch.nan  # and so poisons the cache
        if len(calls) == 3:
            raise KeyboardInterrupt

    hook = model.layers[1].qkv.register_forward_hook(sabotage)
    with pytest.raises(error):
        dlmfast.decode(model, random_prompts(12, 12), **options)
    hook.remove()
    assert torch.equal(dlmfast.decode(model, prompts, **options).tokens, expected)


@pytest.mark.parametrize("graphs", [False, True])
def test_threads_share_a_model(graphs):
    def run(prompt):
        return dlmfast.decode(tiny("llada-tiny"), prompt, 16, 8, cache="dual", graphs=graphs).tokens.tolist()

    prompts = random_prompts(*range(3, 15))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, prompts)) == list(map(run, prompts))


def test_on_step_may_decode_on_the_same_model():
    def run(prompt, on_step=None):
        return dlmfast.decode(tiny("llada-tiny"), prompt, 8, cache="dual", graphs=True, on_step=on_step).tokens.tolist()

    assert run([1, 2, 3], lambda step: run([9, 8, 7])) == run([1, 2, 3])


def test_out_of_memory_names_the_sizes_and_the_remedy():
    def exhausted(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    model = copy.deepcopy(tiny("llada-tiny"))
    model.head.register_forward_hook(exhausted)
    message = "3 rows of up to 1024 tokens, in blocks of 32, with a KV cache of 3 MB: lower batch_size.*2.00 GiB"
    with pytest.raises(torch.cuda.OutOfMemoryError, match=message) as caught:
        dlmfast.decode(model, random_prompts(24, 3, 3), 1000, 32, cache="dual")
    assert caught.value.__context__ is None  # or its frames would hold the memory
    with pytest.raises(torch.cuda.OutOfMemoryError, match="blocks of 8: shorten the prompt, or lower gen_length"):
        dlmfast.decode(model, random_prompts(900), 8)
