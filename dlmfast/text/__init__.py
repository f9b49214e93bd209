"""Text in and text out, over the engine. `LLM`, the server, the commands, evaluation and lm-eval all go through here.

A `PromptEncoder` turns text into a `Prompt`. A `Completion` is one answer to it, and a `TextEngine` decodes those.
"""
