"""The text that the views show for each token."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ..utils.text import printable

if TYPE_CHECKING:
    from ..models.info import ModelInfo
    from ..options import DecodeParams

END, MASK = "¶", "░"


class Pieces(dict[int, str]):
    """Maps a token id to text that is safe to print. Each entry is computed on first use."""

    def __init__(self, tokenizer: Any, mask_id: int, end_ids: Collection[int]) -> None:
        super().__init__(dict.fromkeys(end_ids, END) | {mask_id: MASK})
        self.tokenizer, self.mask_id = tokenizer, mask_id

    @classmethod
    def of(cls, tokenizer: Any, info: ModelInfo, params: DecodeParams) -> Pieces:
        """Uses the mask and end tokens of `params` where it sets them, and otherwise the model's."""
        mask_id = (info.mask_id or 0) if params.mask_id is None else params.mask_id
        return cls(tokenizer, mask_id, info.end_ids if params.eos_id is None else params.eos_id)

    def __missing__(self, token: int) -> str:
        text = ""
        if self.tokenizer.convert_ids_to_tokens(token) is not None:
            # Some tokenizers drop the leading space of a text's first word, so decode the token after another.
            lead, both = (self.tokenizer.decode(ids) for ids in ([self.mask_id], [self.mask_id, token]))
            text = both[len(lead) :]
        self[token] = printable(text)
        return self[token]
