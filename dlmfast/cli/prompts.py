"""Reads the prompts of `dlmfast generate` from a file or from stdin."""

from __future__ import annotations

import io
import sys
from pathlib import Path

from ..utils.files import decode_lines, join_lines, parse_json, read_text
from ..utils.limits import MAX_DOCUMENT_LENGTH, MAX_TEXT_LENGTH


def read_prompt_file(path: str) -> list[tuple[str, str]]:
    """Returns (file and line, prompt) pairs. A line is one prompt; in a .jsonl file, {"prompt": ...} or a string."""
    name = "stdin" if path == "-" else path
    suffix = Path(path.lower().removesuffix(".gz")).suffix
    if suffix in (".json", ".csv", ".tsv"):
        raise ValueError(
            f'{name} would be read as one prompt a line; save it as .txt, or as .jsonl with {{"prompt": ...}}'
        )
    if path == "-":
        stdin = io.BufferedReader(sys.stdin.buffer)  # type: ignore[type-var]
        text = join_lines(decode_lines(stdin, name), name, MAX_DOCUMENT_LENGTH)
    else:
        text = read_text(path, MAX_DOCUMENT_LENGTH)

    prompts = []
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip():
            where = f"{name}, line {number}"
            if len(line) > MAX_TEXT_LENGTH:
                raise ValueError(f"{where}: the prompt is longer than the limit of {MAX_TEXT_LENGTH:,} characters")
            prompts.append((where, _from_json(line, where) if suffix in (".jsonl", ".ndjson") else line))
    return prompts


def _from_json(line: str, where: str) -> str:
    value = parse_json(line, where)
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str):
        raise ValueError(f'{where} must be a JSON string, or an object whose "prompt" is one')
    return prompt
