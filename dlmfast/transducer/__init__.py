"""`TransducedLM`: probabilities over bytes, and over the output of a finite-state transducer."""
