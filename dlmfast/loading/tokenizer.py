"""Loads a tokenizer without its remote class, alike under transformers 4 and 5, and finds the special tokens."""

from __future__ import annotations

import contextlib
import json
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..models.families import Family
from ..utils.checks import integer, token_id
from ..utils.files import read_text
from ..utils.limits import MAX_DOCUMENT_LENGTH
from ..utils.text import CHATML, NAME_A_TEMPLATE
from .locate import TOKENIZER_FILES, Location, present, read_object

END_OF_TURN = ("<|eot_id|>", "<|im_end|>", "<|role_end|>")
# A model that was trained on these has them as single tokens. Other templates, such as Tulu's, use plain text.
_CHAT_MARKERS = (*END_OF_TURN, "<|start_header_id|>", "<|end_header_id|>", "<|im_start|>")


def load_tokenizer(folder: Path, template: str | None = None) -> Any:
    """`template` is the text of a chat template that replaces the folder's."""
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
    files = _read_files(folder)
    settings = files.get("tokenizer_config.json", {})
    # The answer is appended to the prompt, so a batch must be padded on the left.
    options: dict[str, Any] = {"padding_side": "left"}
    if version_4 and isinstance(extra := settings.get("extra_special_tokens"), list):
        options |= {"additional_special_tokens": extra, "extra_special_tokens": {}}  # version 5 saved these files

    # transformers 4 warns when the class's name is not the one in the files, which is what we intend.
    logger = transformers.logging.get_logger("transformers.tokenization_utils_base")
    logger.addFilter(_not_about_the_class)
    try:
        with _in_utf8(folder, files) as readable:
            tokenizer = kind.from_pretrained(readable, **options)
        tokenizer("")  # some settings are first used here
    except Exception as error:  # the tokenizers library raises plain Exception
        raise _unreadable(folder, error) from error
    finally:
        logger.removeFilter(_not_about_the_class)
    tokenizer.name_or_path = str(folder)
    if template is not None:
        tokenizer.chat_template = template
        return tokenizer
    # transformers 4.46 does not read these two files. Later releases let a template's own file win.
    if own := files.get("chat_template.jinja") or files.get("chat_template.json", {}).get("chat_template"):
        tokenizer.chat_template = own
    if not isinstance(tokenizer.chat_template, str | dict | None):
        raise _unreadable(folder, ValueError("its chat_template is not a text"))
    _settle_template(tokenizer, folder)
    return tokenizer


def read_template(name: str | None) -> str | None:
    """The chat template that the user names: "chatml", or a Jinja file, or a JSON file with a `chat_template`."""
    if name is None or name == "chatml":
        return name and CHATML
    import jinja2
    from transformers.utils.chat_template_utils import _compile_jinja_template

    if name.lower().removesuffix(".gz").endswith(".json"):
        template = read_object(Path(name).expanduser(), MAX_DOCUMENT_LENGTH).get("chat_template")
    else:
        template = read_text(name)
    if not isinstance(template, str) or "messages" not in template:
        raise ValueError(f"{name} holds no chat template: that is a Jinja text which writes out `messages`")
    try:
        _compile_jinja_template(template)  # plain Jinja lacks transformers' own tags
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(f"{name}, line {error.lineno}: not a valid Jinja template ({error.message})") from None
    return template


def _read_files(folder: Path) -> dict[str, Any]:
    """Reading them first holds these files to the same rules and limits as every other."""
    files: dict[str, Any] = {}
    for path in present(folder, TOKENIZER_FILES):
        if not path.is_file():
            raise FileNotFoundError(f"{path} is not a file")
        try:
            files[path.name] = (read_object if path.suffix == ".json" else read_text)(path, MAX_DOCUMENT_LENGTH)
        except ValueError as error:
            raise _unreadable(folder, error) from None
    return files


@contextlib.contextmanager
def _in_utf8(folder: Path, files: dict[str, Any]) -> Iterator[Path]:
    """transformers reads plain UTF-8 only, so it gets copies if an editor has saved a file in another way."""

    def is_plain(path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(4)
        return json.detect_encoding(start) == "utf-8" and not start.startswith(b"\x1f\x8b")

    if all(is_plain(path) for path in present(folder, [*files, "config.json"])):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copies:
        for name, content in files.items():
            Path(copies, name).write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
        yield Path(copies)


def _not_about_the_class(record: Any) -> bool:
    return "tokenizer class you load" not in record.getMessage()


def _unreadable(folder: Path, error: Exception) -> ValueError:
    return ValueError(f"the tokenizer files in {folder} could not be read: {' '.join(str(error).split())[:500]}")


def _settle_template(tokenizer: Any, folder: Path) -> None:
    markers = [marker for marker in _CHAT_MARKERS if marker in tokenizer.get_added_vocab()]
    if not tokenizer.chat_template:
        if not (folder / "tokenizer_config.json").exists():
            warnings.warn(
                f"{folder} has no tokenizer_config.json, and so no chat template: prompts are used as bare text; "
                f"copy that file from the base model, or {NAME_A_TEMPLATE}",
                stacklevel=4,
            )
        elif markers:
            is_chatml = {"<|im_start|>", "<|im_end|>"} <= set(markers)
            warnings.warn(
                f"{folder} has chat tokens ({markers[0]}) but no chat template, so prompts are used as bare text"
                + (", and only conversations are written in ChatML" if is_chatml else "")
                + f"; if the model is chat-tuned, {NAME_A_TEMPLATE}{', or chatml' * is_chatml}",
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
    config: dict[str, Any], tokenizer: Any, family: Family, vocab: int, location: Location
) -> dict[str, Any]:
    """The config with its mask id and every end id. The tokenizer's mask token is made to agree with it."""
    added = tokenizer.get_added_vocab()
    if config.get("mask_token_id") is None and family.mask_token in added:
        config = config | {"mask_token_id": added[family.mask_token]}
    config = config | special_ids(config, tokenizer)
    if config["mask_token_id"] is None:
        raise ValueError(f"the config has no mask_token_id, and the tokenizer in {location.tokenizer} no mask token")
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
    ends: list[Any] = _ids("the config's end_token_ids", config.get("end_token_ids"))
    for folder in filter(None, (location.folder, location.adapter)):
        for path in present(folder, ["generation_config.json"]):
            try:
                ends += _ids(f"the eos_token_id in {path}", read_object(path).get("eos_token_id"))
            except (ValueError, OSError) as error:
                # The file is optional, and the model is whole without it.
                warnings.warn(f"{error}; no end token is taken from this file", stacklevel=3)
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
