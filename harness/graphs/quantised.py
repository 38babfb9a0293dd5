"""Finds the quantised products of an ONNX graph, and gives chosen ones their float weights back."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from harness.arrays import Array, Tensors
from harness.errors import CannotCheckError, describe, require_resources
from harness.graphs.onnx_files import OrtGraph, constants_of, reads, walk
from harness.graphs.protocol import Graph, Show
from harness.graphs.stepwise import Stepwise, values_of

_QUANTISE, _DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Gather")
# What ONNX Runtime's quantisers add to the name of a node.
_SUFFIX = re.compile(r"_(quant|Q\d|Bnb4)$")


@dataclass(frozen=True)
class Product:
    """A quantised product, as the float node that it was made from."""

    original: NodeProto
    """An empty name among its inputs stands for the weight. One of attention's products has none."""
    sources: tuple[str, ...]
    """Its inputs that are no weights."""
    stored: str = ""
    """The name of its quantised weight."""
    stored_bytes: int = 0

    @property
    def result(self) -> str:
        return str(self.original.output[0])


class QuantisedGraph:
    def __init__(self, file: Path, threads: int) -> None:
        self._stepwise, self._folder = Stepwise(file, threads), file.parent
        self._model = self._stepwise.model
        graphs = list(walk(self._model.graph))
        self._constants = {name: tensor for graph in graphs for name, tensor in constants_of(graph).items()}
        self._nodes = [node for graph in graphs for node in graph.node]
        self._makers = {name: node for node in self._nodes for name in node.output}
        self._readers: dict[str, list[NodeProto]] = {}
        for node in self._nodes:
            for name in node.input:
                self._readers.setdefault(name, []).append(node)

    def _constant(self, name: str) -> Array | None:
        """Its value, if it is computed from weights alone."""
        if name in self._constants:
            return values_of(self._constants[name], self._folder)
        if not self._is_constant(name):
            return None
        node = self._makers[name]
        inputs = {one: self._constants.get(one) or self._constant(one) for one in node.input if one}
        value: Array = self._stepwise.compute(node, inputs)[name]
        return value

    def _is_constant(self, name: str, depth: int = 4) -> bool:
        node = self._makers.get(name)
        inputs = [] if node is None or not depth else reads(node)
        return name in self._constants or (bool(inputs) and all(self._is_constant(x, depth - 1) for x in inputs))

    def _made_by(self, name: str, operator: str) -> NodeProto | None:
        node = self._makers.get(name)
        return node if node is not None and node.op_type == operator else None

    def _read_by(self, name: str, operator: str) -> NodeProto | None:
        return next((node for node in self._readers.get(name, ()) if node.op_type == operator), None)

    def products(self) -> Iterator[tuple[Product, Array]]:
        """Each with its weight, dequantised and laid out as its float node reads it."""
        for node in self._nodes:
            find = {
                "MatMulInteger": self._dynamic,
                "ConvInteger": self._dynamic,
                "DynamicQuantizeMatMul": self._fused,
                "MatMulNBits": self._fused,
                "MatMulBnb4": self._fused,
            }.get(node.op_type, self._between_quantisers if node.op_type in _PRODUCTS else None)
            if find and (found := find(node)):
                yield found

    def weightless(self, products: list[Product]) -> Iterator[tuple[Product, Product]]:
        """In QDQ, the products of two activations. Each comes with the first of `products` that reads its result."""
        by_source = {name: product for product in products for name in product.sources}
        for node in self._nodes:
            is_rounded = all(self._made_by(name, _DEQUANTISE) and not self._is_constant(name) for name in node.input)
            if node.op_type == "MatMul" and is_rounded:
                reached = list(node.output)
                for name in reached:
                    if name in by_source:
                        yield Product(node, tuple(node.input)), by_source[name]
                        break
                    reached += [x for reader in self._readers.get(name, ()) for x in reader.output if x not in reached]

    def _product(self, node: NodeProto, operator: str, inputs: list[str], result: str, stored: str) -> Product:
        attributes = node.attribute if operator != "MatMul" else ()
        name = _SUFFIX.sub("", node.name)
        original = NodeProto(op_type=operator, name=name, input=inputs, output=[result], attribute=attributes)
        while stored not in self._constants:
            stored = self._makers[stored].input[0]
        tensor = self._constants[stored]
        is_packed = tensor.data_type in (TensorProto.INT4, TensorProto.UINT4)
        size = int(np.prod(tensor.dims)) // (2 if is_packed else 1)
        return Product(original, (next(filter(None, inputs)),), stored, size)

    def _dynamic(self, node: NodeProto) -> tuple[Product, Array] | None:
        """DynamicQuantizeLinear, the product in integers, a Cast, and a Mul by both scales."""
        quantise, cast = self._made_by(node.input[0], "DynamicQuantizeLinear"), self._read_by(node.output[0], "Cast")
        rescale = cast and self._read_by(cast.output[0], "Mul")
        scales = rescale and next(filter(None, (self._made_by(name, "Mul") for name in rescale.input)), None)
        if not (quantise and rescale and scales) or (weight := self._constant(node.input[1])) is None:
            return None
        scale = next((x for name in scales.input if (x := self._constant(name)) is not None), 1.0)
        zero = self._constant(node.input[3]) if len(node.input) > 3 else None
        floats = np.asarray((weight.astype(np.float32) - (0 if zero is None else zero)) * scale, np.float32)
        operator = node.op_type.removesuffix("Integer")
        return self._product(node, operator, [quantise.input[0], ""], rescale.output[0], node.input[1]), floats

    def _fused(self, node: NodeProto) -> tuple[Product, Array] | None:
        """One node from floats to floats. Run on an identity matrix, it gives its weight."""
        bias = {"MatMulNBits": 5, "DynamicQuantizeMatMul": 4}.get(node.op_type, len(node.input))
        stored = {name: self._constants.get(name) for name in node.input[1:bias] if name}
        if None in stored.values():
            return None
        tensor, scale = self._constants[node.input[1]], self._constants[node.input[2]]
        rows = next((attribute.i for attribute in node.attribute if attribute.name == "K"), tensor.dims[0])
        identity = np.eye(rows, dtype=helper.tensor_dtype_to_np_dtype(scale.data_type))
        alone = NodeProto(
            op_type=node.op_type, domain=node.domain, attribute=node.attribute, input=node.input[:bias], output=["w"]
        )
        weight = self._stepwise.compute(alone, {node.input[0]: identity} | stored)["w"]
        inputs = [node.input[0], "", *filter(None, node.input[bias:])]
        return self._product(node, "MatMul", inputs, node.output[0], node.input[1]), weight

    def _between_quantisers(self, node: NodeProto) -> tuple[Product, Array] | None:
        """QDQ, where the node is as it was and its weight comes from a DequantizeLinear. Or a quantised lookup."""
        place, result = 0 if node.op_type == "Gather" else 1, node.output[0]
        stored = node.input[place]
        if not self._is_constant(stored):
            return None
        if node.op_type == "Gather" and (after := self._read_by(result, _DEQUANTISE)):
            inputs = {stored: self._constants.get(stored) or self._constant(stored)}
            inputs |= {name: self._constants.get(name) for name in after.input[1:]}
            whole = NodeProto(op_type=_DEQUANTISE, input=list(inputs), output=["w"], attribute=after.attribute)
            weight, result = self._stepwise.compute(whole, inputs)["w"], after.output[0]
        elif self._made_by(stored, _DEQUANTISE):
            weight = self._constant(stored)
        else:
            return None
        names = ["" if index == place else name for index, name in enumerate(node.input)]
        return self._product(node, node.op_type, names, result, stored), weight

    @cached_property
    def _pairs(self) -> list[tuple[NodeProto, NodeProto]]:
        """Those that round an activation: a QuantizeLinear, and a DequantizeLinear after it."""
        ends = (node for node in self._nodes if node.op_type == _DEQUANTISE)
        return [(quantise, node) for node in ends if (quantise := self._made_by(node.input[0], _QUANTISE))]

    def quantises_more(self, products: list[Product]) -> bool:
        """Whether it rounds a tensor that none of these reads or gives."""
        ends = {name for product in products for name in (*product.sources, product.result)}
        return any(not ends & {quantise.input[0], dequantise.output[0]} for quantise, dequantise in self._pairs)

    def restored(self, weights: Mapping[str, Array], products: list[Product]) -> tuple[onnx.ModelProto, Tensors]:
        """As if it had been quantised without some of the products. Also gives the weights, which it takes as inputs.

        `weights` are by each product's `result`.
        """
        replaced: dict[str, list[NodeProto]] = {}
        feed: Tensors = {}
        for product in products:
            if product.stored and (weight := weights.get(product.result)) is not None:
                feed[name := f"{product.result}/float weight"] = weight
                replaced[product.result] = float_nodes(product, name)
        rounded = {name for one in products if one.result not in weights for name in (*one.sources, one.result)}
        for quantise, dequantise in self._pairs:
            if not rounded & {quantise.input[0], dequantise.output[0]}:
                replaced[dequantise.output[0]] = [helper.make_node("Identity", quantise.input[:1], dequantise.output)]
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for graph in reversed(list(walk(model.graph))):
            needed, nodes = {value.name for value in graph.output}, []
            for node in reversed([new for old in graph.node for new in replaced.get(old.output[0], [old])]):
                if needed.intersection(node.output):
                    needed.update(reads(node))
                    needed.update(value.name for part in node.attribute for value in part.g.output)
                    nodes.append(NodeProto.FromString(node.SerializeToString()))
            del graph.node[:]
            graph.node.extend(reversed(nodes))
        kind = helper.np_dtype_to_tensor_dtype
        model.graph.input.extend(
            helper.make_tensor_value_info(name, kind(x.dtype), x.shape) for name, x in feed.items()
        )
        return model, feed

    def float_result(self, product: Product, weight: Array, sources: list[Array]) -> Array:
        values = {"weight": weight, **dict(zip(product.sources, sources, strict=True))}
        for node in float_nodes(product, "weight"):
            inputs = {name: values[name] if name in values else self._constant(name) for name in node.input}
            values |= self._stepwise.compute(node, inputs)
        return values[product.result]

    def run_showing(self, feed: Tensors, show: Show) -> Tensors:
        return self._stepwise.run_showing(feed, show)

    def rounding_ends(self, product: Product) -> tuple[list[str], str]:
        """Its inputs before any rounding, and its output after it."""
        before = {dequantise.output[0]: quantise.input[0] for quantise, dequantise in self._pairs}
        after = {unrounded: rounded for rounded, unrounded in before.items()}
        return [before.get(name, name) for name in product.sources], after.get(product.result, product.result)


