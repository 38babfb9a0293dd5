"""What exports call the tensors of a decoder's cache."""

PAST = "past_key_values."
PRESENT = "present."
CROSS = (".encoder.", ".cross.")
"""In the names of the cross-attention cache. The first is ours."""


def is_cross(name: str) -> bool:
    return any(mark in name for mark in CROSS)


def cache_names(prefix: str, layers: int, part: str = "") -> list[str]:
    return [f"{prefix}{layer}.{part}{kind}" for layer in range(layers) for kind in ("key", "value")]
