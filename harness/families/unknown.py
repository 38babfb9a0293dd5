"""Architectures without a module of their own. They run as checkpoints, and are not split into graphs."""

from pathlib import Path
from typing import ClassVar

from harness.errors import LanguageError
from harness.families.kinds.encoder_decoder import EncoderDecoderFamily
from harness.families.kinds.family import Family
from harness.families.kinds.speech_llm import SpeechLlmFamily
from harness.families.kinds.text import TextFamily
from harness.model_files import trained_files
from harness.specs import Settings


class _Speech(EncoderDecoderFamily):
    def check_language(self) -> None:
        takes_language = getattr(self.tokenizer, "lang_code_to_id", None) or any(
            name.endswith("lang_to_code_id") for name in vars(self.file_config)
        )
        if self.settings.language and takes_language:
            raise LanguageError(
                f"this architecture ({self.config.model_type}) takes a language in a way that is not supported. "
                "Leave `language` out, and set the language in `generate` or in the model's generation config."
            )


class _SpeechLlm(SpeechLlmFamily):
    auto_class: ClassVar[str] = "AutoModelForMultimodalLM"


def _nearest_kind(folder: Path, settings: Settings, adapter: Path | None) -> Family:
    if not trained_files(folder, adapter).extractor:
        return TextFamily(folder, settings, adapter)
    speech = _Speech(folder, settings, adapter)
    return speech if speech.config.is_encoder_decoder else _SpeechLlm(folder, settings, adapter)


FAMILY = _nearest_kind
