"""wav2vec2 and its relatives: one pass gives a label for every frame."""

import math
from itertools import groupby
from typing import ClassVar

import torch

from harness.arrays import Array, Tensors
from harness.families.kinds.family import Family, Model, Output, to_array, to_torch
from harness.graphs.torch_graph import Example, TorchGraph
from harness.specs import GraphRole
from harness.trace import Conduct


class Ctc(Family):
    auto_class: ClassVar[str] = "AutoModelForCTC"
    is_single_pass: ClassVar[bool] = True
    has_stock_encoder: ClassVar[bool] = False

    def boundaries(self) -> dict[str, list[int]]:
        strides, kernels = (getattr(self.config, name, ()) for name in ("conv_stride", "conv_kernel"))
        if not strides:
            return {}
        first_frame = 1 + sum((kernel - 1) * math.prod(strides[:i]) for i, kernel in enumerate(kernels))
        edge = first_frame + 49 * math.prod(strides)
        return {"hop": [edge - 1, edge, edge + 1]}

    def conduct(self) -> Conduct:
        return Conduct(rules={"blank id": self.tokenizer.pad_token_id})

    def tokens(self, path: list[int]) -> list[int]:
        return [label for label, _ in groupby(path) if label != self.tokenizer.pad_token_id]

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, group_tokens=False)).strip()

    def generate(self, model: Model, features: Tensors, language: str | None) -> Output:
        logits = self.force(model, features, [], []).logits
        return Output(logits, path=logits[0].argmax(-1).tolist(), scores=logits[0])

    def force(
        self, model: Model, features: Tensors, prompt: list[int], path: list[int], encoded: Array | None = None
    ) -> Output:
        return Output(to_array(model(**to_torch(features, model)).logits))

    def best_path(self, features: Tensors, prompt: list[int], path: list[int], logits: Array) -> list[int]:
        return list(logits[0].argmax(-1).tolist())

    def graphs(self, model: Model) -> dict[GraphRole, TorchGraph]:
        second = torch.zeros(self.sample_rate).numpy()
        inputs = {
            name: Example(("batch", 2), ("length", array.shape[1]), *array.shape[2:], dtype=_dtype(array))
            for name, array in self.features([second, second]).items()
        }
        return {"encoder": TorchGraph(model, lambda **given: [model(**given).logits], inputs, ["logits"])}


def _dtype(array: Array) -> torch.dtype:
    return torch.float32 if array.dtype.kind == "f" else torch.int64


FAMILY = Ctc
