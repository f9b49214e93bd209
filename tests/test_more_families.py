"""Nemotron, LLaDA2.1, iLLaDA, LLaDA-MoE and SDAR-MoE, against what their upstream code computes."""

import copy
import json
import shutil

import pytest
import torch
from engine_support import NEMOTRON, assert_same, finish, folder_of, load, model_of
from safetensors.torch import load_file, save_file
from support import BACKENDS, DATA, backend_of, device_of, noise, random_prompts

import dlmfast
from dlmfast.evaluation import evaluate
from dlmfast.models.info import describe

CASES = json.loads((DATA / "more-families" / "cases.json").read_text())
OFFICIAL = load_file(DATA / "more-families" / "logits.safetensors")
BLOCKS = {NEMOTRON: 8, "llada2.1-tiny": 4, "illada-tiny": None, "llada-moe-tiny": None, "sdar-moe-tiny": 4}
every_family = pytest.mark.parametrize("name", BLOCKS)


def changed(tmp_path, name, to=None, **changes):
    folder = shutil.copytree(folder_of(name), tmp_path / (to or name))
    config = json.loads((folder / "config.json").read_text())
    changes = {key: config[key] | new if isinstance(new, dict) and config[key] else new for key, new in changes.items()}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def logits_of(model, name):
    return model(OFFICIAL[f"{name}.input_ids"].to(model.device), block_length=BLOCKS[name]).logits.cpu()


@every_family
def test_logits_match_upstream(name):
    torch.testing.assert_close(logits_of(model_of(name), name), OFFICIAL[f"{name}.logits"], atol=1e-3, rtol=0)


