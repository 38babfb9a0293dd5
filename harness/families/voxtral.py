"""Voxtral: Whisper's encoder over chunks of 30 s, in front of a language model that Mistral's own library prompts."""

import base64
import importlib.util
import io
from pathlib import Path
from typing import Any

import langcodes
import soundfile
import torch

from harness.arrays import Array
from harness.errors import CannotCheckError, LanguageError
from harness.families.kinds.family import Model
from harness.families.kinds.languages import shortest_code
from harness.families.kinds.speech_llm import SpeechLlmSplit, TranscriptionRequests
from harness.graphs.torch_graph import Example, TorchGraph


class Voxtral(TranscriptionRequests, SpeechLlmSplit):
    reads_chat_template = False

    def load(self, auto_class: str, folder: Path | None) -> Any:
        # Without it, transformers loads another tokenizer, with which the processor cannot run.
        if not importlib.util.find_spec("mistral_common"):
            raise CannotCheckError("Voxtral needs Mistral's tokenizer: run `pip install 'mistral-common[audio]'`.")
        return super().load(auto_class, folder)

    def added_ids(self) -> set[int]:
        return set(self.tokenizer.all_special_ids)

    def target_ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def language_code(self, language: str) -> str:
        code = shortest_code(language)
        if not (len(code) == 2 and langcodes.tag_is_valid(code)):
            raise LanguageError(f"the model knows no language {language!r}. It takes two-letter codes, such as 'en'.")
        return code

    def request(self, clips: list[Array]) -> Any:
        if (prompt := self.turn("prompt")) is None:
            language = self.settings.language and self.language_code(self.settings.language)
            return self.processor.apply_transcription_request(
                clips, model_id="", language=language, sampling_rate=self.sample_rate, format="wav"
            )
        contents = ([self._as_content(clip), {"type": "text", "text": prompt}] for clip in clips)
        return self.processor.apply_chat_template([[{"role": "user", "content": content}] for content in contents])

    @property
    def takes_prompt(self) -> bool:
        return True

    def _as_content(self, clip: Array) -> dict[str, str]:
        soundfile.write(file := io.BytesIO(), clip, self.sample_rate, format="wav")
        return {"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}

    def boundaries(self) -> dict[str, list[int]]:
        return {"chunk": [self.extractor.n_samples + 1]}

    def encoder_modules(self, model: Model) -> list[torch.nn.Module]:
        return [model.model.audio_tower, model.model.multi_modal_projector]

    def encoder_graph(self, model: Model) -> TorchGraph:
        def encode(input_features: torch.Tensor) -> list[torch.Tensor]:
            return [model.model.get_audio_features(input_features, return_dict=True).pooler_output]

        audio = self.config.audio_config
        example = Example(("chunks", 2), audio.num_mel_bins, 2 * audio.max_source_positions)
        return TorchGraph(model, encode, {"input_features": example}, ["audio_embeds"])


FAMILY = Voxtral
