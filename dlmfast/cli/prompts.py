"""Reads the prompts of `dlmfast generate` from a file or from stdin."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path


def read_prompts(path: str) -> list[tuple[str, str]]:
    """Each prompt after the place that it came from. One a line; in a .jsonl file, as {"prompt": ...} or a string."""
    name = "stdin" if path == "-" else path
    if Path(path).suffix.lower() in (".json", ".csv", ".tsv"):
        raise ValueError(
            f'{name} would be read as one prompt a line; save it as .txt, or as .jsonl with {{"prompt": ...}}'
        )
    data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    try:
        content = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 or UTF-16 text (byte {error.start}); save it as UTF-8") from None
    lines = [(f"{name}, line {number}", line) for number, line in enumerate(re.split(r"\r\n|\r|\n", content), 1)]
    lines = [(place, line.strip()) for place, line in lines if line.strip()]
    if Path(path).suffix.lower() not in (".jsonl", ".ndjson"):
        return lines
    return [(place, _from_json(place, line)) for place, line in lines]


def _from_json(place: str, line: str) -> str:
    try:
        value = json.loads(line)
    except ValueError as error:
        raise ValueError(f"{place} is not valid JSON: {error}") from None
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str):
        raise ValueError(f'{place} must be a JSON string, or an object whose "prompt" is one')
    return prompt
