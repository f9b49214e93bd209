"""The stated limits on input, each far above real use. docs/limits.md lists them for users."""

from __future__ import annotations

# Tokens of one sequence: prompt and answer together.
MAX_LENGTH = 1 << 17
# Levels of lists and mappings in any JSON, YAML or TOML.
MAX_NESTING = 100
# Characters of a text, JSON, TOML or YAML file that is read whole, and of one row or prompt in a longer file.
MAX_TEXT_LENGTH = 1_000_000
# Characters of a large file that is read whole: a JSON array of rows, a file of prompts, a tokenizer.
MAX_DOCUMENT_LENGTH = 200_000_000
