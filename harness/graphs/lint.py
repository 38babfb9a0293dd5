"""What can be seen in an ONNX file without running it. It explains a failure, and never causes one."""

from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from harness.arrays import Array, fingerprint, rounded_to
from harness.graphs.cache_names import PAST, is_cross
from harness.graphs.discovery import role_of
from harness.graphs.signature import load_structure, walk
from harness.results import Stage
from harness.specs import GraphFile
from harness.wording import names

NO_TWIN = "initializers with no twin among the checkpoint's weights"
_QUANTISED = ("MatMulNBits", "MatMulInteger", "ConvInteger", "DequantizeLinear", "MatMulBnb4", "QLinear", "Quantize")
_HALF: dict[int, str] = {onnx.TensorProto.FLOAT16: "fp16", onnx.TensorProto.BFLOAT16: "bf16"}
_SEQUENCES = ("input_ids", "decoder_input_ids", "inputs_embeds", "input_values", "tokens", "attention_mask")
_SMALLEST_WEIGHT = 16
_FOLDED = " (perhaps only folded with a norm)"
_DECODER: tuple[Stage, ...] = ("prefill", "step")
_STAGES: dict[str, tuple[Stage, ...]] = {"encoder": ("encoder",), "embed": ("embed",), "whole": ("encoder", *_DECODER)}


def lint(files: Sequence[GraphFile], weights: Array | None, precision_declared: bool) -> dict[Stage, list[str]]:
    """By the stage that each file runs in. `weights` holds the fingerprints of the checkpoint's tensors."""
    lines: dict[Stage, list[str]] = {}
    for file in files:
        facts = [f"{file.path.name} {fact}." for fact in _facts(file, weights, precision_declared)]
        for stage in ("graph", *_STAGES.get(role_of(file.inputs, file.outputs, file.path.name), _DECODER)):
            lines.setdefault(stage, []).extend(facts)
    return lines


def _facts(file: GraphFile, weights: Array | None, precision_declared: bool) -> Iterator[str]:
    graphs = list(walk(load_structure(file.path).graph))
    nodes = [node for graph in graphs for node in graph.node]
    tensors = [tensor for graph in graphs for tensor in graph.initializer if np.prod(tensor.dims) >= _SMALLEST_WEIGHT]
    strays = {} if weights is None else _strays(file, nodes, tensors, weights)
    held = _reduced_precision(nodes, tensors)
    roundings = {rounding for rounding in strays.values() if rounding}
    if not held and sum(map(bool, strays.values())) > max(len(strays) / 2, 1):
        held = f"weights that were rounded to {max(roundings)}"
    if held and not precision_declared:
        yield f"holds {held}. If that is meant, declare it with `precision`"
    read = {name for node in nodes for name in node.input} | {out.name for graph in graphs for out in graph.output}
    if unused := [name for name in file.inputs if name not in read]:
        yield f"never reads its inputs {names(unused)}"
    if frozen := _frozen_axes(file):
        yield f"has a fixed length in {names(frozen)}"
    # The scales of quantised weights have no twin, and mean nothing.
    if strays and not held:
        yield f"has {NO_TWIN}: {names(list(strays))}"


def _reduced_precision(nodes: list[onnx.NodeProto], tensors: list[onnx.TensorProto]) -> str:
    held = {f"{_HALF[tensor.data_type]} (half-precision) weights" for tensor in tensors if tensor.data_type in _HALF}
    for node in nodes:
        if any(mark in node.op_type for mark in _QUANTISED):
            bits = next((attribute.i for attribute in node.attribute if attribute.name == "bits"), 8)
            held.add(f"int{4 if 'Bnb4' in node.op_type else bits} quantised weights")
    return " and ".join(sorted(held))


def _frozen_axes(file: GraphFile) -> list[str]:
    has_past = any(name.startswith(PAST) for name in file.inputs)
    frozen = []
    for name, spec in file.inputs.items():
        is_own_cache = name.startswith(PAST) and not is_cross(name)
        axis = 2 if is_own_cache else 1 if name in _SEQUENCES else None
        size = spec.shape[axis] if axis and spec.shape and len(spec.shape) > axis else None
        if size and not (size == 1 and axis == 1 and has_past):
            frozen.append(f"{name} ({size})")
    return frozen


def _strays(
    file: GraphFile, nodes: list[onnx.NodeProto], tensors: list[onnx.TensorProto], weights: Array
) -> dict[str, str | None]:
    """The initializers that are not in the checkpoint, and what each was rounded to."""
    readers = {name: node for node in nodes for name in node.input}
    strays = {}
    for tensor in tensors:
        if tensor.data_type != onnx.TensorProto.FLOAT:
            continue
        # On a copy, so that weights read from a sidecar do not pile up in memory.
        copy = onnx.TensorProto.FromString(tensor.SerializeToString())
        values = onnx.numpy_helper.to_array(copy, str(file.path.parent))
        is_named = "weight" in tensor.name or "bias" in tensor.name
        is_filler = not is_named and values.min() == values.max()
        if not is_filler and not np.isclose(weights, fingerprint(values), rtol=1e-6, atol=0).all(axis=1).any():
            strays[_label(tensor.name, readers.get(tensor.name), is_named)] = rounded_to(values)
    return dict(sorted(strays.items(), key=lambda stray: stray[0].endswith(_FOLDED)))


def _label(name: str, reader: onnx.NodeProto | None, is_named: bool) -> str:
    if reader and reader.op_type == "Conv":
        return name + _FOLDED
    return f"{name} (in {reader.name})" if reader and not is_named else name
