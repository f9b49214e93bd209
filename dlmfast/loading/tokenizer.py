"""Loads a tokenizer without its remote class, alike under transformers 4 and 5, and finds the special tokens."""

from __future__ import annotations

import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

from ..models.families import Family
from ..utils.checks import integer, token_id
from ..utils.files import read_text
from ..utils.limits import MAX_DOCUMENT_LENGTH
from .locate import TOKENIZER_FILES, present, read_object

END_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<|role_end|>")
# A model that was trained on these has them as single tokens. Other templates, such as Tulu's, use plain text.
_CHAT_MARKERS = (*END_OF_TURN, "<|start_header_id|>", "<|end_header_id|>", "<|im_start|>")


def load_tokenizer(folder: Path) -> Any:
    import transformers

    version_4 = transformers.__version__.startswith("4.")
    if (folder / "tokenizer.json").is_file():
        kind = transformers.PreTrainedTokenizerFast
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        # Dream's remote class is Qwen2's under another name. Version 4's slow class cannot decode a spare id.
        kind = transformers.Qwen2TokenizerFast if version_4 else transformers.Qwen2Tokenizer
    else:
        raise FileNotFoundError(
            f"{folder} has neither tokenizer.json, nor vocab.json with merges.txt; "
            "name a folder that has them with tokenizer= (--tokenizer)"
        )
    # transformers gets clean copies, so that these files obey the same rules and limits as every other.
    with tempfile.TemporaryDirectory() as copies:
        for name, text in _clean_files(folder, version_4).items():
            Path(copies, name).write_text(text, encoding="utf-8")
        try:
            # The answer is appended to the prompt, so a batch must be padded on the left.
            tokenizer = kind.from_pretrained(copies, padding_side="left")
        except Exception as error:  # the tokenizers library raises plain Exception
            raise _unreadable(folder, error) from error
    tokenizer.name_or_path = str(folder)
    _settle_template(tokenizer, folder)
    return tokenizer


def _clean_files(folder: Path, version_4: bool) -> dict[str, str]:
    files: dict[str, Any] = {}
    for path in present(folder, TOKENIZER_FILES):
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file")
        try:
            is_json = path.suffix == ".json"
            files[path.name] = (read_object if is_json else read_text)(path, MAX_DOCUMENT_LENGTH)
        except ValueError as error:
            raise _unreadable(folder, error) from None
    settings = files.setdefault("tokenizer_config.json", {})
    for key in ("tokenizer_class", "auto_map"):
        settings.pop(key, None)
    if version_4 and isinstance(settings.get("extra_special_tokens"), list):
        settings["additional_special_tokens"] = settings.pop("extra_special_tokens")  # as version 5 saves them
    # transformers 4.46 does not know of these two files. Later releases let them override the settings.
    templates = files.pop("chat_template.jinja", None), files.pop("chat_template.json", {}).get("chat_template")
    settings["chat_template"] = templates[0] or templates[1] or settings.get("chat_template")
    if not isinstance(settings["chat_template"], str | list | dict | None):
        raise _unreadable(folder, ValueError("its chat_template is not a text"))
    return {name: content if isinstance(content, str) else json.dumps(content) for name, content in files.items()}


def _unreadable(folder: Path, error: Exception) -> ValueError:
    return ValueError(f"the tokenizer files in {folder} could not be read: {' '.join(str(error).split())[:500]}")


def _settle_template(tokenizer: Any, folder: Path) -> None:
    markers = [marker for marker in _CHAT_MARKERS if marker in tokenizer.get_added_vocab()]
    if not tokenizer.chat_template:
        if markers:
            warnings.warn(
                f"{folder} has chat tokens ({markers[0]}) but no chat template, so prompts are used as bare text; "
                "if the model is chat-tuned, add a chat_template.jinja, or name its base with tokenizer= (--tokenizer)",
                stacklevel=4,
            )
    elif lacking := [each for each in _CHAT_MARKERS if each in str(tokenizer.chat_template) and each not in markers]:
        # LLaDA-8B-Base ships the template of LLaDA-8B-Instruct.
        tokenizer.chat_template = None
        warnings.warn(
            f"the chat template in {folder} is not used, since its {lacking[0]} is not a token: this is a base model",
            stacklevel=4,
        )


def special_ids(config: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """The ids that the config lacks and the tokenizer knows, under the config's names."""
    added = tokenizer.get_added_vocab()
    known = {
        "mask_token_id": tokenizer.mask_token_id,
        "eos_token_id": tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id,
        "eot_token_id": next((added[token] for token in END_OF_TURN if token in added), None),
    }
    return {name: value for name, value in known.items() if config.get(name) is None}


def with_special_ids(
    config: dict[str, Any], tokenizer: Any, family: Family, vocab: int, folder: Path
) -> dict[str, Any]:
    """The config with its mask id and every end id. The tokenizer's mask token is made to agree with it."""
    added = tokenizer.get_added_vocab()
    if config.get("mask_token_id") is None and family.mask_token in added:
        config = config | {"mask_token_id": added[family.mask_token]}
    config = config | special_ids(config, tokenizer)
    mask_id = token_id("the checkpoint's mask_token_id", config["mask_token_id"], vocab)
    if tokenizer.mask_token_id not in (None, mask_id) and added.get(family.mask_token) != mask_id:
        warnings.warn(
            f"the tokenizer's mask token has id {tokenizer.mask_token_id}, but the config's {mask_id} is used",
            stacklevel=3,
        )
    if mask_id in added.values():
        tokenizer.mask_token = tokenizer.convert_ids_to_tokens(mask_id)
    if len(tokenizer) > vocab:
        warnings.warn(f"the tokenizer has {len(tokenizer)} tokens, but the model knows only {vocab}", stacklevel=3)

    for key in ("eos_token_id", "eot_token_id"):
        _ids(f"the config's {key}", config.get(key))
    ends = _ids("the config's end_token_ids", config.get("end_token_ids"))
    for path in present(folder, ["generation_config.json"]):
        ends += _ids(f"the eos_token_id in {path}", read_object(path).get("eos_token_id"))
    if config.get("pad_token_id") is not None:
        integer("the config's pad_token_id", config["pad_token_id"], least=-1)
    # A diffusion model learns to fill the rest of its answer with the token that its training padded with.
    pads = [each for each in (config.get("pad_token_id"), tokenizer.pad_token_id) if each in added.values()]
    ends += [tokenizer.eos_token_id, *pads, *(added.get(token) for token in family.end_tokens)]
    ends = [each for each in dict.fromkeys(ends) if each not in (None, mask_id) and each < vocab]
    return config | {"end_token_ids": ends}


def _ids(name: str, value: Any) -> list[int]:
    listed = value if isinstance(value, list) else [] if value is None else [value]
    return [token_id(name, each, None) for each in listed]
