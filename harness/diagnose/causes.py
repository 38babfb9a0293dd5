"""What is wrong in a module that differs. Each cause is measured: by its weights, or by repeating its output."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from harness.arrays import Array
from harness.diagnose.pairing import Pair, Pairing, distances, unlikeness
from harness.diagnose.watching import views_of, weights_of
from harness.families.kinds.family import to_array

_SAMPLE = 2048
_RESEMBLES = 0.5
# A merge or a weight norm that is computed in another order moves the last bit.
_SAME = 5e-7
_MOST_PACKED = 3
_EPSILONS = (0.0, *(10.0**power for power in range(-12, 1)))
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "ReLU": functional.relu,
    "GELU": functional.gelu,
    "GELU's tanh approximation": partial(functional.gelu, approximate="tanh"),
    "GELU's sigmoid approximation": lambda x: x * torch.sigmoid(1.702 * x),
    "SiLU": functional.silu,
    "tanh": torch.tanh,
    "a sigmoid": torch.sigmoid,
}


def sample_of(values: Array) -> Array:
    """The same places of any array of that shape."""
    places = np.random.default_rng(0).integers(values.size, size=_SAMPLE)
    return np.asarray(values[np.unravel_index(places, values.shape)] if values.ndim else values[None], np.float64)


def layouts(stored: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """The ways in which a graph may hold a weight of that shape: transposed, or packed with others."""
    parts, stored = stored.size // int(np.prod(shape)), stored.squeeze()
    wanted = tuple(size for size in shape if size != 1)
    for axis in range(stored.ndim if parts > 1 else min(stored.ndim, 1)):
        for part in np.split(stored, parts, axis) if stored.shape[axis] % parts == 0 else ():
            yield from (one.reshape(shape) for one in (part, part.T)[: part.ndim] if one.shape == wanted)


def with_norm_folded(trained: Array, stored: Array) -> Array | None:
    """A convolution's weight with a scale for each channel, if that accounts for `stored` and one scale does not."""
    if trained.ndim < 3:
        return None
    rows, others = (x.reshape(len(x), -1).astype(np.float64) for x in (trained, stored))
    folded = rows * ((rows * others).sum(axis=1) / np.maximum(np.square(rows).sum(axis=1), 1e-30))[:, None]
    with_one_scale = unlikeness(others.ravel(), rows.ravel())
    is_folded = with_one_scale > max(2 * distances(folded.ravel(), others.ravel()), 1e-3) and others.any()
    return folded.reshape(trained.shape) if is_folded else None


@dataclass(frozen=True)
class WeightFinding:
    found: int | None
    """The node that reads it. None if nothing in the export resembles it."""
    change: str | None = None
    """None if it is the trained one."""


