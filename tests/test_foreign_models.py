"""Models that people already hold: transformers masked LMs, official objects, and PEFT wrappers."""

import copy

import peft
import pytest
import torch
import transformers
from plain import OfficialDream, OfficialLlada
from support import CHECKPOINTS, random_prompts, tiny

import dlmfast
from dlmfast.compat import fast_dllm
from dlmfast.models.masked_lm import WELL_BEHAVED, can_narrow

PROMPTS = random_prompts(5, 11, 5)
OFFICIAL = [
    pytest.param("llada-tiny", lambda: OfficialLlada(honours_mask=False), id="older-llada"),
    pytest.param("llada-tiny", lambda: OfficialLlada(honours_mask=True), id="llada"),
    pytest.param("dream-tiny", OfficialDream, id="dream"),
]


def masked_lm(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=505, max_position_embeddings=40, initializer_range=0.5, pad_token_id=1, **sizes
    )
    torch.manual_seed(0)
    return transformers.AutoModelForMaskedLM.from_config(config).eval()


def tokens(model, **options):
    return dlmfast.decode(model, PROMPTS, 12, 6, stop_at_eos=False, **options).tokens.tolist()


@pytest.mark.parametrize("model_type", [*sorted(WELL_BEHAVED), "fnet"])
def test_a_masked_lm_gives_what_its_whole_forward_gives_each_row_alone(model_type):
    model, shapes = masked_lm(model_type), []
    expected = tokens(lambda ids: model(ids).logits, mask_id=504, policy="topk:k=4")
    model.get_output_embeddings().register_forward_hook(lambda _, x, y: shapes.append(y.shape[:-1].numel()))
    assert tokens(model, mask_id=504, policy="topk:k=4") == expected
    assert can_narrow(model) == (model_type != "fnet")
    if can_narrow(model):
        assert shapes == [18, 6, 18, 6]
        assert model(torch.tensor([[5, 6]])).logits.shape == (1, 2, 505)  # the model itself is not narrowed


@pytest.mark.parametrize(("model_type", "positions"), [("bert", 40), ("roberta", 38), ("distilbert", 40)])
def test_learned_positions_are_a_limit(model_type, positions):
    model = masked_lm(model_type)
    assert dlmfast.decode(model, [5] * (positions - 2), 2, mask_id=504).tokens.shape == (1, 2)
    with pytest.raises(ValueError, match=f"{positions + 1} tokens long, but the model has only {positions} positions"):
        dlmfast.decode(model, [5] * (positions - 2), 3, mask_id=504)


def test_a_masked_lm_has_no_cache_and_dropout_is_pointed_out():
    with pytest.raises(ValueError, match="cannot have a cache.*'bert'"):
        tokens(masked_lm("bert"), mask_id=504, cache="prefix")
    with pytest.warns(UserWarning, match="model.eval"):
        tokens(masked_lm("bert").train(), mask_id=504)


def test_loading_a_masked_lm(tmp_path):
    model = masked_lm("bert")
    model.save_pretrained(tmp_path)
    with pytest.raises(OSError, match="tokenizer"):
        dlmfast.load(tmp_path)
    dlmfast.load(CHECKPOINTS / "dream-tiny")[1].save_pretrained(tmp_path)
    loaded, tokenizer = dlmfast.load(tmp_path, "cpu")
    assert tokens(loaded) == tokens(model, mask_id=tokenizer.mask_token_id)

    for keyword, value in (("quantize", "int8"), ("adapter", tmp_path)):
        with pytest.raises(ValueError, match=f"{keyword} is not implemented for a masked LM.* bert"):
            dlmfast.load(tmp_path, **{keyword: value})

    model.bert.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="lacks the weight cls"):
        dlmfast.load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(OSError, match="truncated"):
        dlmfast.load(tmp_path)


@pytest.mark.parametrize(("name", "make"), OFFICIAL)
@pytest.mark.parametrize("cache", [None, "prefix", "dual"])
def test_an_official_object_works_as_it_is(name, make, cache):
    model = make()
    assert tokens(model, cache=cache) == tokens(tiny(name), cache=cache)
    if cache is None:
        assert ((3, 23) in model.batches) == getattr(model, "honours_mask", True)


