"""Transducers: an encoder, a prediction network over the tokens so far, and a joint network over both."""

import copy
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from harness.arrays import Array, Tensors
from harness.decoding.rules import Search
from harness.decoding.transducer import Transducer, frames_along, step_of, token_of
from harness.errors import CannotCheckError
from harness.families.kinds.family import Model, captured_outputs, to_array, to_tensor, to_torch
from harness.families.kinds.front_end import Detect
from harness.families.kinds.generative import GenerativeFamily
from harness.families.kinds.parakeet import Parakeet
from harness.graphs.protocol import ModelShape
from harness.graphs.torch_graph import Example, TorchGraph
from harness.recording import HIDDEN, LENGTHS, Call, without_padding
from harness.results import Segment
from harness.specs import GraphRole
from harness.trace import DecodingRules, Probe, Window

_TIMES = ("return_timestamps", "return_token_timestamps")
_PROBE_TEXT = "the old ferry left at nine and we watched its lights until the rain came"


class TransducerFamily(Parakeet, GenerativeFamily):
    own_settings = _TIMES
    has_stock_encoder = True

    @property
    def durations(self) -> int:
        return 0

    @property
    def gives_timestamps(self) -> bool:
        return any(map(self.settings.generate.get, _TIMES))

    @cached_property
    def overrides(self) -> dict[str, Any]:
        """With no length limit of ours: the audio's end stops a transducer."""
        dropped = {
            *_TIMES,
            *(() if {"max_new_tokens", "max_length"} & set(self.settings.generate) else ["max_new_tokens"]),
        }
        return {name: value for name, value in super().overrides.items() if name not in dropped}

    def check_settings(self) -> None:
        if self.rules.num_beams > 1:
            raise CannotCheckError("generate.num_beams: transformers decodes a transducer only greedily. Set it to 1.")
        if self.generation_config.decoder_start_token_id is None:
            raise CannotCheckError(
                f"{self.folder}: its generation config has no decoder_start_token_id, without which generate() cannot "
                f"start. A transducer starts from its blank, which is {self.blank}."
            )

    def facts(self, config: Any) -> dict[str, Any]:
        return super().facts(config) | {
            name: getattr(config, name, None) for name in ("blank_token_id", "max_symbols_per_step")
        }

    def decoding_rules(self) -> DecodingRules:
        return self.with_facts(super().decoding_rules())

    @cached_property
    def decoding(self) -> Transducer:
        return Transducer(
            *(self.rules, self.search, self.unsupported(), None, self.target_ids(_PROBE_TEXT)),
            blank=self.blank,
            vocabulary=self.config.vocab_size,
            durations=self.durations,
            symbols_per_frame=self._symbols_per_frame,
            frames=self.frames,
            is_timed=self.gives_timestamps,
        )

    @cached_property
    def _symbols_per_frame(self) -> int:
        # In a TDT, generate() only sizes its output by this.
        return int((self.facts(self.config) if self.durations else self.own_facts)["max_symbols_per_step"])

    def search(self, features: Tensors, prompt: list[int]) -> Search:
        config = self.generation_config
        if config.max_new_tokens is not None or config.max_length is not None:
            return super().search(features, prompt)
        frames = self.subsampled(features["input_features"].shape[1]) if features else 0
        return Search(self.rules, prompt, max(self._symbols_per_frame * frames - len(prompt), 0), None)

    def prompt(self, detect: Detect | None = None) -> list[int]:
        start = self.generation_config.decoder_start_token_id
        return [] if start is None else [start]

    def prompt_and_path(self, features: Tensors, sequence: list[int], steps: int) -> tuple[list[int], list[int]]:
        return sequence[:-steps], sequence[-steps:]

    def text(self, tokens: list[int]) -> str:
        # By default the tokenizer joins repeated tokens, as for CTC.
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True, group_tokens=False)).strip()

    def transcribe(self, window: Window, path: list[int]) -> None:
        super().transcribe(window, path)
        if self.gives_timestamps:
            window.segments = self.segments(path)

    def segments(self, path: list[int]) -> list[Segment]:
        """One for each word, or for each token if the suite asks for their times."""
        tokens, spans = self.decoding.tokens(path), self.decoding.spans(path)
        pieces, by_token = self.tokenizer.convert_ids_to_tokens(tokens), self.settings.generate.get(_TIMES[1])
        starts = [i for i, piece in enumerate(pieces) if by_token or not i or str(piece).startswith("▁")]
        seconds = self.samples_per_frame / self.sample_rate
        return [
            Segment(
                start=round(spans[first][0] * seconds, 3),
                end=round(spans[end - 1][1] * seconds, 3),
                text=self.text(tokens[first:end]),
            )
            for first, end in zip(starts, [*starts[1:], len(tokens)], strict=False)
        ]

    def probes(self, usual: list[Probe]) -> list[Probe]:
        crowded = {"id": "probe:symbols", "description": f"{self._symbols_per_frame} tokens forced at every frame"}
        return super().probes([one if one.steps else one.model_copy(update=crowded) for one in usual])

    def token_rows(self, model: Model) -> int:
        return int(model.config.vocab_size)

    def resize(self, model: Model, rows: int) -> None:
        raise CannotCheckError(
            f"{self.adapter}: the adapter was trained with {rows} tokens and the base model has "
            f"{self.token_rows(model)}. A transducer's blank moves with its vocabulary, so save the resized model "
            "and give that as `model`."
        )

    def encoder_modules(self, model: Model) -> list[torch.nn.Module]:
        return [model.encoder]

    def embedding(self, model: Model) -> torch.nn.Module:
        table: torch.nn.Module = model.decoder.embedding
        return table

    def _encoded(self, features: Tensors, hidden: Array) -> Tensors:
        lengths = self.frames(features)
        return {HIDDEN: without_padding(hidden, lengths), LENGTHS: lengths}

    def generate(self, model: Model, features: Tensors) -> Call:
        model.generation_config = copy.deepcopy(self.generation_config)
        # Its result holds no logits, whatever it is asked for.
        with captured_outputs([model.encoder]) as hidden, captured_outputs([model.joint]) as scores:
            result = model.generate(**to_torch(features, model))
        prompt, tokens = self.prompt_and_path(features, result.sequences[0].tolist(), len(scores))
        path = list(map(step_of, tokens, result.durations[0, len(prompt) :].tolist()))
        logits = np.stack([row.ravel() for row in scores])[None]
        call = Call(features, self._encoded(features, hidden[-1]), logits, prompt, path)
        call.rivals = self.decoding.rivals(call)
        return call

    def force(
        self, model: Model, features: Tensors, prompt: list[int], path: list[int], encoded: Array | None = None
    ) -> Call:
        """The model's own forward pass would score every frame with every token, which takes gigabytes."""
        if encoded is None:
            encoded = to_array(model.encoder(**to_torch(features, model)).last_hidden_state)
        stages = self._encoded(features, encoded)
        said = list(accumulate((token_of(step) != self.blank for step in path[:-1]), initial=len(prompt) - 1))
        predicted = model.decoder(to_tensor(np.array([prompt + self.decoding.tokens(path[:-1])]), model))
        heard = model.encoder_projector(to_tensor(stages[HIDDEN], model))
        logits = model.joint(predicted[:, said], heard[:, frames_along(path)])
        return Call(features, stages, to_array(logits), prompt, path)

    def model_shape(self) -> ModelShape:
        return ModelShape((self.config.num_decoder_layers, self.config.decoder_hidden_size), None, blank=self.blank)

    def graphs(self, model: Model) -> dict[GraphRole, TorchGraph]:
        def encode(audio_signal: torch.Tensor, length: torch.Tensor) -> list[torch.Tensor]:
            output = model.encoder(**self.stock_inputs(audio_signal, length))
            return [output.last_hidden_state.transpose(1, 2), output.attention_mask.sum(-1, dtype=torch.int64)]

        def step(**given: torch.Tensor) -> list[torch.Tensor]:
            decoder, states = model.decoder, (given["input_states_1"], given["input_states_2"])
            predicted, states = decoder.lstm(decoder.embedding(given["targets"]), states)
            heard = model.encoder_projector(given["encoder_outputs"].transpose(1, 2))
            logits = model.joint(decoder.decoder_projector(predicted), heard)
            return [logits[:, None], given["target_length"].clone(), *states]

        batch, (layers, width) = ("batch", 2), self.model_shape().cache_shape
        inputs = {
            "encoder_outputs": Example(batch, self.config.encoder_config.hidden_size, 1),
            "targets": Example(batch, 1, dtype=torch.int32),
            "target_length": Example(batch, dtype=torch.int32),
            "input_states_1": Example(layers, batch, width),
            "input_states_2": Example(layers, batch, width),
        }
        outputs = ["outputs", "prednet_lengths", "output_states_1", "output_states_2"]
        files = self.onnx_asr_files(max_tokens_per_step=self.config.max_symbols_per_step)
        return {
            "encoder": TorchGraph(
                model, encode, self.encoder_examples(), ["outputs", "encoded_lengths"], "encoder-model.onnx", files
            ),
            "decoder": TorchGraph(model, step, inputs, outputs, "decoder_joint-model.onnx"),
        }