class Weights:
    """Looks the reference's weights up among those that the candidate has read."""

    def __init__(self, pairing: Pairing, base: dict[str, Array], rounding: float) -> None:
        """`base` has samples of the weights that the adapter changed, as they were before."""
        self._pairing, self._base, self._same = pairing, base, max(rounding, _SAME)

    def of(self, name: str, module: torch.nn.Module, at: int | None = None) -> list[WeightFinding]:
        """`at` is a node that is known to compute the module's product."""
        weights = {part: to_array(weight) for part, weight in weights_of(module).items()}
        # Exporters leave out a bias of zeros and a gain of ones.
        needed = {part: x for part, x in weights.items() if x.any() and not (x == 1).all()}
        found = {part: self._find(name, part, trained, at) for part, trained in needed.items()}
        # If its weight is not there, a bias that looks like its own is another module's.
        return [found["weight"]] if "weight" in found and found["weight"].found is None else list(found.values())

    def _find(self, name: str, part: str, trained: Array, at: int | None) -> WeightFinding:
        sample, best = sample_of(trained), (np.inf, -1, trained)
        for place, one in enumerate(self._pairing.found):
            # A tied or equal weight that serves another module says nothing of this one.
            if name not in self._pairing.claimed.get(place, (name,)):
                continue
            for weight in one.weights:
                if weight.size % trained.size or weight.size > _MOST_PACKED * trained.size:
                    continue
                for values in layouts(weight.load(), trained.shape):
                    own = sample_of(values)
                    # The gains of all norms are near 1, and alike until that is taken off.
                    score = float(unlikeness(own - own.mean(), sample - sample.mean())) + 1e-3 * min(
                        float(distances(own, sample)), 1
                    )
                    is_its_own = place == at and part == "weight" and weight.size == trained.size
                    score = min(score, _RESEMBLES - (1.01 - score) / 100) if is_its_own else score
                    if score < best[0]:
                        best = score, place, values
        score, place, values = best
        if score > _RESEMBLES or with_norm_folded(trained, values) is not None:
            return WeightFinding(None)
        change = self._change(values.astype(np.float32), trained, self._base.get(f"{name}.{part}"))
        return WeightFinding(place, change and f"Its {part} {change}.")

    def _change(self, values: Array, trained: Array, base: Array | None) -> str | None:
        def equals(one: Array, other: Array) -> bool:
            return bool(distances(one.ravel(), other.ravel()) <= self._same)

        if equals(values, trained):
            return None
        if not values.any():
            return "is all zeros"
        if base is not None and equals(sample_of(values), base):
            return "is the base model's, without the adapter"
        error = float(distances(values.ravel(), trained.ravel()))
        for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
            rounded = to_array(torch.tensor(trained).to(dtype))
            if distances(values.ravel(), rounded.ravel()) < error / 10:
                return f"is the trained one, rounded to {name}"
        scale = float(np.vdot(values.astype(np.float64), trained) / np.square(trained, dtype=np.float64).sum())
        if equals(values, scale * trained):
            return f"is the trained one, scaled by {scale:.6g}"
        if base is not None:
            delta, own = sample_of(trained) - base, sample_of(values) - base
            if unlikeness(own, delta) < 0.01:
                return f"has the adapter's delta scaled by {own @ delta / (delta @ delta):.3g}"
        differs = np.abs(values - trained) > self._same * np.abs(trained).max()
        if differs.mean() < 0.9:
            return (
                f"{'differs' if values[differs].any() else 'is zeroed'} in {differs.sum():,} of {differs.size:,} values"
            )
        return f"differs from the trained one by {100 * error:.2g}%" if error < 0.9 else "is not the trained one"


def repeated_by(
    pairing: Pairing, index: int, module: torch.nn.Module, arguments: tuple[Any, ...]
) -> tuple[Pair, str] | None:
    """A change to the module after which it gives a tensor that the candidate has, and has for nothing else."""
    results = []
    for cause, changed in _changes(module):
        views = views_of(changed(*arguments), changed if isinstance(changed, torch.nn.Module) else None)
        for pair in pairing.matches(views, pairing.expected[index].noise):
            if pair.found not in pairing.claimed and views[pair.view].sums.any():
                results.append((pair, cause))
    return min(results, key=lambda result: ("bias" in result[0].view, round(result[0].over_noise)), default=None)


def _changes(module: torch.nn.Module) -> Iterator[tuple[str, Callable[..., torch.Tensor]]]:
    def with_(name: str, value: object) -> torch.nn.Module:
        changed = copy.copy(module)
        changed._parameters = dict(module._parameters)
        setattr(changed, name, torch.nn.Parameter(value, False) if isinstance(value, torch.Tensor) else value)
        return changed

    weights = dict(module.named_parameters(recurse=False))
    for name, weight in weights.items():
        yield f"Its {name} is zeroed or left out.", with_(name, torch.zeros_like(weight))
        if weight.ndim == 2:
            for turned in (weight.T.reshape(weight.shape), weight.reshape(weight.shape[::-1]).T):
                yield f"Its {name} is transposed.", with_(name, turned.contiguous())
    for name in ("eps", "variance_epsilon"):
        if (own := getattr(module, name, None)) is not None:
            # Far below the variance, one epsilon cannot be told from another.
            for value in sorted(_EPSILONS, key=lambda value: abs(value - own)):
                yield f"It computes as with an epsilon of {value:g}, not {own:g}.", with_(name, value)
    if not weights and "activation" in type(module).__module__:
        yield from ((f"It computes {name}.", function) for name, function in _ACTIVATIONS.items())
