"""From logits to committed tokens: the scores, the sampler, the policies and their state."""
