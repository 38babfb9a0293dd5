"""What can be seen in an ONNX file without running it. It explains a failure, and never causes one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from harness.arrays import Array, fingerprint, rounded_to
from harness.diagnose.stage import STRAY_WEIGHTS
from harness.graphs.discovery import role_of
from harness.graphs.onnx_files import load_structure, walk
from harness.graphs.protocol import PAST, is_cross
from harness.results import Stage
from harness.specs import GraphFile
from harness.wording import names

_QUANTISED = ("MatMulNBits", "MatMulInteger", "ConvInteger", "DequantizeLinear", "MatMulBnb4", "QLinear", "Quantize")
_HALF: dict[int, str] = {onnx.TensorProto.FLOAT16: "fp16", onnx.TensorProto.BFLOAT16: "bf16"}
_SEQUENCES = ("input_ids", "decoder_input_ids", "inputs_embeds", "input_values", "tokens", "attention_mask")
_SMALLEST_WEIGHT = 16
_FOLDED = " (perhaps only folded with a norm)"
_DECODER: tuple[Stage, ...] = ("prefill", "step")
_STAGES: dict[str, tuple[Stage, ...]] = {"encoder": ("encoder",), "embed": ("embed",), "whole": ("encoder", *_DECODER)}


@dataclass(frozen=True)
class Fingerprints:
    trained: Array
    base: Array | None
    """None if the reference has no adapter."""


@dataclass(frozen=True)
class _Stray:
    """A weight of the graph that the trained model does not have."""

    label: str
    rounding: str | None
    is_the_base_models: bool
    may_be_folded: bool


def lint(files: Sequence[GraphFile], weights: Fingerprints | None, precision_declared: bool) -> dict[Stage, list[str]]:
    """By the stage that each file runs in."""
    lines: dict[Stage, list[str]] = {}
    for file in files:
        facts = [f"{file.path.name} {fact}." for fact in _facts(file, weights, precision_declared)]
        for stage in ("graph", *_STAGES.get(role_of(file.inputs, file.outputs, file.path.name), _DECODER)):
            lines.setdefault(stage, []).extend(facts)
    return lines


def _facts(file: GraphFile, weights: Fingerprints | None, precision_declared: bool) -> Iterator[str]:
    graphs = list(walk(load_structure(file.path).graph))
    nodes = [node for graph in graphs for node in graph.node]
    tensors = [tensor for graph in graphs for tensor in graph.initializer if np.prod(tensor.dims) >= _SMALLEST_WEIGHT]
    strays = [] if weights is None else _strays(file, nodes, tensors, weights)
    if unadapted := [stray.label for stray in strays if stray.is_the_base_models]:
        yield f"has the base model's weights, without the adapter: {names(unadapted)}"
    strays = [stray for stray in strays if not stray.is_the_base_models]
    held = _reduced_precision(nodes, tensors)
    roundings = [stray.rounding for stray in strays if stray.rounding]
    if not held and len(roundings) > max(len(strays) / 2, 1):
        held = f"weights that were rounded to {max(roundings)}"
    if held and not precision_declared:
        yield f"holds {held}. If that is meant, declare it with `precision`"
    read = {name for node in nodes for name in node.input} | {out.name for graph in graphs for out in graph.output}
    if unused := [name for name in file.inputs if name not in read]:
        yield f"never reads its inputs {names(unused)}"
    if frozen := _frozen_axes(file):
        yield f"has a fixed length in {names(frozen)}"
    # The scales of quantised weights are in no checkpoint, and mean nothing.
    if weights and strays and not held:
        advice = ". If an adapter is merged into them, give it as `adapter`" if weights.base is None else ""
        yield f"{STRAY_WEIGHTS}: {names([stray.label for stray in strays])}{advice}"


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
    file: GraphFile, nodes: list[onnx.NodeProto], tensors: list[onnx.TensorProto], weights: Fingerprints
) -> list[_Stray]:
    readers = {name: node for node in nodes for name in node.input}
    # An LSTM node takes torch's two biases as one tensor, which no checkpoint has.
    joined = {name for node in nodes if node.op_type == "LSTM" for name in node.input[3:4]}
    strays = []
    for tensor in tensors:
        if tensor.data_type != onnx.TensorProto.FLOAT or tensor.name in joined:
            continue
        # On a copy, so that weights read from a sidecar do not pile up in memory.
        copy = onnx.TensorProto.FromString(tensor.SerializeToString())
        values = onnx.numpy_helper.to_array(copy, str(file.path.parent))
        is_named = "weight" in tensor.name or "bias" in tensor.name
        is_filler = not is_named and values.min() == values.max()
        if not (is_filler or _is_among(values, weights.trained)):
            reader = readers.get(tensor.name)
            may_be_folded = bool(reader and reader.op_type == "Conv")
            where = _FOLDED if may_be_folded else f" (in {reader.name})" if reader and not is_named else ""
            is_base = weights.base is not None and _is_among(values, weights.base)
            strays.append(_Stray(tensor.name + where, rounded_to(values), is_base, may_be_folded))
    return sorted(strays, key=lambda stray: stray.may_be_folded)


def _is_among(values: Array, fingerprints: Array) -> bool:
    return bool(np.isclose(fingerprints, fingerprint(values), rtol=1e-6, atol=0).all(axis=1).any())
