"""How far a graph's output is from the original's, when nothing says what the output means.

The largest value is no measure of an output: a mask, an outlier or an offset would hide all else. So each value
gets a scale of its own, from the original graph alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from harness.arrays import Array, Tensors, absolute_error, jitter, peak, step_kl
from harness.specs import Precision
from harness.tolerances import BUDGETS
from harness.trace import Window

_RELATIVE_BUDGETS: dict[Precision, float] = {"fp16": 0.01, "bf16": 0.06, "int8": 0.1, "int4": 1 / 3}
# An int8 graph may compute in fp16. Beside int4's budget, that rounding is nothing.
_LAST_BIT: dict[Precision, float] = {"fp16": 2.0**-10, "bf16": 2.0**-7, "int8": 2.0**-10, "int4": 0}
_FP32_ROUNDING = 2.0**-22
# A mask of -1e4 is the mildest in use, and what ONNX Runtime's fp16 converter clips the others to.
_MASKED_BELOW = -5e3
_FAR = 10
"""Values this many times larger than the next are of another kind: masks or outliers."""
_FEW = 8
"""Fewer values than this tell little about their own spread."""
_PEAK_TO_RMS = 5
_WIDEST_LOGITS = 100


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean())) if values.size else 0.0


def _masked(expected: Array) -> Array:
    """The very low values that stand well apart from the rest."""
    if not (expected < _MASKED_BELOW).any():
        return np.zeros(expected.shape, bool)
    levels = np.unique(expected)
    gaps = np.flatnonzero((levels[:-1] < _MASKED_BELOW) & (levels[:-1] / _FAR < levels[1:]))
    return np.asarray(expected <= (levels[gaps[-1]] if gaps.size else -np.inf))


def _are_probabilities(values: Array) -> bool:
    return bool(values.size and values.min() >= 0 and 0 < values.max() <= 1)


def _typical(sizes: Array) -> float:
    """The standard deviation, if these are the sizes of normal values. Zeros and outliers do not count."""
    if not (sizes := sizes[sizes > 0]).size:
        return 0.0
    steps = np.quantile(sizes, np.linspace(0.25, 1, 16), method="lower")
    if (jumps := np.flatnonzero(steps[2:] > _FAR * steps[:-2])).size:
        sizes = sizes[sizes <= _FAR * steps[jumps[0]]]
    return float(np.quantile(sizes, 0.9, method="lower")) / 1.64


def scale_of(expected: Array, others: Sequence[Array] = ()) -> Array:
    """For each value, the size of an error that would drown it. `others` are this output on other inputs."""
    shape, expected = expected.shape, np.atleast_1d(expected.squeeze()).astype(np.float64)
    live = np.isfinite(expected) & ~_masked(expected)
    scale = np.where(np.isfinite(expected), np.abs(expected), 1)
    if live.any():
        values = np.where(live, expected, 0)
        moves = []
        for other in (other.reshape(values.shape) for other in others if other.shape == shape):
            move = np.where(live & np.isfinite(other) & ~_masked(other), np.abs(other - values), 0)
            if (move > 2 * _FP32_ROUNDING * np.abs(values)).any():
                moves.append(move)
        scale = np.where(live, _live_scale(values, live, moves), scale)
    return scale.reshape(shape)


def _live_scale(values: Array, live: Array, moves: list[Array]) -> Array:
    size = np.abs(values)
    spread = np.minimum(np.abs(values - np.median(values[live])), size)
    spread[spread <= _FP32_ROUNDING * size] = 0
    are_probabilities = _are_probabilities(values[live])
    if live.sum() < _FEW or not spread.any():
        moved = np.median(moves, axis=0) if moves else size
        # A saturated probability hardly moves, and is still rounded.
        least = size.max() / _FAR if are_probabilities else float(np.median(moved[live]))
        return np.asarray(np.maximum(moved, least or size.max() or 1.0))
    if are_probabilities:
        # Here the few large values are the ones that matter.
        return np.asarray(np.maximum(spread, _rms(spread[live])))
    # A bias spreads the values too, but says nothing of the input.
    signal = np.minimum(spread, np.max(moves, axis=0)) if moves else spread
    scale = np.maximum(signal / 2, _typical(signal) or _typical(spread))
    for axis in np.flatnonzero(np.array(values.shape) >= _FEW):
        # A value near zero in a large row or column is rounded like its neighbours.
        scale = np.maximum(scale, np.median(signal, axis=axis, keepdims=True))
    is_outlier = spread > _PEAK_TO_RMS * _typical(spread)
    return np.asarray(np.where(is_outlier, np.maximum(scale, spread / 2), scale))


def scaled_error(actual: Array, expected: Array, scale: Array) -> float:
    """At fp32. The tolerance is made for logits, so values much larger or smaller are brought to their size."""
    if actual.shape != expected.shape:
        return float("inf")
    error = absolute_error(actual, expected)
    if expected.dtype.kind != "f":
        return float(error.max(initial=0))
    largest = peak(expected) or 1.0
    unit = np.minimum(largest if largest < 1 else max(largest / 10, 1), _PEAK_TO_RMS * scale)
    # Beside a large offset, the last bit alone can be more than the tolerance.
    rounding = _FP32_ROUNDING * np.where(np.isfinite(expected), np.abs(expected), 0)
    return float(((error - rounding) / unit).max(initial=0))


def is_one_row(output: Array) -> bool:
    return output.dtype.kind == "f" and output.size > 1 and output.squeeze().ndim == 1


def with_original_masks(actual: Array, expected: Array) -> Array:
    """A 16-bit type cannot hold -1e9, and any value that is low enough masks as well."""
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return actual
    masked = _masked(expected)
    lowest = float(expected[~masked].min(initial=0))
    return np.where(masked & (actual < min(_MASKED_BELOW, _FAR * lowest)), expected, actual)


@dataclass(frozen=True)
class Cost:
    kl: float
    """A KL divergence, or the one that takes the same share of its budget."""
    reason: str


def cost_of(actual: Array, expected: Array, scale: Array, precision: Precision) -> Cost:
    """At reduced precision, the worst of several measures. The shapes are equal and the errors finite."""
    budget, limit = BUDGETS[precision], _RELATIVE_BUDGETS[precision]
    if expected.dtype.kind != "f":
        # The commonest value, such as CTC's blank, must not outvote the rest.
        telling = expected.size - np.unique(expected, return_counts=True)[1].max(initial=0)
        wrong = int((actual != expected).sum())
        share = wrong / (telling or expected.size or 1)
        return Cost(budget.mean_kl * (share / (1 - budget.agreement)) ** 2, f"{wrong} of {expected.size} values differ")

    live = np.isfinite(expected) & ~(_masked(expected) & (actual == expected))
    ours, theirs = (np.where(live, values, 0).astype(np.float64) for values in (actual, expected))
    # The 16-bit type may round an offset, as long as that leaves most of the signal.
    rounding = np.minimum(np.abs(theirs) * _LAST_BIT[precision], scale / 4)
    error = np.sign(ours - theirs) * np.maximum(np.abs(ours - theirs) - rounding, 0)
    relative = _relative_error(error[live], theirs[live], scale[live], limit)
    costs = [Cost(budget.mean_kl * (relative / limit) ** 2, f"relative error {relative:.2g} (budget {limit:.2g})")]
    if gain := _gain(theirs[live] + error[live], theirs[live], scale[live]):
        costs.append(Cost(budget.mean_kl * (2 * gain / limit) ** 2, f"its scale is off by {gain:.0%} or more"))
    are_probabilities = _are_probabilities(expected)
    for axis in range(expected.ndim if are_probabilities else 0):
        if expected.shape[axis] > 1 and np.allclose(theirs.sum(axis), 1, atol=1e-3):
            total = float(ours.sum(axis).mean())
            costs.append(Cost(budget.mean_kl * ((total - 1) / limit) ** 2, f"its probabilities sum to {total:.3g}"))
    if is_one_row(expected) and live.any() and np.ptp(theirs[live]) < _WIDEST_LOGITS:
        rows = (theirs + error)[live], theirs[live]
        logits = [np.log(np.maximum(row, 1e-9)) if are_probabilities else row for row in rows]
        (kl,) = step_kl(*(row[None, None] for row in logits))
        costs.append(Cost(kl, f"KL divergence {kl:.2g}"))
    return max(costs, key=lambda cost: cost.kl)


def _relative_error(error: Array, expected: Array, scale: Array, limit: float) -> float:
    """The root mean square, unless a few values are far worse than that."""
    if _are_probabilities(expected):
        return max(_rms(error) / _rms(scale), peak(error) / peak(scale) / _PEAK_TO_RMS)
    worst = float(np.abs(error / scale).max(initial=0))
    # A deep network magnifies rounding in a few of many frames, but not until a value is drowned.
    is_rounding = worst < min(1, limit * error.size**0.5 / _FEW)
    return max(_rms(error / scale), 0 if is_rounding else worst / _PEAK_TO_RMS)


def _gain(actual: Array, expected: Array, scale: Array) -> float:
    """How far the slope of one on the other is from 1, less three standard errors. Rounding hardly moves it."""
    if expected.size < _FEW:
        return 0.0
    ours, theirs = ((values - np.average(values, weights=scale**-2.0)) / scale for values in (actual, expected))
    if not (energy := float(theirs @ theirs)) or energy**2 < _FEW / 2 * (theirs**4).sum():
        return 0.0
    slope = float(ours @ theirs) / energy
    return max(abs(slope - 1) - 3 * float(np.linalg.norm(theirs * (ours - slope * theirs))) / energy, 0.0)


def pattern_of(actual: Array, expected: Array) -> str | None:
    """What became of the output, if it is something simple."""
    if actual.shape != expected.shape or expected.dtype.kind != "f":
        return None
    masked = _masked(expected)
    live = np.isfinite(expected) & ~masked
    ours, theirs = actual[live].astype(np.float64), expected[live].astype(np.float64)
    if not ours.size or not np.isfinite(ours).all():
        return None
    if ours.size > 1 and np.ptp(theirs):
        if not np.ptp(ours):
            return f"every value is {ours[0] + 0:.3g}"
        small = np.abs(ours - theirs).max() / 100
        ratio = float(ours @ theirs / (theirs @ theirs))
        if abs(ratio - 1) > 1e-3 and np.abs(ours - ratio * theirs).max() < small:
            return f"its values are {ratio:.3g} times the original's"
        if _rms(np.sort(ours) - np.sort(theirs)) < _rms(ours - theirs) / 1000:
            return "it has the original's values in another order"
    return "values that the original masks are not masked" if (actual[masked] > _MASKED_BELOW).any() else None


def label(number: int) -> str:
    return f"label-{number}"


def top_labels(outputs: Tensors) -> Window:
    """Of each output that is one row of scores."""
    rows = [row for out in outputs.values() if out.dtype.kind == "f" and (row := out.squeeze()).ndim == 1]
    labels = [int(row.argmax()) for row in rows if len(row)]
    return Window(tokens=labels, text=" ".join(map(label, labels)), outputs=list(outputs))


def jittered(feed: Tensors, seed: int) -> Tensors:
    return {name: jitter(array, seed) if array.dtype.kind == "f" else array for name, array in feed.items()}


def pair(tensors: Tensors, names: list[str]) -> Tensors:
    """The tensors under these names: by name where they have it, and the rest by position."""
    spare = iter(array for name, array in tensors.items() if name not in names)
    found = {name: tensors[name] if name in tensors else next(spare, None) for name in names}
    return {name: array for name, array in found.items() if array is not None}
