"""Pairs the reference's inner tensors with a candidate's, by size and value. Names play no part in it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np

from harness.arrays import Array
from harness.graphs.protocol import Weight

THRESHOLD = 10
"""A tensor differs if its error is so many times its noise. Correct exports stay below 4."""
_SURELY_AGREES = 4
# Unrelated tensors are about 1 apart, even at the best scale.
_RESEMBLES = 0.6
_AGREES_AT_MOST = 0.3
# An error below this is no sign of a tensor that the export only lays out or scales in another way.
_SMALL = 1e-3
_SUMS = 251
_MASKED = -1e8

View = Literal["whole", "last", "whole without bias", "last without bias"]
"""A cached step computes only the last position, and a fused operator may add a bias later."""


class Sketch(NamedTuple):
    """Signed sums that cover every value, and keep distances between tensors about as they are."""

    size: int
    sums: Array


@cache
def _signs(count: int) -> Array:
    return np.random.default_rng(0).choice([-1.0, 1.0], count)


def sketch(values: Array) -> Sketch:
    def folded(flat: Array) -> Array:
        rows, rest = divmod(flat.size, _SUMS)
        sums: Array = np.einsum("i,ij->j", _signs(rows), flat[: flat.size - rest].reshape(rows, _SUMS))
        sums[:rest] += flat[flat.size - rest :]
        return sums

    flat = values.reshape(-1)
    with np.errstate(invalid="ignore"):
        if not np.abs(sums := folded(flat)).max() < -_MASKED:
            sums = folded(np.where(flat < np.float64(_MASKED), 0, flat))
    return Sketch(flat.size, sums)


def distances(rows: Array, expected: Array) -> Array:
    """Relative L2 errors. Infinite for a row that is not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.linalg.norm(rows - expected, axis=-1) / (np.linalg.norm(expected) or 1e-30)
    return np.asarray(np.nan_to_num(errors, nan=np.inf, posinf=np.inf))


