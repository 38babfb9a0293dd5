"""T5 and Flan-T5: relative positions, and their own names for the attention's parts."""

import torch

from harness.families.kinds.family import Model
from harness.families.kinds.text import TextSplit


class T5(TextSplit):
    def boundaries(self) -> dict[str, list[int]]:
        return {"relative position range": [self.config.relative_attention_max_distance + 8]}

    @property
    def cache_shape(self) -> tuple[int, int]:
        return self.config.num_heads, self.config.d_kv

    def cross_projections(self, model: Model) -> list[torch.nn.Module]:
        attentions = [block.layer[1].EncDecAttention for block in model.get_decoder().block]
        return [projection for attention in attentions for projection in (attention.k, attention.v)]


FAMILY = T5
