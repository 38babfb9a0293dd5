"""Opens a candidate's graphs on their back ends, and puts the right driver behind them."""

from collections.abc import Mapping
from contextlib import chdir

from harness.errors import CannotCheckError
from harness.families.kinds.family import Family
from harness.families.kinds.generative import GenerativeFamily
from harness.families.kinds.speech_llm import SpeechLlmFamily
from harness.graphs.discovery import Role, assign_roles, role_of, unknown_layout
from harness.graphs.feeding import Chain, Port
from harness.graphs.layouts.driver import Driver
from harness.graphs.layouts.encoder_decoder import EncoderDecoder
from harness.graphs.layouts.sherpa import SELF_CACHE, SherpaWhisper
from harness.graphs.layouts.speech_llm import SpeechLlm
from harness.graphs.layouts.whole import WholeModel
from harness.graphs.ort_graph import onnx_port
from harness.graphs.torch_graph import TorchGraph
from harness.pipelines.user_code import user_function
from harness.specs import CandidateSpec, GraphRole

Ports = dict[Role, Port]
_DECODERS: tuple[Role, ...] = ("decoder", "decoder_with_past", "decoder_merged")


def open_ports(spec: CandidateSpec, threads: int, torch_graphs: Mapping[GraphRole, TorchGraph]) -> Ports:
    ports = {role: onnx_port(file, spec.providers, threads) for role, file in assign_roles(spec.graph_files).items()}
    for part, graph in torch_graphs.items():
        ports["decoder_with_past" if part == "decoder" else part] = Port(graph, f"the torch {part}", graph.specs)
    if spec.user_graphs and "whole" in ports and not {"encoder", "decoder"} <= set(spec.user_graphs):
        raise layout_error("`graphs` cannot replace a part of a model that is one graph", ports)
    shipped = dict(ports)
    for key, targets in sorted(spec.user_graphs.items()):
        chain = Chain([_user_part(target, spec, threads) for target in targets])
        role = _decoder_role(chain) if key == "decoder" else key
        if role in _DECODERS:
            ports = _beside_decoder(ports, role, chain)
        # The user's back end is fed the types and ranks of the graph that it stands in for.
        specs = (shipped[role].specs if role in shipped else {}) | chain.specs
        all_onnx = all(target.endswith(".onnx") for target in targets)
        ports[role] = Port(chain, " + ".join(targets), specs, batches=all_onnx)
    return ports


def _decoder_role(chain: Chain) -> Role:
    role = role_of(chain.input_names, chain.output_names, "")
    return role if role in _DECODERS else "decoder"


def _beside_decoder(ports: Ports, role: Role, chain: Chain) -> Ports:
    """The graphs that stay. A complete decoder would run beside the user's, so at most its other half does."""
    kept = {name: port for name, port in ports.items() if name not in (*_DECODERS, "whole")}
    gives_cache = any(name.startswith(("present.", "out_")) for name in chain.output_names)
    other: Role = "decoder_with_past" if role == "decoder" else "decoder"
    if role != "decoder_merged" and gives_cache and (half := ports.get(other) or ports.get("decoder_merged")):
        kept[other] = half
    return kept


def _user_part(target: str, spec: CandidateSpec, threads: int) -> Port:
    if target.endswith(".onnx"):
        from harness.graphs.signature import read_signature

        return onnx_port(read_signature(spec.root / target), spec.providers, threads, target)
    with chdir(spec.root):
        graph = user_function(target, spec.root)()
    if not all(hasattr(graph, name) for name in ("input_names", "output_names", "run")):
        raise CannotCheckError(f"{target}: must return an object with input_names, output_names and run(feed)")
    return Port(graph, target)


def layout_error(why: str, ports: Ports) -> CannotCheckError:
    return unknown_layout(why, {port.label: port.input_names for port in ports.values()})


def drivers_for(ports: Ports, family: Family) -> list[Driver]:
    """One driver for each complete decoder: a folder that holds a split and a merged one ships both."""
    assert isinstance(family, GenerativeFamily)
    if unsupported := family.unsupported():
        raise CannotCheckError(
            f"our decode loop does not implement {', '.join(unsupported)}. Turn it off in `generate`, "
            "or check only `merged` and whole runtimes."
        )
    encoder, embed = ports.get("encoder"), ports.get("embed")
    first, later, merged = (ports.get(role) for role in _DECODERS)
    drivers: list[Driver] = [WholeModel(ports["whole"])] if "whole" in ports else []
    if merged and not (first and later):
        # Half of a split pair beside a merged decoder is left over from merging, unless it runs alone.
        later = None
    pairs = [(a, b) for a, b in ((first or later, later or first), (merged, merged)) if a and b]
    if (not drivers or len(ports) > 1) and not (encoder and pairs):
        raise layout_error("this model needs an encoder and a decoder", ports)
    for start, step in pairs if encoder else ():
        assert encoder
        if SELF_CACHE[0] in step.input_names:
            drivers.append(SherpaWhisper(encoder, step, family.cache_shape, family.positions or 0))
        elif not isinstance(family, SpeechLlmFamily):
            drivers.append(EncoderDecoder(encoder, embed, start, step, family.cache_shape))
        elif embed:
            shape, audio = family.cache_shape, family.audio_token_id
            drivers.append(SpeechLlm(encoder, embed, [start, step], shape, audio, family.own.normalises_waveform))
        else:
            raise layout_error("a speech LLM needs an embedding graph", ports)
    return drivers
