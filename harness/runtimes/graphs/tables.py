"""Reads the tables of a model, or of a candidate's graphs, as projections of their rows."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import torch

from harness.arrays import Array
from harness.errors import CannotCheckError, describe
from harness.graphs.discovery import Role, assign_roles
from harness.graphs.onnx_files import read_signature
from harness.runtimes.graphs.driver import Driver
from harness.runtimes.graphs.lookups import Found, head_products, in_every_branch, position_lookups, token_lookups
from harness.runtimes.graphs.subgraphs import Scope, Subgraph, SubgraphSession
from harness.runtimes.offers import Reading, UnreadableError
from harness.specs import GraphFile, GraphsSpec
from harness.weights.sketches import Compute, Kind, Side, Table, TableSketch, chunks, head_projections, projected

_TARGET_IDS = ("decoder_input_ids", "input_ids", "tokens", "targets")


def _error_of(look_up: Compute, ids: Array) -> Exception | None:
    try:
        look_up(ids[None])
    except (CannotCheckError, MemoryError):
        raise
    except Exception as error:
        return error
    return None


def _looked_up(look_up: Compute, expected: TableSketch) -> Array:
    """As many of the expected rows as the table has."""
    if error := _error_of(look_up, np.arange(1)):
        raise UnreadableError(f"looking up one row fails ({describe(error)})")
    rows = len(expected)
    if _error_of(look_up, np.array([rows - 1])):
        rows = bisect_left(range(rows), True, key=lambda row: _error_of(look_up, np.array([row])) is not None)
    takes_many = not _error_of(look_up, np.zeros(2, np.int64))
    projections = np.empty_like(expected.projections[:rows])
    for ids in chunks(rows):
        found = look_up(ids[None]) if takes_many else np.stack([np.array(look_up(id_[None, None])) for id_ in ids])
        if found.shape[-1] != expected.width or found.size != len(ids) * expected.width:
            raise UnreadableError(f"it gives shape {found.shape} for {len(ids)} rows of width {expected.width}")
        projections[ids] = projected(found.reshape(len(ids), -1))
    return projections


def _attempt(read: Callable[[], Array]) -> Array | UnreadableError:
    try:
        return read()
    except UnreadableError as why:
        # Without its traceback, which holds the whole graph.
        return UnreadableError(str(why))


def _read(part: Subgraph, kind: Kind, expected: TableSketch, model: onnx.ModelProto, file: GraphFile) -> Array:
    def session(dtype: str) -> SubgraphSession:
        return SubgraphSession(part, model, file.path.parent, dtype, torch.get_num_threads())

    try:
        if kind != "output head":
            is_input = part.source in file.inputs
            rows = _looked_up(session(file.inputs[part.source].dtype if is_input else "int64"), expected)
            if kind == "position table" and len(rows) < len(expected):
                # The exporter may have cut off either end.
                raise UnreadableError(f"it has {len(rows):,} rows where native's has {len(expected):,}")
            return rows
        is_cast = any(node.op_type == "Cast" for node in part.nodes)
        is_half = any(weight.data_type == onnx.TensorProto.FLOAT16 for weight in part.weights.values())
        head = session("float16" if is_half and not is_cast else "float32")
        return head_projections(head, expected.width)[: len(expected)]
    except Exception as error:
        # ONNX Runtime's errors have no base class but Exception.
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        raise UnreadableError(f"ONNX Runtime cannot run it alone on the CPU ({describe(error)})") from None


def _searches(file: GraphFile, role: Role, is_reduced: bool) -> Iterator[tuple[Table, Callable[[Scope], Found]]]:
    ids = [name for name, spec in file.inputs.items() if "int" in spec.dtype and "mask" not in name]
    sources: dict[Side, str | None] = {}
    if role in ("encoder", "whole"):
        sources["encoder"] = "input_ids" if "input_ids" in ids else next(iter(ids), None)
    if role != "encoder":
        sources["decoder"] = next((name for name in (*_TARGET_IDS, "inputs_embeds") if name in file.inputs), None)
        # At fp32 every logit is compared at every step, which leaves no row of the head unseen.
        if is_reduced:
            place = file.outputs.index("logits") if "logits" in file.outputs else 0
            yield ("decoder", "output head"), partial(head_products, place=place)
    for side, source in sources.items():
        if source in ids:
            yield (side, "embedding table"), partial(token_lookups, source=source)
        if source:
            yield (side, "position table"), partial(position_lookups, source=source)


def _in_file(file: GraphFile, role: Role, expected: dict[Table, TableSketch], is_reduced: bool) -> Iterator[Reading]:
    if not (searches := [(table, find) for table, find in _searches(file, role, is_reduced) if table in expected]):
        return
    model = onnx.ModelProto()
    # Mapped, where onnx.load() would hold the file's bytes beside the parsed weights.
    model.ParseFromString(np.memmap(file.path, mode="r").data)
    scope = Scope(model.graph)
    label = file.path.name if file.path.stem != "model" else f"{file.path.parent.name}/{file.path.name}"
    for table, find in searches:
        for part in {part and part.key(): part for part in in_every_branch(scope, find)}.values():
            if part:
                rows = _attempt(partial(_read, part, table[1], expected[table], model, file))
                yield Reading(table, label, rows, is_quantised=part.is_quantised)
            else:
                yield Reading(table, label, UnreadableError("it was not found in the graph"))


def _files(spec: GraphsSpec, driver: Driver) -> Iterator[tuple[GraphFile, Role]]:
    """The ONNX files that run, other than a separate embedding graph."""
    shipped = assign_roles(spec.graph_files)
    in_use = {graph.label for graph in (driver.encoder, *driver.decoders) if graph}
    has_own_decoder = bool({"decoder", "decoder_with_past"} & set(spec.user_graphs))
    for role, file in shipped.items():
        # Further decoders have drivers of their own.
        is_further = not has_own_decoder and role != "encoder" and (role != "decoder_with_past" or "decoder" in shipped)
        if role != "embed" and (file.path.name in in_use or is_further):
            yield file, role
    for key, targets in spec.user_graphs.items():
        for target in targets:
            if key != "embed" and target.endswith(".onnx"):
                file = read_signature(spec.root / target)
                if key == "encoder" or "logits" in file.outputs or {*_TARGET_IDS, "inputs_embeds"} & set(file.inputs):
                    yield file, key


def readings(spec: GraphsSpec, driver: Driver, expected: dict[Table, TableSketch]) -> Iterator[Reading]:
    """Only one file is in memory at a time."""
    target: Table = ("decoder", "embedding table")
    if driver.embed and target in expected:
        rows = _attempt(partial(_looked_up, driver.embedded, expected[target]))
        yield Reading(target, driver.embed.label, rows, is_separate=True)
    for file, role in _files(spec, driver):
        for reading in _in_file(file, role, expected, spec.limits.is_reduced):
            yield replace(reading, runs_first=reading.label == driver.labels[0])
    for graph in dict.fromkeys(filter(None, (driver.encoder, *driver.decoders))):
        table: Table = ("encoder", "embedding table") if graph is driver.encoder else target
        # The ids go to the first part of a chain.
        first = graph.label.partition(" + ")[0]
        is_code = any(first in targets for targets in spec.user_graphs.values()) and not first.endswith(".onnx")
        if is_code and table in expected and set(_TARGET_IDS) & set(graph.input_names):
            yield Reading(table, first, UnreadableError("it is inside your own back end"))
