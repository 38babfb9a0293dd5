"""Qwen3-ASR: convolutions over chunks of a second and attention within windows of several, in front of Qwen3."""

from typing import Any

import torch
from torch.nn.functional import gelu, pad

from harness.families.kinds.family import Model
from harness.families.kinds.speech_llm import SpeechLlmSplit, TranscriptionRequests
from harness.graphs.torch_graph import Example, TorchGraph

_SUBSAMPLING = 8


class Qwen3Asr(TranscriptionRequests, SpeechLlmSplit):
    def text(self, tokens: list[int]) -> str:
        """Without the language that it names first."""
        return str(self.processor.decode(tokens, return_format="transcription_only"))

    def boundaries(self) -> dict[str, list[int]]:
        hop, audio = self.extractor.hop_length, self.config.audio_config
        chunk, window = 2 * audio.n_window * hop, audio.n_window_infer * hop
        return {"chunk": [chunk - hop, chunk, chunk + hop], "attention window": [window, window + hop]}

    def encoder_modules(self, model: Model) -> list[torch.nn.Module]:
        return [model.model.audio_tower, model.model.multi_modal_projector]

    def encoder_graph(self, model: Model) -> TorchGraph:
        tower, projector = model.model.audio_tower, model.model.multi_modal_projector

        def encode(input_features: torch.Tensor, input_features_mask: torch.Tensor) -> list[torch.Tensor]:
            frames, lengths = _encode(tower, input_features, input_features_mask.sum(-1))
            return [projector(frames), lengths]

        audio = self.config.audio_config
        frames = ("frames", 2 * audio.n_window_infer + 2 * audio.n_window)
        inputs = {
            "input_features": Example(("batch", 2), audio.num_mel_bins, frames),
            "input_features_mask": Example(("batch", 2), frames, dtype=torch.int64),
        }
        return TorchGraph(model, encode, inputs, ["audio_embeds", "audio_embeds_lens"])


# The stock encoder drops the padding and splits the rest into windows in Python, which a trace freezes at one length.
# This version keeps the padding and masks it.


def _in_blocks(frames: torch.Tensor, size: int) -> torch.Tensor:
    """[B, T, E] as [B * ceil(T / size), size, E], padded with zeros."""
    count = (frames.shape[1] + size - 1) // size
    rows = torch.arange(count * size, device=frames.device)
    return pad(frames, (0, 0, 0, size))[:, rows].reshape(-1, size, frames.shape[2])


def _attend(attention: Any, frames: torch.Tensor, is_padding: torch.Tensor) -> torch.Tensor:
    query, key, value = (
        project(frames).unflatten(-1, (attention.num_heads, attention.head_dim)).transpose(1, 2)
        for project in (attention.q_proj, attention.k_proj, attention.v_proj)
    )
    scores = (query @ key.mT * attention.scaling).masked_fill(is_padding, torch.finfo(frames.dtype).min)
    output: torch.Tensor = attention.out_proj((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))
    return output


def _encode(tower: Any, features: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    batch, chunk = features.shape[0], 2 * tower.n_window
    frames = _in_blocks(features.mT, chunk).mT[:, None]
    for convolution in (tower.conv2d1, tower.conv2d2, tower.conv2d3):
        frames = gelu(convolution(frames))
    per_chunk = frames.shape[-1]
    frames = tower.conv_out(frames.permute(0, 3, 1, 2).flatten(2))
    frames = (frames + tower.positional_embedding.positional_embedding[:per_chunk]).reshape(batch, -1, frames.shape[2])

    lengths = lengths // chunk * per_chunk + (lengths % chunk + _SUBSAMPLING - 1) // _SUBSAMPLING
    window = per_chunk * (tower.n_window_infer // chunk)
    is_heard = torch.arange(frames.shape[1], device=frames.device) < lengths[:, None]
    is_padding = _in_blocks(is_heard[..., None].to(frames.dtype), window).mT[:, None] == 0
    frames = _in_blocks(frames, window)
    for layer in tower.layers:
        frames = frames + _attend(layer.self_attn, layer.self_attn_layer_norm(frames), is_padding)
        frames = frames + layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(frames))))
    return tower.ln_post(frames).reshape(batch, -1, frames.shape[2]), lengths


FAMILY = Qwen3Asr
