"""An ONNX file run by ONNX Runtime."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import onnxruntime as ort

from harness.arrays import Tensors
from harness.errors import CannotCheckError
from harness.graphs.feeding import Port
from harness.specs import CPU, GraphFile


def open_session(model: Path | bytes, providers: Sequence[str], threads: int, options: Any = None) -> Any:
    if missing := [name for name in providers if name not in ort.get_available_providers()]:
        raise CannotCheckError(
            f"providers: this ONNX Runtime has no {missing[0]}; it has {', '.join(ort.get_available_providers())}. "
            "Install the build that has it."
        )
    options = options or ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # Several sessions take turns in one process, and one that spins takes the cores from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if providers[0] != CPU:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    chosen = [(name, {"use_tf32": "0"}) if name == "CUDAExecutionProvider" else name for name in providers]
    session = ort.InferenceSession(model, options, providers=chosen)
    session.disable_fallback()
    if providers[0] != CPU and providers[0] not in {p.ep_name for p in session.get_provider_graph_assignment_info()}:
        raise CannotCheckError(
            f"providers: {providers[0]} took no node of the graph, so it would run on the CPU unnoticed. "
            "Check its installation, or leave it out."
        )
    return session


class OrtGraph:
    def __init__(self, file: GraphFile, providers: Sequence[str], threads: int) -> None:
        self._path = file.path
        self.input_names = list(file.inputs)
        self.output_names = list(file.outputs)
        self._providers = providers
        self._threads = threads

    @cached_property
    def _session(self) -> Any:
        return open_session(self._path, self._providers, self._threads)

    def run(self, feed: Tensors) -> Tensors:
        return dict(zip(self.output_names, self._session.run(self.output_names, feed), strict=True))


def onnx_port(file: GraphFile, providers: Sequence[str], threads: int, label: str | None = None) -> Port:
    port = Port(OrtGraph(file, providers, threads), label or file.path.name, file.inputs)
    port.pads_on_the_left = file.pads_on_the_left
    return port
