"""A user's prompt template: text in which {question}, {choices} or {COLUMN} stands for a part of the row."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from ..utils.files import read_text
from .tables import brief, column_key

# The braces of LaTeX, as in \boxed{answer}, and of JSON are plain text. Doubled braces are single ones, as in Python.
_FIELD = re.compile(
    r"\{\{(?P<escaped>[^{}]*)\}\}|\\[A-Za-z]+(?:\{(?!question\}|choices\})[^{}]*\})+|\{(?P<name>[^\W\d][\w -]*)\}"
)


class Template:
    def __init__(self, template: str | os.PathLike[str]) -> None:
        """`template` is the text itself or, if it has no brace, the path of a file that holds the text."""
        if not isinstance(template, str | os.PathLike):
            raise ValueError(f"template must be text with {{question}}, or the path of a file, not {template!r}")
        if isinstance(template, str) and "{" in template:
            self.text = template
        elif os.path.exists(os.path.expanduser(template)):
            self.text = read_text(template).rstrip()
        else:
            raise ValueError(f"the template {brief(str(template))} has no {{question}}, and is not a file's path")
        fields = [found for found in _FIELD.finditer(self.text) if found["name"]]
        self.names = list(dict.fromkeys(column_key(found["name"]) for found in fields))
        if not self.names:
            raise ValueError(f"the template {brief(self.text)} has no {{question}}, so every prompt would be the same")
        self.columns = [name for name in self.names if name not in ("question", "choices")]
        self.opening = self.text[: fields[0].start()].strip()

    def fill(self, values: Mapping[str, str]) -> str:
        def replace(found: re.Match[str]) -> str:
            if found["name"]:
                return values[column_key(found["name"])]
            return found[0] if found["escaped"] is None else f"{{{found['escaped']}}}"

        return _FIELD.sub(replace, self.text)
