"""Opens a candidate's graphs on their back ends, and puts the driver of their layout behind them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir

from harness.errors import CannotCheckError
from harness.graphs.discovery import Role, assign_roles, role_of
from harness.graphs.onnx_files import read_signature
from harness.graphs.protocol import PRESENT, BoundGraph, Chain, ModelShape, unknown_layout
from harness.graphs.torch_graph import TorchGraph
from harness.runtimes.external import user_function
from harness.runtimes.graphs.driver import Driver, Parts
from harness.runtimes.graphs.encoder_decoder import EncoderDecoder, Stateful, WholeModel
from harness.runtimes.graphs.sherpa import SherpaWhisper
from harness.runtimes.graphs.speech_llm import SpeechLlm
from harness.runtimes.graphs.transducer import DecoderJoint, SherpaTransducer
from harness.specs import GraphFile, GraphRole, GraphsSpec

GraphsByRole = dict[Role, BoundGraph]
OpenFile = Callable[[GraphFile, str], BoundGraph]
"""Opens a file under a label."""
DECODERS: tuple[Role, ...] = ("decoder", "decoder_with_past", "decoder_merged")
# The first that fits is taken.
_LAYOUTS = (DecoderJoint, SherpaTransducer, SherpaWhisper, SpeechLlm, Stateful, EncoderDecoder)


def open_graphs(spec: GraphsSpec, open_file: OpenFile, torch_graphs: Mapping[GraphRole, TorchGraph]) -> GraphsByRole:
    graphs = {role: open_file(file, file.path.name) for role, file in assign_roles(spec.graph_files).items()}
    for part, graph in torch_graphs.items():
        graphs["decoder_with_past" if part == "decoder" else part] = BoundGraph(graph, f"the torch {part}", graph.specs)
    if spec.user_graphs and "whole" in graphs and not {"encoder", "decoder"} <= set(spec.user_graphs):
        raise layout_error("`graphs` cannot replace a part of a model that is one graph", graphs)
    shipped = dict(graphs)
    for key, targets in sorted(spec.user_graphs.items()):
        parts = [_user_part(target, spec, open_file) for target in targets]
        chain = Chain(parts)
        role = _decoder_role(chain) if key == "decoder" else key
        if role in DECODERS:
            graphs = _beside_decoder(graphs, role, chain)
        # The user's back end is fed the types and ranks of the graph that it stands in for.
        specs = (shipped[role].specs if role in shipped else {}) | chain.specs
        all_onnx = all(target.endswith(".onnx") for target in targets)
        graphs[role] = BoundGraph(chain, " + ".join(targets), specs, batches=all_onnx)
        graphs[role].pads_on_the_left = all(part.pads_on_the_left for part in parts)
    return graphs


def _decoder_role(chain: Chain) -> Role:
    role = role_of(chain.input_names, chain.output_names, "")
    return role if role in DECODERS else "decoder"


def _beside_decoder(graphs: GraphsByRole, role: Role, chain: Chain) -> GraphsByRole:
    """The graphs that stay. A complete decoder would run beside the user's, so at most its other half does."""
    kept = {name: graph for name, graph in graphs.items() if name not in (*DECODERS, "whole")}
    gives_cache = any(name.startswith((PRESENT, "out_")) for name in chain.output_names)
    other: Role = "decoder_with_past" if role == "decoder" else "decoder"
    if role != "decoder_merged" and gives_cache and (half := graphs.get(other) or graphs.get("decoder_merged")):
        kept[other] = half
    return kept


def _user_part(target: str, spec: GraphsSpec, open_file: OpenFile) -> BoundGraph:
    if target.endswith(".onnx"):
        return open_file(read_signature(spec.root / target), target)
    with chdir(spec.root):
        graph = user_function(target, spec.root)()
    if not all(hasattr(graph, name) for name in ("input_names", "output_names", "run")):
        raise CannotCheckError(f"{target}: must return an object with input_names, output_names and run(feed)")
    return BoundGraph(graph, target)


def drivers_for(graphs: GraphsByRole, model_shape: ModelShape) -> list[Driver]:
    """One for each complete decoder: a folder that holds a split and a merged one ships both."""
    drivers: list[Driver] = [WholeModel(graphs["whole"])] if "whole" in graphs else []
    decodings = list(_decodings(graphs))
    if not decodings and list(graphs) != ["whole"]:
        raise layout_error("this model needs an encoder and a decoder", graphs)
    for parts in decodings:
        if not (layout := next((layout for layout in _LAYOUTS if layout.fits(parts, model_shape)), None)):
            raise layout_error("a speech LLM needs an embedding graph", graphs)
        drivers.append(layout(parts, model_shape))
    return drivers


def _decodings(graphs: GraphsByRole) -> Iterator[Parts]:
    first, later, merged = (graphs.get(role) for role in DECODERS)
    if merged and not first:
        # Half of a split pair beside a merged decoder is left over from merging, unless it runs alone.
        later = None
    for start, step in ((first or later, later or first), (merged, merged)):
        if start and step and "encoder" in graphs:
            yield Parts(graphs["encoder"], graphs.get("embed"), start, step, graphs.get("joiner"))


def layout_error(why: str, graphs: GraphsByRole) -> CannotCheckError:
    return unknown_layout(why, {graph.label: graph.input_names for graph in graphs.values()})
