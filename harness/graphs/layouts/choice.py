"""Puts the right driver behind a set of graphs."""

from collections.abc import Iterator

from harness.errors import CannotCheckError
from harness.graphs.discovery import Role, unknown_layout
from harness.graphs.feeding import Port
from harness.graphs.layouts.driver import Anatomy, Driver, Parts
from harness.graphs.layouts.encoder_decoder import EncoderDecoder
from harness.graphs.layouts.frames import Frames
from harness.graphs.layouts.sherpa import SherpaWhisper
from harness.graphs.layouts.speech_llm import SpeechLlm
from harness.graphs.layouts.whole import WholeModel

Ports = dict[Role, Port]
DECODERS: tuple[Role, ...] = ("decoder", "decoder_with_past", "decoder_merged")
# The first that fits is taken.
_LAYOUTS = (SherpaWhisper, SpeechLlm, EncoderDecoder)


def drivers_for(ports: Ports, anatomy: Anatomy) -> list[Driver]:
    """One for each complete decoder: a folder that holds a split and a merged one ships both."""
    drivers: list[Driver] = [WholeModel(ports["whole"])] if "whole" in ports else []
    decodings = list(_decodings(ports))
    if not decodings and list(ports) != ["whole"]:
        raise layout_error("this model needs an encoder and a decoder", ports)
    for parts in decodings:
        if not (layout := next((layout for layout in _LAYOUTS if layout.fits(parts, anatomy)), None)):
            raise layout_error("a speech LLM needs an embedding graph", ports)
        drivers.append(layout(parts, anatomy))
    return drivers


def frames_for(ports: Ports) -> Frames:
    if list(ports) != ["encoder"]:
        raise layout_error("a CTC model is one graph from audio to logits", ports)
    return Frames(ports["encoder"])


def _decodings(ports: Ports) -> Iterator[Parts]:
    first, later, merged = (ports.get(role) for role in DECODERS)
    if merged and not first:
        # Half of a split pair beside a merged decoder is left over from merging, unless it runs alone.
        later = None
    for start, step in ((first or later, later or first), (merged, merged)):
        if start and step and "encoder" in ports:
            yield Parts(ports["encoder"], ports.get("embed"), start, step)


def layout_error(why: str, ports: Ports) -> CannotCheckError:
    return unknown_layout(why, {port.label: port.input_names for port in ports.values()})
