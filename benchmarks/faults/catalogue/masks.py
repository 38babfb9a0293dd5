"""Faults that only a padded batch shows."""

from benchmarks.faults import edits
from benchmarks.faults.subjects import MARIAN, MOONSHINE, QWEN
from benchmarks.faults.trial import Bench, Kind

fault = Kind("padding and masks")


@fault(MARIAN, "encoder", says="padded batch")
def encoder_ignores_mask(bench: Bench) -> None:
    edits.ignore_mask(bench.onnx / "encoder.onnx", "attention_mask")


@fault(MARIAN, "prefill", says="padded batch")
def cross_attention_ignores_mask(bench: Bench) -> None:
    edits.ignore_mask(bench.onnx / "decoder.onnx", "encoder_attention_mask")


@fault(MOONSHINE, "encoder")
def padding_heard_as_speech(bench: Bench) -> None:
    edits.ignore_mask(bench.onnx / "encoder.onnx", "attention_mask")


@fault(QWEN, "prefill")
def left_padding_attended(bench: Bench) -> None:
    """Every row gets the mask of the longest."""
    nodes = "rows = Constant <value_ints = [0]> ()  y = ReduceMax(x, rows)"
    edits.splice(bench.onnx / "decoder.onnx", "attn_bias", nodes)
