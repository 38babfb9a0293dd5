"""Architectures without a module of their own. They run as checkpoints, and are not split into graphs."""

from pathlib import Path
from typing import ClassVar

import torch
from transformers import AutoConfig

from harness.families.kinds.encoder_decoder import EncoderDecoderFamily, TextFamily
from harness.families.kinds.family import Family, Model
from harness.families.kinds.speech_llm import SpeechLlmFamily
from harness.specs import Settings


class _Opaque(Family):
    """Nothing is assumed about the model's parts, so none is shared or compared alone."""

    def encoder_modules(self, model: Model) -> list[torch.nn.Module]:
        return []


class _Text(_Opaque, TextFamily):
    pass


class _Speech(_Opaque, EncoderDecoderFamily):
    pass


class _SpeechLlm(_Opaque, SpeechLlmFamily):
    auto_class: ClassVar[str] = "AutoModelForMultimodalLM"


def _nearest_kind(folder: Path, settings: Settings) -> Family:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    if not any((folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json")):
        return _Text(folder, settings)
    return _Speech(folder, settings) if config.is_encoder_decoder else _SpeechLlm(folder, settings)


FAMILY = _nearest_kind
