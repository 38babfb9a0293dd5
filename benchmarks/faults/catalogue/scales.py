"""A scale, a bias or some weights that are missing or applied twice."""

import numpy as np

from benchmarks.faults import edits
from benchmarks.faults.subjects import GRANITE, MARIAN, MOONSHINE, QWEN
from benchmarks.faults.trial import Bench, Kind
from devkit.projects import edited_json

fault = Kind("scale, bias or layer")


@fault(GRANITE, "prefill")
def logits_scaling_left_out(bench: Bench) -> None:
    edits.scale(bench.onnx / "decoder.onnx", "logits", 8)


@fault(GRANITE, "prefill", says="logits_scaling is 1.0, not 8.0")
def logits_scaling_lost_from_config(bench: Bench) -> None:
    with edited_json(bench.merged / "config.json") as config:
        del config["text_config"]["logits_scaling"]


@fault(GRANITE, "embed", says="12 times")
def embedding_multiplier_twice(bench: Bench) -> None:
    edits.scale(bench.onnx / "embed_tokens.onnx", "inputs_embeds", 12)


@fault(QWEN, "embed", says="ids 452")
def added_token_not_embedded(bench: Bench) -> None:
    edits.change_weights(bench.onnx / "embed_tokens.onnx", "weight", lambda table: np.r_[table[:-1], 0 * table[-1:]])


@fault(QWEN, "embed", says="lacks some")
def embedding_table_cut_short(bench: Bench) -> None:
    edits.change_weights(bench.onnx / "embed_tokens.onnx", "weight", lambda table: table[:-1])


@fault(MARIAN, "embed", says="ids 100")
def one_embedding_row_lost(bench: Bench) -> None:
    edits.change_weights(bench.onnx / "embed_tokens.onnx", "weight", lambda t: np.r_[t[:100], t[:1], t[101:]])


@fault(MARIAN, "prefill", says="output bias")
def final_logits_bias_missing(bench: Bench) -> None:
    edits.change_weights(bench.onnx / "decoder.onnx", "final_logits_bias", np.zeros_like)


@fault(QWEN, "encoder")
def projector_bias_negated(bench: Bench) -> None:
    edits.change_weights(bench.onnx / "encoder.onnx", "multi_modal_projector.linear.bias", np.negative)


@fault(MOONSHINE, "encoder", says="encoder_hidden_act")
def approximate_gelu_in_encoder_config(bench: Bench) -> None:
    with edited_json(bench.merged / "config.json") as config:
        config["encoder_hidden_act"] = "gelu_new"
