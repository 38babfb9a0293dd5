"""Faults of a transducer in NeMo's layout. Most of them drop or repeat words, and crash nothing."""

from collections.abc import Callable

import numpy as np

from benchmarks.faults import edits
from benchmarks.faults.subjects import TDT
from benchmarks.faults.trial import Bench, Kind
from devkit.graphs import rename_tensors
from devkit.projects import edited_json, update_json

fault = Kind("transducer")
change = Kind("harmless, transducer")

ENCODER, JOINT = "encoder-model.onnx", "decoder_joint-model.onnx"


def _reorder_vocabulary(bench: Bench, reorder: Callable[[list[str]], list[str]]) -> None:
    file = bench.onnx / "vocab.txt"
    tokens = reorder([line.split(" ")[0] for line in file.read_text(encoding="utf-8").splitlines()])
    file.write_text("".join(f"{token} {number}\n" for number, token in enumerate(tokens)), encoding="utf-8")


@fault(TDT, "step", says="LSTM")
def state_not_carried_over(bench: Bench) -> None:
    for state in ("input_states_1", "input_states_2"):
        edits.scale(bench.onnx / JOINT, state, 0)


@fault(TDT, "step", says="LSTM")
def hidden_and_cell_state_swapped(bench: Bench) -> None:
    with edits.graph_of(bench.onnx / JOINT) as graph:
        rename_tensors(graph, {"output_states_1": "output_states_2", "output_states_2": "output_states_1"})


@fault(TDT, "rules", says="blank_token_id is 0")
def blank_comes_first(bench: Bench) -> None:
    """As other toolkits number it."""
    _reorder_vocabulary(bench, lambda tokens: [tokens[-1], *tokens[1:-1], tokens[0]])


@fault(TDT, "text", says="vocab.txt")
def vocabulary_shifted(bench: Bench) -> None:
    _reorder_vocabulary(bench, lambda tokens: [*tokens[1:-1], tokens[0], tokens[-1]])


@fault(TDT, "prefill", says="only the duration logits differ: they are native's, one place later")
def durations_shifted(bench: Bench) -> None:
    size = len((bench.onnx / "vocab.txt").read_text(encoding="utf-8").splitlines())
    order = [*range(size), size + 4, *range(size, size + 4)]
    edits.splice(
        bench.onnx / JOINT, "outputs", f"order = Constant <value_ints = {order}> ()  y = Gather <axis = -1> (x, order)"
    )


@fault(TDT, "prefill")
def joint_activation_lost(bench: Bench) -> None:
    with edits.graph_of(bench.onnx / JOINT) as graph:
        (node,) = (node for node in graph.node if node.op_type == "Relu")
        node.op_type = "Identity"


@fault(TDT, "encoder", says="the encoder's lengths")
def encoder_length_rounded_down(bench: Bench) -> None:
    nodes = "factor = Constant <value_int = 8> ()  y = Div(length_in, factor)"
    edits.splice(bench.onnx / ENCODER, "encoded_lengths", nodes, length_in="length")


@fault(TDT, "encoder", says="are to be read")
def encoder_length_not_subsampled(bench: Bench) -> None:
    edits.splice(bench.onnx / ENCODER, "encoded_lengths", "y = Identity(length_in)", length_in="length")


@fault(TDT, "encoder", says="batch")
def all_rows_as_long_as_the_longest(bench: Bench) -> None:
    edits.splice(bench.onnx / ENCODER, "length", "longest = ReduceMax(x)  y = Max(x, longest)")


@fault(TDT, "embed", says="1 of")
def unused_embedding_row_lost(bench: Bench) -> None:
    edits.change_weights(bench.onnx / JOINT, "embedding", lambda table: np.r_[table[:1], 0 * table[1:2], table[2:]])


@fault(TDT, "rules", says="max_symbols_per_step is 1, not 10")
def one_symbol_a_frame(bench: Bench) -> None:
    update_json(bench.onnx / "config.json", max_tokens_per_step=1)


@fault(TDT, "rules", says="head is rnnt, not tdt")
def declared_as_rnnt(bench: Bench) -> None:
    update_json(bench.onnx / "config.json", model_type="nemo-conformer-rnnt")


@fault(TDT, "rules", says="num_mel_bins is 80, not 128")
def number_of_bins_left_out(bench: Bench) -> None:
    with edited_json(bench.onnx / "config.json") as config:
        del config["features_size"]


@fault(TDT, "rules", says="blank_token_id is 1")
def checkpoint_takes_the_padding_for_the_blank(bench: Bench) -> None:
    update_json(bench.merged / "config.json", blank_token_id=1)


@change(TDT)
def joint_gives_log_probabilities(bench: Bench) -> None:
    edits.splice(bench.onnx / JOINT, "outputs", "y = LogSoftmax <axis = -1> (x)")
