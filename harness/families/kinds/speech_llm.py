"""Causal language models that read audio embeddings in the middle of a chat prompt."""

import inspect
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from harness.arrays import Array, Source, Tensors
from harness.errors import CannotCheckError, LanguageError
from harness.families.kinds.family import Model, Split, captured_outputs, to_array, to_tensor, to_torch
from harness.families.kinds.front_end import Detect
from harness.families.kinds.generative import GenerativeFamily
from harness.families.kinds.languages import model_code
from harness.graphs.protocol import PAST, PRESENT, WAVEFORM, ModelShape, cache_names, without_waveform
from harness.graphs.torch_graph import Example, TorchGraph, cache_of, embed_graph, tensors_of
from harness.recording import Call, encoded_as
from harness.specs import GraphRole

_AUDIO = ("input_features", "input_values")


class SpeechLlmFamily(GenerativeFamily):
    """Prompts here hold the audio token once, however many embeddings the clip has."""

    auto_class: ClassVar[str] = "AutoModelForSpeechSeq2Seq"
    reads_chat_template = True
    default_system: ClassVar[str | None] = None
    default_prompt: ClassVar[str] = "Transcribe the audio."

    @property
    def audio_token_id(self) -> int:
        return int(self.config.audio_token_id)

    def user_content(self, prompt: str) -> object:
        return [{"type": "audio", "audio": ""}, {"type": "text", "text": prompt}]

    @cached_property
    def chat(self) -> str:
        system, prompt = self.turn("system"), self.turn("prompt")
        system = self.default_system if system is None else system
        turns = [] if system is None else [{"role": "system", "content": system}]
        user = {"role": "user", "content": self.user_content(self.default_prompt if prompt is None else prompt)}
        template = self.processor.chat_template or self.processor.tokenizer.chat_template
        if not template:
            raise CannotCheckError(f"{self.folder}: has no chat template. Save the model's processor beside it.")
        text = self.tokenizer.apply_chat_template(
            [*turns, user], chat_template=template, tokenize=False, add_generation_prompt=True
        )
        return str(text)

    def prompt(self, detect: Detect | None = None) -> list[int]:
        if self.own.export_config.prompt_ids:
            before, after = self.own.export_config.prompt_ids
            return [*before, self.audio_token_id, *after]
        return list(self.prompt_ids)

    @cached_property
    def prompt_ids(self) -> list[int]:
        family, clips = self.for_prompt()
        return self._with_one_audio_token(family.request(clips)["input_ids"][0].tolist())

    def _with_one_audio_token(self, ids: list[int]) -> list[int]:
        audio = self.audio_token_id
        return [token for before, token in zip([None, *ids], ids, strict=False) if not before == token == audio]

    def request(self, clips: list[Array]) -> Any:
        """The processor's output, when it is called as the model's docs call it."""
        return self.processor(
            text=[self.chat] * len(clips),
            audio=clips,
            sampling_rate=self.sample_rate,
            text_kwargs={"padding": True, "padding_side": "left"},
            return_tensors="pt",
        )

    def features(self, sources: Sequence[Source]) -> Tensors:
        batch = self.request([np.array(samples) for samples in sources])
        features = {name: to_array(batch[name]) for name in sorted(batch, key=lambda name: name not in _AUDIO)}
        longest = max(map(len, sources))
        return features | {WAVEFORM: np.stack([np.pad(row, (0, longest - len(row))) for row in sources])}

    def with_own_prompt(self, features: Tensors) -> Tensors:
        return self.features(list(features[WAVEFORM]))

    def model_inputs(self, features: Tensors, model: Model) -> dict[str, torch.Tensor]:
        return to_torch(without_waveform(features), model)

    def audio_tokens(self, features: Tensors) -> int:
        return int((features["input_ids"] == self.audio_token_id).sum())

    def full_prompt(self, features: Tensors, prompt: list[int]) -> list[int]:
        count = self.audio_tokens(features) // len(features["input_ids"]) if features else 1
        return [token for token in prompt for _ in range(count if token == self.audio_token_id else 1)]

    def prompt_and_path(self, features: Tensors, sequence: list[int], steps: int) -> tuple[list[int], list[int]]:
        return self._with_one_audio_token(sequence[:-steps]), sequence[-steps:]

    def canonical(self, encoded: Array, features: Tensors) -> Array:
        counts = (features["input_ids"] == self.audio_token_id).sum(axis=1)
        if encoded.ndim == 2:
            # The clips already lie end to end.
            return encoded[: counts.sum()]
        return np.concatenate([rows[:count] for rows, count in zip(encoded[: len(counts)], counts, strict=True)])

    def force(
        self, model: Model, features: Tensors, prompt: list[int], path: list[int], encoded: Array | None = None
    ) -> Call:
        inputs = self.model_inputs(features, model)
        forced = inputs["input_ids"].new_tensor([path[:-1]] * len(inputs["input_ids"]))
        ids = torch.cat([inputs["input_ids"], forced], dim=1)
        mask = torch.cat([inputs["attention_mask"], torch.ones_like(forced)], dim=1)
        if encoded is None:
            inputs["input_ids"] = ids
        else:
            is_audio = ids == self.audio_token_id
            embeds = model.get_input_embeddings()(ids.masked_fill(is_audio, 0))
            embeds[is_audio] = to_tensor(encoded, model)
            inputs = {"inputs_embeds": embeds}
        inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        with captured_outputs(self.encoder_modules(model)) as seen:
            logits = model(**inputs, use_cache=False).logits
        hidden = self.canonical(seen[-1], features) if seen else encoded
        return Call(features, encoded_as(hidden), to_array(logits[:, -len(path) :]), prompt, path)


