"""Lost precision that nobody declared, and faults that a declared one could hide."""

import numpy as np

from benchmarks.faults import edits, making
from benchmarks.faults.subjects import CTC, GRANITE, MARIAN
from benchmarks.faults.trial import Bench, Kind
from devkit.projects import update_json

fault = Kind("precision")


@fault(GRANITE, "prefill", says="int8")
def decoder_quantised(bench: Bench) -> None:
    making.quantise(bench.onnx / "decoder.onnx")


@fault(CTC, "encoder", says="int8")
def quantised(bench: Bench) -> None:
    making.quantise(bench.onnx / "model.onnx")


@fault(MARIAN, "encoder", says="rounded to fp16")
def weights_went_through_fp16(bench: Bench) -> None:
    for name in ("encoder.onnx", "decoder.onnx"):
        edits.change_weights(bench.onnx / name, "", lambda t: t.astype(np.float16) if t.size > 1 else t)


@fault(GRANITE, "weights", says="bf16")
def saved_in_bf16(bench: Bench) -> None:
    making.save_merged(bench, making.opened(bench.pristine / "merged")[1].bfloat16())


@fault(CTC, "encoder", says="NaN")
def nan_on_silence(bench: Bench) -> None:
    """A gain control with no floor."""
    nodes = "level = ReduceL2(x)  unit = Div(x, level)  y = Mul(unit, level)"
    edits.splice(bench.onnx / "model.onnx", "input_values", nodes)


@fault(GRANITE, "step")
def position_off_by_one_in_declared_int8(bench: Bench) -> None:
    edits.shift_cached_positions(bench.onnx / "decoder.onnx")
    bench.keys["precision"] = "int8"


@fault(GRANITE, "weights", says="scaled by 1.1")
def merge_scale_off_in_declared_bf16(bench: Bench) -> None:
    making.merge_as_if(bench, GRANITE.folder, lora_alpha=8.8)
    making.save_merged(bench, making.opened(bench.merged)[1].bfloat16())
    bench.keys["precision"] = "bf16"


@fault(MARIAN, "weights", says="loads the checkpoint as bf16")
def config_asks_for_bf16(bench: Bench) -> None:
    update_json(bench.merged / "config.json", dtype="bfloat16")


@fault(MARIAN, "weights", says="model.shared.weight")
def embedding_row_wiped_in_declared_int8(bench: Bench) -> None:
    with edits.tensors_of(bench.merged / "model.safetensors") as tensors:
        tensors["model.shared.weight"][200] = 0
    bench.keys["precision"] = "int8"
