"""The stated limits on input, each far above real use. docs/limits.md lists them for users."""

from __future__ import annotations

# Tokens of one sequence: prompt and answer together.
MAX_LENGTH = 1 << 17
# Levels of lists and mappings in any JSON, YAML or TOML.
MAX_NESTING = 100
