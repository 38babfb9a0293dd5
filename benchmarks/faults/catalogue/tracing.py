"""Faults that tracing and graph rewrites bring in."""

import onnx
import onnxscript.optimizer

from benchmarks.faults import edits
from benchmarks.faults.classifier import classifier_and_copy
from benchmarks.faults.subjects import CLASSIFIER, CTC, GRANITE, MARIAN, QWEN
from benchmarks.faults.trial import Bench, Kind

fault = Kind("tracing and rewrites")


@fault(CLASSIFIER, "graph", says="silence")
def optimiser_drops_1e_10(bench: Bench) -> None:
    file = classifier_and_copy(bench)
    onnx.save(onnxscript.optimizer.optimize(onnx.load(file)), file)


@fault(CTC, "encoder", says="fixed length")
def length_frozen(bench: Bench) -> None:
    edits.freeze_axis(bench.onnx / "model.onnx", "input_values", 1, 16000)


@fault(GRANITE, "prefill")
def decoder_frozen_at_three_tokens(bench: Bench) -> None:
    edits.freeze_axis(bench.onnx / "decoder.onnx", "inputs_embeds", 1, 3)


@fault(MARIAN, "embed")
def embedding_frozen(bench: Bench) -> None:
    edits.freeze_axis(bench.onnx / "embed_tokens.onnx", "input_ids", 1, 3)


@fault(QWEN, "prefill")
def causal_mask_lost(bench: Bench) -> None:
    edits.scale(bench.onnx / "decoder.onnx", "attn_bias", 0)
