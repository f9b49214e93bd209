"""`update_weights`: afterwards the model is the one that loading those weights would give."""

import copy
import shutil

import pytest
import torch
from plain import OfficialDream
from safetensors.torch import load_file, save_file
from support import CHECKPOINTS, DATA, device_of, interpreted, noise

import dlmfast
from dlmfast.models.formats import float as linear

IDS = torch.tensor([[1, 2, 3, 7, 400]])
DREAM, TIED = CHECKPOINTS / "dream-tiny", DATA / "families" / "a2d-qwen3-mdlm-tiny"
MIXTURE = DATA / "families" / "llada2-tiny"
NORM, KEY = "model.norm.weight", "model.layers.0.self_attn.k_proj.weight"


def trained(source, tmp_path, every=1):
    """New values for some of the tensors, and a checkpoint that has them."""
    folder = shutil.copytree(source, tmp_path / source.name)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    changed = {name: tensors[name] + 0.1 * noise(*tensors[name].shape) for name in sorted(tensors)[::every]}
    save_file(tensors | changed, folder / "model.safetensors")
    return changed, folder


@pytest.mark.parametrize("source", [DREAM, TIED, MIXTURE], ids=lambda path: path.name)
@pytest.mark.parametrize("kind", ["plain", "packed", "int8", "bf16"])
@pytest.mark.parametrize("every", [1, 3])
def test_an_update_equals_a_fresh_load(monkeypatch, tmp_path, source, kind, every):
    if kind == "packed":
        monkeypatch.setattr(linear, "PACK_FROM", 1)
    options = {"int8": {"quantize": "int8"}, "bf16": {"dtype": "bf16"}}.get(kind, {})
    (changed, folder), model = trained(source, tmp_path, every), dlmfast.load(source, "cpu", **options)[0]
    model(IDS)
    model.update_weights((f"module.{name}", torch.nn.Parameter(tensor)) for name, tensor in changed.items())
    fresh = dlmfast.load(folder, "cpu", **options)[0]
    torch.testing.assert_close(model.state_dict(), fresh.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(IDS).logits, fresh(IDS).logits)
    assert not any(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.kernels)])
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("source", [DREAM, MIXTURE], ids=lambda path: path.name)
def test_graphs_see_the_new_weights(tmp_path, source, quantize, backend):
    if interpreted(backend):
        pytest.skip("only a GPU captures graphs")

    def tokens(model):
        return dlmfast.decode(model, IDS, 8, 4, "topk:k=2", stop_at_eos=False, graphs=True).tokens.tolist()

    (changed, folder), device = trained(source, tmp_path), device_of(backend)
    model = dlmfast.load(source, device, quantize=quantize)[0]
    before, addresses = tokens(model), [parameter.data_ptr() for parameter in model.parameters()]
    model.update_weights(changed)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    assert before != tokens(model) == tokens(dlmfast.load(folder, device, quantize=quantize)[0])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (("layers.0.qkv.weight", noise(2)), "no weight 'layers.0.qkv.weight'"),
        ((KEY, noise(3, 48)), r"must have shape \[32, 48\], not \[3, 48\]"),
        ((KEY, torch.zeros(32, 48, dtype=torch.int8)), "floating-point"),
        ((KEY, torch.empty(32, 48, device="meta")), "whole, dense"),
        ((NORM, noise(48)), "twice"),
        (("lm_head.weight", noise(509, 48)), "tied"),
        (noise(2), "pairs"),
    ],
)
def test_a_refused_update_changes_nothing(bad, cause):
    model = dlmfast.load(TIED, "cpu")[0]
    before = model(IDS).logits
    with pytest.raises(ValueError, match=cause):
        model.update_weights(iter([(NORM, noise(48)), ("model.embed_tokens.weight", noise(509, 48, seed=1)), bad]))
    assert torch.equal(model(IDS).logits, before)


def test_a_tied_trainers_state_dict_and_a_model_loaded_in_inference_mode():
    with torch.inference_mode():
        model = dlmfast.load(TIED, "cpu")[0]
    model.update_weights(dict.fromkeys(["lm_head.weight", "model.embed_tokens.weight"], noise(509, 48)))
    assert torch.equal(model.embedding.weight, noise(509, 48))


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize(("value", "cause"), [(torch.nan, "NaN"), (-torch.inf, "infinity"), (1e6, "too large")])
def test_values_that_are_not_finite_change_nothing(quantize, value, cause):
    model, weight = dlmfast.load(TIED, "cpu", "fp16", quantize)[0], noise(32, 48)
    before = copy.deepcopy(model.state_dict())
    weight[17, 5] = value
    with pytest.raises(ValueError, match=f"{KEY} would hold.* {cause}"):
        model.update_weights({"model.embed_tokens.weight": noise(509, 48), KEY: weight})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.weights_version == 0


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_stacked_experts_and_the_empty_matrices_of_an_unused_one(tmp_path, quantize):
    (tensors, folder), model = trained(MIXTURE, tmp_path), dlmfast.load(MIXTURE, "cpu", quantize=quantize)[0]
    for first in [name for name in tensors if ".experts.0." in name]:
        experts = [tensors.pop(first.replace("experts.0", f"experts.{i}")) for i in range(model.arch.mixture.experts)]
        tensors[first.replace("experts.0", "experts").removesuffix(".weight")] = torch.stack(experts)
    model.update_weights(tensors | {"model.layers.0.mlp.shared_experts.up_proj.weight": torch.empty(0, 48)})
    assert torch.equal(model(IDS).logits, dlmfast.load(folder, "cpu", quantize=quantize)[0](IDS).logits)


def test_a_trainers_model_inside_torchs_wrappers():
    trainer, model = OfficialDream(), dlmfast.load(DREAM, "cpu")[0]
    trainer.lm_head.weight.data *= -1
    wrapped = torch.nn.DataParallel(torch.compile(trainer, backend="eager"))
    for source in (wrapped, wrapped.state_dict(), wrapped.named_parameters()):
        model.update_weights({"lm_head.weight": torch.zeros_like(trainer.lm_head.weight)})
        model.update_weights(source)
        torch.testing.assert_close(model(IDS).logits, trainer(IDS).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("source", sorted(DATA.glob("*/*/model.safetensors")), ids=lambda path: path.parent.name)
@pytest.mark.filterwarnings("ignore:.*lm_head.* is not used")
def test_every_familys_checkpoint_is_taken_as_it_is_stored(tmp_path, source):
    (changed, folder), model = trained(source.parent, tmp_path), dlmfast.load(source.parent, "cpu")[0]
    if model.arch.tied_head and "lm_head.weight" in changed:  # iLLaDA's, which `load` passes over too
        changed["lm_head.weight"] = -changed["lm_head.weight"]
    model.update_weights(changed)
    torch.testing.assert_close(model.state_dict(), dlmfast.load(folder, "cpu")[0].state_dict(), rtol=0, atol=0)
