"""Moonshine: raw audio of any length."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from harness.arrays import Source, Tensors
from harness.families.kinds.encoder_decoder import EncoderDecoderSplit
from harness.families.kinds.family import Model
from harness.graphs.torch_graph import Example, TorchGraph
from harness.specs import GraphRole

_HOP = 384
_FIRST_FRAME = 895


class Moonshine(EncoderDecoderSplit):
    @property
    def positions(self) -> None:
        """Rotary positions do not run out."""

    def boundaries(self) -> dict[str, list[int]]:
        edge = self.mask_length(40)
        return {"hop": [edge - 1, edge, edge + 1]}

    def mask_length(self, frames: int) -> int:
        return _FIRST_FRAME + (frames - 1) * _HOP

    def features(self, sources: Sequence[Source]) -> Tensors:
        batch = self.extractor(
            list(sources), sampling_rate=self.sample_rate, padding=True, return_attention_mask=True, return_tensors="np"
        )
        return {"input_values": batch["input_values"], "attention_mask": batch["attention_mask"].astype(np.int64)}

    def encoder_examples(self) -> dict[str, Example]:
        axes = (("batch", 2), ("samples", 16000))
        return {"input_values": Example(*axes), "attention_mask": Example(*axes, dtype=torch.int64)}

    def decoder_arguments(self, hidden: torch.Tensor, mask: torch.Tensor | None) -> dict[str, Any]:
        from transformers.models.moonshine.modeling_moonshine import MoonshineEncoderModelOutput

        if mask is not None:
            mask = mask[:, torch.arange(hidden.shape[1], device=mask.device) * _HOP]
        return {"encoder_outputs": MoonshineEncoderModelOutput(last_hidden_state=hidden, attention_mask=mask)}

    def graphs(self, model: Model) -> dict[GraphRole, TorchGraph]:
        # The stock formula goes through int(), which freezes the mask at the length that it is traced with.
        model.get_encoder()._get_feat_extract_output_lengths = lambda samples: (samples - _FIRST_FRAME) // _HOP + 1
        return super().graphs(model)

    @property
    def cache_shape(self) -> tuple[int, int]:
        text = self.config
        return text.decoder_num_key_value_heads, text.hidden_size // text.decoder_num_attention_heads


FAMILY = Moonshine
