"""Granite Speech: a conformer and a Q-Former in front of a Granite language model with a LoRA adapter."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.nn.functional import pad

from harness.errors import CannotCheckError
from harness.families.kinds.family import Model
from harness.families.kinds.speech_llm import SpeechLlmSplit
from harness.graphs.torch_graph import Example, TorchGraph


class GraniteSpeech(SpeechLlmSplit):
    # Without a system turn, the chat template writes one with today's date in it.
    default_system: ClassVar[str] = (
        "Knowledge Cutoff Date: April 2024.\nToday's Date: April 9, 2025.\n"
        "You are Granite, developed by IBM. You are a helpful AI assistant"
    )
    default_prompt: ClassVar[str] = "can you transcribe the speech into a written format?"
    extractor_attribute: ClassVar[str] = "audio_processor"
    settings_of_the_adapter: ClassVar[tuple[str, ...]] = ("has_lora_adapter",)

    @cached_property
    def extractor(self) -> Any:
        try:
            import torchaudio  # noqa: F401
        except ModuleNotFoundError:
            raise CannotCheckError("Granite Speech needs torchaudio: run `pip install torch torchaudio`.") from None
        except (ImportError, OSError, RuntimeError) as error:
            raise CannotCheckError(
                f"torchaudio does not load beside torch {torch.__version__} ({str(error).partition(chr(10))[0]}): "
                "get a matching pair with `pip install --force-reinstall torch torchaudio`."
            ) from None
        return super().extractor

    @cached_property
    def processor(self) -> Any:
        _ = self.extractor  # Fails with the remedy, where loading the processor would not.
        return super().processor

    def user_content(self, prompt: str) -> str:
        token = self.processor.audio_token
        return prompt if token in prompt else f"{token}{prompt}"

    def boundaries(self) -> dict[str, list[int]]:
        hop = self.extractor.melspec_kwargs["hop_length"]
        # Two hops make a frame, and the frame after n full ones appears one hop past their end.
        window, block = (2 * hop * size for size in (self.config.window_size, self.config.encoder_config.context_size))
        return {
            "projector window": [window - hop - 1, window, window + hop],
            "attention block": [block - hop - 1, block, block + hop, 2 * block],
        }

    def expects_adapter(self) -> bool:
        return bool(self.config.has_lora_adapter)

    def after_merge(self, model: Model) -> None:
        model.config.has_lora_adapter = False

    def encoder_modules(self, model: Model) -> list[torch.nn.Module]:
        return [model.model.encoder, model.model.projector]

    @property
    def inner_layers(self) -> list[int]:
        """Those whose output the projector reads beside the last one's. 0 is the first layer's input."""
        return []

    def encoder_graph(self, model: Model) -> TorchGraph:
        def encode(input_features: torch.Tensor) -> list[torch.Tensor]:
            return [_project(model.model.projector, _conform(model.model.encoder, input_features, self.inner_layers))]

        encoder = self.config.encoder_config
        example = Example(1, ("frames", 2 * encoder.context_size + 27), encoder.input_dim)
        return TorchGraph(model, encode, {"input_features": example}, ["audio_embeds"])


# The stock modules pad only `if remainder > 0`, and a trace keeps whichever branch its example took.
# These versions have no branch that depends on the length.


def _blocks(frames: torch.Tensor, size: int) -> torch.Tensor:
    """[1, T, E] as [ceil(T / size), size, E], padded with zeros."""
    count = (frames.shape[1] + size - 1) // size
    rows = torch.arange(count * size, device=frames.device)
    return pad(frames, (0, 0, 0, size))[0, rows].reshape(count, size, frames.shape[2])


def _attend(attention: Any, frames: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
    size, length = attention.context_size, frames.shape[1]
    blocks = _blocks(attention.pre_norm(frames), size)
    query, key, value = (
        part.unflatten(-1, (attention.num_heads, attention.dim_head)).transpose(1, 2)
        for part in (attention.to_q(blocks), *attention.to_kv(blocks).chunk(2, dim=-1))
    )
    scores = query @ key.mT + torch.einsum("bhcd,crd->bhcr", query, attention.rel_pos_emb(distances))
    is_padding = torch.arange(blocks.shape[0] * size, device=frames.device).reshape(-1, 1, 1, size) >= length
    weights = (scores * attention.scale).masked_fill(is_padding, torch.finfo(scores.dtype).min).softmax(-1)
    attended = (weights @ value).transpose(1, 2).flatten(2).flatten(0, 1)
    output: torch.Tensor = attention.to_out(attended[torch.arange(length, device=frames.device)][None])
    return output


def _conform(encoder: Any, features: torch.Tensor, inner_layers: list[int]) -> torch.Tensor:
    frames = encoder.input_linear(features)
    kept = [frames] if 0 in inner_layers else []
    for number, layer in enumerate(encoder.layers, start=1):
        frames = frames + layer.ff1(frames) / 2
        frames = frames + _attend(layer.attn, frames, encoder.attention_dists)
        frames = frames + layer.conv(frames)
        frames = layer.post_norm(frames + layer.ff2(frames) / 2)
        if number == encoder.num_layers // 2:
            frames = frames + encoder.out_mid(encoder.out(frames).softmax(-1))
        # The stock encoder keeps the middle layer's output before that sum, but then adds to it in place.
        kept += [frames] if number in inner_layers else []
    return torch.cat([*kept, frames], dim=-1)


def _project(projector: Any, frames: torch.Tensor) -> torch.Tensor:
    windows = _blocks(frames, projector.window_size)
    queries = projector.query.expand(windows.shape[0], -1, -1)
    answers = projector.qformer(query_embeds=queries, encoder_hidden_states=windows).last_hidden_state
    embeds: torch.Tensor = projector.linear(answers.flatten(0, 1)[None])
    return embeds


FAMILY = GraniteSpeech
