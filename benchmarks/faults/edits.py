"""Changes to configs, weights and ONNX files, made in place."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import onnx.parser
import torch
from onnx import numpy_helper
from safetensors.torch import load_file, save_file

from devkit.graphs import edited_model, rename_tensors
from devkit.projects import edited_json, update_json
from harness.arrays import Array


def set_generation(folder: Path, **settings: object) -> None:
    update_json(folder / "generation_config.json", **settings)


def set_extractor(folder: Path, **settings: object) -> None:
    with edited_json(folder / "processor_config.json") as config:
        config["feature_extractor"].update(settings)


def swap(table: dict[str, int], one: str, other: str) -> None:
    table[one], table[other] = table[other], table[one]


def replace_text(file: Path, old: str, new: str) -> None:
    text = file.read_text(encoding="utf-8")
    assert old in text, f"{file} has no {old!r}"
    file.write_text(text.replace(old, new), encoding="utf-8")


@contextmanager
def tensors_of(file: Path) -> Iterator[dict[str, torch.Tensor]]:
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    yield tensors
    save_file(tensors, file, {"format": "pt"})


@contextmanager
def graph_of(file: Path) -> Iterator[onnx.GraphProto]:
    with edited_model(file) as model:
        yield model.graph


def change_weights(file: Path, part_of_name: str, change: Callable[[Array], Array]) -> None:
    with graph_of(file) as graph:
        chosen = [t for t in graph.initializer if part_of_name in t.name and t.data_type == onnx.TensorProto.FLOAT]
        assert chosen, f"{file} has no {part_of_name!r}"
        for tensor in chosen:
            values = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(change(values).astype(values.dtype), tensor.name))


def splice(file: Path, tensor: str, nodes: str, **inputs: str) -> None:
    """Passes an input or an output through more nodes, which are in ONNX's text syntax and make `y` from `x`."""
    added = onnx.parser.parse_graph(f"added () => () {{ {nodes} }}")
    with graph_of(file) as graph:
        is_input, inner = any(value.name == tensor for value in graph.input), f"{tensor}/inner"
        ends = {"x": tensor, "y": inner} if is_input else {"x": inner, "y": tensor}
        rename_tensors(graph, {tensor: inner})
        rename_tensors(added, {name: f"{tensor}/{name}" for node in added.node for name in node.output} | ends | inputs)
        joined = [*added.node, *graph.node] if is_input else [*graph.node, *added.node]
        graph.CopyFrom(onnx.helper.make_graph(joined, graph.name, graph.input, graph.output, graph.initializer))


def scale(file: Path, tensor: str, factor: float) -> None:
    splice(file, tensor, f"factor = Constant <value_float = {factor:f}> ()  y = Mul(x, factor)")


def ignore_mask(file: Path, mask: str) -> None:
    splice(file, mask, "one = Constant <value_int = 1> ()  y = Max(x, one)")


def cut_mask(file: Path, mask: str, length: int) -> None:
    splice(
        file,
        mask,
        f"""axis = Constant <value_int = 1> ()  last = Constant <value_int = {length}> ()  zero = Sub(axis, axis)
        count = CumSum(x, axis)  kept = LessOrEqual(count, last)  y = Where(kept, x, zero)""",
    )


def freeze_axis(file: Path, tensor: str, axis: int, size: int) -> None:
    with graph_of(file) as graph:
        (value,) = (value for value in graph.input if value.name == tensor)
        value.type.tensor_type.shape.dim[axis].dim_value = size


def shift_cached_positions(decoder: Path) -> None:
    """One too far whenever there is a past."""
    splice(
        decoder,
        "position_ids",
        """length = Shape <start = 2, end = 3> (past)  one = Constant <value_int = 1> ()
        shift = Min(length, one)  y = Add(x, shift)""",
        past="past_key_values.0.key",
    )