def unlikeness(rows: Array, expected: Array) -> Array:
    """The relative error that is left at the best scale: from 0 to 1."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        cosines = rows @ expected / np.linalg.norm(rows, axis=-1) / np.linalg.norm(expected)
        return np.asarray(np.sqrt(np.maximum(1 - np.nan_to_num(cosines) ** 2, 0)))


@dataclass
class Expected:
    """A tensor of the reference."""

    module: str
    """The one whose own code computed it."""
    views: dict[View, Sketch]
    parents: frozenset[int]
    """The nearest such tensors that it was computed from, by their place in the list."""
    is_output: bool = True
    """Of a module that has no others inside it."""
    name: str | None = None
    """If the reference is a graph too. A tensor that keeps its name is paired however far off it is."""
    noise: dict[View, float] = field(default_factory=dict)


@dataclass
class Found:
    """A node of the candidate, with one of its outputs."""

    name: str
    node: str | None
    file: str | None
    parents: list[int]
    weights: Sequence[Weight]
    sketch: Sketch | None
    """None if no tensor of the reference has its size."""


class Pair(NamedTuple):
    found: int
    view: View
    error: float
    over_noise: float

    @property
    def agrees(self) -> bool:
        return self.over_noise <= THRESHOLD and self.error <= _AGREES_AT_MOST


class Pairing:
    def __init__(self, expected: list[Expected], found: list[Found]) -> None:
        self.expected, self.found = expected, found
        places = defaultdict(list)
        for place, node in enumerate(found):
            if node.sketch:
                places[node.sketch.size].append((place, node.sketch.sums))
        self._by_size = {size: tuple(map(np.array, zip(*rows, strict=True))) for size, rows in places.items()}
        self.equals: dict[int, list[Pair]] = {}
        """For each expected tensor, all that agree with it, the closest first."""
        self.claimed: dict[int, set[str]] = defaultdict(set)
        """For each found tensor that is right, the modules that it is right for."""
        for index, one in enumerate(expected):
            pairs = self.matches(one.views, one.noise)
            for pair in pairs:
                self.claimed[pair.found].add(one.module)
            if pairs := [pair for pair in pairs if pair.view in ("whole", "last")]:
                self.equals[index] = pairs

    def matches(self, views: dict[View, Sketch], noise: dict[View, float]) -> list[Pair]:
        pairs = []
        for view, (size, sums) in views.items():
            if size in self._by_size and view in noise:
                places, rows = self._by_size[size]
                errors = distances(rows, sums)
                for row in np.flatnonzero(errors <= THRESHOLD * noise[view]):
                    pairs.append(Pair(int(places[row]), view, float(errors[row]), float(errors[row] / noise[view])))
        return sorted((pair for pair in pairs if pair.agrees), key=lambda pair: pair.over_noise)

    def pair_with(self, index: int, place: int, views: Sequence[View] = ()) -> Pair | None:
        """In the closest of these views, or of all."""
        one, other = self.expected[index], self.found[place].sketch
        errors = {
            view: float(distances(other.sums, own.sums))
            for view, own in one.views.items()
            if other and own.size == other.size and (view in views or not views)
        }
        view = min(errors, key=lambda view: errors[view], default=None)
        return None if view is None else Pair(place, view, errors[view], errors[view] / one.noise[view])

    @cached_property
    def partners(self) -> dict[int, Pair]:
        """Also of tensors that differ, where two resemble each other more than either does any other."""
        partners = {index: pairs[0] for index, pairs in self.equals.items()}
        nearest: dict[int, tuple[float, int]] = {}
        least = np.full(len(self.found), np.inf)
        is_claimed = np.isin(np.arange(len(self.found)), list(self.claimed))
        for index, one in enumerate(self.expected):
            for size, sums in one.views.values():
                if size not in self._by_size:
                    continue
                places, rows = self._by_size[size]
                # Of two that differ only in scale, the one nearer in value is meant.
                scores = unlikeness(rows, sums) + 1e-3 * np.minimum(distances(rows, sums), 1)
                least[places] = np.minimum(least[places], scores)
                scores[is_claimed[places]] = np.inf
                best = float(scores.min()), int(places[scores.argmin()])
                nearest[index] = min(nearest.get(index, best), best)
        by_name: dict[str | None, int] = {
            one.name: place for place, one in enumerate(self.found) if place not in self.claimed
        }
        for index, (score, place) in nearest.items():
            resembles = score < _RESEMBLES and score <= 1.05 * least[place]
            chosen = by_name.get(self.expected[index].name, place if resembles else None)
            if index not in partners and chosen is not None and (pair := self.pair_with(index, chosen)):
                partners[index] = pair
        return partners

    @cached_property
    def ancestors(self) -> list[int]:
        """As bit masks."""
        masks: list[int] = []
        for one in self.expected:
            masks.append(0)
            for parent in one.parents:
                masks[-1] |= masks[parent] | 1 << parent
        return masks

    @cached_property
    def suspects(self) -> list[int]:
        """Those that do not agree. One that was fused away is cleared if a tensor computed from it agrees."""
        cleared = surely = 0
        for index, (pair, *_) in self.equals.items():
            # Zeros would agree whatever came before them.
            if self.expected[index].views[pair.view].sums.any():
                cleared |= self.ancestors[index]
                surely |= self.ancestors[index] if pair.over_noise <= _SURELY_AGREES else 0

        def is_cleared(index: int) -> bool:
            is_slightly_off = index in self.partners and self.partners[index].error < _SMALL
            return bool((surely if is_slightly_off else cleared) >> index & 1)

        return [index for index in range(len(self.expected)) if index not in self.equals and not is_cleared(index)]

    def first_range(self) -> list[int]:
        """The first suspect that has a partner, after the suspects that it was computed from."""
        end = next((index for index in self.suspects if index in self.partners), None)
        if end is None:
            return self.suspects
        return [index for index in self.suspects if self.ancestors[end] >> index & 1] + [end]

    def last_agreeing(self, index: int) -> int | None:
        return max((other for other in self.equals if self.ancestors[index] >> other & 1), default=None)

    def is_sudden(self, index: int) -> bool:
        """An error that only creeps over the threshold did not start here."""
        before = [self.equals[parent][0].over_noise for parent in self.expected[index].parents if parent in self.equals]
        return index not in self.partners or self.partners[index].over_noise > 3 * max(before, default=0.0)

    def read_soon_after(self, index: int, hops: int) -> list[int]:
        """The found tensors that are not right, and are computed in a few nodes from one that equals this."""
        depth = {pair.found: 0 for pair in self.equals.get(index, ())}
        for place in range(min(depth, default=len(self.found)), len(self.found)):
            before = [depth[parent] for parent in self.found[place].parents if parent in depth]
            if before and min(before) < hops and place not in self.claimed:
                depth[place] = min(before) + 1
        return [place for place, hop in depth.items() if hop]
