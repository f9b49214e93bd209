import json
import shutil
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import CHECKPOINTS, FAMILIES, loaded, sampler_cases, tiny

import dlmfast
from dlmfast.loading import memory
from dlmfast.models.info import describe
from dlmfast.models.synthetic import LLADA_8B
from dlmfast.utils import text

SHARD = "model-00002-of-00003.safetensors"
IDS = torch.tensor([[1, 2, 3]])


@pytest.fixture
def copy_of(tmp_path):
    def make(name, **changes):
        """A copy of a checkpoint, with config fields changed; `...` removes one."""
        folder = shutil.copytree(CHECKPOINTS / name, tmp_path / name)
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v is not ...}))
        return folder

    return make


def edit_weights(folder, edit):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors")


@pytest.mark.parametrize(("name", "mask", "ends"), [("llada-tiny", 495, (494, 498)), ("dream-tiny", 504, (500, 502))])
def test_ids_come_from_the_checkpoint(name, mask, ends):
    model, tokenizer = loaded(name)
    info = describe(model, model.device)
    assert (info.mask_id, info.end_ids, tokenizer.mask_token_id) == (mask, ends, mask)
    assert tokenizer.padding_side == "left"


@pytest.mark.parametrize("case", [case for case in sampler_cases() if "messages" in case.values[0]])
def test_chat_templates(case):
    assert [text.encode(loaded(case["checkpoint"])[1], case["messages"][0]["content"])] == case["prompt"]


def test_dreams_real_tokenizer_layout(copy_of):
    folder = copy_of("dream-tiny")
    (folder / "tokenizer.json").unlink()
    model, tokenizer = dlmfast.load(folder, device="cpu")
    sample = "Short name, how many?\n 12 é<|mask|>"
    assert text.encode(tokenizer, sample) == text.encode(loaded("dream-tiny")[1], sample)
    assert describe(model, model.device).end_ids == (500, 502)
    assert text.Detokenizer(tokenizer)([*tokenizer("by in")["input_ids"], 508, 500]) == "by in"  # 508 is a spare row


@pytest.mark.parametrize("dtype", ["bfloat16", torch.bfloat16, "torch.bfloat16", "bf16"])
def test_dtype_by_name_or_value(dtype):
    model, _ = dlmfast.load(CHECKPOINTS / "dream-tiny", "cpu", dtype)
    assert {p.dtype for p in model.parameters()} == {model(IDS).logits.dtype} == {torch.bfloat16}


def test_auto_dtype_is_the_stored_one(copy_of):
    folder = copy_of("dream-tiny")
    edit_weights(folder, lambda weights: weights.update({name: w.half() for name, w in weights.items()}))
    assert dlmfast.load(folder)[0].dtype == torch.float16


