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
# Processor time, and bytes of memory, to build one constraint's automaton.
MAX_CONSTRAINT_SECONDS = 5
MAX_CONSTRAINT_MEMORY = 1 << 30
# States of a constraint's automaton, and its transitions on classes of tokens.
MAX_CONSTRAINT_STATES = 50_000
MAX_CONSTRAINT_TRANSITIONS = 4_000_000
# Those two times the positions of a block. They bound the memory and the time of one step.
MAX_CONSTRAINT_STATE_POSITIONS = 1 << 24
MAX_CONSTRAINT_TRANSITION_POSITIONS = 1 << 28
# Bytes of built automata that are kept for reuse.
MAX_CONSTRAINT_CACHE = 1 << 28
# Questions of one evaluation.
MAX_QUESTIONS = 10_000_000
# Solved examples in one prompt, and answers decoded for one question.
MAX_SHOTS = 1_000
MAX_TRACES = 4_096
# Runs of one sweep.
MAX_RUNS = 10_000
# Monte Carlo draws for one log-likelihood in lm-eval.
MAX_DRAWS = 100_000
# Layers that a model's config may have, and tensors in a checkpoint. LLaDA2.0-mini has about 15,000.
MAX_LAYERS = 1024
MAX_TENSORS = 1 << 18
