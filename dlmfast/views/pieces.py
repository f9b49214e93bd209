"""What to show for a single token."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ..utils.text import printable

END = "¶"


class Pieces(dict[int, str]):
    """From id to text that is safe to print, worked out on first use."""

    def __init__(self, tokenizer: Any, mask_id: int, end_ids: Collection[int]) -> None:
        super().__init__(dict.fromkeys(end_ids, END))
        self.tokenizer, self.mask_id = tokenizer, mask_id

    def __missing__(self, token: int) -> str:
        text = ""
        if self.tokenizer.convert_ids_to_tokens(token) is not None:
            # After another token, since some tokenizers give a word its leading space only there.
            lead, both = (self.tokenizer.decode(ids) for ids in ([self.mask_id], [self.mask_id, token]))
            text = both[len(lead) :]
        self[token] = printable(text)
        return self[token]
