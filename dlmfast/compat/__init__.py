"""Drop-in replacements for the upstream samplers. docs/migration.md lists every deliberate difference."""

from . import dream, fast_dllm

__all__ = ["dream", "fast_dllm"]
