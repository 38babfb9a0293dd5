"""Ranks the quantised nodes of an export by the divergence that each causes, running the export itself."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from harness.arrays import Array, Tensors
from harness.crashes import current_stage
from harness.diagnose.causes import layouts, sample_of, with_norm_folded
from harness.diagnose.pairing import unlikeness
from harness.graphs.onnx_files import OrtGraph
from harness.graphs.protocol import Graph, Operation, graphs_run_by
from harness.graphs.quantised import Product, QuantisedGraph
from harness.results import CostlyNode
from harness.trace import Diagnosis

# Of the modules whose own outputs are furthest off, so many get a run of their own.
_MEASURED = 10
_LISTED = 7
_LARGE = 0.1
# Two-bit weights are still closer than this to their originals, and other weights are at 1.
_RESEMBLES = 0.7
_OTHER_SCALE = 0.1
_WORTH_LISTING = 0.03


@dataclass(frozen=True)
class _Node:
    product: Product
    weight: Array
    """In float."""
    module: str
    label: str


def _float_weight(dequantised: Array, weights: Mapping[str, Array]) -> tuple[str, Array] | None:
    """The weight that it was made from, which an exporter may have transposed or scaled."""
    best: tuple[float, str, Array] = _RESEMBLES, "", dequantised
    sample = sample_of(dequantised)
    for name, weight in weights.items():
        for values in layouts(weight, dequantised.shape) if weight.size == dequantised.size else ():
            best = min(best, (float(unlikeness(sample_of(values), sample)), name, values), key=lambda one: one[0])
    if best[1]:
        own = sample_of(best[2])
        scale = float(own @ sample / (own @ own))
        values = best[2] * scale if abs(scale - 1) > _OTHER_SCALE else best[2]
        folded = with_norm_folded(best[2], dequantised)
        return best[1], np.ascontiguousarray(values if folded is None else folded, dequantised.dtype)
    return None


class _Export:
    """Runs each graph with only some modules left quantised."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = weights
        self._graphs: dict[OrtGraph, tuple[QuantisedGraph, list[Product], list[_Node]]] = {}
        self._sessions: dict[OrtGraph, tuple[frozenset[str], Any, Tensors]] = {}
        self._encoded: dict[object, Tensors] = {}
        self.local_errors: dict[str, list[float]] = defaultdict(list)

    @property
    def nodes(self) -> list[_Node]:
        return [node for _, _, nodes in self._graphs.values() for node in nodes]

    @property
    def quantises_more(self) -> bool:
        return any(graph.quantises_more(products) for graph, products, _ in self._graphs.values())

    def _open(self, graph: OrtGraph, label: str) -> tuple[QuantisedGraph, list[Product], list[_Node]]:
        if graph not in self._graphs:
            quantised, products, nodes = QuantisedGraph(graph.path, graph.threads), [], []
            for product, dequantised in quantised.products():
                products.append(product)
                # An embedding table comes before the output head that is tied to it.
                names = list(self._weights) if product.original.op_type == "Gather" else list(self._weights)[::-1]
                if found := _float_weight(dequantised, {name: self._weights[name] for name in names}):
                    nodes.append(_Node(product, found[1], found[0], label))
            modules = {node.product.result: node.module for node in nodes}
            for product, reader in quantised.weightless([node.product for node in nodes]):
                # Attention's products belong to the module around its output projection.
                products.append(product)
                nodes.append(_Node(product, np.zeros(0), modules[reader.result].rpartition(".")[0], label))
            self._graphs[graph] = quantised, products, nodes
        return self._graphs[graph]

    def screen(self, graph: Graph, label: str, feed: Tensors) -> Tensors:
        """Notes how far each node's output is from its float node's, on the same input."""
        if not isinstance(graph, OrtGraph):
            return graph.run(feed)
        quantised, _, nodes = self._open(graph, label)
        if (current_stage()[1] or 0) > 1:
            return graph.run(feed)
        ends = [(node, *quantised.rounding_ends(node.product)) for node in nodes]
        expected: dict[str, tuple[str, Array]] = {}
        inputs: dict[str, Tensors] = defaultdict(dict)

        def show(operation: Operation) -> None:
            for node, sources, result in ends:
                if given := {name: operation.outputs[name] for name in sources if name in operation.outputs}:
                    inputs[result] |= given
                if given and inputs[result].keys() == set(sources):
                    given = inputs.pop(result)
                    exact = quantised.float_result(node.product, node.weight, [given[name] for name in sources])
                    expected[result] = node.module, exact.astype(np.float32)
            for name in operation.outputs.keys() & expected.keys():
                module, exact = expected.pop(name)
                # Position by position, or one with huge values would hide the damage that it does to the rest.
                error, size = (np.square(x).sum(axis=-1) for x in (operation.outputs[name] - exact, exact))
                self.local_errors[module].append(float(np.mean(error / np.maximum(size, 1e-30))))

        return quantised.run_showing(feed, show)

    def run(self, in_float: Collection[str], graph: Graph, label: str, feed: Tensors) -> Tensors:
        if not isinstance(graph, OrtGraph):
            return graph.run(feed)
        quantised, products, nodes = self._open(graph, label)
        weights = {node.product.result: node.weight for node in nodes if node.module in in_float}
        chosen, key = frozenset(weights), None
        if current_stage()[0] == "encoder":
            key = graph, chosen, hashlib.sha256(b"".join(x.tobytes() for x in feed.values())).digest()
            if key in self._encoded:
                return self._encoded[key]
        if graph not in self._sessions or self._sessions[graph][0] != chosen:
            self._sessions.pop(graph, None)
            model, inputs = quantised.restored(weights, products)
            self._sessions[graph] = chosen, graph.session_for(model), inputs
        _, session, inputs = self._sessions[graph]
        outputs = dict(zip(graph.output_names, session.run(graph.output_names, feed | inputs), strict=True))
        if key and len(chosen) == len(nodes):
            # Most runs leave one module of the decoder quantised, and share this.
            self._encoded[key] = outputs
        return outputs