def test_a_tied_head(copy_of):
    folder = copy_of("dream-tiny")
    edit_weights(folder, lambda weights: weights["lm_head.weight"].copy_(weights["model.embed_tokens.weight"]))
    expected = dlmfast.load(folder, "cpu")[0](IDS).logits
    edit_weights(folder, lambda weights: weights.pop("lm_head.weight"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    assert torch.equal(dlmfast.load(folder, "cpu")[0](IDS).logits, expected)


def test_a_config_saved_by_transformers_5_or_a_windows_editor(copy_of):
    folder = copy_of("dream-tiny", rope_theta=..., rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    (folder / "config.json").write_text((folder / "config.json").read_text(), encoding="utf-8-sig")
    assert torch.equal(dlmfast.load(folder, "cpu")[0](IDS).logits, tiny("dream-tiny")(IDS).logits)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("llada-tiny", {"num_experts": 64}, "MoE.*num_experts=64"),
        ("llada-tiny", {"architectures": ["OtherMoEModel"]}, "OtherMoEModel"),
        ("llada-tiny", {"block_type": ...}, "block_type='sequential'"),
        ("llada-tiny", {"alibi": True}, "alibi=True"),
        ("llada-tiny", {"scale_logits": True}, "scale_logits"),
        ("llada-tiny", {"attention_layer_norm": True}, "attention_layer_norm"),
        ("llada-tiny", {"d_model": ...}, "d_model"),
        ("llada-tiny", {"n_heads": 3}, "do not divide"),
        ("llada-tiny", {"n_layers": 3}, "lacks 9 tensors.*blocks.2"),
        ("llada-tiny", {"n_layers": 10**9}, "n_layers must be at most 1024"),
        ("llada-tiny", {"d_model": 2**29}, "does not fit in memory"),
        ("llada-tiny", {"eos_token_id": [[494]]}, "eos_token_id"),
        ("llada-tiny", {"max_sequence_length": "long"}, "max_sequence_length"),
        ("llada-tiny", {"weight_tying": "false"}, "weight_tying"),
        ("llada-tiny", {"n_layers": 1}, "blocks.1.*no such tensor"),
        ("llada-tiny", {"mlp_hidden_size": 64}, r"shape \[.*176.*implies shape"),
        ("llada-tiny", {"mask_token_id": 503}, "mask_token_id 503 is outside"),
        ("llada-tiny", {"mask_token_id": ...}, "mask_token_id"),
        ("dream-tiny", {"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_scaling"),
        ("dream-tiny", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("dream-tiny", {"quantization_config": {"bits": 4}}, "already quantised.*quantization_config.*--quantize int8"),
        ("dream-tiny", {"model_type": "qwen2"}, "model_type 'qwen2'"),
    ],
)
def test_a_config_we_do_not_implement_is_refused_by_name(copy_of, name, changes, cause):
    with pytest.raises(ValueError, match=cause):
        dlmfast.load(copy_of(name, **changes))


@pytest.mark.parametrize(
    ("file", "keep", "cause"),
    [
        (SHARD, None, f"{SHARD} is missing"),
        (SHARD, -1, f"{SHARD} is truncated"),
        (SHARD, 20, f"{SHARD} is truncated"),
        (SHARD, 0, f"{SHARD} is truncated"),
        ("model.safetensors.index.json", None, "neither model.safetensors"),
        ("model.safetensors.index.json", 50, "index.json.*not valid JSON"),
        ("config.json", None, "config.json is missing"),
        ("config.json", 50, "config.json.*not valid JSON"),
        ("tokenizer.json", None, "neither tokenizer.json"),
        ("tokenizer.json", 50, "tokenizer files"),
    ],
)
def test_a_missing_or_truncated_file_is_named(copy_of, file, keep, cause):
    path = copy_of("llada-tiny") / file
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises((ValueError, OSError), match=cause):
        dlmfast.load(path.parent)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": "int8"}, "dtype 'int8'"),
        ({"device": "gpu"}, "'gpu'"),
        ({"device": "cuda:99"}, "99"),
        ({"quantize": "int4"}, "quantize 'int4'"),
        ({"quantize": True}, "quantize True"),
        ({"adapter": 3}, "adapter must be"),
        ({"family": "lada"}, "family 'lada'"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(ValueError, match=cause):
        dlmfast.load(CHECKPOINTS / "llada-tiny", **options)


def test_a_path_that_does_not_exist(tmp_path):
    with pytest.raises(OSError, match="nowhere' is not a folder"):
        dlmfast.load(tmp_path / "nowhere")


@pytest.mark.parametrize("name", FAMILIES)
def test_from_the_hub_without_remote_code(monkeypatch, copy_of, name):
    folder = copy_of(name)
    for script in ("modeling_llada", "configuration_llada", "configuration_dream", "tokenization_dream"):
        (folder / f"{script}.py").write_text("raise SystemExit('remote code ran')")

    def snapshot(repository, allow_patterns, revision):
        assert (repository, revision) == ("someone/model", "v2")
        wanted = {path for pattern in allow_patterns for path in folder.glob(pattern)}
        assert wanted == set(folder.iterdir()) - set(folder.glob("*.py"))
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, filename, revision: str(folder / filename))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    model, _ = dlmfast.load("someone/model", "cpu", revision="v2")
    assert torch.equal(model(IDS).logits, tiny(name)(IDS).logits)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_sound_checkpoint_loads_without_a_warning_or_an_unclosed_file(name, recwarn):
    dlmfast.load(CHECKPOINTS / name, "cpu")
    assert not [each for each in recwarn if each.category in (UserWarning, ResourceWarning)]


def test_the_bundled_model_by_name():
    model, tokenizer = dlmfast.load("bundled", "cpu")
    assert (model.arch.family, model.quantize, model.adapter, tokenizer.mask_token_id) == ("llada", None, None, 15)


@pytest.mark.parametrize("name", FAMILIES)
def test_int8_holds_every_matrix_but_the_embedding_in_the_bytes_foretold(name):
    model, expected = dlmfast.load(CHECKPOINTS / name, "cpu", quantize="int8")[0], tiny(name)(IDS).logits
    floats = [key for key, tensor in model.state_dict().items() if tensor.ndim == 2 and tensor.dtype != torch.int8]
    assert floats == ["embedding.weight"] and describe(model, model.device).quantize == "int8"
    assert 0 < (model(IDS).logits - expected).norm() < 0.1 * expected.norm()
    assert sum(p.nbytes for p in model.parameters()) == memory.weight_bytes(model.arch, model.dtype, "int8")


def test_a_model_that_will_not_fit_is_refused_before_its_weights_are_read(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLADA_8B))
    monkeypatch.setattr(memory, "free_bytes", lambda device: 12e9)
    with pytest.raises(ValueError, match=r"16.0 GB as bfloat16, and cpu has 12.0 GB free; --quantize int8.* 8.5 GB"):
        dlmfast.load(tmp_path, "cpu")
    with pytest.raises(OSError, match="tokenizer.json"):
        dlmfast.load(tmp_path, "cpu", quantize="int8")
    size = sum(tensor.nbytes for tensor in load_file(CHECKPOINTS / "dream-tiny" / "model.safetensors").values())
    monkeypatch.setattr(memory, "free_bytes", lambda device: size - 1)
    with pytest.raises(torch.cuda.OutOfMemoryError, match="as float32.*--dtype bfloat16"):
        dlmfast.load(CHECKPOINTS / "dream-tiny", "cpu")


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
@pytest.mark.parametrize(
    ("line", "root", "limit", "used"),
    [("0::", "", "memory.max", "anon"), ("4:memory:", "memory", "memory.limit_in_bytes", "total_rss")],
)
def test_a_cgroups_limit_counts_and_its_file_cache_does_not(monkeypatch, tmp_path, line, root, limit, used):
    (tmp_path / "own").write_text(f"1:cpu:/other\n{line}/job/step\n")
    for group, value in (("job", "5000"), ("job/step", "max")):
        (folder := tmp_path / root / group).mkdir(parents=True)
        (folder / limit).write_text(f"{value}\n")
        (folder / "memory.stat").write_text(f"{used} 1000\nfile 3000\n")
    monkeypatch.setattr("dlmfast.utils.memory.CGROUPS", tmp_path)
    monkeypatch.setattr("dlmfast.utils.memory.OWN_CGROUPS", tmp_path / "own")
    assert memory.free_bytes(torch.device("cpu")) == 4000


DAMAGE = {"deep": b'{"a":' + b"[" * 5000, "list": b"[1]", "binary": bytes(range(256)), "empty": b""}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    "file",
    [
        *("config.json", "model.safetensors.index.json", SHARD, "adapter_config.json"),
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    ],
)
def test_any_damaged_file_is_named_in_one_line(copy_of, file, damage):
    folder = copy_of("llada-tiny")
    (folder / file).write_bytes(DAMAGE[damage])
    with pytest.raises((ValueError, OSError), match=file) as raised:
        dlmfast.load(folder)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("content", [*DAMAGE.values(), b'{"eos_token_id": -1}'], ids=[*DAMAGE, "id"])
def test_a_damaged_generation_config_is_only_a_warning(copy_of, content):
    (path := copy_of("llada-tiny") / "generation_config.json").write_bytes(content)
    with pytest.warns(UserWarning, match="generation_config.json.*no end token"):
        model, _ = dlmfast.load(path.parent, "cpu")
    assert describe(model, model.device).end_ids == (494, 498)


def test_a_tensor_that_is_stored_twice_must_be_the_same(copy_of):
    folder = copy_of("dream-tiny")
    edit_weights(folder, lambda weights: weights.update({"module.lm_head.weight": weights["lm_head.weight"].clone()}))
    assert torch.equal(dlmfast.load(folder, "cpu")[0](IDS).logits, tiny("dream-tiny")(IDS).logits)
    edit_weights(folder, lambda weights: weights["lm_head.weight"].neg_())
    with pytest.raises(ValueError, match="'lm_head.weight' has different values"):
        dlmfast.load(folder)


def test_a_config_with_an_old_spelling_of_plain_rope_and_a_float_for_its_length(copy_of):
    folder = copy_of("dream-tiny", rope_scaling={"type": "default"}, max_position_embeddings=1e5)
    assert torch.equal(dlmfast.load(folder, "cpu")[0](IDS).logits, tiny("dream-tiny")(IDS).logits)


def test_a_git_lfs_pointer_is_explained(copy_of):
    path = copy_of("llada-tiny") / SHARD
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    with pytest.raises(OSError, match="git lfs pull"):
        dlmfast.load(path.parent)


def test_a_tokenizer_setting_of_the_wrong_type_is_refused_at_load(copy_of):
    path = copy_of("llada-tiny") / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": "long"}))
    with pytest.raises(ValueError, match="tokenizer files"):
        dlmfast.load(path.parent)


def test_a_model_on_the_meta_device_cannot_decode():
    with pytest.raises(ValueError, match="meta device"):
        dlmfast.decode(dlmfast.load(CHECKPOINTS / "llada-tiny", "meta")[0], IDS, 4)
