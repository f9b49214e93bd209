"""The text that the views show for each token."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..utils.text import printable

if TYPE_CHECKING:
    from ..options import DecodeParams

END, MASK = "¶", "░"


class Pieces(dict[int, str]):
    """Maps a token id to text that is safe to print. Each entry is computed on first use."""

    def __init__(self, tokenizer: Any, params: DecodeParams) -> None:
        """`params` has the model's mask and end tokens filled in, as `TextEngine.resolve` returns it."""
        assert params.mask_id is not None and params.eos_id is not None
        super().__init__(dict.fromkeys(params.eos_id, END) | {params.mask_id: MASK})
        self.tokenizer, self.mask_id = tokenizer, params.mask_id

    def __missing__(self, token: int) -> str:
        text = ""
        if self.tokenizer.convert_ids_to_tokens(token) is not None:
            # Some tokenizers drop the leading space of a text's first word, so decode the token after another.
            lead, both = (self.tokenizer.decode(ids) for ids in ([self.mask_id], [self.mask_id, token]))
            text = both[len(lead) :]
        self[token] = printable(text)
        return self[token]
