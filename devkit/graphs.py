"""The basic edits of an ONNX file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import onnx

from harness.graphs.onnx_files import walk


@contextmanager
def edited_model(file: Path, to: Path | None = None) -> Iterator[onnx.ModelProto]:
    model = onnx.load(file)
    yield model
    onnx.save(model, to or file)


def rename_tensors(graph: onnx.GraphProto, names: Mapping[str, str], declared: bool = False) -> None:
    """The graph's declared inputs and outputs keep their names, unless `declared`."""
    for part in walk(graph):
        for node in part.node:
            for ends in (node.input, node.output):
                ends[:] = [names.get(name, name) for name in ends]
        for value in (*part.initializer, *part.value_info, *((*part.input, *part.output) if declared else ())):
            value.name = names.get(value.name, value.name)
