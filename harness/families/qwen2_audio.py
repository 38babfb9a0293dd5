"""Qwen2-Audio: a Whisper-like encoder and a linear projector in front of Qwen2."""

from typing import ClassVar

import torch

from harness.families.kinds.family import Model
from harness.families.kinds.speech_llm import SpeechLlmSplit
from harness.graphs.torch_graph import Example, TorchGraph


class Qwen2Audio(SpeechLlmSplit):
    auto_class: ClassVar[str] = "Qwen2AudioForConditionalGeneration"

    @property
    def window(self) -> int:
        return int(self.extractor.n_samples)

    def boundaries(self) -> dict[str, list[int]]:
        hop = self.extractor.hop_length
        return {"audio token": [102 * hop, 102 * hop + 1], "window": [self.window + hop]}

    def encoder_modules(self, model: Model) -> list[torch.nn.Module]:
        return [model.model.audio_tower, model.model.multi_modal_projector]

    def encoder_graph(self, model: Model) -> TorchGraph:
        tower, projector = model.model.audio_tower, model.model.multi_modal_projector
        audio = self.config.audio_config

        def encode(input_features: torch.Tensor, feature_attention_mask: torch.Tensor) -> list[torch.Tensor]:
            frames = (feature_attention_mask.sum(-1) + 1) // 2
            is_padding = torch.arange(audio.max_source_positions, device=frames.device) >= frames[:, None]
            bias = is_padding[:, None, None] * torch.finfo(input_features.dtype).min
            return [projector(tower(input_features, attention_mask=bias).last_hidden_state), frames // 2]

        inputs = {
            "input_features": Example(("batch", 2), audio.num_mel_bins, 2 * audio.max_source_positions),
            "feature_attention_mask": Example(("batch", 2), 2 * audio.max_source_positions, dtype=torch.int64),
        }
        return TorchGraph(model, encode, inputs, ["audio_embeds", "audio_embeds_lens"])


FAMILY = Qwen2Audio
