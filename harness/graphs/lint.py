"""What can be seen in an ONNX file without running it. It explains a failure, and never causes one."""

from collections.abc import Callable

import numpy as np
import onnx

from harness.arrays import Array
from harness.graphs.signature import load_structure, walk
from harness.specs import GraphFile

_QUANTISED = ("MatMulNBits", "MatMulInteger", "ConvInteger", "DequantizeLinear", "MatMulBnb4", "QLinear", "Quantize")
_HALF: dict[int, str] = {onnx.TensorProto.FLOAT16: "fp16", onnx.TensorProto.BFLOAT16: "bf16"}
_SEQUENCES = ("input_ids", "decoder_input_ids", "inputs_embeds", "input_values", "tokens", "attention_mask")
_SMALLEST_WEIGHT = 16


def lint(file: GraphFile, has_twin: Callable[[Array], bool] | None, precision_declared: bool) -> list[str]:
    graphs = list(walk(load_structure(file.path).graph))
    nodes = [node for graph in graphs for node in graph.node]
    tensors = [tensor for graph in graphs for tensor in graph.initializer if np.prod(tensor.dims) >= _SMALLEST_WEIGHT]
    seen = []
    if not precision_declared and (held := _reduced_precision(nodes, tensors)):
        seen.append(f"holds {held}. If that is meant, declare it with `precision`")
    read = {name for node in nodes for name in node.input} | {out.name for graph in graphs for out in graph.output}
    if unused := [name for name in file.inputs if name not in read]:
        seen.append(f"never reads its inputs {_some(unused)}")
    if frozen := _frozen_axes(file):
        seen.append(f"has a fixed length in {_some(frozen)}")
    if has_twin and (strays := _strays(file, nodes, tensors, has_twin)):
        seen.append(f"has {len(strays)} initializers with no twin among the checkpoint's weights: {_some(strays)}")
    return [f"{file.path.name} {fact}." for fact in seen]


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (", ..." if len(names) > 4 else "")


def _reduced_precision(nodes: list[onnx.NodeProto], tensors: list[onnx.TensorProto]) -> str:
    held = {f"{_HALF[tensor.data_type]} (half-precision) weights" for tensor in tensors if tensor.data_type in _HALF}
    for node in nodes:
        if any(mark in node.op_type for mark in _QUANTISED):
            bits = next((attribute.i for attribute in node.attribute if attribute.name == "bits"), 8)
            held.add(f"int{4 if 'Bnb4' in node.op_type else bits} quantised weights ({node.op_type})")
    return ", ".join(sorted(held))


def _frozen_axes(file: GraphFile) -> list[str]:
    has_past = any(name.startswith("past_key_values") for name in file.inputs)
    frozen = []
    for name, spec in file.inputs.items():
        axis = (
            2 if name.startswith("past_key_values") and ".encoder." not in name else 1 if name in _SEQUENCES else None
        )
        size = spec.shape[axis] if axis and spec.shape and len(spec.shape) > axis else None
        if size and not (size == 1 and axis == 1 and has_past):
            frozen.append(f"{name} ({size})")
    return frozen


def _strays(
    file: GraphFile, nodes: list[onnx.NodeProto], tensors: list[onnx.TensorProto], has_twin: Callable[[Array], bool]
) -> list[str]:
    readers = {name: node.name for node in nodes for name in node.input}
    strays = []
    for tensor in tensors:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            # On a copy, so that weights read from a sidecar do not pile up in memory.
            values = onnx.numpy_helper.to_array(
                onnx.TensorProto.FromString(tensor.SerializeToString()), str(file.path.parent)
            )
            if values.min() != values.max() and not has_twin(values):
                is_named = "weight" in tensor.name or "bias" in tensor.name or not readers.get(tensor.name)
                strays.append(tensor.name if is_named else f"{tensor.name} (in {readers[tensor.name]})")
    return strays
