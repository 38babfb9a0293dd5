"""Architectures without a module of their own. They run as checkpoints, and are not split into graphs."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from transformers.models.auto import modeling_auto

from harness.arrays import Array, Source, Tensors
from harness.clips.case import Case
from harness.errors import LanguageError
from harness.families.kinds.encoder_decoder import EncoderDecoderFamily
from harness.families.kinds.family import Family, Model, to_array
from harness.families.kinds.front_end import FrontEnd
from harness.families.kinds.languages import model_code
from harness.families.kinds.speech_llm import SpeechLlmFamily, TranscriptionRequests
from harness.families.kinds.text import TextFamily
from harness.recording import Call
from harness.specs import Settings
from harness.trace import Probe


class _Speech(EncoderDecoderFamily):
    def language_settings(self) -> dict[str, Any]:
        """A multilingual Speech2Text is forced to start with its target language."""
        ids = getattr(self.tokenizer, "lang_code_to_id", None)
        return self.with_language("forced_bos_token_id", ids) if ids else {}

    @cached_property
    def _hears_silence(self) -> bool:
        """Speech2Text divides its features by their variance."""
        with np.errstate(all="ignore"):
            features = self.features([np.zeros(2 * self.sample_rate, np.float32)])
        return all(np.isfinite(values).all() for values in features.values())

    def probes(self, usual: list[Probe]) -> list[Probe]:
        return [probe for probe in usual if self._hears_silence or probe.passes[0][0].kind != "silence"]

    def notes(self) -> list[str]:
        silence = "The model's feature extractor gives NaN or infinity for digital silence, so that probe is left out."
        return super().notes() + ([] if self._hears_silence else [silence])


class _MoonshineStreaming(_Speech):
    def features(self, sources: Sequence[Source]) -> Tensors:
        """Its processor pads to whole frames, which its extractor does not know of."""
        batch = self.processor(list(sources), sampling_rate=self.sample_rate)
        return {name: batch[name].numpy() for name in ("input_values", "attention_mask")}


class _Cohere(EncoderDecoderFamily):
    @property
    def window(self) -> int:
        """Its extractor cuts a longer clip into a batch of several."""
        return int((self.extractor.max_audio_clip_s - self.extractor.overlap_chunk_second) * self.sample_rate)

    def features(self, sources: Sequence[Source]) -> Tensors:
        batch = self.extractor(list(sources), sampling_rate=self.sample_rate, return_tensors="pt")
        return {name: batch[name].numpy() for name in ("input_features", "attention_mask")}

    @cached_property
    def decoder_prompt(self) -> list[int]:
        if not self.settings.language:
            raise LanguageError("the model does not detect the language. Give `language`.")
        codes = [token[2:-2] for token in self.tokenizer.get_vocab() if re.fullmatch(r"<\|[a-z]{2}\|>", token)]
        code = model_code(self.settings.language, codes)
        family, clips = self.for_prompt()
        try:
            if hasattr(family.processor, "get_decoder_prompt_ids"):
                return list(family.processor.get_decoder_prompt_ids(code))
            return list(family.processor.apply_transcription_request(clips, code)["decoder_input_ids"][0].tolist())
        except ValueError as error:
            raise LanguageError(str(error)) from None

    def for_configs(self, seed: Case) -> Self:
        return self.for_case(seed)


class _SeamlessSpeech(EncoderDecoderFamily):
    @cached_property
    def _target(self) -> dict[str, int]:
        """The code and the id of the language to write in, if a case gives one."""
        if not self.settings.language:
            return {}
        ids = getattr(self.file_config, "text_decoder_lang_to_code_id", {})
        code = model_code(self.settings.language, ids)
        return {code: ids[code]}

    @property
    def decoder_prompt(self) -> list[int]:
        return list(self._target.values())

    def generate_arguments(self) -> dict[str, Any]:
        return {"tgt_lang": next(iter(self._target), None)}

    def for_configs(self, seed: Case) -> Self:
        return self.for_case(seed)


class _SeamlessText(_SeamlessSpeech, TextFamily):
    @cached_property
    def language_ids(self) -> dict[str, int]:
        added = self.tokenizer.get_added_vocab()
        return {token.strip("_"): number for token, number in added.items() if re.fullmatch(r"__\w+__", token)}

    def language_settings(self) -> dict[str, Any]:
        return {}


class _Stepwise(TextFamily):
    def force(
        self, model: Model, features: Tensors, prompt: list[int], path: list[int], encoded: Array | None = None
    ) -> Call:
        """Through the cache, as one pass over all tokens gives other logits than `generate()` sees.

        ProphetNet's relative positions differ there, and a Switch Transformer's experts fill up and drop tokens.
        """
        inputs = self.model_inputs(features, model)
        source = {"encoder_outputs": model.get_encoder()(**inputs), "attention_mask": inputs["attention_mask"]}
        cache, steps = None, []
        for ids in (prompt, *([token] for token in path[:-1])):
            rows = inputs["input_ids"].new_tensor([ids] * len(inputs["input_ids"]))
            outputs = model(**source, decoder_input_ids=rows, cache=cache, use_cache=True)
            cache = outputs.cache
            steps.append(outputs.logits[:, -1])
        return Call(features, {}, to_array(torch.stack(steps, dim=1)), prompt, path)


class _Chat(SpeechLlmFamily):
    @property
    def auto_class(self) -> str:  # type: ignore[override]
        is_listed = self.config.model_type in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES
        return "AutoModelForSeq2SeqLM" if is_listed else "AutoModelForMultimodalLM"


class _Requests(TranscriptionRequests, _Chat):
    def prompt_and_path(self, features: Tensors, sequence: list[int], steps: int) -> tuple[list[int], list[int]]:
        """Some processors write the clip's length or time marks into the prompt. That of one second stands for all."""
        return self.prompt(), sequence[-steps:]

    def full_prompt(self, features: Tensors, prompt: list[int]) -> list[int]:
        return list(features["input_ids"][0].tolist()) if features else prompt


