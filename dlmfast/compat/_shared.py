"""What the adapters for LLaDA and Fast-dLLM have in common."""

from __future__ import annotations

import numpy as np
import torch

from ..engine.decoder import Decoder
from ..engine.row import Row
from ..utils.checks import one_of

# The literals in LLaDA's generate.py, for a model that does not tell its own.
LLADA_MASK_ID = 126336
LLADA_EOS_ID = 126081
LLADA_EOT_ID = 126348


def is_random(remasking: str) -> bool:
    one_of("remasking", remasking, ["low_confidence", "random"])
    return remasking == "random"


def with_answers(decoder: Decoder, prompt: np.ndarray, rows: list[Row]) -> torch.Tensor:
    """The prompt as it was given, padding and all, followed by the answers."""
    answers = np.stack([row.tokens[row.start :] for row in rows])
    return torch.from_numpy(np.concatenate([prompt, answers], axis=1)).to(decoder.info.device)
