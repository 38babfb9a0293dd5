"""An ONNX file: what it declares, and running it with ONNX Runtime."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError

from harness.arrays import Array, Tensors
from harness.errors import CannotCheckError
from harness.graphs.protocol import BoundGraph, Show, ShowsTensors
from harness.specs import CPU, GraphFile, GraphsSpec, TensorSpec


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


def branches(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def reads(node: onnx.NodeProto) -> list[str]:
    """Its inputs, and those of the nodes nested in it."""
    nested = (inner for branch in branches(node) for graph in walk(branch) for inner in graph.node)
    return [name for part in (node, *nested) for name in part.input if name]


def constants_of(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    nodes = (node for node in graph.node if node.op_type == "Constant" and node.attribute[0].name == "value")
    return {tensor.name: tensor for tensor in graph.initializer} | {n.output[0]: n.attribute[0].t for n in nodes}


def stored_bytes(tensor: onnx.TensorProto, folder: Path) -> Array:
    """Empty if its values are kept as a list of numbers."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return np.frombuffer(tensor.raw_data, np.uint8)
    stored = onnx.external_data_helper.ExternalDataInfo(tensor)
    return np.memmap(folder / stored.location, np.uint8, "r", stored.offset or 0, stored.length)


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


def open_session(model: Path | bytes, providers: Sequence[str], threads: int, options: Any = None) -> Any:
    if missing := [name for name in providers if name not in ort.get_available_providers()]:
        raise CannotCheckError(
            f"providers: this ONNX Runtime has no {missing[0]}; it has {', '.join(ort.get_available_providers())}. "
            "Install the build that has it."
        )
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = options.intra_op_num_threads or threads
    options.log_severity_level = 4
    # Several sessions take turns in one process, and one that spins takes the cores from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if providers[0] != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    chosen = [(name, {"use_tf32": "0"}) if name == "CUDAExecutionProvider" else name for name in providers]
    session = ort.InferenceSession(model, options, providers=chosen)
    session.disable_fallback()
    if providers[0] != CPU and providers[0] not in {p.ep_name for p in session.get_provider_graph_assignment_info()}:
        raise CannotCheckError(
            f"providers: {providers[0]} took no node of the graph, so it would run on the CPU unnoticed. "
            "Check its installation, or leave it out."
        )
    return session


def session_options(given: Mapping[str, Any]) -> Any:
    """A key with a dot is a config entry. Any other is an attribute of `SessionOptions`."""
    options = ort.SessionOptions()
    for name, value in given.items():
        try:
            if "." in name:
                options.add_session_config_entry(name, str(int(value) if isinstance(value, bool) else value))
            else:
                choices = getattr(getattr(options, name), "__members__", {})
                setattr(options, name, choices.get(value, value))
        except (AttributeError, TypeError, RuntimeError):
            raise CannotCheckError(f"runtime_options: ONNX Runtime has no session option {name} = {value!r}.") from None
    return options


class OrtGraph:
    def __init__(
        self, file: GraphFile, providers: Sequence[str], threads: int, options: Mapping[str, Any] | None = None
    ) -> None:
        self.path, self._providers, self.threads, self._options = file.path, providers, threads, options or {}
        self.input_names = list(file.inputs)
        self.output_names = list(file.outputs)

    @cached_property
    def _session(self) -> Any:
        return open_session(self.path, self._providers, self.threads, session_options(self._options))

    def session_for(self, model: onnx.ModelProto) -> Any:
        """For a changed copy of its model, under the same options."""
        options = session_options(self._options)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self.path.parent))
        return open_session(model.SerializeToString(), self._providers, self.threads, options)

    @cached_property
    def _stepwise(self) -> ShowsTensors:
        from harness.graphs.stepwise import Stepwise

        return Stepwise(self.path, self.threads)

    def run_showing(self, feed: Tensors, show: Show) -> Tensors:
        return self._stepwise.run_showing(feed, show)

    def run(self, feed: Tensors) -> Tensors:
        return dict(zip(self.output_names, self._session.run(self.output_names, feed), strict=True))


def open_onnx(file: GraphFile, spec: GraphsSpec, threads: int, label: str) -> BoundGraph:
    graph = BoundGraph(OrtGraph(file, spec.providers, threads, spec.runtime_options), label, file.inputs)
    graph.pads_on_the_left = file.pads_on_the_left
    return graph
