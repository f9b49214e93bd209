"""`update_weights` with what PEFT holds. PEFT's own forward pass, or its merged weights, are the reference."""

import copy
import json
import os
import shutil

import peft
import pytest
import torch
from peft_support import ADAPTERS, adapt, dream_as_qwen2, full_attention, train_step
from plain import OfficialDream
from safetensors.torch import load_file, save_file
from support import CHECKPOINTS, DATA

import dlmfast
from dlmfast.models.formats import float as linear

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error:the adapter")

IDS = torch.tensor([[1, 2, 3, 7, 400, 504]])
DREAM, MIXTURE = CHECKPOINTS / "dream-tiny", DATA / "families" / "llada2-tiny"
QUERY = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture
def model():
    return dlmfast.load(DREAM, "cpu")[0]


@pytest.fixture
def trainer():
    return adapt(dream_as_qwen2(DREAM), r=4, lora_alpha=12)


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    folder = shutil.copytree(DREAM, tmp_path_factory.mktemp("tied") / "base")
    config = json.loads((DREAM / "config.json").read_text()) | {"tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(DREAM / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    return folder


def assert_follows(model, trainer):
    torch.testing.assert_close(model(IDS).logits, full_attention(trainer, IDS), atol=1e-3, rtol=0)


def assert_refused(model, cause, *arguments, **keywords):
    before, origin = model(IDS).logits, copy.deepcopy((model.origin.adapted, model.origin.replaced))
    with pytest.raises(ValueError, match=cause):
        model.update_weights(*arguments, **keywords)
    assert torch.equal(model(IDS).logits, before) and (model.origin.adapted, model.origin.replaced) == origin


def send_adapter(model, trainer):
    model.update_weights(peft.get_peft_model_state_dict(trainer), peft_config=trainer.peft_config)


@pytest.mark.parametrize("settings", ADAPTERS, ids=str)
def test_every_adapter_in_every_form_and_twice(tied, tmp_path, settings):
    settings = dict(settings)
    base, vocab = tied if settings.pop("tied", False) else DREAM, settings.pop("vocab", None)
    trainer = adapt(dream_as_qwen2(base, vocab), **settings)
    saving = {"save_embedding_layers": True if vocab else "auto"}
    trainer.save_pretrained(tmp_path, **saving)
    model, told = dlmfast.load(base, "cpu", adapter=tmp_path)[0], {"peft_config": trainer.peft_config["default"]}
    forms = [
        lambda: model.update_weights(peft.get_peft_model_state_dict(trainer, **saving), **told),
        lambda: model.update_weights(trainer.state_dict(), **told),
        lambda: model.update_weights(trainer.named_parameters(), **told),
        lambda: model.update_weights(trainer),
        lambda: model.update_weights(trainer.state_dict()),
    ]
    for send in forms:
        train_step(trainer)
        for _ in range(2):
            send()
            assert_follows(model, trainer)
    train_step(trainer).merge_adapter()
    model.update_weights(trainer)
    assert_follows(model, trainer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_state_dict_is_seen_to_be_merged_or_not(model, trainer, dtype):
    trainer.to(dtype)
    expected = dlmfast.load(DREAM, "cpu")[0]
    assert_refused(model, "not merged.*lora_alpha.*peft_config=", copy.deepcopy(trainer.state_dict()))
    for change, keywords in [
        (lambda: None, {"peft_config": trainer.peft_config}),
        (trainer.merge_adapter, {}),
        (lambda: None, {"peft_config": trainer.peft_config}),
    ]:
        change()
        model.update_weights({f"module._orig_mod.{k}": v for k, v in trainer.state_dict().items()}, **keywords)
        expected.update_weights(trainer)
        assert torch.equal(model(IDS).logits, expected(IDS).logits)


def test_a_new_adapter_and_base_layers_alone_need_no_config(model):
    trainer = peft.get_peft_model(dream_as_qwen2(DREAM), peft.LoraConfig(target_modules=["q_proj"]))
    model.update_weights(trainer.state_dict())
    assert_follows(model, trainer)
    train_step(trainer).merge_adapter()
    model.update_weights((name, tensor) for name, tensor in trainer.named_parameters() if "lora_" not in name)
    assert_follows(model, trainer)


@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"use_dora": True}], ids=str)
def test_where_the_base_weights_do_not_tell_the_caller_must(model, settings):
    trainer = adapt(dream_as_qwen2(DREAM), **settings)
    model.update_weights(trainer.state_dict(), peft_config=trainer.peft_config, merged=False)
    assert_follows(model, trainer)
    train_step(trainer).merge_adapter()
    assert_refused(model, "do not tell whether.*merged=True", trainer.state_dict(), peft_config=trainer.peft_config)
    model.update_weights(trainer.state_dict(), merged=True)
    assert_follows(model, trainer)


def test_an_adapter_replaces_the_one_before_also_in_a_copy_of_the_model(model, trainer):
    send_adapter(model, adapt(dream_as_qwen2(DREAM), target_modules=["v_proj"], modules_to_save=["norm"]))
    model = copy.deepcopy(model)
    trained = {name: tensor for name, tensor in trainer.named_parameters() if tensor.requires_grad}
    model.update_weights(
        trained, peft_config=json.loads(json.dumps(trainer.peft_config["default"].to_dict(), default=list))
    )
    assert_follows(model, trainer)


