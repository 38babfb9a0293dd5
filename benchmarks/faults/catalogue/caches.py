"""Faults in the cache, in positions, and in what one call leaves for the next."""

import numpy as np

from benchmarks.faults import edits, making
from benchmarks.faults.boards import KeepsAudio, KeepsCache, put_on_board
from benchmarks.faults.subjects import GRANITE, MARIAN, MOONSHINE, QWEN, WHISPER
from benchmarks.faults.trial import Bench, Kind
from harness.graphs.protocol import PRESENT, cache_names

fault = Kind("cache and state")


@fault(GRANITE, "step")
def cached_position_off_by_one(bench: Bench) -> None:
    edits.shift_cached_positions(bench.onnx / "decoder.onnx")


@fault(WHISPER, "step")
def positions_after_the_prompt_off_by_one(bench: Bench) -> None:
    """The exporter gives the table of positions no name, so it is known by its shape."""
    decoder = bench.onnx / "decoder.onnx"
    edits.change_weights(decoder, "", lambda t: np.r_[t[:4], t[5:], t[-1:]] if t.shape == (448, 384) else t)


@fault(MARIAN, "step", says="length limit")
def late_positions_missing(bench: Bench) -> None:
    edits.change_weights(bench.onnx / "decoder.onnx", "embed_positions", lambda t: np.r_[t[:48], 0 * t[48:]])


@fault(QWEN, "step", says="never reads")
def one_tensor_for_all_example_caches(bench: Bench) -> None:
    family, model = making.opened(bench.pristine / "merged")
    model.set_attn_implementation("eager")
    graph = family.graphs(model)["decoder"]
    example = graph.examples["past_key_values.0.key"]
    shared = example.tensor()
    vars(example)["tensor"] = lambda: shared
    graph.export(bench.onnx / "decoder.onnx")


@fault(MOONSHINE, "step")
def cache_kept_in_fp16(bench: Bench) -> None:
    nodes = "half = Cast <to = 10> (x)  y = Cast <to = 1> (half)"
    for name in cache_names(PRESENT, 2, "decoder."):
        edits.splice(bench.onnx / "decoder.onnx", name, nodes)


@fault(MARIAN, "prefill", says="state")
def cache_not_cleared(bench: Bench) -> None:
    put_on_board(bench, "decoder", KeepsCache)


@fault(MOONSHINE, "encoder", says="state")
def encoder_keeps_earlier_audio(bench: Bench) -> None:
    put_on_board(bench, "encoder", KeepsAudio)
