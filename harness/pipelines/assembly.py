"""Opens a candidate's graphs on their back ends: ONNX Runtime, torch, or the user's own."""

from collections.abc import Mapping
from contextlib import chdir

from harness.errors import CannotCheckError
from harness.graphs.cache_names import PRESENT
from harness.graphs.discovery import Role, assign_roles, role_of
from harness.graphs.feeding import Chain, Port
from harness.graphs.layouts.choice import DECODERS, Ports, layout_error
from harness.graphs.ort_graph import onnx_port
from harness.graphs.signature import read_signature
from harness.graphs.torch_graph import TorchGraph
from harness.pipelines.user_code import user_function
from harness.specs import CandidateSpec, GraphRole


def open_ports(spec: CandidateSpec, threads: int, torch_graphs: Mapping[GraphRole, TorchGraph]) -> Ports:
    ports = {role: onnx_port(file, spec.providers, threads) for role, file in assign_roles(spec.graph_files).items()}
    for part, graph in torch_graphs.items():
        ports["decoder_with_past" if part == "decoder" else part] = Port(graph, f"the torch {part}", graph.specs)
    if spec.user_graphs and "whole" in ports and not {"encoder", "decoder"} <= set(spec.user_graphs):
        raise layout_error("`graphs` cannot replace a part of a model that is one graph", ports)
    shipped = dict(ports)
    for key, targets in sorted(spec.user_graphs.items()):
        parts = [_user_part(target, spec, threads) for target in targets]
        chain = Chain(parts)
        role = _decoder_role(chain) if key == "decoder" else key
        if role in DECODERS:
            ports = _beside_decoder(ports, role, chain)
        # The user's back end is fed the types and ranks of the graph that it stands in for.
        specs = (shipped[role].specs if role in shipped else {}) | chain.specs
        all_onnx = all(target.endswith(".onnx") for target in targets)
        ports[role] = Port(chain, " + ".join(targets), specs, batches=all_onnx)
        ports[role].pads_on_the_left = all(part.pads_on_the_left for part in parts)
    return ports


def _decoder_role(chain: Chain) -> Role:
    role = role_of(chain.input_names, chain.output_names, "")
    return role if role in DECODERS else "decoder"


def _beside_decoder(ports: Ports, role: Role, chain: Chain) -> Ports:
    """The graphs that stay. A complete decoder would run beside the user's, so at most its other half does."""
    kept = {name: port for name, port in ports.items() if name not in (*DECODERS, "whole")}
    gives_cache = any(name.startswith((PRESENT, "out_")) for name in chain.output_names)
    other: Role = "decoder_with_past" if role == "decoder" else "decoder"
    if role != "decoder_merged" and gives_cache and (half := ports.get(other) or ports.get("decoder_merged")):
        kept[other] = half
    return kept


def _user_part(target: str, spec: CandidateSpec, threads: int) -> Port:
    if target.endswith(".onnx"):
        return onnx_port(read_signature(spec.root / target), spec.providers, threads, target)
    with chdir(spec.root):
        graph = user_function(target, spec.root)()
    if not all(hasattr(graph, name) for name in ("input_names", "output_names", "run")):
        raise CannotCheckError(f"{target}: must return an object with input_names, output_names and run(feed)")
    return Port(graph, target)
