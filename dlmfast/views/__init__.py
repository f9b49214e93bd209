"""Ways to watch a decode: in the terminal, and as a page."""
