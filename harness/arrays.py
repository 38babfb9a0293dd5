"""Array types, and the one definition of how far two arrays are apart."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
Source = Array | str
"""What a model is given: samples, or text."""


def absolute_error(actual: Array, expected: Array) -> Array:
    """Element by element. Infinite where only one side is NaN or infinite, so that no comparison passes it."""
    with np.errstate(invalid="ignore"):
        error: Array = np.abs(np.subtract(actual, expected, dtype=np.result_type(actual, expected, np.float32)))
    if np.isfinite(error).all():
        return error
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0.0, np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def peak(array: Array) -> float:
    return float(np.abs(array.astype(np.float32, copy=False)).max(initial=0.0, where=np.isfinite(array)))


def relative_error(actual: Array, expected: Array) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return float(absolute_error(actual, expected).max(initial=0.0)) / (peak(expected) or 1.0)


def scale_between(actual: Array, expected: Array) -> float | None:
    """The factor that turns `expected` into `actual`, if one accounts for nearly all of their difference."""
    if actual.shape != expected.shape or not expected.any() or not np.isfinite(actual).all():
        return None
    ratio = float(np.vdot(actual, expected) / np.vdot(expected, expected))
    return ratio if np.linalg.norm(actual - ratio * expected) < 0.2 * np.linalg.norm(actual - expected) else None


def jitter(array: Array, seed: int, share: float = 1.2e-7) -> Array:
    """The array with each value moved by about that share of itself: by default, its last bit."""
    wobble = np.random.default_rng(seed).standard_normal(array.shape)
    jittered: Array = (array * (1 + share * wobble)).astype(array.dtype)
    return jittered


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    normalised: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return normalised


def fingerprint(values: Array) -> tuple[float, float, float]:
    """Unchanged by transposing or reshaping, as exporters do."""
    return values.size, float(np.abs(values).sum(dtype=np.float64)), float(values.max(initial=0))


def rounded_to(values: Array) -> str | None:
    """The 16-bit type that these float32 values have been through."""
    low_bits = int(np.bitwise_or.reduce(np.ascontiguousarray(values).view(np.uint32), axis=None))
    return "bf16" if not low_bits & 0xFFFF else "fp16" if not low_bits & 0x1FFF else None


def largest_error(one: Array, other: Array) -> float:
    return float(absolute_error(one, other).max())


def step_kl(actual: Array, expected: Array) -> list[float]:
    with np.errstate(invalid="ignore"):
        truth = log_softmax(expected)
        kl = np.nansum(np.exp(truth) * (truth - log_softmax(actual)), axis=-1).max(axis=0)
    return list(np.maximum(kl, 0).tolist())
