"""LLaDA's and Dream's tokenizers, without their remote classes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

END_OF_TURN = ("<|eot_id|>", "<|im_end|>")


def load_tokenizer(folder: Path) -> Any:
    import transformers

    if (folder / "tokenizer.json").is_file():
        kind = transformers.PreTrainedTokenizerFast
    elif (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        kind = transformers.Qwen2Tokenizer  # Dream's remote class is this one under another name
    else:
        raise FileNotFoundError(f"{folder} has neither tokenizer.json, nor vocab.json with merges.txt")

    # transformers 4 warns when the class's name is not the one in the files, which is what we intend.
    logger = transformers.logging.get_logger("transformers.tokenization_utils_base")
    logger.addFilter(_not_about_the_class)
    try:
        # The answer is appended to the prompt, so a batch must be padded on the left.
        return kind.from_pretrained(folder, padding_side="left")
    except Exception as error:  # the tokenizers library raises plain Exception
        raise ValueError(f"the tokenizer files in {folder} could not be read: {error}") from error
    finally:
        logger.removeFilter(_not_about_the_class)


def _not_about_the_class(record: Any) -> bool:
    return "tokenizer class you load" not in record.getMessage()


def special_ids(config: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """The ids that the config lacks and the tokenizer knows, under the config's names."""
    added = tokenizer.get_added_vocab()
    known = {
        "mask_token_id": tokenizer.mask_token_id,
        "eos_token_id": tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id,
        "eot_token_id": next((added[token] for token in END_OF_TURN if token in added), None),
    }
    return {name: value for name, value in known.items() if config.get(name) is None}