def rank(weights: Mapping[str, Array], mean_kl: Callable[[], float], screened: Callable[[], object]) -> Diagnosis:
    """`weights` are the float model's, by module. Both functions run the export."""
    export = _Export(weights)
    with graphs_run_by(export.screen):
        screened()
    if not (modules := {node.module for node in export.nodes}):
        return Diagnosis()

    def kl_with(in_float: Collection[str]) -> float:
        with graphs_run_by(partial(export.run, in_float)):
            return mean_kl()

    as_it_is, all_in_float = mean_kl(), kl_with(modules)
    if not all_in_float < as_it_is:
        # Either rounding is not the cause, or these are not the weights that it was made from.
        return Diagnosis()
    suspects = sorted(sorted(modules), key=lambda module: -max(export.local_errors[module], default=0.0))[:_MEASURED]
    # The output head is the widest product. Its error is small, and nothing after it can make up for that.
    head = max(export.nodes, key=lambda node: node.weight.size * (node.product.original.op_type != "Gather")).module
    alone = {module: kl_with(modules - {module}) for module in dict.fromkeys([*suspects, head])}
    costly: list[CostlyNode] = []
    kl, added = as_it_is, 0
    worst, *others = sorted(alone, key=lambda module: -alone[module])[:_LISTED]
    sizes = {node.module: node.weight.size for node in export.nodes}
    # A large one comes last, so that there are figures without it too.
    for module in (worst, *sorted(others, key=lambda module: sizes[module] > _LARGE * sum(sizes.values()))):
        if (lower := kl_with({module, *(str(node.module) for node in costly)})) > (1 - _WORTH_LISTING) * kl:
            continue
        kl, nodes = lower, [node for node in export.nodes if node.module == module]
        # Two branches of a graph share one weight.
        added += sum({(n.label, n.product.stored): n.weight.nbytes - n.product.stored_bytes for n in nodes}.values())
        places = dict.fromkeys((node.product.original.name, node.label) for node in nodes)
        costly += [CostlyNode(module=module, node=node, file=file, kl=kl, added_bytes=added) for node, file in places]
    return Diagnosis(
        keep_in_float=costly,
        kl=(as_it_is, all_in_float),
        quantises_more=export.quantises_more,
    )
