"""What an ONNX file declares, read without its weights' sidecars and without running it."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from harness.errors import CannotCheckError
from harness.specs import GraphFile, TensorSpec


def load_structure(file: Path) -> onnx.ModelProto:
    try:
        model = onnx.load(file, load_external_data=False)
    except (DecodeError, OSError) as error:
        raise CannotCheckError(f"{file}: is not an ONNX model, or is cut short ({error}). Copy it again.") from None
    if not model.graph.output:
        raise CannotCheckError(f"{file}: holds no graph. Export or copy it again.")
    return model


def walk(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph and all those nested in it, such as the two branches of a merged decoder."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.GRAPH:
                yield from walk(attribute.g)


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for graph in walk(model.graph):
        yield from graph.initializer
        for node in graph.node:
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT).name
    sizes = (int(dim.dim_param) if dim.dim_param.isdecimal() else dim.dim_value for dim in tensor.shape.dim)
    return TensorSpec(dtype, tuple(size if size > 0 else None for size in sizes) if tensor.HasField("shape") else None)


def _sidecars(model: onnx.ModelProto) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for tensor in stored_tensors(model):
        place = {entry.key: entry.value for entry in tensor.external_data}
        if name := place.get("location"):
            sizes[name] = max(sizes.get(name, 0), int(place.get("offset", 0)) + int(place.get("length", 0)))
    return dict(sorted(sizes.items()))


def read_signature(file: Path) -> GraphFile:
    model = load_structure(file)
    constants = {tensor.name for tensor in model.graph.initializer}
    operators = {node.op_type for graph in (*walk(model.graph), *model.functions) for node in graph.node}
    return GraphFile(
        path=file,
        inputs={value.name: _spec(value) for value in model.graph.input if value.name not in constants},
        outputs=tuple(value.name for value in model.graph.output),
        sidecars=_sidecars(model),
        metadata={entry.key: entry.value for entry in model.metadata_props},
        quantises_dynamically=any("DynamicQuantize" in operator for operator in operators),
        pads_on_the_left="GroupQueryAttention" not in operators,
    )
