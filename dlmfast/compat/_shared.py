"""What the adapters for LLaDA and Fast-dLLM have in common."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import torch

from ..engine.prompts import Prompts
from ..engine.result import Result
from ..models.info import ModelInfo, describe
from ..utils.checks import one_of

# The literals in LLaDA's generate.py, for a model that does not tell its own.
LLADA_MASK_ID = 126336
LLADA_EOS_ID = 126081
LLADA_EOT_ID = 126348


def describe_llada(model: Any, prompts: Prompts) -> ModelInfo:
    info = describe(model, prompts.device)
    return dataclasses.replace(info, mask_id=LLADA_MASK_ID) if info.mask_id is None else info


def is_random(remasking: str) -> bool:
    one_of("remasking", remasking, ["low_confidence", "random"])
    return remasking == "random"


def with_answers(prompt: np.ndarray, results: list[Result], device: torch.device) -> torch.Tensor:
    """The prompt as it was given, padding and all, followed by the answers."""
    answers = torch.cat([result.tokens for result in results])
    return torch.cat([torch.from_numpy(prompt), answers], dim=1).to(device)
