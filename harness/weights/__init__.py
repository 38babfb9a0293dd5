"""Torch models on either side of a comparison: loading them, their adapters, and sketches of their weights."""
