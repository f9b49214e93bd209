"""Argument checks, limits, files and text helpers. Nothing here imports torch."""
