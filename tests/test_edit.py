"""`edit`: LLaDA2.1's rule, on any family."""

import pytest
import torch
from engine_support import assert_same, finish, model_of
from support import peaked, random_prompts

import dlmfast

MASK, END = 7, 6


class ChangesItsMind:
    """Its logits are the next of these tables at each call, and then stay the last."""

    def __init__(self, *tables):
        self.tables = [peaked(*table) for table in tables]

    def __call__(self, ids):
        return (self.tables.pop(0) if len(self.tables) > 1 else self.tables[0]).expand(len(ids), -1, -1)


def test_an_edit_sets_order_and_logprob_and_nothing_settles_before_its_block():
    model = ChangesItsMind(([0, END, 2], [9, 9, 1]), ([5, 3, 2], [9, 4, 9]))
    engine = dlmfast.Engine(model)
    request, settled = engine.add([0], gen_length=2, policy="edit", mask_id=MASK, eos_id=END), []
    while engine.busy:
        engine.step()
        settled.append(request.settled())
    result = request.result()
    # The end token was no stop, the prompt was not edited, and a post step that changed nothing ended the block.
    assert settled == [[], [], [3, 2]] and result.order.tolist() == [[1, 1]] and request.finish_reason == "length"
    assert result.logprobs[0, 0] == pytest.approx(float(peaked([3], [4]).log_softmax(1)[0, 3]), abs=1e-6)


@pytest.mark.parametrize("limit", [0, 1, 3])
def test_a_model_that_never_agrees_stops_at_max_post_steps(limit):
    model = ChangesItsMind(*[([0, 1 + step % 2], [9, 9]) for step in range(9)])
    result = dlmfast.decode(model, [0], 1, policy=f"edit:max_post_steps={limit}", mask_id=MASK)
    assert (result.forwards.item(), result.tokens.item()) == (1 + limit, 1 + limit % 2)


@pytest.mark.parametrize(("name", "cache"), [("dream-tiny", "dual"), ("fast-dllm-v2-tiny", None), ("llada-tiny", None)])
def test_without_edits_it_is_threshold_and_with_them_it_differs(name, cache):
    def decode(policy):
        return dlmfast.decode(model_of(name), random_prompts(3, 8), 12, 4, policy, cache, stop_at_eos=False)

    assert_same(decode("edit:edit_threshold=1,max_post_steps=0"), decode("threshold:threshold=0.7"))
    assert not torch.equal(decode("edit:edit_threshold=0").tokens, decode("threshold:threshold=0.7").tokens)


def test_a_shared_prefix_holds_a_blocks_final_tokens():
    model, (prompt,) = model_of("llada2.1-tiny"), random_prompts(8)
    options = {"gen_length": 12, "block_length": 4, "policy": "edit:edit_threshold=0,max_post_steps=1"}
    engine = dlmfast.Engine(model)
    first = engine.add(prompt, **options, stop_at_eos=False)
    longer = [*prompt, *finish(engine)[first].tokens[0].tolist()]
    second = engine.add(longer, **options)
    result, alone = finish(engine)[second], dlmfast.decode(model, longer, **options)
    assert_same(result, alone)
    torch.testing.assert_close(result.logprobs, alone.logprobs, atol=1e-4, rtol=0)
    assert second.cached_tokens == 16