class TranscriptionRequests(SpeechLlmFamily):
    """Models whose processor writes the whole prompt, in its `apply_transcription_request()`."""

    @property
    def _parameters(self) -> Collection[str]:
        return inspect.signature(self.processor.apply_transcription_request).parameters

    @property
    def takes_prompt(self) -> bool:
        return "prompt" in self._parameters

    def language_code(self, language: str) -> str:
        if codes := getattr(inspect.getmodule(type(self.processor)), "LANGUAGE_CODE_TO_NAME", None):
            return model_code(language, codes)
        raise LanguageError(
            f"this architecture ({self.config.model_type}) takes a language, but its processor does not list their "
            "codes. Leave `language` out."
        )

    def _told_language(self) -> dict[str, str]:
        language = self.settings.language
        return {"language": self.language_code(language)} if language and "language" in self._parameters else {}

    def check_language(self) -> None:
        self._told_language()

    def check_settings(self) -> None:
        super().check_settings()
        if self.settings.system is not None:
            raise CannotCheckError("system: this model is asked to transcribe without a system turn. Use `prompt`.")
        if self.settings.prompt is not None and not self.takes_prompt:
            raise CannotCheckError("prompt: this model takes none. Leave it out.")

    def request(self, clips: list[Array]) -> Any:
        told = self._told_language() | ({} if (prompt := self.turn("prompt")) is None else {"prompt": prompt})
        options = {"return_tensors": "pt", "text_kwargs": {"padding": True, "padding_side": "left"}}
        return self.processor.apply_transcription_request(clips, **told, processor_kwargs=options)


class SpeechLlmSplit(SpeechLlmFamily, Split):
    def model_shape(self) -> ModelShape:
        return ModelShape(
            self.cache_shape, self.positions, self.audio_token_id, self.own.export_config.normalises_waveform
        )

    def embedding(self, model: Model) -> torch.nn.Module:
        table: torch.nn.Module = model.get_input_embeddings()
        return table

    @property
    def cache_shape(self) -> tuple[int, int]:
        text = self.config.text_config
        head_size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        return text.num_key_value_heads, head_size

    def encoder_graph(self, model: Model) -> TorchGraph:
        """Features to `audio_embeds`, and to `audio_embeds_lens` if those are padded."""
        raise NotImplementedError

    def graphs(self, model: Model) -> dict[GraphRole, TorchGraph]:
        text = self.config.text_config
        heads, head_size = self.cache_shape
        past = cache_names(PAST, text.num_hidden_layers)

        def decode(**inputs: torch.Tensor) -> list[torch.Tensor]:
            cache = cache_of([inputs[name] for name in past])
            logits = model(
                inputs_embeds=inputs["inputs_embeds"],
                attention_mask=inputs["attn_bias"],
                position_ids=inputs["position_ids"],
                cache=cache,
                use_cache=True,
            ).logits
            return [logits, *tensors_of(cache)]

        inputs = {
            "inputs_embeds": Example(("batch", 2), ("tokens", 3), text.hidden_size),
            "attn_bias": Example(("batch", 2), 1, ("tokens", 3), ("total", 8)),
            "position_ids": Example(("batch", 2), ("tokens", 3), dtype=torch.int64),
        } | dict.fromkeys(past, Example(("batch", 2), heads, ("past", 5), head_size))
        return {
            "encoder": self.encoder_graph(model),
            "embed": embed_graph(model, self.embedding(model)),
            "decoder": TorchGraph(model, decode, inputs, ["logits", *cache_names(PRESENT, len(past) // 2)]),
        }
