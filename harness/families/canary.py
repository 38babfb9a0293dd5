"""Canary: a FastConformer encoder, and a decoder whose prompt names the spoken and the written language."""

from functools import cached_property
from typing import Any

import torch
from transformers.models.canary.processing_canary import LANGUAGE_CODE_TO_NAME
from transformers.models.parakeet.modeling_parakeet import ParakeetEncoderModelOutput

from harness.families.kinds.encoder_decoder import EncoderDecoderSplit
from harness.families.kinds.languages import model_code
from harness.graphs.torch_graph import Example


class Canary(EncoderDecoderSplit):
    reads_chat_template = True

    @cached_property
    def decoder_prompt(self) -> list[int]:
        written = self.settings.language or self.settings.source_language or "en"
        spoken = self.settings.source_language or written
        source, target = (model_code(language, LANGUAGE_CODE_TO_NAME) for language in (spoken, written))
        family, clips = self.for_prompt()
        request = family.processor.apply_transcription_request(clips, source, target)
        return list(request["decoder_input_ids"][0].tolist())

    def notes(self) -> list[str]:
        is_told = self.settings.language or self.settings.source_language
        untold = "Canary does not detect the language, so clips that give none were transcribed as English."
        return super().notes() + ([] if is_told else [untold])

    @property
    def _subsampling(self) -> int:
        return int(self.config.encoder_config.subsampling_factor)

    def boundaries(self) -> dict[str, list[int]]:
        hop = self.extractor.hop_length
        # The extractor adds a frame that its mask hides, and there the encoder's last frame is all padding.
        edge = 12 * self._subsampling * hop
        return {"subsampling": [edge - 1, edge, edge + hop]}

    def mask_length(self, frames: int) -> int:
        return frames * self._subsampling

    def encoder_examples(self) -> dict[str, Example]:
        axes = (("batch", 2), ("features", 203))
        return {
            "input_features": Example(*axes, self.config.encoder_config.num_mel_bins),
            "attention_mask": Example(*axes, dtype=torch.int64),
        }

    def decoder_arguments(self, hidden: torch.Tensor, mask: torch.Tensor | None) -> dict[str, Any]:
        frames: Any = None
        if mask is not None:
            frames = torch.arange(hidden.shape[1], device=mask.device) * self._subsampling < mask.sum(-1, keepdim=True)
        return {"encoder_outputs": ParakeetEncoderModelOutput(last_hidden_state=hidden, attention_mask=frames)}

    @property
    def width(self) -> int:
        return int(self.config.decoder_config.hidden_size)

    @property
    def cache_shape(self) -> tuple[int, int]:
        decoder = self.config.decoder_config
        return decoder.num_key_value_heads, decoder.head_dim


FAMILY = Canary
