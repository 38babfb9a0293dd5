"""Finds a graph's token embeddings, position embeddings and output head by data flow, whatever they are called."""

from collections.abc import Callable, Iterator

from onnx import NodeProto, TensorProto, helper

from harness.graphs.onnx_files import reads
from harness.runtimes.graphs.subgraphs import Scope, Subgraph

Found = list[Subgraph | None]
"""None stands for a graph or a branch in which nothing was found."""

_GATHERS = {"Gather", "GatherND", "GatherBlockQuantized"}
# Left out between the ids and the table, so that a graph traced at one length takes any number of ids.
_RESIZING = {"Reshape", "Squeeze", "Flatten", "Expand", "Slice", "Gather"}
_RESHAPING = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Identity"}
_DECODING = {"Cast", "CastLike", "DequantizeLinear"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Where"}
_LOGIC = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or"}
_ON_IDS = _ARITHMETIC | _LOGIC | {"Cast", "Identity", "Unsqueeze", "Clip", "Min", "Max", "Mod", "Abs"}
# MatMul is there for a LoRA on the embeddings that was exported unmerged.
_ON_ROWS = _ARITHMETIC | _DECODING | _RESHAPING | {"Transpose", "MatMul"}
_SUMS = {"Add", "SkipLayerNormalization"}


def in_every_branch(scope: Scope, find: Callable[[Scope], Found]) -> Found:
    found = find(scope)
    for branches in scope.inner():
        results = [in_every_branch(branch, find) for branch in branches]
        # Exporters also write small `If` nodes, which have nothing to do with any table.
        if any(map(any, results)):
            found += [part for result in results for part in result]
    return found or [None]


class _Flow:
    """Which tensors hold one value or one row for each token id, and depend on nothing else but weights."""

    def __init__(self, scope: Scope, source: str) -> None:
        self.scope = scope
        self.ids, self.rows = {source}, set[str]()
        self.known = scope.constants | {source}
        self.replaced: dict[str, NodeProto] = {}
        for node in scope.nodes:
            self._follow(node)

    def _follow(self, node: NodeProto) -> None:
        inputs, kind = reads(node), node.op_type
        if kind in _RESIZING and inputs[0] in self.ids:
            self.replaced[node.output[0]] = helper.make_node("Identity", inputs[:1], node.output)
            self.ids.update(node.output)
        elif kind == "CumSum" or not self.known.issuperset(inputs):
            # M2M100 counts the ids that are not padding. What follows from that is a position, and no token's row.
            return
        elif kind in _GATHERS and inputs[0] in self.scope.constants and inputs[1] in self.ids:
            # A list of integers maps ids to the rows of a reordered table.
            table = self.scope.weights.get(inputs[0])
            is_map = table and len(table.dims) == 1 and table.data_type in (TensorProto.INT32, TensorProto.INT64)
            (self.ids if is_map else self.rows).update(node.output)
        elif self.rows.intersection(inputs):
            if kind in _ON_ROWS and not self._adds_positions(node):
                self.rows.update(node.output)
        elif kind in _ON_IDS and self.ids.intersection(inputs):
            self.ids.update(node.output)
        self.known.update(node.output)

    def _adds_positions(self, node: NodeProto) -> bool:
        weights = self.scope.weights
        others = [name for name in node.input if name not in self.rows]
        return node.op_type == "Add" and any(name not in weights or len(weights[name].dims) > 1 for name in others)

    def ends(self) -> Iterator[str]:
        """Where the rows enter the rest of the model."""
        passed: set[str] = set()
        for node in self.scope.nodes:
            if passed.intersection(node.input):
                passed.update(node.output)
            elif (name := node.output[0]) in self.rows:
                readers = self.scope.readers.get(name, [])
                if any(reader.output[0] not in self.rows for reader in readers):
                    passed.add(name)
                    yield name


def _decodes(part: Subgraph) -> bool:
    """False for a table of integers that some operator unknown to us turns into floats."""
    return not part.is_quantised or any(node.op_type in {*_DECODING, "GatherBlockQuantized"} for node in part.nodes)


def token_lookups(scope: Scope, source: str) -> Found:
    """From the ids in the input `source` to their embeddings."""
    flow, found = _Flow(scope, source), Found()
    for end in flow.ends():
        if scope.owns(end):
            while scope.makers[end].op_type in _RESHAPING:
                end = scope.makers[end].input[0]
            part = scope.cut(source, end, flow.replaced)
            found.append(part if part and _decodes(part) else None)
    return found


def position_lookups(scope: Scope, source: str) -> Found:
    """From positions to the rows that are added to the embeddings. `source` is the input of ids or of embeddings."""
    found = Found()
    names = list(_Flow(scope, source).ends()) or [source]
    for name in names:
        for reader in scope.readers.get(name, []):
            if reader.op_type in {"Mul", "Cast", "QuantizeLinear", "DequantizeLinear", *_RESHAPING}:
                names.append(reader.output[0])
            elif reader.op_type in _SUMS and scope.owns(reader.output[0]):
                found += filter(None, (_positions(scope, other) for other in reader.input[:2] if other != name))
    return found


def _positions(scope: Scope, name: str) -> Subgraph | None:
    source, replaced, end = f"{name}/positions", {}, name
    while (node := scope.makers.get(name)) and node.op_type in _DECODING | _RESHAPING | {"Transpose"}:
        if node.op_type not in _DECODING:
            replaced[name] = helper.make_node("Identity", node.input[:1], [name])
        name = node.input[0]
    if not node or node.op_type not in {*_GATHERS, "Slice"} or node.input[0] not in scope.constants:
        return None
    replaced[name] = helper.make_node("Gather", [node.input[0], source], [name])
    if node.op_type == "GatherBlockQuantized":
        replaced[name].CopyFrom(node)
        replaced[name].input[1] = source
    return scope.cut(source, end, replaced)


def head_products(scope: Scope, place: int) -> Found:
    """From hidden states to their product with the output head. `place` is that of the logits among the outputs."""
    outputs = scope.graph.output
    name = outputs[place].name if place < len(outputs) else ""
    path: list[NodeProto] = []
    while (node := scope.makers.get(name)) and not ("MatMul" in node.op_type or "Gemm" in node.op_type):
        varying = [name for name in node.input if name and name not in scope.constants]
        # A sum of two products is a head with an unmerged adapter, of which one product is only a part.
        if node.op_type == "If" or not varying or (node.op_type == "Add" and len(varying) > 1):
            return []
        path.append(node)
        name = varying[0]
    if not node or node.input[0] in scope.constants:
        return []
    source = node.input[0]
    if node.op_type in ("MatMul", "FusedMatMul", "Gemm"):
        return [scope.cut(source, name, _in_float32(node))]
    if source in scope.makers and scope.makers[source].op_type == "DynamicQuantizeLinear":
        source = scope.makers[source].input[0]
    if node.op_type in ("MatMulInteger", "QLinearMatMul"):
        name = next((later.output[0] for later in reversed(path) if later.op_type == "Mul"), "")
    return [scope.cut(source, name) if name else None]


def _in_float32(product: NodeProto) -> dict[str, NodeProto]:
    """Some CPUs sum half-precision products in half precision, which would move a row more than its rounding does."""
    casts = {
        f"{name}/float32": helper.make_node("Cast", [name], [f"{name}/float32"], to=TensorProto.FLOAT)
        for name in product.input[1:]
        if name
    }
    widened = NodeProto.FromString(product.SerializeToString())
    widened.input[:] = [product.input[0], *casts]
    return casts | {product.output[0]: widened}
