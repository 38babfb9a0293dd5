"""Models whose decoder attends to an encoder's output."""

from typing import Any, ClassVar

import torch
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from harness.arrays import Array, Tensors
from harness.families.kinds.family import Model, Split, captured_outputs, to_array, to_tensor
from harness.families.kinds.front_end import Detect
from harness.families.kinds.generative import GenerativeFamily
from harness.graphs.protocol import CROSS_ATTENTION, PAST, PRESENT, ModelShape, cache_names
from harness.graphs.torch_graph import Example, TorchGraph, cache_of, embed_graph, tensors_of
from harness.recording import Call, encoded_as
from harness.specs import GraphRole


class EncoderDecoderFamily(GenerativeFamily):
    auto_class: ClassVar[str] = "AutoModelForSpeechSeq2Seq"

    @property
    def decoder_prompt(self) -> list[int]:
        """What `generate()` is given as `decoder_input_ids`. It puts the start token first if they lack it."""
        return []

    def prompt(self, detect: Detect | None = None) -> list[int]:
        config, ids = self.generation_config, self.decoder_prompt
        start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
        return ids if ids[:1] == [start] else [start, *ids]

    def check_language(self) -> None:
        super().check_language()
        _ = self.decoder_prompt

    def generate_arguments(self) -> dict[str, Any]:
        return {"decoder_input_ids": torch.tensor([self.decoder_prompt])} if self.decoder_prompt else {}

    def prompt_and_path(self, features: Tensors, sequence: list[int], steps: int) -> tuple[list[int], list[int]]:
        return sequence[:-steps], sequence[-steps:]

    def decoder_arguments(self, hidden: torch.Tensor, mask: torch.Tensor | None) -> dict[str, Any]:
        """How the model's `forward()` is told the encoder's output, and the mask of its input."""
        return {"encoder_outputs": BaseModelOutput(last_hidden_state=hidden), "attention_mask": mask}

    def force(
        self, model: Model, features: Tensors, prompt: list[int], path: list[int], encoded: Array | None = None
    ) -> Call:
        inputs: dict[str, Any] = self.model_inputs(features, model)
        rows = len(next(iter(inputs.values())))
        ids = torch.tensor([prompt + path[:-1]] * rows, device=model.device)
        if encoded is not None:
            inputs = self.decoder_arguments(to_tensor(encoded, model), inputs.get("attention_mask"))
        with captured_outputs(self.encoder_modules(model)) as seen:
            logits = model(**inputs, decoder_input_ids=ids, use_cache=False).logits
        return Call(
            features, encoded_as(seen[-1] if seen else encoded), to_array(logits[:, len(prompt) - 1 :]), prompt, path
        )


class EncoderDecoderSplit(EncoderDecoderFamily, Split):
    has_stock_encoder = True

    def model_shape(self) -> ModelShape:
        return ModelShape(self.cache_shape, self.positions)

    def encoder_modules(self, model: Model) -> list[torch.nn.Module]:
        return [model.get_encoder()]

    def embedding(self, model: Model) -> torch.nn.Module:
        table: torch.nn.Module = model.get_decoder().embed_tokens
        return table

    @property
    def width(self) -> int:
        return int(self.config.hidden_size)

    @property
    def cache_shape(self) -> tuple[int, int]:
        heads = self.config.decoder_attention_heads
        return heads, self.config.d_model // heads

    def cross_projections(self, model: Model) -> list[torch.nn.Module]:
        """Each decoder layer's key projection, then its value projection."""
        attentions = [layer.encoder_attn for layer in model.get_decoder().layers]
        return [projection for attention in attentions for projection in (attention.k_proj, attention.v_proj)]

    def _cross_cache(self, model: Model, hidden: torch.Tensor) -> list[torch.Tensor]:
        projections = self.cross_projections(model)
        return [project(hidden).unflatten(-1, self.cache_shape).transpose(1, 2).contiguous() for project in projections]

    def encoder_outputs(self, model: Model, encoded: Array) -> Tensors:
        cross = self._cross_cache(model, to_tensor(encoded, model))
        return dict(zip(cache_names(PRESENT, len(cross) // 2, "encoder."), map(to_array, cross), strict=True))

    def encoder_examples(self) -> dict[str, Example]:
        """The encoder's inputs. The decoder takes a mask if the encoder does."""
        raise NotImplementedError

    @property
    def gives_attentions(self) -> bool:
        """Whether the decoder graph also gives its cross-attention."""
        return False

    def mask_length(self, frames: int) -> int:
        """The length of an input whose encoder output has so many frames."""
        return frames

    def graphs(self, model: Model) -> dict[GraphRole, TorchGraph]:
        layers = len(self.cross_projections(model)) // 2
        heads, head_size = self.cache_shape
        width = self.width
        encoder_inputs = self.encoder_examples()
        past, cross = (cache_names(PAST, layers, part) for part in ("decoder.", "encoder."))

        def encode(**inputs: torch.Tensor) -> list[torch.Tensor]:
            hidden = model.get_encoder()(**inputs).last_hidden_state
            return [hidden, *self._cross_cache(model, hidden)]

        def decode(**inputs: torch.Tensor) -> list[torch.Tensor]:
            cache = EncoderDecoderCache(*(cache_of([inputs[name] for name in names]) for names in (past, cross)))
            # With the cross-attention cache filled, the decoder reads only the shape of the encoder's output.
            batch, _, frames, _ = inputs[cross[0]].shape
            hidden = inputs["inputs_embeds"].new_zeros(1, 1, 1).expand(batch, frames, width)
            outputs = model(
                **self.decoder_arguments(hidden, inputs.get("encoder_attention_mask")),
                decoder_inputs_embeds=inputs["inputs_embeds"],
                cache=cache,
                use_cache=True,
                output_attentions=self.gives_attentions,
            )
            return [outputs.logits, *tensors_of(cache.self_attention_cache), *(outputs.cross_attentions or ())]

        decoder_inputs = {"inputs_embeds": Example(("batch", 2), ("tokens", 3), width)}
        if "attention_mask" in encoder_inputs:
            mask = Example(("batch", 2), ("source", self.mask_length(7)), dtype=torch.int64)
            decoder_inputs["encoder_attention_mask"] = mask
        decoder_inputs |= dict.fromkeys(past, Example(("batch", 2), heads, ("past", 5), head_size))
        decoder_inputs |= dict.fromkeys(cross, Example(("batch", 2), heads, ("frames", 7), head_size))
        encoder_outputs = ["last_hidden_state", *cache_names(PRESENT, layers, "encoder.")]
        decoder_outputs = ["logits", *cache_names(PRESENT, layers, "decoder.")]
        if self.gives_attentions:
            model.set_attn_implementation("eager")
            decoder_outputs += [f"{CROSS_ATTENTION}{layer}" for layer in range(layers)]
        return {
            "encoder": TorchGraph(model, encode, encoder_inputs, encoder_outputs),
            "embed": embed_graph(model, self.embedding(model)),
            "decoder": TorchGraph(model, decode, decoder_inputs, decoder_outputs),
        }