def float_nodes(product: Product, weight: str) -> list[NodeProto]:
    node = NodeProto.FromString(product.original.SerializeToString())
    node.name, node.input[:] = f"{product.result}/float", [name or weight for name in node.input]
    if node.op_type != "MatMul" or len(node.input) == 2:
        return [node]
    # The quantised node had a bias fused into it.
    node.output[0] = f"{product.result}/without bias"
    return [node, helper.make_node("Add", [node.output[0], node.input.pop()], [product.result])]


def run_dequantised(graph: Graph, label: str, feed: Tensors) -> Tensors:
    """With the weights as they were rounded, and the activations not rounded at all."""
    if not isinstance(graph, OrtGraph):
        return graph.run(feed)
    try:
        session, weights = _dequantised(graph)
    except Exception as error:
        require_resources(error)
        raise CannotCheckError(
            f"{label}: its cache cannot be checked without its rounding: {describe(error)}"
        ) from None
    return dict(zip(graph.output_names, session.run(graph.output_names, feed | weights), strict=True))


@cache
def _dequantised(graph: OrtGraph) -> tuple[Any, Tensors]:
    quantised = QuantisedGraph(graph.path, graph.threads)
    found = list(quantised.products())
    model, weights = quantised.restored({one.result: weight for one, weight in found}, [one for one, _ in found])
    return graph.session_for(model), weights
