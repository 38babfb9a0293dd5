"""One graph from the source and the target so far to logits. Every step runs the encoder again."""

import numpy as np

from harness.arrays import Array, Tensors
from harness.graphs.feeding import Port
from harness.graphs.layouts.driver import Driver


class WholeModel(Driver):
    def __init__(self, graph: Port) -> None:
        super().__init__(None, [graph])

    @property
    def has_cache(self) -> bool:
        return False

    def encode(self, features: Tensors) -> Tensors:
        return {}

    def start(self, features: Tensors, encoded: Tensors, prompt: list[int]) -> Array:
        self._values = features | {"decoder_input_ids": np.array([prompt] * len(next(iter(features.values()))))}
        return self._call()

    def step(self, tokens: Array) -> Array:
        ids = np.concatenate([self._values["decoder_input_ids"], tokens[:, None]], axis=1)
        self._values = self._values | {"decoder_input_ids": ids}
        return self._call()[:, -1]

    def reorder(self, rows: Array) -> None:
        self._values = {name: value[rows] for name, value in self._values.items()}

    def _call(self) -> Array:
        port, mask = self.decoders[0], np.ones_like(self._values["decoder_input_ids"])
        return port.main_output(port.run(self._values | {"decoder_attention_mask": mask}), "logits")
