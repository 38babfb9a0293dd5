"""One input through one driver, keeping count of the step that is running."""

import numpy as np

from harness import whereabouts
from harness.arrays import Array, Tensors, jitter
from harness.decoding import loop
from harness.families.kinds.family import Family
from harness.graphs.layouts.driver import BeamByBeam, Driver

# Enough to flip the rounding of quantised activations, and too little to move the logits much by itself.
_SHAKE = 1e-3

_LONG_PATH = 32


class Session:
    def __init__(self, driver: Driver, family: Family, features: Tensors, encoded: Tensors) -> None:
        self._driver = driver
        self._family = family
        self._features = features
        self._encoded = encoded
        self._decoder: loop.Decoder = driver
        self._step = 0

    def shaken(self) -> "Session":
        floats = {name: jitter(x, 0, _SHAKE) for name, x in self._encoded.items() if x.dtype.kind == "f"}
        return Session(self._driver, self._family, self._features, self._encoded | floats)

    def uncached(self, ids: list[int]) -> Array:
        self._step = 0
        whereabouts.enter("prefill", 0)
        self._decoder = self._driver
        logits = self._driver.start(self._features, self._encoded, ids)
        return logits[:, None] if logits.ndim == 2 else logits

    def step(self, tokens: Array) -> Array:
        self._step += 1
        whereabouts.enter("step", self._step)
        return self._decoder.step(tokens)

    def reorder(self, rows: Array) -> None:
        if self._decoder is self._driver and not self._driver.decodes_batches:
            self._decoder = BeamByBeam(self._driver)
        self._decoder.reorder(rows)

    def after(self, ids: list[int]) -> Array:
        logits: Array = self.uncached(ids)[0, -1]
        return logits

    def decode(self, prompt: list[int]) -> loop.Decoded:
        return loop.decode(self, lambda: self.uncached(prompt)[:, -1], self._family.search(self._features, prompt))

    def force(self, prompt: list[int], path: list[int]) -> Array:
        if not self._driver.has_cache and len(path) > _LONG_PATH:
            # Each step would repeat all those before it, and perhaps the encoder. The last one holds them all.
            logits = self.uncached(prompt + path[:-1])[:, -len(path) :]
            if logits.shape[1] == len(path):
                return logits
        return np.stack(loop.force(self, lambda: self.uncached(prompt)[:, -1], path), axis=1)
