"""Plants a fault in one module of an ONNX export, which it finds by the values of its weights."""

import random
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import torch
from onnx import helper, numpy_helper

from devkit.graphs import edited_model, rename_tensors
from harness.arrays import Array
from harness.graphs.onnx_files import constants_of, walk

OF_WEIGHTS: dict[str, Callable[[Array], Array]] = {
    "scaled": lambda weight: weight * np.float32(1.02),
    "rounded": lambda weight: weight.astype(ml_dtypes.bfloat16).astype(np.float32),
    "transposed": lambda weight: weight.T.reshape(weight.shape),
    "zeroed": np.zeros_like,
    "noisy": lambda weight: weight + np.random.default_rng(0).normal(0, weight.std() / 20, weight.shape),
}
KINDS = (*OF_WEIGHTS, "epsilon", "extra node")


@dataclass(frozen=True)
class Reader:
    """A node that reads a module's weight."""

    module: str
    graph: onnx.GraphProto
    node: onnx.NodeProto
    place: int
    weight: Array


def readers(graph: onnx.ModelProto, model: torch.nn.Module) -> Iterator[Reader]:
    """Of the weights that only one module has."""

    def signature(values: Array) -> tuple[int, float, float]:
        return values.size, float(values.min()), float(values.max())

    modules: dict[tuple[int, float, float], list[str]] = {}
    for name, module in model.named_modules():
        if isinstance(weight := getattr(module, "weight", None), torch.Tensor):
            modules.setdefault(signature(weight.detach().numpy()), []).append(name)
    stored = {name: tensor for part in walk(graph.graph) for name, tensor in constants_of(part).items()}
    for part in walk(graph.graph):
        for node in part.node:
            for place, name in enumerate(node.input):
                if name in stored and stored[name].data_type == onnx.TensorProto.FLOAT and stored[name].dims:
                    values = numpy_helper.to_array(stored[name])
                    if values.size and len(names := modules.get(signature(values), [])) == 1:
                        yield Reader(names[0], part, node, place, values)


def fits(reader: Reader, kind: str) -> bool:
    if kind == "epsilon":
        return reader.node.op_type == "LayerNormalization"
    return reader.weight.ndim == 2 if kind in ("transposed", "zeroed") else True


def plant(model: onnx.ModelProto, reader: Reader, kind: str) -> None:
    node, name = reader.node, f"planted in {reader.module}"
    if kind == "epsilon":
        next(attribute for attribute in node.attribute if attribute.name == "epsilon").f = 1e-2
    elif kind == "extra node":
        model.graph.initializer.append(numpy_helper.from_array(np.float32(1.02), name))
        extra = helper.make_node("Mul", [f"before {name}", name], node.output[:1], f"extra node {name}")
        node.output[0] = extra.input[0]
        reader.graph.node.insert(list(reader.graph.node).index(node) + 1, extra)
    else:
        changed = np.ascontiguousarray(OF_WEIGHTS[kind](reader.weight), np.float32)
        model.graph.initializer.append(numpy_helper.from_array(changed, name))
        node.input[reader.place] = name


def plant_in(file: Path, model: torch.nn.Module, module: str, kind: str, branch: int = 0) -> None:
    with edited_model(file) as graph:
        plant(graph, [reader for reader in readers(graph, model) if reader.module == module][branch], kind)


def plant_at_random(file: Path, model: torch.nn.Module, kind: str, chance: random.Random) -> tuple[str, str]:
    """Gives the module, and the kind: weights are scaled where no node suits the one that was asked for."""
    with edited_model(file) as graph:
        every = list(readers(graph, model))
        suitable = [reader for reader in every if fits(reader, kind)]
        reader, kind = chance.choice(suitable or every), kind if suitable else "scaled"
        plant(graph, reader, kind)
    return reader.module, kind


def fuse(file: Path) -> None:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = f"{file}.fused", 3
    ort.InferenceSession(file, options)
    shutil.move(options.optimized_model_filepath, file)


def scramble(file: Path) -> None:
    """Every name but those of its inputs and outputs."""
    with edited_model(file) as model:
        graphs = list(walk(model.graph))
        nodes = [node for graph in graphs for node in graph.node]
        declared = {value.name for graph in graphs for value in (*graph.input, *graph.output)}
        names = {name for node in nodes for name in (*node.input, *node.output) if name} - declared
        rename_tensors(model.graph, {name: f"t{number}" for number, name in enumerate(sorted(names))})
        for number, node in enumerate(nodes):
            node.name = f"n{number}"
