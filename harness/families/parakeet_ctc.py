"""Parakeet with a CTC head."""

from functools import cached_property
from typing import Any

import torch

from harness.arrays import Array, Tensors
from harness.decoding.strategies import Ctc
from harness.families.ctc import CtcFamily
from harness.families.kinds.family import Model
from harness.families.kinds.parakeet import Parakeet
from harness.graphs.torch_graph import TorchGraph
from harness.recording import Call
from harness.specs import GraphRole
from harness.trace import DecodingRules


class ParakeetCtc(Parakeet, CtcFamily):
    head = "ctc"

    @property
    def blank(self) -> int:
        return int(self.tokenizer.pad_token_id)

    @cached_property
    def decoding(self) -> Ctc:
        return Ctc(self.blank, self.frames)

    def facts(self, config: Any) -> dict[str, Any]:
        return super().facts(config) | {"blank_token_id": self.blank}

    def decoding_rules(self) -> DecodingRules:
        return self.with_facts(DecodingRules())

    def force(
        self, model: Model, features: Tensors, prompt: list[int], path: list[int], encoded: Array | None = None
    ) -> Call:
        """Stock `generate()` drops the frames of padding too."""
        call = super().force(model, features, prompt, path)
        call.logits = self.decoding.without_padding(features, call.logits)
        return call

    def graphs(self, model: Model) -> dict[GraphRole, TorchGraph]:
        def score(**given: torch.Tensor) -> list[torch.Tensor]:
            return [model(**self.stock_inputs(**given)).logits.log_softmax(-1)]

        return {
            "encoder": TorchGraph(model, score, self.encoder_examples(), ["logprobs"], beside=self.onnx_asr_files())
        }


FAMILY = ParakeetCtc
