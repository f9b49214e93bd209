"""Our transformer, its checkpoints, and what the decoder needs to know of other people's models."""
