"""Opens a candidate's graphs on their back ends, and puts the right driver behind them."""

import importlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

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
from harness.graphs.ort_graph import OrtGraph
from harness.graphs.protocol import Graph
from harness.graphs.signature import read_signature
from harness.specs import CandidateSpec, GraphRole

Ports = dict[Role, Port]
_DECODERS: tuple[Role, ...] = ("decoder", "decoder_with_past", "decoder_merged")


def user_function(target: str, root: Path) -> Callable[..., Any]:
    """`module:function`, imported as if from the folder of the suite's file."""
    module_name, _, name = target.partition(":")
    if not name:
        raise CannotCheckError(f"{target!r}: expected module:function")
    sys.path.insert(0, str(root))
    # Python trusts bytecode whose source has the same size and second, and the user's code must be today's.
    sys.dont_write_bytecode = True
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise CannotCheckError(f"{target}: {error}. Put the module in {root}, or install it.") from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise CannotCheckError(f"{target}: {module_name} has no function {name!r}")
    return function


def open_ports(spec: CandidateSpec, threads: int, torch_graphs: Mapping[GraphRole, Graph]) -> Ports:
    ports: Ports = {
        role: Port(OrtGraph(file, spec.providers, threads), file.path.name)
        for role, file in assign_roles(spec.graph_files).items()
    }
    for part, graph in torch_graphs.items():
        ports["decoder_with_past" if part == "decoder" else part] = Port(graph, f"the torch {part}")
    declared = {role: port.specs for role, port in ports.items()}
    for key, targets in sorted(spec.user_graphs.items()):
        chain = Chain([_user_part(target, spec, threads) for target in targets])
        role = role_of(chain.input_names, chain.output_names, "") if key == "decoder" else key
        if key == "decoder":
            role = role if role in _DECODERS else "decoder"
            if role == "decoder_merged" or not any(
                name.startswith(("present.", "out_")) for name in chain.output_names
            ):
                # It needs no other decoder, and one that stayed would run in its place.
                ports = {name: port for name, port in ports.items() if name not in _DECODERS}
        if role in ("decoder", "decoder_with_past"):
            ports.pop("decoder_merged", None)
        all_onnx = all(target.endswith(".onnx") for target in targets)
        ports[role] = Port(chain, " + ".join(targets), declared.get(role), batches=all_onnx)
    return ports


def _user_part(target: str, spec: CandidateSpec, threads: int) -> Port:
    if target.endswith(".onnx"):
        return Port(OrtGraph(read_signature(spec.root / target), spec.providers, threads), target)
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
    if not drivers and not (encoder and pairs):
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
