"""The `Graph` protocol that any back end implements, the names of tensors, and how a graph is fed."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from harness.arrays import Array, Tensors
from harness.errors import CannotCheckError
from harness.specs import TensorSpec
from harness.wording import names

WAVEFORM = "waveform"
"""Among a case's features: the samples themselves, for graphs that compute their own features."""
SIGNAL = "audio_signal"
"""NeMo's name for a spectrogram of [batch, bins, frames]."""
BLANK = "<blk>"
"""How onnx-asr and sherpa-onnx know the blank in a vocabulary."""
PAST = "past_key_values."
PRESENT = "present."
CROSS_ATTENTION = "cross_attentions."
CROSS = (".encoder.", ".cross.")
"""In the names of the cross-attention cache. The first is ours."""


class Graph(Protocol):
    """Named arrays in, named arrays out: a torch module, an ONNX Runtime session, a vendor's NPU."""

    @property
    def input_names(self) -> Sequence[str]: ...

    @property
    def output_names(self) -> Sequence[str]: ...

    def run(self, feed: Tensors) -> Tensors: ...


@runtime_checkable
class KeepsState(Protocol):
    """A graph whose cache stays inside it."""

    def reset_state(self) -> None: ...


@dataclass(frozen=True)
class Weight:
    size: int
    load: Callable[[], Array]


@dataclass(frozen=True)
class Operation:
    """A node of a graph that has just run."""

    node: str | None
    operator: str
    inputs: Sequence[str]
    """The names of the tensors whose values it read."""
    outputs: Tensors
    weights: Sequence[Weight] = ()
    """The stored floats that it read."""
    overflow: Callable[[], float] = float
    """The largest value that an fp16 output should have held and could not; otherwise 0."""


Show = Callable[[Operation], None]


@runtime_checkable
class ShowsTensors(Protocol):
    def run_showing(self, feed: Tensors, show: Show) -> Tensors:
        """Like `run`, with no operators fused, and with few tensors in memory at a time."""


Runner = Callable[[Graph, str, Tensors], Tensors]
"""Given a graph, its label and its feed."""
_runner: ContextVar[Runner] = ContextVar("runner", default=lambda graph, _, feed: graph.run(feed))


@contextmanager
def graphs_run_by(runner: Runner) -> Iterator[None]:
    """To look inside the graphs of any layout, or to change them, while their driver feeds them as always."""
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


@dataclass(frozen=True)
class ModelShape:
    """What a driver must know of the model, where its graphs do not say."""

    cache_shape: tuple[int, int]
    """Key/value heads and head size. Of a transducer, the layers and the width of its state."""
    positions: int | None
    audio_token: int | None = None
    """The id in the prompt that the encoder's output takes the place of. None if the decoder attends to it."""
    normalises_waveform: bool = False
    masks_frames: bool = False
    blank: int | None = None
    """Set for a transducer."""


def without_waveform(features: Tensors) -> Tensors:
    return {name: array for name, array in features.items() if name != WAVEFORM}


def is_nemo_encoder(inputs: Collection[str]) -> bool:
    return set(inputs) == {SIGNAL, "length"}


def is_cross(name: str) -> bool:
    return any(mark in name for mark in CROSS)


def cache_names(prefix: str, layers: int, part: str = "") -> list[str]:
    return [f"{prefix}{layer}.{part}{kind}" for layer in range(layers) for kind in ("key", "value")]


def cast(array: Array, spec: TensorSpec | None) -> Array:
    if spec is None:
        return np.asarray(array, order="C")
    if spec.dtype == "float16" and array.dtype == np.float32:
        # An additive mask holds float32's minimum, which would become -inf and then NaN.
        array = np.where(array == np.finfo(np.float32).min, np.finfo(np.float16).min, array)
    if spec.shape is not None and len(spec.shape) != array.ndim:
        sizes = list(array.shape)
        while len(sizes) > len(spec.shape) and 1 in sizes:
            sizes.remove(1)
        array = array.reshape([1] * (len(spec.shape) - len(sizes)) + sizes)
    return np.asarray(array, spec.dtype, order="C")


class BoundGraph:
    """A graph as the drivers see it, whatever its back end says about its inputs."""

    def __init__(
        self, graph: Graph, label: str, specs: Mapping[str, TensorSpec] | None = None, batches: bool = True
    ) -> None:
        self._batches = batches
        self.pads_on_the_left = True
        self.graph = graph
        self.label = label
        self.input_names = list(graph.input_names)
        self.output_names = list(graph.output_names)
        self.specs: dict[str, TensorSpec] = dict(specs or {})

    def shape(self, name: str) -> tuple[int | None, ...] | None:
        return self.specs[name].shape if name in self.specs else None

    @property
    def takes_batches(self) -> bool:
        shapes = [shape for name in self.input_names if len(shape := self.shape(name) or ()) > 1]
        return self._batches and bool(shapes) and all(shape[0] is None for shape in shapes)

    def run(self, values: Tensors) -> Tensors:
        if unknown := [name for name in self.input_names if name not in values]:
            hint = " (is embed_tokens.onnx missing?)" if "inputs_embeds" in unknown else ""
            why = f"nothing is known to feed {', '.join(unknown)} of {self.label}{hint}"
            raise unknown_layout(why, {self.label: self.input_names})
        try:
            feed = {name: cast(values[name], self.specs.get(name)) for name in self.input_names}
            return _runner.get()(self.graph, self.label, feed)
        except Exception as error:
            error.add_note(self.label)
            raise

    def main_name(self, *usual_names: str) -> str:
        return next((name for name in usual_names if name in self.output_names), self.output_names[0])

    def main_output(self, outputs: Tensors, *usual_names: str) -> Array:
        return np.asarray(outputs[self.main_name(*usual_names)], np.float32)


class Chain:
    """Graphs run in order, each fed by tensor name from the chain's inputs and the outputs before it."""

    def __init__(self, parts: Sequence[BoundGraph]) -> None:
        self._parts = parts
        self.input_names: list[str] = []
        self.output_names: list[str] = []
        self.specs: dict[str, TensorSpec] = {}
        for part in parts:
            outside = [name for name in part.input_names if name not in self.input_names + self.output_names]
            self.input_names += outside
            self.specs |= {name: part.specs[name] for name in outside if name in part.specs}
            self.output_names = list(dict.fromkeys(part.output_names + self.output_names))

    def run(self, feed: Tensors) -> Tensors:
        values = dict(feed)
        for part in self._parts:
            # A back end may overwrite its inputs, or write its next result into the same buffers.
            outputs = part.run({name: values[name].copy() for name in part.input_names})
            values |= {name: np.array(outputs[name]) for name in part.output_names}
        return {name: values[name] for name in self.output_names}


def unknown_layout(why: str, inputs_by_graph: Mapping[str, Sequence[str]]) -> CannotCheckError:
    found = "".join(f"\n  {label}: {names(inputs, 8)}" for label, inputs in inputs_by_graph.items())
    return CannotCheckError(
        f"unknown layout: {why}. Graphs and inputs found:{found}\n"
        "See the layouts in docs/layouts.md, or check the whole runtime with `python` or `command`."
    )
