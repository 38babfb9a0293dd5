"""Audio encoder, embedding table and causal decoder: ours, onnx-asr's `speech-llm` and transformers.js's."""

import numpy as np

from harness.arrays import Array, Tensors
from harness.graphs.protocol import WAVEFORM, BoundGraph, ModelShape
from harness.recording import HIDDEN
from harness.runtimes.graphs.driver import Driver, Parts, as_past, empty_past, takes_past

_AUDIO = ("input_features", "audio_values", "input_values", WAVEFORM)


class SpeechLlm(Driver):
    def __init__(self, parts: Parts, model_shape: ModelShape) -> None:
        assert model_shape.audio_token is not None
        super().__init__(parts.encoder, [parts.first, parts.later], parts.embed)
        self._cache_shape = model_shape.cache_shape
        self._audio_token = model_shape.audio_token
        self._normalises_waveform = model_shape.normalises_waveform

    @staticmethod
    def fits(parts: Parts, model_shape: ModelShape) -> bool:
        return model_shape.audio_token is not None and parts.embed is not None

    def takes_batch(self, features: Tensors) -> bool:
        assert self.encoder and self.embed
        # Features computed in the graph cannot be told where the padding starts, nor can a decoder with no mask.
        is_masked = all(
            graph.pads_on_the_left and {"attention_mask", "attn_bias"} & set(graph.input_names)
            for graph in self.decoders
        )
        graphs = (self.encoder, self.embed, *self.decoders)
        return is_masked and not self._takes_waveform and all(graph.takes_batches for graph in graphs)

    @property
    def _takes_waveform(self) -> bool:
        assert self.encoder
        return any(len(self.encoder.shape(name) or ()) == 2 for name in _AUDIO)

    def _counts(self, features: Tensors) -> Array:
        counts: Array = (features["input_ids"] == self._audio_token).sum(axis=1)
        return counts

    @property
    def has_cache(self) -> bool:
        return takes_past(self.decoders)

    def encode(self, features: Tensors) -> Tensors:
        """Gives the audio embeddings of all rows, end to end."""
        assert self.encoder
        audio = features[WAVEFORM if self._takes_waveform else "input_features"]
        if self._takes_waveform and self._normalises_waveform:
            audio = (audio - audio.mean()) / np.sqrt(audio.var() + 1e-5)
        mask = features.get("feature_attention_mask")
        lengths = np.full(len(audio), audio.shape[1]) if mask is None or self._takes_waveform else mask.sum(axis=1)
        values = {name: value for name, value in features.items() if "feature" in name}
        values |= dict.fromkeys(_AUDIO, audio)
        outputs = self.encoder.run(values | {"input_features_lens": lengths})
        embeds = self.encoder.main_output(outputs, "audio_embeds", "audio_features")
        counts = outputs.get("audio_embeds_lens", self._counts(features) if len(audio) > 1 else None)
        if embeds.ndim == 3 and counts is not None:
            embeds = np.concatenate([rows[:count] for rows, count in zip(embeds, counts, strict=True)])
        return {HIDDEN: embeds.reshape(-1, embeds.shape[-1])}

    def start(self, features: Tensors, encoded: Tensors, prompt: list[int]) -> Array:
        place = prompt.index(self._audio_token)
        text = self.embedded(np.array([prompt[:place] + prompt[place + 1 :]]))[0]
        clips = np.split(encoded[HIDDEN], np.cumsum(self._counts(features))[:-1])
        rows = [np.concatenate([text[:place], audio, text[place:]]) for audio in clips]
        longest = max(map(len, rows))
        self._mask = np.array([np.arange(longest) >= longest - len(row) for row in rows])
        self._past = empty_past(self.decoders[0], len(rows), self._cache_shape)
        self._embeds = np.stack([np.pad(row, ((longest - len(row), 0), (0, 0))) for row in rows])
        return self._call(self.decoders[0])

    def step(self, tokens: Array) -> Array:
        self._mask = np.pad(self._mask, ((0, 0), (0, 1)), constant_values=True)
        embeds = self.embedded(tokens[None]).swapaxes(0, 1)
        self._embeds = embeds if self.has_cache else np.concatenate([self._embeds, embeds], axis=1)
        return self._call(self.decoders[-1])[:, -1]

    def reorder(self, rows: Array) -> None:
        self._mask, self._embeds = self._mask[rows], self._embeds[rows]
        self._past = {name: value[rows] for name, value in self._past.items()}

    def _call(self, graph: BoundGraph) -> Array:
        embeds, keys = self._embeds, np.arange(self._mask.shape[1])
        queries = keys[-embeds.shape[1] :, None]
        # Padding attends to itself, so that no row is wholly masked.
        visible = ((keys <= queries) & self._mask[:, None, None]) | (keys == queries)
        values = {
            "inputs_embeds": embeds,
            "attention_mask": self._mask.astype(np.int64),
            "attn_bias": np.where(visible, np.float32(0), np.finfo(np.float32).min),
            "position_ids": np.maximum(self._mask.cumsum(axis=1) - 1, 0)[:, -embeds.shape[1] :],
            "cache_position": queries[:, 0],
            "use_cache_branch": np.array([queries[0, 0] > 0]),
            "num_logits_to_keep": np.array(0),
        }
        outputs = graph.run(values | self._past)
        self._past = as_past(outputs)
        return graph.main_output(outputs, "logits")
