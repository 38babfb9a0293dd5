"""The seam between the loop and any back end."""

from collections.abc import Sequence
from typing import Protocol

from harness.arrays import Tensors

WAVEFORM = "waveform"
"""Among a case's features: the samples themselves, for graphs that compute their own features."""

HIDDEN = "hidden"
"""Among an encoder's outputs: its main one."""


class Graph(Protocol):
    """Named arrays in, named arrays out: a torch module, an ONNX Runtime session, a vendor's NPU."""

    @property
    def input_names(self) -> Sequence[str]: ...

    @property
    def output_names(self) -> Sequence[str]: ...

    def run(self, feed: Tensors) -> Tensors: ...
