"""All that the reference did for a case, as plain data. Only the reference's tensors are ever kept."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from harness.arrays import Array, Tensors
from harness.errors import ShapeError

HIDDEN = "hidden"
"""Among an encoder's outputs: its main one."""
LENGTHS = "frames of each row"
"""Among them too, if its decoder stops by them."""

_ARRAYS = ("logits", "base_logits", "detection_logits", "alignment")
_FACTS = ("prompt", "path", "outcome", "no_speech", "times")


Outcome = Literal["keep", "retry", "skip"]


@dataclass(frozen=True)
class Attempt:
    """One try at one window of a clip that is decoded window by window. Lengths are in frames."""

    seek: int
    frames: int
    """Of the whole clip, padded to at least one window."""
    audible_frames: int
    temperature: float
    beams: int
    limit: int
    """The most new tokens."""


@dataclass
class Call:
    """One call of the model: a window of a clip, or a pass of a probe."""

    features: Tensors
    encoded: Tensors
    """The encoder's outputs; of a lone graph, all its outputs."""
    logits: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    """[batch, steps, vocabulary], before any rule."""
    prompt: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=list)
    """The id chosen at each step."""
    base_logits: Array | None = None
    """Along the same path, without the adapter."""
    detection_logits: Array | None = None
    """Those from which the model told the language."""
    scales: Tensors = field(default_factory=dict)
    """Of a lone graph: what the error of each value of each output is measured against."""
    attempt: Attempt | None = None
    outcome: Outcome = "keep"
    no_speech: float = 0.0
    """The probability that the window holds none, if a threshold asks for it."""
    alignment: Array | None = None
    """[tokens, frames]: the attention from which `times` come."""
    times: list[float] | None = None
    """When each token starts, in seconds from the window's start."""
    rivals: list[list[int]] = field(default_factory=list)
    """Other paths that scored almost as well. They go into the trace, and are not stored here."""

    @property
    def rows(self) -> int:
        return len(next(iter(self.features.values())))

    @property
    def hidden(self) -> Array | None:
        return self.encoded.get(HIDDEN)

    def packed(self) -> Tensors:
        facts = {name: getattr(self, name) for name in _FACTS} | {"attempt": self.attempt and vars(self.attempt)}
        arrays = {name: array for name in _ARRAYS if (array := getattr(self, name)) is not None}
        arrays["facts"] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        groups = {"features": self.features, "encoded": self.encoded, "scales": self.scales, "arrays": arrays}
        named = [(f"{group}/{name}", array) for group, tensors in groups.items() for name, array in tensors.items()]
        # The files keep no order, so the names do.
        return {f"{number:06}/{name}": array for number, (name, array) in enumerate(named)}

    @classmethod
    def unpacked(cls, flat: Tensors) -> "Call":
        groups: dict[str, Tensors] = defaultdict(dict)
        for key in sorted(flat):
            _, group, name = key.split("/", 2)
            groups[group][name] = flat[key]
        fields = json.loads(groups["arrays"].pop("facts").tobytes()) | groups["arrays"]
        fields["attempt"] = fields["attempt"] and Attempt(**fields["attempt"])
        return cls(groups["features"], groups["encoded"], scales=groups["scales"], **fields)


def encoded_as(hidden: Array | None) -> Tensors:
    return {} if hidden is None else {HIDDEN: hidden}


def without_padding(frames: Array, lengths: Array) -> Array:
    """[batch, frames, width], cut to its longest row. Padding holds anything, so a row's last frame takes its place."""
    if lengths.max() > frames.shape[1]:
        raise ShapeError(f"the encoder gives {frames.shape[1]} frames, and {lengths.max()} are to be read")
    places = np.minimum(np.arange(max(lengths.max(), 1)), np.maximum(lengths[:, None] - 1, 0))
    return np.take_along_axis(frames, places[:, :, None], axis=1)


Keep = Callable[[Call], None]
"""Stores a call as soon as it is made."""


@dataclass(frozen=True)
class Recording:
    """Its calls are read one at a time, so that a long clip takes no more memory than a short one."""

    calls: int
    read: Callable[[int], Call]

    def __iter__(self) -> Iterator[Call]:
        return map(self.read, range(self.calls))
