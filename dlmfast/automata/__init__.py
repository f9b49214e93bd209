"""Automata over a tokenizer's bytes, and decoding under them."""
