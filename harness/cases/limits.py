"""Sizes far above real use, past which input is refused before it is read."""

MAX_MANIFEST_BYTES = 100_000_000
MAX_CASES = 200_000
MAX_CLIP_SECONDS = 3600
MAX_DECODED_IN_A_REFUSAL = 2000