@every_family
@pytest.mark.parametrize(
    "config",
    [
        {"batch_size": 1},
        {"batch_size": 12, "cache": "none", "backend": "torch"},
        {"batch_size": 5, "graphs": True, "lookahead": 3},
        {"batch_size": 12, "max_batch_tokens": 24},
    ],
)
def test_conformance_alone_and_in_a_ragged_batch(name, config):
    engine, cases = dlmfast.Engine(model_of(name), **config), [case for case in CASES if case["checkpoint"] == name]
    options = [{key: case[key] for key in ("gen_length", "block_length", "policy")} for case in cases]
    requests = [engine.add(case["prompt"], **own) for case, own in zip(cases, options, strict=True)]
    results = finish(engine)
    for request, case in zip(requests, cases, strict=True):
        assert results[request].tokens[0].tolist() == case["tokens"], case
        assert request.forwards <= case.get("forwards", request.forwards)


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "policy"), [(NEMOTRON, "speculate"), ("sdar-moe-tiny", "edit:max_post_steps=1")])
def test_the_triton_back_end(name, policy):
    model = copy.deepcopy(model_of(name)).to(device_of("triton"))
    options = {"gen_length": 2, "block_length": 3, "policy": policy}
    actual, expected = (
        dlmfast.decode(each, [1] * 10, backend=backend, **options)
        for each, backend in ((model, "triton"), (model_of(name), "torch"))
    )
    assert_same(actual, expected)
    torch.testing.assert_close(actual.logprobs, expected.logprobs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("normalize", [False, True])
def test_the_softmax_router(backend, normalize):
    logits = 3 * noise(5, 60)
    logits[1], logits[3, 7], logits[4, 9] = 0, torch.nan, torch.inf
    chosen, weights = backend_of(backend).softmax_route(logits.to(device_of(backend)), 3, normalize)
    likeliest, expected = logits[:3].softmax(1).sort(descending=True, stable=True)
    assert chosen[:3].tolist() == expected[:, :3].tolist() and all(len(set(row)) == 3 for row in chosen.tolist())
    torch.testing.assert_close(
        weights[:3].cpu(), likeliest[:, :3] / (likeliest[:, :3].sum(1, True) if normalize else 1)
    )
    assert weights[3:].isnan().all()


@pytest.mark.parametrize(
    ("name", "family", "mask", "ends", "block", "policy"),
    [
        (NEMOTRON, "nemotron", 505, {502}, 32, "threshold:threshold=0.9"),
        ("llada2.1-tiny", "llada2.1", 504, {500, 502}, 32, "edit"),
        ("illada-tiny", "illada", 504, {501, 502}, 32, "topk:k=1"),
        ("llada-moe-tiny", "llada-moe", 504, {500, 502}, 128, "dico"),
        ("sdar-moe-tiny", "sdar-moe", 504, {500, 502}, 4, "threshold:threshold=0.9"),
    ],
)
def test_ids_and_defaults(name, family, mask, ends, block, policy):
    info = describe(model_of(name), torch.device("cpu"))
    assert (info.family, info.mask_id, load(name)[1].mask_token_id, set(info.end_ids)) == (family, mask, mask, ends)
    assert (info.decoding.block_length, info.decoding.policy) == (block, policy)


def test_llada2s_release_comes_from_its_name_or_the_user(tmp_path):
    def family(to, **options):
        return dlmfast.load(changed(tmp_path, "llada2.1-tiny", to), "cpu", **options)[0].arch.family

    assert [family(name) for name in ("mine", "LLaDA2.0-mini", "My-LLADA2.1/checkpoint-3")] == [
        *["llada2"] * 2,
        "llada2.1",
    ]
    assert (family("a", family="llada2.1"), family("LLaDA2.1-b", family="llada2")) == ("llada2.1", "llada2")
    assert family("llada2.2-c", family="llada2.1") == "llada2.1"
    with pytest.raises(ValueError, match=r"LLaDA2\.2 is not supported.*named"):
        family("LLaDA2.2-mini")


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        (NEMOTRON, {"dlm_paradigm": "block_diff"}, "dlm_paradigm"),
        (NEMOTRON, {"rope_parameters": {"mscale": 2}}, "mscale"),
        (NEMOTRON, {"rope_parameters": {"truncate": False}}, "truncate"),
        (NEMOTRON, {"rope_parameters": {"factor": 0}}, "factor"),
        ("llada2.1-tiny", {"split_token_id": 3}, r"LLaDA2\.2.*split_token_id"),
        ("illada-tiny", {"layer_norm_eps": 1e-5}, "layer_norm_eps"),
        ("illada-tiny", {"rope_scaling": {"factor": 2}}, "rope_scaling"),
        ("illada-tiny", {"rope_scaling": {"rope_type": "yarn"}}, "rope_scaling"),
        ("llada-moe-tiny", {"moe_layer_freq": [0, 1, 1]}, "moe_layer_freq"),
        ("llada-moe-tiny", {"shared_expert_intermediate_size": 8}, "shared_expert"),
        ("llada-moe-tiny", {"moe_router_enable_expert_bias": True}, "expert_bias"),
        ("llada-moe-tiny", {"clip_qkv": 8}, "clip_qkv"),
        ("llada-moe-tiny", {"qk_layernorm": False}, "qk_layernorm"),
        ("sdar-moe-tiny", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("sdar-moe-tiny", {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        ("sdar-moe-tiny", {"num_experts_per_tok": 9}, "routing is impossible"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, name, changes, cause):
    with pytest.raises(ValueError, match=cause):
        dlmfast.load(changed(tmp_path, name, **changes))


@pytest.mark.parametrize(("name", "differs"), [("sdar-moe-tiny", True), ("llada-moe-tiny", False)])
def test_only_sdar_reads_norm_topk_prob(tmp_path, name, differs):
    model = dlmfast.load(changed(tmp_path, name, norm_topk_prob=not differs), "cpu")[0]
    assert torch.equal(logits_of(model, name), logits_of(model_of(name), name)) != differs


def test_illadas_head_is_its_embedding_whatever_is_stored(tmp_path):
    path = changed(tmp_path, "illada-tiny") / "model.safetensors"
    save_file(load_file(folder_of("illada-tiny") / path.name) | {"lm_head.weight": noise(509, 48)}, path)
    with pytest.warns(UserWarning, match="lm_head is not used"):
        model = dlmfast.load(path.parent, "cpu")[0]
    assert torch.equal(logits_of(model, "illada-tiny"), logits_of(model_of("illada-tiny"), "illada-tiny"))


def write_lora(folder, module, shape):
    folder.mkdir()
    down, up = noise(2, shape[1]) / 4, noise(shape[0], 2, seed=1) / 4
    tensors = {
        f"base_model.model.{module}.lora_{side}.weight": each for side, each in zip("AB", (down, up), strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    return up @ down


@every_family
def test_adapters_and_int8(name, tmp_path):
    arch, weights = model_of(name).arch, load_file(folder_of(name) / "model.safetensors")
    module = arch.name("expert_up", 1, 2) if arch.mixture else arch.name("out", 1)
    delta = write_lora(tmp_path / "lora", module, weights[f"{module}.weight"].shape)
    expected = copy.deepcopy(model_of(name))
    expected.update_weights({f"{module}.weight": weights[f"{module}.weight"] + delta})
    merged = dlmfast.load(folder_of(name), "cpu", adapter=tmp_path / "lora")[0]
    torch.testing.assert_close(logits_of(merged, name), logits_of(expected, name), atol=1e-3, rtol=0)
    assert not torch.equal(logits_of(merged, name), logits_of(model_of(name), name))

    quantized, exact = dlmfast.load(folder_of(name), "cpu", quantize="int8")[0], OFFICIAL[f"{name}.logits"]
    assert ((logits_of(quantized, name) - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.1


def test_nemotrons_drafting_lora_is_refused(tmp_path):
    write_lora(tmp_path / "linear_spec_lora", "encoder.layers.0.self_attn.o_proj", (48, 64))
    with pytest.raises(ValueError, match="linear_spec_lora is a LoRA for drafting"):
        dlmfast.load(folder_of(NEMOTRON), "cpu", adapter=tmp_path / "linear_spec_lora")


@every_family
def test_chat_under_a_schema_and_evaluation(name):
    schema = {"properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
    (output,) = dlmfast.LLM(*load(name)).chat([{"role": "user", "content": "Hi"}], gen_length=16, json_schema=schema)
    assert isinstance(json.loads(output.text)["ok"], bool)
    summary = evaluate("countdown", load(name), limit=1, shots=0, gen_length=4)
    assert summary["tflops"] > 0 and summary["forwards"] > 0


@pytest.mark.parametrize("policy", ["topk", "speculate"])
def test_nemotron_shares_a_prefix_token_by_token_between_block_lengths(policy):
    engine, (prompt,) = dlmfast.Engine(model_of(NEMOTRON)), random_prompts(11)
    first = engine.add(prompt, gen_length=9, block_length=4, policy=policy, stop_at_eos=False)
    longer = [*prompt, *finish(engine)[first].tokens[0].tolist(), 3]
    second = engine.add(longer, gen_length=6, block_length=3, policy=policy)
    assert_same(finish(engine)[second], dlmfast.decode(model_of(NEMOTRON), longer, 6, 3, policy))
    assert second.cached_tokens == 19
