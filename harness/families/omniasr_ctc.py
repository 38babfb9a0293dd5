"""Omnilingual ASR with a CTC head: its audio has a channel axis, and its blank is not its padding."""

from collections.abc import Sequence
from functools import cached_property

import torch

from harness.arrays import Source, Tensors
from harness.decoding.strategies import Ctc
from harness.families.ctc import CtcFamily
from harness.families.kinds.family import Model
from harness.families.kinds.front_end import FrontEnd
from harness.graphs.torch_graph import Example, TorchGraph
from harness.specs import GraphRole
from harness.trace import DecodingRules


class OmniAsrCtc(CtcFamily):
    @cached_property
    def decoding(self) -> Ctc:
        return Ctc(self.config.blank_token_id)

    def decoding_rules(self) -> DecodingRules:
        return DecodingRules(rules={"blank id": self.config.blank_token_id})

    def features(self, sources: Sequence[Source]) -> Tensors:
        return FrontEnd.features(self, sources)

    def graphs(self, model: Model) -> dict[GraphRole, TorchGraph]:
        batch, samples = ("batch", 2), ("samples", self.sample_rate)
        inputs = {
            "input_values": Example(batch, 1, samples),
            "padding_mask": Example(batch, samples, dtype=torch.int64),
        }
        return {"encoder": TorchGraph(model, lambda **given: [model(**given).logits], inputs, ["logits"])}


FAMILY = OmniAsrCtc
