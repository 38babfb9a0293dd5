"""Faults that show only in long recordings, or only in timestamps."""

import numpy as np

from benchmarks.faults import edits
from benchmarks.faults.subjects import SUBTITLES
from benchmarks.faults.trial import Bench, Kind
from devkit.graphs import rename_tensors
from devkit.projects import edited_json, update_json

fault = Kind("long form and timestamps")
change = Kind("harmless")
FIRST_TIMESTAMP = 50364


@fault(SUBTITLES, "rules", says="max_initial_timestamp_index is 1, not 50")
def first_timestamp_limit_changed(bench: Bench) -> None:
    edits.set_generation(bench.onnx, max_initial_timestamp_index=1)


@fault(SUBTITLES, "rules", says="no_timestamps_token_id is 50364")
def timestamps_start_one_id_late(bench: Bench) -> None:
    edits.set_generation(bench.onnx, no_timestamps_token_id=FIRST_TIMESTAMP)


@fault(SUBTITLES, "prompt", says="50360")
def previous_text_marked_by_another_token(bench: Bench) -> None:
    edits.set_generation(bench.onnx, prev_sot_token_id=50360)


@fault(SUBTITLES, "rules", says="alignment_heads")
def alignment_heads_lost(bench: Bench) -> None:
    with edited_json(bench.merged / "generation_config.json") as config:
        del config["alignment_heads"]


@fault(SUBTITLES, "rules", says="alignment_heads")
def alignment_heads_of_another_model(bench: Bench) -> None:
    edits.set_generation(bench.onnx, alignment_heads=[[1, 0], [2, 0], [2, 5], [3, 0]])


@fault(SUBTITLES, "rules", says="logprob_threshold")
def threshold_left_in_the_config(bench: Bench) -> None:
    edits.set_generation(bench.onnx, logprob_threshold=-0.1, no_speech_threshold=0.0)


@fault(SUBTITLES, "timing", says="other times")
def attention_of_two_layers_swapped(bench: Bench) -> None:
    with edits.graph_of(bench.onnx / "decoder.onnx") as graph:
        one, other = "cross_attentions.0", "cross_attentions.3"
        rename_tensors(graph, {one: other, other: one})


@fault(SUBTITLES, "timing", says="other times")
def attention_one_position_late(bench: Bench) -> None:
    late = "pads = Constant <value_ints = [0, 0, 0, 1, 0, 0, 0, -1]> ()  y = Pad(x, pads)"
    for layer in range(4):
        edits.splice(bench.onnx / "decoder.onnx", f"cross_attentions.{layer}", late)


@fault(SUBTITLES, "timing", says="other times")
def median_filter_narrowed(bench: Bench) -> None:
    update_json(bench.merged / "config.json", median_filter_width=1)


@fault(SUBTITLES, "embed", says="1,501 of")
def timestamp_embeddings_wiped(bench: Bench) -> None:
    def wiped(table: np.ndarray) -> np.ndarray:
        return table * (np.arange(len(table)) < FIRST_TIMESTAMP)[:, None]

    edits.change_weights(bench.onnx / "embed_tokens.onnx", "weight", wiped)


@fault(SUBTITLES, "prefill")
def context_of_earlier_windows_cut_short(bench: Bench) -> None:
    """A first call that has room for 32 tokens, which only a prompt with earlier text passes."""
    keep = """start = Constant <value_ints = [-32]> ()  end = Constant <value_ints = [1000]> ()
        axis = Constant <value_ints = [1]> ()  y = Slice(x, start, end, axis)"""
    edits.splice(bench.onnx / "decoder.onnx", "inputs_embeds", keep)


@fault(SUBTITLES, "reference", says="no longer gives timestamps")
def timestamps_forgotten_in_training(bench: Bench) -> None:
    bench.keys["pipelines"] = ["native"]
    with edits.tensors_of(bench.copy("model", bench.pristine / "merged") / "model.safetensors") as tensors:
        table = tensors["model.decoder.embed_tokens.weight"]
        # It goes on after the first timestamp as it does after <|notimestamps|>, and never predicts another.
        table[FIRST_TIMESTAMP] = table[FIRST_TIMESTAMP - 1]
        table[FIRST_TIMESTAMP + 1 :] = table[50359]


@change(SUBTITLES)
def attention_outputs_copied(bench: Bench) -> None:
    edits.splice(bench.onnx / "decoder.onnx", "cross_attentions.3", "y = Identity(x)")
