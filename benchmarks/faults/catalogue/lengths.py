"""Faults that only some lengths of input show."""

import torch

from benchmarks.faults import edits, making
from benchmarks.faults.subjects import CTC, GRANITE, MARIAN, MOONSHINE
from benchmarks.faults.trial import Bench, Kind
from harness.graphs.torch_graph import Example, TorchGraph

fault = Kind("lengths")


@fault(GRANITE, "encoder", says="crashed")
def stock_encoder(bench: Bench) -> None:
    """Tracing keeps the branch of `if remainder > 0` that the example took, so a clip of 4.000 s crashes."""
    _, model = making.opened(bench.pristine / "merged")

    def encode(input_features: torch.Tensor) -> list[torch.Tensor]:
        return [model.model.projector(model.model.encoder(input_features).last_hidden_state)]

    inputs = {"input_features": Example(1, ("frames", 227), 160)}
    TorchGraph(model, encode, inputs, ["audio_embeds"]).export(bench.onnx / "encoder.onnx")


@fault(MOONSHINE, "encoder")
def deaf_after_30_s(bench: Bench) -> None:
    edits.cut_mask(bench.onnx / "encoder.onnx", "attention_mask", 30 * 16000)


@fault(MOONSHINE, "prefill")
def cross_attention_ends_at_384_frames(bench: Bench) -> None:
    edits.cut_mask(bench.onnx / "decoder.onnx", "encoder_attention_mask", 384 * 384)


@fault(CTC, "encoder", says="in shape")
def short_clips_padded(bench: Bench) -> None:
    edits.splice(
        bench.onnx / "model.onnx",
        "input_values",
        """length = Shape <start = 1> (x)  least = Constant <value_ints = [8000]> ()  wanted = Max(length, least)
        lacking = Sub(wanted, length)  none = Constant <value_ints = [0, 0, 0]> ()
        pads = Concat <axis = 0> (none, lacking)  y = Pad(x, pads)""",
    )


@fault(MARIAN, "encoder")
def source_cut_at_128_tokens(bench: Bench) -> None:
    edits.cut_mask(bench.onnx / "encoder.onnx", "attention_mask", 128)
