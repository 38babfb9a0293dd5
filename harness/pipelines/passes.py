"""The reference's tensors, and the flat form in which the cache keeps them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from harness.arrays import Array, Tensors

_LOGITS = ("logits", "base_logits", "detection_logits")


@dataclass
class Pass:
    """One pass of the reference in full. Only the reference's tensors are ever kept."""

    features: Tensors
    encoded: Tensors
    """The encoder's outputs; of a lone graph, all its outputs."""
    logits: Array = field(default_factory=lambda: np.zeros(0, np.float32))
    prompt: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=list)
    base_logits: Array | None = None
    """Along the same path, without the adapter."""
    detection_logits: Array | None = None
    """Those from which the model told the language."""
    scales: Tensors = field(default_factory=dict)
    """Of a lone graph: what the error of each value of each output is measured against."""

    @property
    def rows(self) -> int:
        return len(next(iter(self.features.values())))


def pack(passes: Sequence[Pass]) -> Tensors:
    flat: Tensors = {}
    for number, one in enumerate(passes):
        ids = {"prompt": np.array(one.prompt, np.int64), "path": np.array(one.path, np.int64)}
        logits = {name: array for name in _LOGITS if (array := getattr(one, name)) is not None}
        groups = {"features": one.features, "encoded": one.encoded, "ids": ids, "logits": logits, "scales": one.scales}
        for group, tensors in groups.items():
            for name, array in tensors.items():
                # The files keep no order, so the names do.
                flat[f"{len(flat):06}/{number}/{group}/{name}"] = array
    return flat


def unpack(flat: Tensors) -> list[Pass]:
    passes: dict[str, dict[str, Tensors]] = {}
    for key in sorted(flat):
        _, number, group, name = key.split("/", 3)
        passes.setdefault(number, defaultdict(dict))[group][name] = flat[key]
    return [
        Pass(
            p["features"],
            p["encoded"],
            prompt=p["ids"]["prompt"].tolist(),
            path=p["ids"]["path"].tolist(),
            scales=p["scales"],
            **p["logits"],
        )
        for p in passes.values()
    ]
