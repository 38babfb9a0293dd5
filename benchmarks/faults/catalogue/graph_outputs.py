"""Graph against graph: outputs whose masks, offsets or small values could hide a fault."""

from pathlib import Path

import onnx
from onnxruntime.transformers.float16 import convert_float_to_float16

from benchmarks.faults import edits
from benchmarks.faults.classifier import classifier_and_copy
from benchmarks.faults.subjects import CLASSIFIER
from benchmarks.faults.trial import Bench, Kind
from harness.specs import Precision

fault = Kind("graph outputs")
change = Kind("harmless")

_MASKED = "mask = Constant <value = float[12] {-1e9" + ", 0" * 11 + "}> ()  ended = Add(logits, mask)"
_OFFSET = "offset = Constant <value_float = 1e4> ()  ended = Add(logits, offset)"
_PROBABILITIES = "ended = Softmax(logits)"


def _graphs(bench: Bench, precision: Precision, ending: str, before: float = 1, after: float = 1) -> Path:
    """Both graphs get the ending. The rewrite's scores are multiplied before and after it."""
    rewrite = classifier_and_copy(bench)
    for file, (first, last) in {Path(bench.keys["model"]): (1, 1), rewrite: (before, after)}.items():
        factors = f"first = Constant <value_float = {first:f}> ()  last = Constant <value_float = {last:f}> ()"
        edits.splice(file, "scores", f"{factors}  logits = Mul(x, first)  {ending}  y = Mul(ended, last)")
    bench.keys["precision"] = precision
    return rewrite


@fault(CLASSIFIER, "graph", says="-1 times")
def negated_beside_a_mask(bench: Bench) -> None:
    _graphs(bench, "fp32", _MASKED, before=-1)


@fault(CLASSIFIER, "graph", says="output 'scores'")
def halved_beside_an_offset_in_declared_int8(bench: Bench) -> None:
    _graphs(bench, "int8", _OFFSET, before=0.5)


@fault(CLASSIFIER, "graph", says="every value is 0")
def zeros_in_declared_int4(bench: Bench) -> None:
    _graphs(bench, "int4", _PROBABILITIES, after=0)


@fault(CLASSIFIER, "graph", says="0.01 times")
def probabilities_scaled_in_declared_fp16(bench: Bench) -> None:
    _graphs(bench, "fp16", _PROBABILITIES, after=0.01)


@change(CLASSIFIER)
def mask_clipped_by_the_fp16_converter(bench: Bench) -> None:
    file = _graphs(bench, "fp16", _MASKED)
    # The converter would round the front end's floor of 1e-10 to zero, which is a fault.
    for graph_file in (Path(bench.keys["model"]), file):
        with edits.graph_of(graph_file) as graph:
            next(node for node in graph.node if node.output == ["floor"]).attribute[0].t.float_data[0] = 1e-3
    model = onnx.load(file)
    for number, node in enumerate(model.graph.node):
        node.name = f"node_{number}"
    front = [node.name for node in model.graph.node[:-4]]
    onnx.save(convert_float_to_float16(model, keep_io_types=True, node_block_list=front), file)
