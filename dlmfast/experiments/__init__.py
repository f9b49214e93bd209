"""Whole experiments: sweeps, reports, and the model class for lm-evaluation-harness."""
