"""Moved to dlmfast.loading.tokenizer."""

from ..loading.tokenizer import load_tokenizer

__all__ = ["load_tokenizer"]
