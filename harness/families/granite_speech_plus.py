"""Granite Speech Plus: its projector also reads inner layers of the encoder, and its model card has another prompt."""

from typing import ClassVar

from harness.families.granite_speech import GraniteSpeech


class GraniteSpeechPlus(GraniteSpeech):
    default_system: ClassVar[str] = GraniteSpeech.default_system.replace("April 9, 2025", "December 19, 2024")
    default_prompt: ClassVar[str] = f" {GraniteSpeech.default_prompt}"

    @property
    def inner_layers(self) -> list[int]:
        return list(self.config.encoder_config.cat_hidden_layers or ())


FAMILY = GraniteSpeechPlus
