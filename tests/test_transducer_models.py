"""`TransducedLM` on transformers and diffusion models equals itself on a plain function of the same model."""

import contextlib
import gzip
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from support import CHECKPOINTS, DATA
from transducer_support import EOS, TOKENS, TREEBANK

import dlmfast
from dlmfast.automata.vocabulary import token_bytes
from dlmfast.models.info import describe
from dlmfast.transducer import causal, next_token

SIZES = {"vocab_size": 9, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "eos_token_id": EOS}
MLP = {"intermediate_size": 16, "num_key_value_heads": 1}
CAUSAL = {
    "gpt2": {"bos_token_id": None, "n_positions": 24},
    "llama": {"bos_token_id": 7, **MLP},
    "mistral": {"bos_token_id": 7, "sliding_window": 3, **MLP},
    "bloom": {"bos_token_id": None},  # takes no position_ids
    "phi3": {
        **MLP,
        **{"bos_token_id": 7, "pad_token_id": 8, "max_position_embeddings": 64, "original_max_position_embeddings": 6},
        "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4},
    },
    "roberta": {"bos_token_id": 7, "pad_token_id": 8, "is_decoder": True, "intermediate_size": 16},  # counts from 9
    "mamba": {"bos_token_id": 7, "state_size": 2},  # has no KV cache
}
UNCACHED = {"mamba": "no plain KV cache", "roberta": "differs from a whole pass"}
QUERIES = [b"abcabcaab", b"ab", b"abcac", b"", b"abcabcaabca"]


def causal_lm(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES, **CAUSAL[name], initializer_range=0.3)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def one_at_a_time(logits_of):
    return torch.no_grad()(lambda contexts: torch.stack([logits_of(context).log_softmax(-1) for context in contexts]))


def assert_same(ours, plain, queries):
    for query in queries:
        np.testing.assert_allclose(ours.logp_next(query), plain.logp_next(query), atol=2e-4)


def plain_causal(model):
    start = model.config.bos_token_id or EOS
    function = one_at_a_time(lambda context: model(torch.tensor([[start, *context]])).logits[0, -1])
    return dlmfast.TransducedLM(function, TOKENS, beam=3, eos_id=EOS)


@pytest.mark.parametrize("name", CAUSAL)
def test_a_causal_lm(name):
    model = causal_lm(name)
    with pytest.warns(UserWarning, match=UNCACHED[name]) if name in UNCACHED else contextlib.nullcontext():
        ours = dlmfast.TransducedLM(model, TOKENS, beam=3)
    assert bool(ours._search.model.function.caches) == (name not in UNCACHED)
    assert_same(ours, plain_causal(model), QUERIES)


def test_a_cache_that_goes_stale_for_an_unknown_reason_is_given_up(monkeypatch):
    monkeypatch.setattr(causal, "_original_lengths", lambda settings: set())
    monkeypatch.setattr(causal, "_FIRST_CHECK", 7)
    model = causal_lm("phi3")
    with pytest.warns(UserWarning, match="differs from a whole pass at 7 tokens"):
        assert_same(dlmfast.TransducedLM(model, TOKENS, beam=3), plain_causal(model), QUERIES)


def test_rounding_is_no_reason_to_give_the_cache_up():
    byte_lm = dlmfast.TransducedLM(causal_lm("llama").bfloat16(), TOKENS, beam=2)
    assert byte_lm.logp(b"c" * 70) < 0 and byte_lm._search.model.function.caches


def test_each_byte_is_one_pass_of_one_token_a_row():
    model, shapes = causal_lm("gpt2"), []
    byte_lm = dlmfast.TransducedLM(model, TOKENS, beam=3)
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: shapes.append(inputs[0].shape))
    with torch.inference_mode():
        byte_lm.logp(b"abc")
    byte_lm.logp(b"abcabcaab")
    assert len(shapes) == 9 and {length for _, length in shapes} == {1} and max(rows for rows, _ in shapes) == 3


def test_contexts_that_the_caches_lost_are_computed_again(monkeypatch):
    monkeypatch.setattr(causal, "_SPARE_SLOTS", 2)
    monkeypatch.setattr(causal, "_TOKENS_PER_PASS", 16)
    monkeypatch.setattr(next_token, "_CACHE_BYTES", 0)
    model = causal_lm("llama")
    queries = [*QUERIES, b"cccbbbcccabab", b"abcabcaabcaab", b"cccbbbcccababa"]
    assert_same(dlmfast.TransducedLM(model, TOKENS, beam=3), plain_causal(model), queries)


