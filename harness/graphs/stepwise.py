"""Runs an ONNX graph one node at a time, on ONNX Runtime's own kernels. Every tensor has the type that it declares."""

import copy
import math
from collections import ChainMap
from collections.abc import Hashable
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime as ort
from onnx import NodeProto, TensorProto, helper

from harness.arrays import Array, Tensors
from harness.graphs.onnx_files import branches, constants_of, load_structure, open_session, reads, stored_bytes, walk
from harness.graphs.protocol import Operation, Show, Weight
from harness.specs import CPU

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)
_READ_ONLY_THE_SHAPE = ("Shape", "Size")
_FP16_LIMIT = float(np.finfo(np.float16).max)
_BEYOND_REACH = 1e8
_LARGEST_FLOATS = 1e30

Scope = ChainMap[str, Any]
"""By name: an array, a list of arrays, or a TensorProto that is not loaded yet."""


def _is_numpy_type(tensor: TensorProto) -> bool:
    return helper.tensor_dtype_to_np_dtype(tensor.data_type).isbuiltin == 1


def values_of(tensor: TensorProto, folder: Path) -> Array:
    if not len(data := stored_bytes(tensor, folder)):
        return onnx.numpy_helper.to_array(tensor)
    if _is_numpy_type(tensor):
        return np.asarray(data).view(helper.tensor_dtype_to_np_dtype(tensor.data_type)).reshape(tensor.dims)
    return onnx.numpy_helper.to_array(_inline(tensor, "", folder))


def _inline(tensor: TensorProto, name: str, folder: Path) -> TensorProto:
    if tensor.data_location == TensorProto.EXTERNAL:
        data = stored_bytes(tensor, folder).tobytes()
        return TensorProto(name=name, dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
    renamed = copy.copy(tensor)
    renamed.name = name
    return renamed


def _declared(name: str, value: Array | list[Array]) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype) if value else TensorProto.FLOAT
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)


def _is_half(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float16


def _tidy(graph: onnx.GraphProto, taken: set[str]) -> None:
    """Sorts its nodes, as ONNX Runtime would, and renames the tensors whose names another branch has used."""
    own = {name for node in graph.node for name in node.output if name} | {one.name for one in graph.initializer}
    renamed = {name: f"{name}#{len(taken)}" for name in own & taken}
    taken |= own | set(renamed.values())
    for part in walk(graph) if renamed else ():
        for node in part.node:
            for ends in (node.input, node.output):
                ends[:] = [renamed.get(name, name) for name in ends]
        for value in (*part.initializer, *part.value_info, *part.output):
            value.name = renamed.get(value.name, value.name)
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output}
    needs = {place: [makers[name] for name in reads(node) if name in makers] for place, node in enumerate(graph.node)}
    if any(need > place for place, some in needs.items() for need in some):
        nodes = [copy.copy(graph.node[place]) for place in TopologicalSorter(needs).static_order()]
        del graph.node[:]
        graph.node.extend(nodes)
    for node in graph.node:
        for branch in branches(node):
            _tidy(branch, taken)