def test_an_adapter_alone_is_refused_without_its_base(model, trainer, tmp_path):
    def refuse(model, cause, trainer=trainer):
        assert_refused(model, cause, peft.get_peft_model_state_dict(trainer), peft_config=trainer.peft_config)

    refuse(model, "pissa", adapt(dream_as_qwen2(DREAM), init_lora_weights="pissa"))
    refuse(dlmfast.convert(OfficialDream()), "needs the base weight.*not loaded from files")
    model.update_weights({"model.layers.1.self_attn.q_proj.weight": torch.zeros(64, 64)})
    refuse(model, "needs the base weight model.layers.1.self_attn.q_proj.weight, but an earlier update")
    folder = shutil.copytree(DREAM, tmp_path / "base")
    model = dlmfast.load(folder, "cpu")[0]
    os.utime(folder / "model.safetensors", (1, 1))
    refuse(model, "have changed since")
    shutil.rmtree(folder)
    refuse(model, "have changed since")


def test_the_model_tells_its_active_adapter_and_scale(model, trainer):
    trainer.add_adapter("other", peft.LoraConfig(target_modules=["q_proj", "k_proj"], modules_to_save=["norm"]))
    trainer.set_adapter("other")
    train_step(trainer).get_submodule(QUERY).set_scale("other", 3.0)
    model.update_weights(torch.nn.DataParallel(trainer))
    assert_follows(model, trainer)
    with trainer.disable_adapter():
        model.update_weights(trainer)
        assert_follows(model, trainer)
    assert_refused(model, "several adapters, default, other", trainer.state_dict())
    assert_refused(model, "name one adapter", trainer.state_dict(), peft_config=trainer.peft_config)
    config = trainer.peft_config["default"]
    assert_refused(model, "names the adapter 'third'", trainer.state_dict(), peft_config={"third": config})
    model.update_weights(trainer.state_dict(), peft_config={"default": config})
    trainer.set_adapter("default")
    assert_follows(model, trainer)
    trainer.base_model.set_adapter(["default", "other"])
    assert_refused(model, "default, other are all active", trainer)


def test_an_adapter_that_is_injected_into_a_plain_model(model):
    config = peft.LoraConfig(target_modules=["q_proj"], lora_alpha=20)
    model.update_weights(trainer := train_step(peft.inject_adapter_in_model(config, dream_as_qwen2(DREAM))))
    assert_follows(model, trainer)


def test_refusals(model, trainer):
    tensors, told = peft.get_peft_model_state_dict(trainer), {"peft_config": trainer.peft_config}
    last = f"{QUERY}.lora_B.weight"
    assert_refused(model, "q_proj.weight would hold NaN", tensors | {last: tensors[last] * torch.nan}, **told)
    assert_refused(model, "lacks the tensors of", {k: v for k, v in tensors.items() if QUERY not in k}, **told)
    assert_refused(model, r"shape \[4, 64\]", tensors, peft_config=peft.LoraConfig(r=8))
    assert_refused(model, "must be a LoraConfig", tensors, peft_config={"lora_alpha": 12})
    assert_refused(model, "merged must be", tensors, merged="no", **told)
    assert_refused(model, "a model tells both", trainer, **told)
    trainer.get_submodule(QUERY).merge()
    assert_refused(model, "merged only in part", trainer)
    other = peft.get_peft_model(
        dream_as_qwen2(DREAM), peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    )
    assert_refused(model, "peft_type 'IA3'", other)
    assert_refused(model, "no weight .*ia3_l", other.state_dict())


def test_a_tied_model_takes_only_adapters_that_keep_it_tied(tied):
    model = dlmfast.load(tied, "cpu")[0]
    for settings in (
        {"trainable_token_indices": [7]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ):
        send_adapter(model, trainer := adapt(dream_as_qwen2(tied), **settings))
        assert_follows(model, trainer)
    for settings in ({"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}):
        assert_refused(model, "tied to its embedding; save", adapt(dream_as_qwen2(tied), **settings))


def modules_of(tensors):
    """An object with a checkpoint's modules, which cannot run."""
    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, kind = name.split(".")
        holder = root
        for depth, part in enumerate(path, 1):
            if not hasattr(holder, part):
                is_linear = depth == len(path) and tensors[name.removesuffix(kind) + "weight"].ndim == 2
                shape = tensors[name.removesuffix(kind) + "weight"].shape[::-1]
                holder.add_module(part, torch.nn.Linear(*shape, bias=False) if is_linear else torch.nn.Module())
            holder = getattr(holder, part)
        setattr(holder, kind, torch.nn.Parameter(tensor.float()))
    return root


@pytest.mark.parametrize("kind", ["packed", "int8"])
@pytest.mark.parametrize("source", [DREAM, MIXTURE], ids=lambda path: path.name)
def test_packed_and_int8_weights_and_experts_equal_a_fresh_load(monkeypatch, tmp_path, source, kind):
    monkeypatch.setattr(linear, "PACK_FROM", 1)
    options = {"quantize": "int8" if kind == "int8" else None, "dtype": "fp32"}
    targets = ["k_proj", "query_key_value", "up_proj", "down_proj", "lm_head"]
    trainer = adapt(modules_of(load_file(source / "model.safetensors")), target_modules=targets, lora_alpha=20)
    model, base = (dlmfast.load(source, "cpu", **options)[0] for _ in range(2))
    for send in (send_adapter, send_adapter, type(model).update_weights):
        send(model, train_step(trainer))
        trainer.save_pretrained(tmp_path, save_embedding_layers=False)
        fresh = dlmfast.load(source, "cpu", adapter=tmp_path, **options)[0]
        torch.testing.assert_close(model.state_dict(), fresh.state_dict(), rtol=0, atol=0)
    base.update_weights(trainer.merge_and_unload())
    expected = base(IDS).logits
    assert (model(IDS).logits - expected).norm() < 0.01 * expected.norm()