def test_misused_transformers_models_are_named():
    model = causal_lm("gpt2")
    with pytest.raises(ValueError, match="needs 25 positions, but the model has only 24"):
        dlmfast.TransducedLM(model, TOKENS).logp(b"c" * 30)
    with pytest.raises(ValueError, match="outside the vocabulary of 9 tokens"):
        dlmfast.TransducedLM(model, [b"a"] * 10)
    with pytest.raises(ValueError, match="GPT2Model is not a causal LM"):
        dlmfast.TransducedLM(model.transformer, TOKENS)
    with pytest.warns(UserWarning, match="dropout is on"):
        dlmfast.TransducedLM(model.train(), TOKENS)


@pytest.mark.parametrize("block_length", [None, 3])
@pytest.mark.parametrize(
    "name", ["llada-tiny", "dream-tiny", "sdar-tiny", "llada2-tiny", "fast-dllm-v2-tiny", "a2d-qwen3-mdlm-tiny"]
)
def test_a_diffusion_model(name, block_length):
    folder = CHECKPOINTS / name if (CHECKPOINTS / name).exists() else DATA / "families" / name
    model, tokenizer = dlmfast.load(folder, device="cpu", dtype="float32")
    info = describe(model, torch.device("cpu"))
    block = block_length or info.decoding.block_length or 128
    blocks = {"block_length": block} if info.decoding.block_causal else {}

    def logits_of(context):
        logits = model(torch.tensor([context + [info.mask_id] * block]), **blocks).logits
        return logits[0, max(len(context) - info.shift, 0)]

    plain = dlmfast.TransducedLM(one_at_a_time(logits_of), token_bytes(tokenizer), beam=2, eos_id=info.end_ids)
    assert_same(dlmfast.TransducedLM(model, tokenizer, beam=2, block_length=block_length), plain, [b"", b"in the e"])


def test_blocks_that_begin_at_the_end_of_the_context_follow_decode():
    model, tokenizer = dlmfast.load(DATA / "families/a2d-qwen3-bd3lm-tiny", device="cpu", dtype="float32")
    tokens = [token if token and len(token) == 1 else None for token in token_bytes(tokenizer)]
    seen = []

    class Watching:
        needs = frozenset({"logits"})

        def select(self, scores, state):
            seen.append(scores.logits[0].double())
            return torch.ones(4, dtype=torch.bool)

    dlmfast.decode(model, [tokens.index(bytes([byte])) for byte in b"hello!"], 4, block_length=4, policy=Watching())
    logp = dlmfast.TransducedLM(model, tokens, block_length=4).logp_next(b"hello!")
    assert logp[97] - logp[98] == pytest.approx(
        float(seen[0][tokens.index(b"a")] - seen[0][tokens.index(b"b")]), abs=2e-4
    )


def test_a_masked_lm():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        **SIZES, intermediate_size=16, bos_token_id=7, mask_token_id=8, initializer_range=0.3
    )
    model = transformers.BertForMaskedLM(config).eval()
    function = one_at_a_time(lambda context: model(torch.tensor([[7, *context, 8, 8]])).logits[0, -2])
    plain = dlmfast.TransducedLM(function, TOKENS, beam=3, eos_id=EOS)
    assert_same(dlmfast.TransducedLM(model, TOKENS, beam=3, block_length=2), plain, QUERIES)


def test_the_manual(tmp_path, monkeypatch):
    """transformers looks for a folder of the model's name first, and finds a tiny stand-in."""
    monkeypatch.chdir(tmp_path)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(CHECKPOINTS / "llada-tiny")
    config = transformers.GPT2Config(**SIZES | {"vocab_size": len(tokenizer)}, bos_token_id=0)
    for each in (tokenizer, transformers.GPT2LMHeadModel(config)):
        each.save_pretrained("openai-community/gpt2")
    Path("ptb.txt").write_bytes(gzip.decompress(TREEBANK.read_bytes()))
    text, namespace = (Path(__file__).parent.parent / "docs/transducers.md").read_text("utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), namespace)
    assert namespace["lowered"].logp(b"the") > namespace["lm"].logp(b"the") > namespace["lowered"].logp(b"The")
    assert namespace["word"] == "." and namespace["bits"] > 0