class _VibeVoice(_Requests):
    def model_inputs(self, features: Tensors, model: Model) -> dict[str, torch.Tensor]:
        """Its encoder adds random noise, even in inference. Every call gets the same."""
        torch.manual_seed(0)
        return super().model_inputs(features, model)

    def notes(self) -> list[str]:
        return [*super().notes(), "The model's encoder adds random noise, which was given one seed in every pipeline."]


_SPEECH: dict[str, type[Family]] = {
    "cohere_asr": _Cohere,
    "cohere_asr_v2": _Cohere,
    "moonshine_streaming": _MoonshineStreaming,
    "seamless_m4t": _SeamlessSpeech,
    "seamless_m4t_v2": _SeamlessSpeech,
    "vibevoice_asr": _VibeVoice,
}


def _kind(front_end: FrontEnd) -> type[Family]:
    config = front_end.config
    name = config.model_type
    if config.is_encoder_decoder and name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:
        if _SPEECH.get(name) is not _SeamlessSpeech:
            return _Stepwise if name in ("prophetnet", "switch_transformers") else TextFamily
        if not front_end.trained.extractor or any("TextToText" in one for one in config.architectures or ()):
            return _SeamlessText
    if name in _SPEECH:
        return _SPEECH[name]
    if not front_end.trained.extractor and name not in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
        return TextFamily
    if config.is_encoder_decoder:
        return _Speech
    # A request to transcribe has no system turn.
    takes_requests = hasattr(front_end.processor, "apply_transcription_request") and front_end.settings.system is None
    return _Requests if takes_requests else _Chat


def _nearest_kind(folder: Path, settings: Settings, adapter: Path | None) -> Family:
    return _kind(FrontEnd(folder, settings, adapter))(folder, settings, adapter)


FAMILY = _nearest_kind
