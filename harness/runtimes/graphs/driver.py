"""What the loop needs from a layout, and the cache handling that layouts share."""

import copy
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from harness.arrays import Array, Tensors
from harness.crashes import current_stage, enter_stage
from harness.graphs.protocol import PAST, PRESENT, SIGNAL, BoundGraph, is_nemo_encoder

_LENGTHS = ("input_lengths", "lengths", "length")


@dataclass(frozen=True)
class Parts:
    """The graphs of one complete decoding. `first` and `later` may be the same."""

    encoder: BoundGraph
    embed: BoundGraph | None
    first: BoundGraph
    later: BoundGraph
    joiner: BoundGraph | None = None


class Driver(ABC):
    """Steps rebind their state and never change it in place, so a shallow copy is a fork."""

    gives_log_probabilities = False
    """Known once it has started."""

    def __init__(self, encoder: BoundGraph | None, decoders: list[BoundGraph], embed: BoundGraph | None = None) -> None:
        self.encoder = encoder
        self.decoders = decoders
        self.embed = embed
        self.last_outputs: Tensors = {}

    @property
    def labels(self) -> list[str]:
        return [graph.label for graph in self.decoders]

    @property
    def decodes_batches(self) -> bool:
        return all(graph.takes_batches for graph in self.decoders)

    def takes_batch(self, features: Tensors) -> bool:
        embeds_batches = not self.embed or self.embed.takes_batches
        return self.decodes_batches and embeds_batches and encodes_batch(self.encoder or self.decoders[0], features)

    @property
    @abstractmethod
    def has_cache(self) -> bool:
        """If so, at reduced precision its cached steps are held against its own uncached pass."""

    @abstractmethod
    def encode(self, features: Tensors) -> Tensors: ...

    @abstractmethod
    def start(self, features: Tensors, encoded: Tensors, prompt: list[int]) -> Array:
        """Forgets any earlier sequence. Gives [batch, positions, vocabulary], at least for the last position."""

    @abstractmethod
    def step(self, tokens: Array) -> Array: ...

    @abstractmethod
    def reorder(self, rows: Array) -> None: ...

    def embedded(self, ids: Array) -> Array:
        assert self.embed
        stage, step = current_stage()
        enter_stage("embed", step)
        outputs = self.embed.run(dict.fromkeys(self.embed.input_names[:1], ids))
        enter_stage(stage, step)
        return self.embed.main_output(outputs, "inputs_embeds")


class BeamByBeam:
    """Beam search over graphs whose batch is fixed at one: a fork of the driver for each beam."""

    def __init__(self, driver: Driver) -> None:
        self._forks = [driver]

    def step(self, tokens: Array) -> Array:
        return np.concatenate([fork.step(token[None]) for fork, token in zip(self._forks, tokens, strict=True)])

    def reorder(self, rows: Array) -> None:
        self._forks = [copy.copy(self._forks[row]) for row in rows]


def takes_past(decoders: list[BoundGraph]) -> bool:
    return any(name.startswith(PAST) for graph in decoders for name in graph.input_names)


def as_past(outputs: Tensors) -> Tensors:
    return {PAST + name.removeprefix(PRESENT): value for name, value in outputs.items() if name.startswith(PRESENT)}


def empty_past(graph: BoundGraph, batch: int, cache_shape: tuple[int, int]) -> Tensors:
    def empty(name: str) -> Array:
        _, heads, _, head_size = graph.shape(name) or (None,) * 4
        return np.zeros((batch, heads or cache_shape[0], 0, head_size or cache_shape[1]), np.float32)

    return {name: empty(name) for name in graph.input_names if name.startswith(PAST)}


def encodes_batch(graph: BoundGraph, features: Tensors) -> bool:
    """A graph that cannot be told where the padding starts is only meant for inputs of one length."""
    is_told = any(name in graph.input_names for name in ("attention_mask", *_LENGTHS))
    return graph.takes_batches and (is_told or "attention_mask" not in features)


def encoder_feed(graph: BoundGraph, features: Tensors) -> Tensors:
    """The features under the names that this encoder uses."""
    main = next(iter(features.values()))
    mask = features.get("attention_mask", np.ones(main.shape[:2], np.int64))
    lengths = dict.fromkeys(_LENGTHS, mask.sum(axis=1))
    values = lengths | {"attention_mask": mask} | features
    if is_nemo_encoder(graph.input_names) and main.ndim == 3:
        return values | {SIGNAL: main.swapaxes(1, 2)}
    unnamed = [name for name in graph.input_names if name not in values]
    if len(unnamed) == 1 and next(iter(features)) not in graph.input_names:
        values[unnamed[0]] = main
    return values
