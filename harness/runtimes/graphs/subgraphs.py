"""Cuts a few nodes out of an ONNX graph and runs them alone, so that ONNX Runtime decodes their weights."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import NodeProto, TensorProto, helper

from harness.arrays import Array
from harness.graphs.onnx_files import branches, open_session, reads, stored_bytes
from harness.specs import CPU

_LARGEST_INLINE = 1024
_FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}


class Scope:
    """A graph, with the nodes and weights that it sees in the graphs around it."""

    def __init__(self, graph: onnx.GraphProto, outer: "Scope | None" = None, before: Sequence[NodeProto] = ()) -> None:
        self.graph = graph
        self.nodes = list(before)
        self.weights: dict[str, TensorProto] = dict(outer.weights if outer else {})
        self.weights |= {tensor.name: tensor for tensor in graph.initializer}
        self._own = len(self.nodes)
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].name == "value":
                self.weights[node.output[0]] = node.attribute[0].t
            else:
                self.nodes.append(node)
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.constants = set(self.weights)
        self.readers: dict[str, list[NodeProto]] = {}
        for node in self.nodes:
            inputs = reads(node)
            if self.constants.issuperset(inputs):
                self.constants.update(node.output)
            # The shape of a tensor says nothing of its values.
            for name in inputs if node.op_type not in ("Shape", "Size") else ():
                self.readers.setdefault(name, []).append(node)

    def inner(self) -> Iterator[list["Scope"]]:
        """The branches of each of its own nodes that has any."""
        for place, node in enumerate(self.nodes[self._own :], self._own):
            if graphs := branches(node):
                yield [Scope(graph, self, self.nodes[:place]) for graph in graphs]

    def owns(self, name: str) -> bool:
        return any(name in node.output for node in self.nodes[self._own :])

    def cut(self, source: str, end: str, replaced: Mapping[str, NodeProto] | None = None) -> "Subgraph | None":
        """All that computes `end`, or None if that takes more than `source` and weights."""
        makers = self.makers | dict(replaced or {})
        nodes: list[NodeProto] = []
        weights: dict[str, TensorProto] = {}
        done = {source, ""}

        def add(name: str) -> bool:
            if name in done:
                return True
            if name in self.weights:
                weights[name] = self.weights[name]
                return True
            if name not in makers or not all(map(add, makers[name].input)):
                return False
            nodes.append(makers[name])
            done.update(makers[name].output)
            return True

        return Subgraph(source, end, nodes, weights) if add(end) else None


@dataclass(frozen=True)
class Subgraph:
    source: str
    end: str
    nodes: list[NodeProto]
    weights: dict[str, TensorProto]

    @property
    def is_quantised(self) -> bool:
        return any(weight.data_type not in _FLOATS for weight in self.weights.values() if len(weight.dims) > 1)

    def key(self) -> Hashable:
        """Equal for two branches that do the same with the same weights of the graph around them."""
        labels: dict[str, Hashable] = {name: id(tensor) for name, tensor in self.weights.items()} | {self.source: "in"}
        for node in self.nodes:
            attributes = tuple(attribute.SerializeToString() for attribute in node.attribute)
            step = node.op_type, attributes, tuple(map(labels.get, node.input))
            labels |= {name: (step, place) for place, name in enumerate(node.output)}
        return labels[self.end]


class SubgraphSession:
    """Gives float32, whatever type the graph computes in."""

    def __init__(self, part: Subgraph, model: onnx.ModelProto, folder: Path, dtype: str, threads: int) -> None:
        self._source, self._dtype = part.source, dtype
        # ONNX Runtime reads these where they lie, so they must live as long as the session.
        self._buffers: dict[str, Array] = {}
        output = f"{part.end}/float32"
        graph = helper.make_graph(
            [*part.nodes, helper.make_node("Cast", [part.end], [output], to=TensorProto.FLOAT)],
            "subgraph",
            [helper.make_tensor_value_info(part.source, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), None)],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)],
            [self._initializer(name, tensor, folder) for name, tensor in part.weights.items()],
        )
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        # A table that is dequantised before the lookup is then dequantised once, and not in each call.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.add_session_config_entry("session.disable_prepacking", "1")
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
        if buffers := list(self._buffers.values()):
            options.add_external_initializers_from_files_in_memory(list(self._buffers), buffers, [*map(len, buffers)])
        alone = helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(model.ir_version, 4))
        self._session = open_session(alone.SerializeToString(), [CPU], threads, options)

    def _initializer(self, name: str, tensor: TensorProto, folder: Path) -> TensorProto:
        data = stored_bytes(tensor, folder)
        copy = TensorProto(name=name, dims=tensor.dims, data_type=tensor.data_type)
        if len(data) > _LARGEST_INLINE:
            key = f"weight{len(self._buffers)}"
            self._buffers[key] = data
            copy.data_location = TensorProto.EXTERNAL
            copy.external_data.add(key="location", value=key)
        elif len(data):
            copy.raw_data = data.tobytes()
        else:
            copy.CopyFrom(tensor)
            copy.name = name
        return copy

    def __call__(self, values: Array) -> Array:
        output: Array = self._session.run(None, {self._source: values.astype(self._dtype)})[0]
        return output
