"""Fine-tunes as trainers save them. PEFT's own forward pass is the reference for adapters."""

import fnmatch
import json
import pickle
import shutil
import warnings

import huggingface_hub
import pytest
import torch
from peft_support import ADAPTERS, adapt, dream_as_qwen2, full_attention
from safetensors.torch import load_file, save_file
from support import CHECKPOINTS, noise, tiny

import dlmfast
from dlmfast.models.info import describe

IDS = torch.tensor([[1, 2, 3, 7, 400, 504]])
DREAM = CHECKPOINTS / "dream-tiny"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def base(tmp_path):
    return shutil.copytree(DREAM, tmp_path / "base")


def edit_json(path, **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def edit_tensors(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(tensors) or tensors, path)


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if name not in key}


def rename_tokens(folder, **names):
    for path in folder.glob("tokenizer*.json"):
        text = path.read_text()
        for old, new in names.items():
            text = text.replace(f"<|{old}|>", f"<|{new}|>")
        path.write_text(text)


def logits(folder, ids=IDS, **options):
    return dlmfast.load(folder, "cpu", **options)[0](ids).logits


def train(base, folder, vocab=None, safe=True, **settings):
    """Saves an adapter with random values, and returns PEFT's logits."""
    wrapped = adapt(dream_as_qwen2(base, vocab), **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wrapped.save_pretrained(folder, safe_serialization=safe, save_embedding_layers=True if vocab else "auto")
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return full_attention(wrapped, IDS)


def assert_adapted(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert (expected[..., :505] - tiny("dream-tiny")(IDS).logits[..., :505]).abs().max() > 0.05


@pytest.mark.parametrize("settings", [*ADAPTERS, {"safe": False}], ids=str)
@pytest.mark.filterwarnings("error:the adapter")
def test_an_adapter_gives_pefts_logits(base, tmp_path, settings):
    settings = dict(settings)
    if settings.pop("tied", False):
        edit_json(base / "config.json", tie_word_embeddings=True)
        edit_tensors(base / "model.safetensors", without(HEAD))
    expected = train(base, tmp_path / "lora", **settings)
    assert_adapted(logits(base, adapter=tmp_path / "lora"), expected)


def test_an_adapter_alone_beside_its_base_and_in_int8(base, tmp_path):
    expected = train(base, tmp_path / "lora")
    assert_adapted(logits(tmp_path / "lora"), expected)
    quantized = logits(tmp_path / "lora", quantize="int8")
    assert (quantized - expected).norm() < 0.3 * (quantized - logits(base, quantize="int8")).norm()
    train(base, base)
    for options in ({}, {"adapter": base}):
        model, _ = dlmfast.load(base, "cpu", **options)
        assert_adapted(model(IDS).logits, expected)
        assert model.adapter == str(base)
    with pytest.raises(ValueError, match="two adapters"):
        logits(base, adapter=tmp_path / "lora")


@pytest.mark.parametrize(
    ("changes", "edit", "cause"),
    [
        ({"peft_type": "IA3"}, None, "peft_type 'IA3'"),
        ({"peft_type": "PREFIX_TUNING"}, None, "PREFIX_TUNING"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "pissa_niter_4"),
        ({"layer_replication": [[0, 2], [1, 2]]}, None, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, None, "alora_invocation_tokens"),
        ({"r": 4}, None, r"lora_A with shape \[8"),
        ({"lora_alpha": "16"}, None, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, None, "alpha_pattern"),
        ({"use_dora": True}, None, "lacks .*lora_magnitude_vector"),
        ({"base_model_name_or_path": "/home/someone/dream"}, None, "base model '/home/someone/dream'.*--adapter"),
        ({"base_model_name_or_path": None}, None, "does not name its base"),
        ({}, without("1.mlp.down_proj.lora_B"), "lacks model.layers.1.mlp.down_proj.lora_B"),
        ({}, without("layers.1."), "lacks the tensors of model.layers.1.self_attn.q_proj"),
        ({}, lambda tensors: {k.replace("layers.1", "layers.9"): v for k, v in tensors.items()}, "layers.9"),
        ({}, lambda tensors: tensors | {"base_model.model.score.weight": noise(1, 64)}, "score.weight.*no such"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(base, tmp_path, changes, edit, cause):
    train(base, folder := tmp_path / "lora")
    edit_json(folder / "adapter_config.json", **changes)
    edit_tensors(folder / "adapter_model.safetensors", edit or dict)
    with pytest.raises((ValueError, OSError), match=cause):
        dlmfast.load(folder)


@pytest.mark.parametrize("lost", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_not_passed_over(base, lost):
    train(base, base)
    (base / lost).unlink()
    with pytest.raises(OSError, match=lost):
        dlmfast.load(base)


def test_weights_that_are_not_read_are_pointed_out(base):
    train(base, base / "sft")
    train(base, base / "checkpoint-20")
    for name in ("value_head.safetensors", "training_args.bin", "optimizer.pt", "pytorch_model_fsdp.bin"):
        (base / name).touch()
    with pytest.warns(UserWarning, match="not read: sft/, value_head.safetensors$"):
        dlmfast.load(base)
    with pytest.warns(UserWarning, match="not read: value_head.safetensors$"):
        dlmfast.load(base, adapter=base / "sft")
    (base / "projector.pt").touch()
    with pytest.warns(UserWarning, match="not read: projector.pt, "):
        dlmfast.load(base)


def test_quantize_and_adapter_may_be_given_by_position(base, tmp_path):
    train(base, tmp_path / "lora")
    model, _ = dlmfast.load(base, "cpu", "auto", "int8", tmp_path / "lora")
    assert (model.quantize, model.adapter) == ("int8", str(tmp_path / "lora"))


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_of_two_tied_tensors_either_may_be_the_one_that_is_saved(base, quantize):
    edit_json(base / "config.json", tie_word_embeddings=True)
    edit_tensors(base / "model.safetensors", without(HEAD))
    expected = logits(base, quantize=quantize)
    edit_tensors(base / "model.safetensors", lambda ts: {HEAD if k == EMBEDDING else k: t for k, t in ts.items()})
    assert torch.equal(logits(base, quantize=quantize), expected)


def test_a_trainers_output_folder_points_to_its_checkpoints(base, tmp_path):
    base.rename(tmp_path / "checkpoint-20")
    with pytest.raises(OSError, match="config.json is missing.*checkpoint-20"):
        dlmfast.load(tmp_path)


def test_deepspeeds_partitioned_weights_are_explained(base):
    edit_tensors(base / "model.safetensors", lambda tensors: tensors | {HEAD: torch.empty(0)})
    with pytest.raises(ValueError, match="lm_head.weight.*zero_to_fp32.py"):
        dlmfast.load(base)
    (base / "model.safetensors").unlink()
    (base / "global_step20").mkdir()
    with pytest.raises(OSError, match="zero_to_fp32.py"):
        dlmfast.load(base)


def test_a_stored_head_wins_over_a_config_that_says_tied(base):
    edit_json(base / "config.json", tie_word_embeddings=True)
    assert torch.equal(logits(base), tiny("dream-tiny")(IDS).logits)
    edit_tensors(base / "model.safetensors", lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()})
    assert "head.weight" not in dlmfast.load(base, "cpu")[0].state_dict()


@pytest.mark.parametrize("layout", ["zip", "old", "shards"])
@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module."])
def test_pytorch_files_with_a_wrappers_prefix(base, layout, prefix):
    tensors = {prefix + name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    (base / "model.safetensors").unlink()
    files = {
        name: f"part-{index % 2}.bin" if layout == "shards" else "pytorch_model.bin"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        own = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        torch.save(own, base / file, _use_new_zipfile_serialization=layout != "old")
    if layout == "shards":
        (base / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert torch.equal(logits(base), tiny("dream-tiny")(IDS).logits)


def test_a_pickle_never_runs_and_never_hides(base):
    class Touch:
        def __reduce__(self):
            return open, (str(base / "ran"), "w")

    torch.save({"x": Touch()}, base / "pytorch_model.bin")
    with pytest.warns(UserWarning, match="not read: pytorch_model.bin$"):
        dlmfast.load(base)
    (base / "model.safetensors").unlink()
    contents = [(base / "pytorch_model.bin").read_bytes(), pickle.dumps(Touch(), 2), b"", b"PK\3\4 cut short"]
    for content in contents:
        (base / "pytorch_model.bin").write_bytes(content)
        with pytest.raises((ValueError, OSError), match="pytorch_model.bin is (damaged|truncated)"):
            dlmfast.load(base)
    torch.save({"epoch": 3}, base / "pytorch_model.bin")
    with pytest.raises(ValueError, match="'epoch' does not name a dense tensor"):
        dlmfast.load(base)
    torch.save({HEAD: torch.eye(2).to_sparse_csr()}, base / "pytorch_model.bin")
    with pytest.raises(ValueError, match="'lm_head.weight' does not name a dense tensor"):
        dlmfast.load(base)
    assert not (base / "ran").exists()


@pytest.mark.parametrize("changes", [{}, {"vocab_size": 510}, {"vocab_size": 510, "embedding_size": 510}])
def test_an_extended_vocabulary(tmp_path, changes):
    folder = shutil.copytree(CHECKPOINTS / "llada-tiny", tmp_path / "tuned")
    edit_json(folder / "config.json", **changes)
    for shard in folder.glob("*.safetensors"):
        edit_tensors(shard, lambda ts: {k: torch.cat([t, t[:7]]) if len(t) == 503 else t for k, t in ts.items()})
    model, _ = dlmfast.load(folder, "cpu")
    assert describe(model, model.device).vocab == 510
    expected = tiny("llada-tiny")(torch.tensor([[1, 6]])).logits
    torch.testing.assert_close(model(torch.tensor([[1, 509]])).logits, torch.cat([expected, expected[..., :7]], -1))


def test_a_tokenizer_from_another_folder_or_beside_the_adapter(base, tmp_path):
    tokenizer = dlmfast.load(base)[1]
    tokenizer.add_tokens(["<answer>"])
    train(base, tmp_path / "lora")
    tokenizer.save_pretrained(tmp_path / "lora")
    for name in ("tokenizer.json", "vocab.json"):
        (base / name).unlink()
    with pytest.raises(OSError, match="--tokenizer"):
        dlmfast.load(base)
    for options in ({"tokenizer": tmp_path / "lora"}, {"adapter": tmp_path / "lora"}):
        found = dlmfast.load(base, **options)[1]
        assert found("<answer>")["input_ids"] == [505] and found.chat_template == tokenizer.chat_template


def test_settings_beside_an_adapter_are_read_or_pointed_out(base, tmp_path):
    train(base, folder := tmp_path / "lora")
    (folder / "generation_config.json").write_text('{"eos_token_id": 501}')
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.warns(UserWarning, match="chat_template.jinja is not read"):
        model, _ = dlmfast.load(folder)
    assert 501 in describe(model, model.device).end_ids


def test_a_base_model_does_not_get_the_chat_template_that_it_ships(tmp_path):
    folder = shutil.copytree(CHECKPOINTS / "llada-tiny", tmp_path / "base")
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    rename_tokens(folder, start_header_id="reserved_1", end_header_id="reserved_2", eot_id="reserved_3")
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    with pytest.warns(UserWarning, match="template.*is not used"):
        model, tokenizer = dlmfast.load(folder)
    assert tokenizer.chat_template is None and describe(model, model.device).end_ids == (494,)
    edit_json(folder / "tokenizer_config.json", chat_template="<|user|>{{ messages[0].content }}<|assistant|>")
    assert dlmfast.load(folder)[1].chat_template.startswith("<|user|>")


@pytest.mark.parametrize(("token", "declared"), [("dlm_pad", {}), ("my_pad", {"pad_token": "<|my_pad|>"})])
def test_a_chat_model_without_a_template_that_pads_its_answers(base, token, declared):
    rename_tokens(base, beginoftext=token)
    edit_json(base / "tokenizer_config.json", chat_template=..., **declared)
    with pytest.warns(UserWarning, match="no chat template"):
        model, _ = dlmfast.load(base)
    assert describe(model, model.device).end_ids == (500, 502, 503)


def test_end_ids_in_the_generation_config(base):
    (base / "generation_config.json").write_text('{"eos_token_id": [500, 501]}')
    model, _ = dlmfast.load(base)
    assert describe(model, model.device).end_ids == (500, 502, 501)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_in_its_own_file(base, encoding):
    (base / "chat_template.jinja").write_text("é\n{{ messages[0].content }}", encoding, newline="\r\n")
    (base / "tokenizer_config.json").write_text((base / "tokenizer_config.json").read_text(), encoding)
    messages = [{"role": "user", "content": "x"}]
    assert dlmfast.load(base)[1].apply_chat_template(messages, tokenize=False) == "é\nx"


def test_special_tokens_as_transformers_5_saves_them(base):
    edit_json(base / "tokenizer_config.json", extra_special_tokens=["<|im_end|>"], tokenizer_class="TokenizersBackend")
    assert "<|im_end|>" in dlmfast.load(base)[1].all_special_tokens


def test_dreams_tokenizer_skips_a_spare_id(base):
    assert dlmfast.load(base)[1].decode([40, 507, 41]) == "IJ"
    (base / "tokenizer.json").unlink()
    assert dlmfast.load(base)[1].decode([40, 507, 41]) == "IJ"


def test_the_hub_gives_only_what_is_read(monkeypatch, base, tmp_path):
    expected = train(base, tmp_path / "lora", safe=False)
    edit_json(tmp_path / "lora" / "adapter_config.json", base_model_name_or_path="someone/base", revision="v2")
    shutil.copytree(DREAM, base / "checkpoint-500")
    for name in ("pytorch_model.bin", "optimizer.safetensors", "modeling_dream.py"):
        (base / name).write_text("not wanted")

    def snapshot(repository, allow_patterns, revision):
        assert revision == {"someone/base": "v2", "someone/lora": None}[repository]
        remote, local = tmp_path / repository.partition("/")[2], tmp_path / "cache" / repository
        local.mkdir(parents=True, exist_ok=True)
        for path in remote.rglob("*.*"):
            if any(fnmatch.fnmatch(path.relative_to(remote), pattern) for pattern in allow_patterns):
                assert path.parent == remote and path.read_bytes() != b"not wanted"
                shutil.copy(path, local)
        return str(local)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda name, filename, revision: f"{snapshot(name, [filename], revision)}/{filename}",
    )
    assert_adapted(logits("someone/lora"), expected)
    assert_adapted(logits("someone/base", revision="v2", adapter="someone/lora"), expected)
