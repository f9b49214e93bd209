"""The stated limits on input, each far above real use. docs/limits.md lists them for users."""

from __future__ import annotations

# Tokens of one sequence: prompt and answer together.
MAX_LENGTH = 1 << 17
# Drafts that one forward pass scores for each request.
MAX_LOOKAHEAD = 32
# Tokens that one request's `logit_bias` may name, and alternatives that it may ask for at each position.
MAX_BIASED_TOKENS = 10_000
MAX_TOP_LOGPROBS = 20
# Steps that the policy `edit` may take on a block without masks.
MAX_POST_STEPS = 1_024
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
MAX_CONSTRAINT_TRANSITIONS = 8_000_000
# Those two times the positions of a block. They bound the memory and the time of one step.
MAX_CONSTRAINT_STATE_POSITIONS = 1 << 24
MAX_CONSTRAINT_TRANSITION_POSITIONS = 1 << 28
# Bytes of built automata that are kept for reuse.
MAX_CONSTRAINT_CACHE = 1 << 28
# Characters of a transducer's file.
MAX_TRANSDUCER_LENGTH = 50_000_000
# Sets of a transducer's states that are visited to tell whether one of them accepts every input.
MAX_TRANSDUCER_SUBSETS = 100_000
# The search for one byte of output: the bytes of input that it reads, and the hypotheses that it expands times the
# cost of one, which is 16 plus the symbols that can follow (the distinct bytes of the vocabulary, and the end).
MAX_TRANSDUCER_DEPTH = 2_000
MAX_TRANSDUCER_WORK = 4_000_000
# Questions of one evaluation.
MAX_QUESTIONS = 10_000_000
# Solved examples in one prompt, and answers decoded for one question.
MAX_SHOTS = 1_000
MAX_TRACES = 4_096
# Runs of one sweep.
MAX_RUNS = 10_000
# Monte Carlo draws for one log-likelihood.
MAX_DRAWS = 100_000
# Layers that a model's config may have, and tensors in a checkpoint. LLaDA2.0-mini has about 15,000.
MAX_LAYERS = 1024
MAX_TENSORS = 1 << 18
# Samples of one prompt in `LLM`; the stop strings of one answer, and the characters of each.
MAX_SAMPLES = 65_536
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1_000
# Tools of one conversation.
MAX_TOOLS = 512
# One request to the server: its headers; its body; its answers, which are `n` times its prompts; its `block_length`;
# the length of any other option that is a string or a list.
MAX_HEADER_BYTES = 64 << 10
MAX_BODY_BYTES = 4 << 20
MAX_SERVED_ANSWERS = 128
MAX_SERVED_BLOCK_LENGTH = 1_024
MAX_SERVED_LIST = 10_000
# Opening brackets, and commas, in a request's body. They bound the time for which parsing it stops the server.
MAX_BODY_BRACKETS = 1 << 17
MAX_BODY_COMMAS = 1 << 20
# A served `cfg_scale`. Up to here, guidance cannot make the logits overflow.
MAX_SERVED_CFG_SCALE = 1_000_000
# A served prompt with more characters than this for each token of --max-model-len is refused without tokenizing it.
MAX_CHARACTERS_PER_TOKEN = 32
# The defaults of the server's --max-model-len and --max-queue.
MAX_SERVED_LENGTH = 8_192
MAX_QUEUE = 256
