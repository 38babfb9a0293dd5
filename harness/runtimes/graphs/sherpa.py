"""sherpa-onnx's Whisper: all layers' caches in one tensor of fixed length, written at an offset."""

import numpy as np

from harness.arrays import Array, Tensors
from harness.graphs.protocol import PRESENT, ModelShape
from harness.runtimes.graphs.driver import Driver, Parts

_SELF_CACHE = ("in_n_layer_self_k_cache", "in_n_layer_self_v_cache")
_CROSS = {"n_layer_cross_k": "key", "n_layer_cross_v": "value"}


class SherpaWhisper(Driver):
    def __init__(self, parts: Parts, model_shape: ModelShape) -> None:
        super().__init__(parts.encoder, [parts.later])
        self._cache_shape = model_shape.cache_shape
        self._positions = (parts.later.shape(_SELF_CACHE[0]) or (None,) * 4)[2] or model_shape.positions or 0

    @staticmethod
    def fits(parts: Parts, model_shape: ModelShape) -> bool:
        return _SELF_CACHE[0] in parts.later.input_names

    @property
    def decodes_batches(self) -> bool:
        shape = self.decoders[0].shape("tokens")
        return bool(shape and shape[0] is None)

    def takes_batch(self, features: Tensors) -> bool:
        return bool(self.decodes_batches and self.encoder and self.encoder.takes_batches)

    @property
    def has_cache(self) -> bool:
        return True

    def encode(self, features: Tensors) -> Tensors:
        """Gives the cross-attention cache layer by layer with its heads split, as the reference has it."""
        assert self.encoder
        outputs = self.encoder.run({"mel": features["input_features"]})
        return {
            f"{PRESENT}{number}.encoder.{kind}": layer.reshape(*layer.shape[:2], *self._cache_shape).swapaxes(1, 2)
            for name, kind in _CROSS.items()
            for number, layer in enumerate(outputs[name])
        }

    def start(self, features: Tensors, encoded: Tensors, prompt: list[int]) -> Array:
        self._state = {}
        for name, kind in _CROSS.items():
            layers = np.stack([layer.swapaxes(1, 2) for key, layer in encoded.items() if key.endswith(kind)])
            self._state[name] = layers.reshape(*layers.shape[:3], -1)
        count, batch, _, width = self._state[name].shape
        self._state |= {name: np.zeros((count, batch, self._positions, width), np.float32) for name in _SELF_CACHE}
        self._offset = 0
        return self._call(np.array([prompt] * batch))

    def step(self, tokens: Array) -> Array:
        return self._call(tokens[:, None])[:, -1]

    def reorder(self, rows: Array) -> None:
        self._state = {name: value[:, rows] for name, value in self._state.items()}

    def _call(self, tokens: Array) -> Array:
        graph = self.decoders[0]
        outputs = graph.run(self._state | {"tokens": tokens, "offset": np.array([self._offset])})
        self._state = self._state | {name: outputs[name.replace("in_", "out_", 1)] for name in _SELF_CACHE}
        self._offset += tokens.shape[1]
        return graph.main_output(outputs, "logits")
