"""What Parakeet's three heads share: the FastConformer's frames, and NeMo's layout of files."""

import json
from typing import Any, ClassVar

import numpy as np
import torch

from harness.arrays import Array, Tensors
from harness.clips.probes import with_pauses
from harness.families.kinds.family import Split
from harness.graphs.protocol import BLANK, SIGNAL
from harness.graphs.torch_graph import Example
from harness.trace import DecodingRules, Probe

_EDGE_FRAMES = 13
_REMEDY = (
    f"onnx-asr takes these from vocab.txt, where the blank is {BLANK}, and from model_type, features_size, "
    "subsampling_factor and max_tokens_per_step in config.json; sherpa-onnx from tokens.txt and the encoder's metadata."
)


class Parakeet(Split):
    head: ClassVar[str]
    """As onnx-asr's model types end."""

    @property
    def blank(self) -> int:
        return int(self.config.blank_token_id)

    @property
    def samples_per_frame(self) -> int:
        return int(self.extractor.hop_length * self.config.encoder_config.subsampling_factor)

    def subsampled(self, lengths: Any) -> Any:
        """Numbers of the spectrogram's frames, as numbers of the encoder's."""
        encoder = self.config.encoder_config
        kernel = encoder.subsampling_conv_kernel_size
        for _ in range(encoder.subsampling_factor.bit_length() - 1):
            lengths = (lengths + (kernel - 1) // 2 * 2 - kernel) // encoder.subsampling_conv_stride + 1
        return lengths

    def frames(self, features: Tensors) -> Array:
        """Even alone, a clip has a frame of padding at the end of its spectrogram."""
        return np.asarray(self.subsampled(features["attention_mask"].sum(axis=1)), np.int64)

    def boundaries(self) -> dict[str, list[int]]:
        # At the edge the padding makes an encoder's frame of its own, and one hop later that frame holds audio.
        edge, hop = _EDGE_FRAMES * self.samples_per_frame, self.extractor.hop_length
        return {"subsampling": [edge - 1, edge, edge + hop]}

    def probes(self, usual: list[Probe]) -> list[Probe]:
        return [*usual, *with_pauses(self.sample_rate)]

    def facts(self, config: Any) -> dict[str, Any]:
        """What a runtime must be told of the model, besides its generation settings."""
        return {
            "head": self.head,
            "vocab_size": config.vocab_size,
            "num_mel_bins": config.encoder_config.num_mel_bins,
            "subsampling_factor": config.encoder_config.subsampling_factor,
        }

    @property
    def own_facts(self) -> dict[str, Any]:
        """As a candidate's files state them."""
        stated, folder = self.own.export_config.rules, self.own.files.config
        facts = self.facts(self.load("AutoConfig", folder) if folder and not stated else self.config)
        return facts | {name: value for name, value in stated.items() if name in facts}

    def with_facts(self, rules: DecodingRules) -> DecodingRules:
        remedy = _REMEDY if self.own.export_config.rules else "Copy the reference's configs into its folder."
        return rules.model_copy(update={"rules": rules.rules | self.own_facts, "remedy": remedy})

    def encoder_examples(self) -> dict[str, Example]:
        bins = self.config.encoder_config.num_mel_bins
        return {
            SIGNAL: Example(("batch", 2), bins, ("frames", 101)),
            "length": Example(("batch", 2), dtype=torch.int64),
        }

    @staticmethod
    def stock_inputs(audio_signal: torch.Tensor, length: torch.Tensor) -> dict[str, torch.Tensor]:
        mask = torch.arange(audio_signal.shape[2], device=length.device) < length[:, None]
        return {"input_features": audio_signal.transpose(1, 2), "attention_mask": mask}

    def onnx_asr_files(self, **settings: int) -> dict[str, str]:
        tokens = self.vocabularies()["the tokenizer"] | {self.blank: BLANK}
        config = {
            "model_type": f"nemo-conformer-{self.head}",
            "features_size": self.config.encoder_config.num_mel_bins,
            "subsampling_factor": self.config.encoder_config.subsampling_factor,
            **settings,
        }
        # onnx-asr takes the number of lines for the place where the duration logits start.
        lines = (f"{tokens.get(number, f'<unused{number}>')} {number}\n" for number in range(self.config.vocab_size))
        return {"config.json": json.dumps(config, indent=2), "vocab.txt": "".join(lines)}
