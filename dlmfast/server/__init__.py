"""The OpenAI-compatible server behind `dlmfast serve`. It needs the `serve` extra."""
