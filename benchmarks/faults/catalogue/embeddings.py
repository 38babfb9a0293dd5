"""Rows of a table that no clip reads, and other ways of storing a table that is right."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from onnxruntime.quantization import quantize_dynamic

from benchmarks.faults import edits
from benchmarks.faults.subjects import GRANITE, MARIAN, WHISPER
from benchmarks.faults.trial import Bench, Kind
from harness.arrays import Array

fault = Kind("embedding table")
change = Kind("harmless")

MARIAN_TOKENS = (208, 48)
WHISPER_TOKENS = (51865, 384)


def change_table(file: Path, shape: tuple[int, int], edit: Callable[[Array], Array]) -> None:
    """Exporters rename tables and transpose heads, so they are known by their shape."""

    def edited(values: Array) -> Array:
        return edit(values) if values.shape == shape else edit(values.T).T if values.T.shape == shape else values

    edits.change_weights(file, "", edited)


def wiped(rows: slice | list[int]) -> Callable[[Array], Array]:
    def edit(table: Array) -> Array:
        table = table.copy()
        table[rows] = 0
        return table

    return edit


def swapped(one: int, other: int) -> Callable[[Array], Array]:
    def edit(table: Array) -> Array:
        table = table.copy()
        table[[one, other]] = table[[other, one]]
        return table

    return edit


def _quantise_table(bench: Bench, graph: str) -> None:
    quantize_dynamic(bench.onnx / graph, bench.onnx / graph, op_types_to_quantize=["Gather"])
    bench.keys["precision"] = "int8"


@fault(WHISPER, "embed", says="in 30,000 of 51,865 rows")
def most_embedding_rows_wiped(bench: Bench) -> None:
    change_table(bench.onnx / "embed_tokens.onnx", WHISPER_TOKENS, wiped(slice(20000, 50000)))


@fault(WHISPER, "embed", says="ids 30000")
def embedding_rows_swapped_in_declared_int4(bench: Bench) -> None:
    change_table(bench.onnx / "embed_tokens.onnx", WHISPER_TOKENS, swapped(30000, 30001))
    bench.keys["precision"] = "int4"


@fault(WHISPER, "prefill", says="output head of decoder.onnx")
def head_row_wiped_in_declared_int8(bench: Bench) -> None:
    change_table(bench.onnx / "decoder.onnx", WHISPER_TOKENS, wiped([30000]))
    bench.keys["precision"] = "int8"


@fault(WHISPER, "step", says="rows 447")
def last_position_wiped(bench: Bench) -> None:
    change_table(bench.onnx / "decoder.onnx", (448, 384), wiped([447]))


@fault(MARIAN, "embed", says="encoder.onnx differs from native's in 1 of 208 rows")
def source_embedding_row_wiped(bench: Bench) -> None:
    change_table(bench.onnx / "encoder.onnx", MARIAN_TOKENS, wiped([200]))


@fault(MARIAN, "embed", says="ids 200")
def row_wiped_in_an_int8_table(bench: Bench) -> None:
    change_table(bench.onnx / "embed_tokens.onnx", MARIAN_TOKENS, wiped([200]))
    _quantise_table(bench, "embed_tokens.onnx")


@change(MARIAN)
def source_table_in_int8(bench: Bench) -> None:
    _quantise_table(bench, "encoder.onnx")


@change(GRANITE)
def table_in_declared_fp16(bench: Bench) -> None:
    edits.change_weights(bench.onnx / "embed_tokens.onnx", "weight", lambda table: table.astype(np.float16))
    bench.keys["precision"] = "fp16"
