"""Nemotron's self-speculation, whose answer is that of left-to-right decoding."""

from __future__ import annotations

from dataclasses import dataclass

from .base import EnginePolicy


@dataclass(frozen=True)
class Speculate(EnginePolicy):
    """engine/speculation.py runs the steps."""

    name = "speculate"
