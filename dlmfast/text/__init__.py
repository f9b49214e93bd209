"""Text in and text out, over the engine: `LLM`, and the parts that it shares with the server and the command line."""
