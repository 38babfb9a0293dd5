"""An encoder, then a decoder with or without a cache: ours, Optimum's, transformers.js's and hand-made ones."""

import numpy as np

from harness.arrays import Array, Tensors
from harness.graphs.discovery import HIDDEN_NAMES
from harness.graphs.protocol import CROSS, BoundGraph, KeepsState, ModelShape, is_cross
from harness.recording import HIDDEN
from harness.runtimes.graphs.driver import Driver, Parts, as_past, empty_past, encoder_feed, takes_past


class EncoderDecoder(Driver):
    def __init__(self, parts: Parts, model_shape: ModelShape) -> None:
        super().__init__(parts.encoder, [parts.first, parts.later], parts.embed)
        self._cache_shape, self._masks_frames = model_shape.cache_shape, model_shape.masks_frames
        self._hidden_names = (*HIDDEN_NAMES, parts.encoder.main_name(*HIDDEN_NAMES))

    @staticmethod
    def fits(parts: Parts, model_shape: ModelShape) -> bool:
        return model_shape.audio_token is None

    @property
    def has_cache(self) -> bool:
        return takes_past(self.decoders)

    def takes_batch(self, features: Tensors) -> bool:
        return not self._masks_frames and super().takes_batch(features)

    def encode(self, features: Tensors) -> Tensors:
        assert self.encoder
        outputs = self.encoder.run(encoder_feed(self.encoder, features))
        return outputs | {HIDDEN: self.encoder.main_output(outputs, *HIDDEN_NAMES)}

    def start(self, features: Tensors, encoded: Tensors, prompt: list[int]) -> Array:
        first, hidden = self.decoders[0], encoded[HIDDEN]
        mask = encoded.get("encoder_attention_mask", None if self._masks_frames else features.get("attention_mask"))
        self._source = (
            dict.fromkeys(self._hidden_names, hidden)
            | {"encoder_attention_mask": np.ones(hidden.shape[:2], np.int64) if mask is None else mask}
            # The reference's cache has our names, when it stands in for the encoder's.
            | {name.replace(CROSS[0], mark): value for name, value in as_past(encoded).items() for mark in CROSS}
        )
        # A decoder that does not read the encoder's output cannot fill its own cross-attention cache.
        fills_cross = any(name in first.input_names for name in self._hidden_names)
        empty = empty_past(first, len(hidden), self._cache_shape)
        self._past = {name: value for name, value in empty.items() if fills_cross or not is_cross(name)}
        self._ids = np.array([prompt] * len(hidden))
        logits, present = self._call(first, self._ids)
        # Only the first call's cross-attention cache is real: a merged decoder's later ones are empty.
        self._source = self._source | {name: value for name, value in present.items() if is_cross(name) and value.size}
        return logits

    def step(self, tokens: Array) -> Array:
        self._ids = np.concatenate([self._ids, tokens[:, None]], axis=1)
        return self._call(self.decoders[1], tokens[:, None] if self.has_cache else self._ids)[0][:, -1]

    def reorder(self, rows: Array) -> None:
        # Every beam has the same source, so it only needs the right number of rows.
        if len(rows) != len(self._ids):
            declared = {"encoder_attention_mask", *self.decoders[1].input_names}
            self._source = {name: value[rows] for name, value in self._source.items() if name in declared}
        self._ids = self._ids[rows]
        self._past = {name: value[rows] for name, value in self._past.items()}

    def _call(self, graph: BoundGraph, ids: Array) -> tuple[Array, Tensors]:
        total = self._ids.shape[1]
        positions = np.arange(total - ids.shape[1], total)
        own_mask = np.ones_like(self._ids)
        names_source_mask = "encoder_attention_mask" in graph.input_names
        values = dict.fromkeys(("input_ids", "decoder_input_ids", "tokens"), ids) | {
            "decoder_attention_mask": own_mask,
            "attention_mask": own_mask if names_source_mask else self._source["encoder_attention_mask"],
            "position_ids": np.tile(positions, (len(ids), 1)),
            "cache_position": positions,
            "use_cache_branch": np.array([positions[0] > 0]),
        }
        if self.embed and "inputs_embeds" in graph.input_names:
            values["inputs_embeds"] = self.embedded(ids)
        outputs = self.last_outputs = graph.run(values | self._past | self._source)
        present = as_past(outputs)
        self._past = {name: value for name, value in present.items() if not is_cross(name)}
        return graph.main_output(outputs, "logits"), present


class Stateful(EncoderDecoder):
    """optimum-intel's decoder, which keeps its cache inside and is told by `beam_idx` which rows of it go on."""

    @staticmethod
    def fits(parts: Parts, model_shape: ModelShape) -> bool:
        return "beam_idx" in parts.later.input_names and isinstance(parts.later.graph, KeepsState)

    @property
    def has_cache(self) -> bool:
        return True

    def reorder(self, rows: Array) -> None:
        has_as_many = len(rows) == len(self._ids)
        super().reorder(rows)
        if has_as_many:
            self._source["beam_idx"] = rows
        else:
            # Its runtime starts with all the beams, so their number never changes within a sequence.
            self._call(self.decoders[0], self._ids)

    def _call(self, graph: BoundGraph, ids: Array) -> tuple[Array, Tensors]:
        assert isinstance(graph.graph, KeepsState)
        if ids.shape == self._ids.shape:
            graph.graph.reset_state()
            self._source["beam_idx"] = np.arange(len(ids))
        outputs = super()._call(graph, ids)
        self._source["beam_idx"] = np.arange(len(ids))
        return outputs


class WholeModel(Driver):
    def __init__(self, graph: BoundGraph) -> None:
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
        graph, mask = self.decoders[0], np.ones_like(self._values["decoder_input_ids"])
        return graph.main_output(graph.run(self._values | {"decoder_attention_mask": mask}), "logits")