class Stepwise:
    def __init__(self, file: Path, threads: int) -> None:
        model = load_structure(file)
        self.model = onnx.inliner.inline_local_functions(model) if model.functions else model
        _tidy(self.model.graph, set())
        self._folder, self._threads = file.parent, threads
        self._sessions: dict[Hashable, Any] = {}

    def run_showing(self, feed: Tensors, show: Show) -> Tensors:
        show(Operation(None, "input", (), feed))
        graph = self.model.graph
        outputs = self._run(graph, ChainMap({}, feed), show)
        return {value.name: output for value, output in zip(graph.output, outputs, strict=True)}

    def _run(self, graph: onnx.GraphProto, outer: Scope, show: Show) -> list[Any]:
        constants = constants_of(graph)
        scope = outer.new_child(dict(constants)).new_child()
        nodes = [(node, reads(node)) for node in graph.node if node.output[0] not in constants]
        last_use = {name: place for place, (_, names) in enumerate(nodes) for name in names}
        last_use |= dict.fromkeys((value.name for value in graph.output), len(nodes))
        for place, (node, names) in enumerate(nodes):
            if node.op_type == "If":
                chosen = "then_branch" if self._loaded(scope[node.input[0]]).item() else "else_branch"
                branch = helper.get_node_attr_value(node, chosen)
                scope.update(zip(node.output, self._run(branch, scope, show), strict=True))
                for name, source in zip(node.output, branch.output, strict=True):
                    show(Operation(node.name, "If", [source.name], _arrays({name: scope[name]})))
            else:
                scope.update(self._run_node(node, {name: scope[name] for name in names if name in scope}, show))
            for name in (*names, *node.output):
                if last_use.get(name, place) == place:
                    scope.maps[0].pop(name, None)
        return [self._loaded(scope[value.name]) for value in graph.output]

    def _loaded(self, value: Any) -> Any:
        return values_of(value, self._folder) if isinstance(value, TensorProto) else value

    def _run_node(self, node: NodeProto, inputs: dict[str, Any], show: Show) -> dict[str, Any]:
        outputs = self.compute(node, inputs)
        stored = [x for x in inputs.values() if isinstance(x, TensorProto) and x.data_type in _FLOATS]
        show(
            Operation(
                node.name or node.output[0],
                node.op_type,
                () if node.op_type in _READ_ONLY_THE_SHAPE else list(inputs),
                _arrays(outputs),
                [Weight(math.prod(x.dims), partial(values_of, x, self._folder)) for x in stored],
                partial(self._overflow, node, inputs, outputs),
            )
        )
        return outputs

    def compute(self, node: NodeProto, inputs: dict[str, Any]) -> dict[str, Any]:
        """Weights are fed as inputs, so that all the layers of a model share a few sessions."""
        # A nested graph reads by name. Other nodes are given the same names, so that they can share a session.
        names = {name: name if branches(node) else f"in{place}" for place, name in enumerate(inputs)}
        packed = {name: x for name, x in inputs.items() if isinstance(x, TensorProto) and not _is_numpy_type(x)}
        feed = {names[name]: self._loaded(x) for name, x in inputs.items() if name not in packed}
        alone = NodeProto(
            op_type=node.op_type,
            domain=node.domain,
            attribute=node.attribute,
            input=[names.get(name, name) for name in node.input],
            output=[name and f"stepwise/out{place}" for place, name in enumerate(node.output)],
        )
        types = [(x[0].dtype if x else None) if isinstance(x, list) else (x.dtype, x.ndim) for x in feed.values()]
        key = alone.SerializeToString(), *types
        if not (session := self._sessions.get(key)) or packed:
            session = self._session(alone, feed, [_inline(x, names[name], self._folder) for name, x in packed.items()])
            if not packed:
                self._sessions[key] = session
        return dict(zip(filter(None, node.output), session.run(None, feed), strict=True))

    def _session(self, node: NodeProto, feed: dict[str, Any], weights: list[TensorProto]) -> Any:
        inputs = [_declared(name, value) for name, value in feed.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        model = helper.make_model(
            helper.make_graph([node], "node", inputs, outputs, weights),
            opset_imports=self.model.opset_import,
            ir_version=max(self.model.ir_version, 4),
        )
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self._folder))
        return open_session(model.SerializeToString(), [CPU], self._threads, options)

    def _overflow(self, node: NodeProto, inputs: dict[str, Any], outputs: dict[str, Any]) -> float:
        # By its bits, as numpy is slow at fp16.
        infinite = {
            name: (x.view(np.uint16) & 0x7FFF) == 0x7C00 for name, x in outputs.items() if _is_half(x) and x.size
        }
        if branches(node) or not any(where.any() for where in infinite.values()):
            return 0.0
        values = {name: self._loaded(x) for name, x in inputs.items()}
        wide = {name: x.astype(np.float32) if _is_half(x) else x for name, x in values.items()}
        is_cast = node.op_type in ("Cast", "CastLike")
        exact = {node.output[0]: wide[node.input[0]]} if is_cast else self.compute(node, inputs | wide)
        lost = np.concatenate([exact[name][where] for name, where in infinite.items()], dtype=np.float64)
        # What is infinite in fp32 too, such as the logarithm of zero, has not overflowed.
        lost = lost[np.isfinite(lost)]
        if is_cast:
            # A mask, or a constant bound that stands for infinity.
            is_constant = isinstance(inputs[node.input[0]], TensorProto)
            lost = lost[(lost > -_BEYOND_REACH) & (lost < (_BEYOND_REACH if is_constant else _LARGEST_FLOATS))]
        if any(_is_half(x) and (x == -_FP16_LIMIT).any() for x in values.values()):
            # A mask was added to a score, and masks it no less as minus infinity.
            lost = lost[lost > 0]
        largest = float(np.abs(lost).max(initial=0))
        return largest if largest > _FP16_LIMIT else 0.0


def _arrays(values: dict[str, Any]) -> Tensors:
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