@pytest.mark.parametrize(("name", "make"), OFFICIAL)
def test_a_peft_wrapper_works_with_its_adapter(name, make):
    torch.manual_seed(0)
    wrapped = peft.get_peft_model(
        make(), peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    )
    with pytest.raises(ValueError, match="merge_and_unload"):
        dlmfast.convert(wrapped)
    adapted = [tokens(wrapped, cache=cache) for cache in (None, "dual")]
    merged = dlmfast.convert(wrapped.merge_and_unload())
    assert adapted == [tokens(merged, cache=cache) for cache in (None, "dual")]
    assert adapted[0] != tokens(tiny(name))


def test_dreams_shift_and_caches_survive_torchs_wrappers():
    model = tiny("dream-tiny")
    assert tokens(torch.nn.DataParallel(model), cache="dual") == tokens(model, cache="dual")
    assert tokens(torch.nn.DataParallel(OfficialDream())) == tokens(tiny("dream-tiny"))


@pytest.mark.parametrize(("name", "make"), OFFICIAL[1:])
def test_convert_consumes_the_original_and_says_so(name, make):
    original = make()
    model = dlmfast.convert(original, eot_id=498)
    assert type(model) is type(tiny(name)) and model.config.eot_token_id == 498 and dlmfast.convert(model) is model
    assert tokens(model) == tokens(tiny(name))
    assert sum(p.ndim == 2 for p in original.parameters()) == 1  # the embedding, which is shared
    with pytest.raises(RuntimeError, match="convert took this model's weights"):
        original(torch.tensor([[1]]))


@pytest.mark.parametrize(("emulated", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_a_16_bit_masked_lm_is_widened_on_a_cpu_that_would_emulate_it(monkeypatch, tmp_path, emulated, dtype):
    masked_lm("bert").bfloat16().save_pretrained(tmp_path)
    dlmfast.load(CHECKPOINTS / "dream-tiny")[1].save_pretrained(tmp_path / "words")
    monkeypatch.setattr("dlmfast.loading.masked_lm.is_emulated", lambda _: emulated)
    assert dlmfast.load(tmp_path, "cpu", tokenizer=tmp_path / "words")[0].dtype == dtype


def test_a_masked_lm_under_a_torch_that_transformers_rejects(monkeypatch, tmp_path):
    masked_lm("bert").config.save_pretrained(tmp_path)
    monkeypatch.setattr("transformers.is_torch_available", lambda: False)
    with pytest.raises(ValueError, match="upgrade torch to 2.6"):
        dlmfast.load(tmp_path)


def test_a_refused_conversion_changes_nothing():
    model = OfficialLlada(honours_mask=True)
    with pytest.raises(ValueError, match="eot_id 126348 is outside"):
        dlmfast.convert(model, eot_id=126348)
    model.config.alibi = True
    with pytest.raises(ValueError, match="cannot be converted.*alibi"):
        dlmfast.convert(model)
    assert tokens(model) == tokens(tiny("llada-tiny"))


def test_the_cached_functions_leave_an_official_object_as_it_was():
    model, prompt = OfficialLlada(honours_mask=False), torch.tensor(PROMPTS[:1])
    before = copy.deepcopy(model.state_dict())
    for function in (fast_dllm.generate_with_prefix_cache, fast_dllm.generate_with_dual_cache):
        assert torch.equal(function(model, prompt, 8, 16, 8)[0], function(tiny("llada-tiny"), prompt, 8, 16, 8)[0])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not model.training and all(p.requires_grad for p in model.parameters())


@pytest.mark.parametrize("wrap", [False, True])
def test_a_resized_llada_object_whose_embedding_size_is_stale(wrap):
    model = OfficialLlada(honours_mask=True)
    for module in (model.model.transformer.wte, model.model.transformer.ff_out):
        module.weight = torch.nn.Parameter(torch.cat([module.weight, -module.weight[:7]]))
    model.config.vocab_size = 510  # all that resize_token_embeddings changes in the config
    held = (
        peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"])).eval() if wrap else model
    )

    def answer(model, last=509, **options):
        return dlmfast.decode(model, [[1, last]], 6, 6, "topk:k=6", stop_at_eos=False, **options).tokens.tolist()

    expected = answer(lambda ids: model(ids).logits, mask_id=model.config.mask_token_id)
    assert answer(held) == answer(held, cache="dual") == expected
    with pytest.raises(ValueError, match="outside the vocabulary of 510"):
        answer(held, 510)
    assert model.config.embedding_size == 503 and answer(dlmfast.convert(model)) == expected
