"""The reference's tensors, and the flat form in which the cache keeps them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.arrays import Array, Tensors


@dataclass
class Pass:
    """One pass of the reference in full. Only the reference's tensors are ever kept."""

    features: Tensors
    encoded: Tensors
    """The encoder's outputs; of a lone graph, all its outputs."""
    logits: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    prompt: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=list)

    @property
    def rows(self) -> int:
        return len(next(iter(self.features.values())))


def pack(passes: Sequence[Pass]) -> Tensors:
    flat: Tensors = {}
    for number, one in enumerate(passes):
        ids = {"prompt": np.array(one.prompt, np.int64), "path": np.array(one.path, np.int64)}
        groups = {"features": one.features, "encoded": one.encoded, "rest": ids | {"logits": one.logits}}
        for group, tensors in groups.items():
            for name, array in tensors.items():
                # The files keep no order, so the names do.
                flat[f"{len(flat):06}/{number}/{group}/{name}"] = array
    return flat


def unpack(flat: Tensors) -> list[Pass]:
    passes: dict[str, dict[str, Tensors]] = {}
    for key in sorted(flat):
        _, number, group, name = key.split("/", 3)
        passes.setdefault(number, {"features": {}, "encoded": {}, "rest": {}})[group][name] = flat[key]
    return [
        Pass(p["features"], p["encoded"], p["rest"]["logits"], p["rest"]["prompt"].tolist(), p["rest"]["path"].tolist())
        for p in passes.values()
    ]
