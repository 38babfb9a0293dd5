"""sherpa-onnx's Whisper: all layers' caches in one tensor of fixed length, written at an offset."""

from collections.abc import Sequence

import numpy as np

from harness.arrays import Array, Tensors
from harness.crashes import enter_stage
from harness.errors import describe, require_resources
from harness.families.kinds.family import Family
from harness.graphs.protocol import PRESENT, ModelShape
from harness.results import Stage
from harness.runtimes.graphs.driver import Driver, Parts
from harness.specs import GraphFile
from harness.trace import Problem
from harness.wording import count, names

_SELF_CACHE = ("in_n_layer_self_k_cache", "in_n_layer_self_v_cache")
_CROSS = {"n_layer_cross_k": "key", "n_layer_cross_v": "value"}
_SHORT = 1100
_IDS = ("sot", "eot", "blank_id", "translate", "transcribe", "no_timestamps", "no_speech", "sot_sequence")
# With the name of each in the model's config.
_SIZES = {
    "n_mels": "num_mel_bins",
    "n_vocab": "vocab_size",
    "n_text_layer": "decoder_layers",
    "n_text_ctx": "max_target_positions",
    "n_text_state": "d_model",
}


def _metadata_problem(metadata: dict[str, str], family: Family) -> str | None:
    is_multilingual = bool(family.language_choices()) or metadata.get("is_multilingual") == "1"
    needed = [*_IDS, *_SIZES, "is_multilingual", *["all_language_tokens", "all_language_codes"] * is_multilingual]
    advice = "Write the metadata as sherpa-onnx's export script does."
    if missing := [key for key in needed if not metadata.get(key)]:
        return f"the encoder's metadata lacks {names(missing, 8)}\n{advice}"
    expected = {key: getattr(family.config, name) for key, name in _SIZES.items()} | {
        "is_multilingual": int(is_multilingual)
    }
    wrong = [f"{key} is {metadata[key]}, not {size}" for key, size in expected.items() if metadata[key] != str(size)]
    if len(metadata["sot_sequence"].split(",")) != (length := 3 if is_multilingual else 1):
        wrong.append(f"sot_sequence is {metadata['sot_sequence']}, and must have {count(length, 'id')}")
    return f"in the encoder's metadata, {names(wrong, 8)}\n{advice}" if wrong else None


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

    def unusable(self, files: Sequence[GraphFile], family: Family) -> dict[Stage, Problem]:
        """What would stop sherpa-onnx itself, though the graphs compute the right numbers."""
        problems: dict[Stage, str | None] = {
            "prompt": _metadata_problem(next((one.metadata for one in files if "mel" in one.inputs), {}), family),
            "encoder": self._length_problem(family),
            "prefill": self._order_problem(),
        }
        return {
            stage: Problem(code="runtime-cannot-use", message=f"sherpa-onnx cannot use it: {problem}")
            for stage, problem in problems.items()
            if problem
        }

    def _length_problem(self, family: Family) -> str | None:
        assert self.encoder
        advice = (
            "It feeds a clip's own frames and 1,000 more. Export the encoder with a free length, as its script does."
        )
        enter_stage("encoder")
        try:
            outputs = self.encoder.run({"mel": np.zeros((1, family.config.num_mel_bins, _SHORT), np.float32)})
        except Exception as error:
            require_resources(error)
            return f"the encoder does not take {_SHORT:,} frames\n{describe(error)}\n{advice}"
        frames = outputs[next(iter(_CROSS))].shape[2]
        if frames not in (_SHORT // 2, family.config.max_source_positions):
            return f"the encoder makes {frames} positions of {_SHORT:,} frames\n{advice}"
        declared = (self.decoders[0].shape(next(iter(_CROSS))) or (None,) * 4)[2]
        return (
            f"the decoder takes only {declared} positions of audio\n{advice}"
            if declared not in (None, frames)
            else None
        )

    def _order_problem(self) -> str | None:
        assert self.encoder
        decoder, caches = self.decoders[0], [name.replace("in_", "out_", 1) for name in _SELF_CACHE]
        for found, expected in (
            (self.encoder.output_names, [*_CROSS]),
            (decoder.input_names, ["tokens", *_SELF_CACHE, *_CROSS, "offset"]),
            (decoder.output_names, ["logits", *caches]),
        ):
            if found[: len(expected)] != expected:
                return f"it binds tensors by position, and expects {', '.join(expected)}, not {', '.join(found)}"
        return None

    def start(self, features: Tensors, encoded: Tensors, prompt: list[int]) -> Array:
        self._state = {}
        for name, kind in _CROSS.items():
            layers = np.stack([layer.swapaxes(1, 2) for key, layer in encoded.items() if key.endswith(kind)])
            self._state[name] = layers.reshape(*layers.shape[:3], -1)
        depth, batch, _, width = self._state[name].shape
        self._state |= {name: np.zeros((depth, batch, self._positions, width), np.float32) for name in _SELF_CACHE}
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
