"""Runs a candidate's graphs on one input, and keeps count of the step that is running."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from harness.arrays import Array, Tensors, jitter
from harness.crashes import enter_stage
from harness.decoding.strategies import Ctc
from harness.families.kinds.family import Family, Model, Split
from harness.graphs.onnx_files import open_onnx
from harness.graphs.protocol import CROSS_ATTENTION, WAVEFORM, BoundGraph, is_cross, without_waveform
from harness.recording import HIDDEN
from harness.runtimes.graphs.assembly import GraphsByRole, drivers_for, layout_error, open_graphs
from harness.runtimes.graphs.driver import BeamByBeam, Driver, encoder_feed, encodes_batch
from harness.runtimes.graphs.nemo import unusable
from harness.runtimes.graphs.sherpa import SherpaWhisper
from harness.runtimes.graphs.tables import readings
from harness.runtimes.offers import Host, NotApplicableError, Reading, Session
from harness.specs import GraphFile, GraphsSpec
from harness.trace import CandidateProfile
from harness.weights.loading import encoder_digest, load_merged
from harness.weights.sketches import Table, TableSketch

_NO_BATCH = "the graphs declare no batch axis, or cannot be told where the padding is"
# Enough to flip the rounding of quantised activations, and too little to move the logits much by itself.
_SHAKE = 1e-3
_LONG_PATH = 32
_TRANSDUCER_STATE = (
    "A transducer's cache is the two states of its LSTM, which must move on with each token but the blank."
)


class Graphs:
    def __init__(self, spec: GraphsSpec, host: Host) -> None:
        assert isinstance(host.family, Split)
        self._spec, self._family, self._threads = spec, host.family, host.threads

    @cached_property
    def _model(self) -> Model:
        """Whose modules are the torch graphs."""
        assert self._spec.checkpoint
        enter_stage("weights")
        return load_merged(self._family, self._spec.checkpoint).model

    @cached_property
    def _graphs(self) -> GraphsByRole:
        torch_graphs = self._family.graphs(self._model) if self._spec.checkpoint else {}
        enter_stage(self._spec.first_stage)
        return open_graphs(self._spec, self._open, torch_graphs)

    def _open(self, file: GraphFile, label: str) -> BoundGraph:
        return open_onnx(file, self._spec, self._threads, label)

    @cached_property
    def _drivers(self) -> list[Driver]:
        shape = self._family.model_shape()
        if not shape and list(self._graphs) != ["encoder"]:
            raise layout_error("a CTC model is one graph from audio to logits", self._graphs)
        masks_frames = self._family.own.export_config.masks_frames
        return drivers_for(self._graphs, replace(shape, masks_frames=masks_frames)) if shape else []

    def encoder_digest(self) -> str | None:
        is_stock = self._spec.checkpoint and self._family.has_stock_encoder and "encoder" not in self._spec.user_graphs
        return encoder_digest(self._family, self._model) if is_stock else None

    def tables(self, expected: dict[Table, TableSketch]) -> Iterator[Reading]:
        return readings(self._spec, self._drivers[0], expected) if self._drivers else iter(())

    def describe(self, profile: CandidateProfile) -> None:
        profile.options = {key: str(value) for key, value in self._spec.runtime_options.items()}
        for driver in self._drivers:
            if isinstance(driver, SherpaWhisper):
                profile.differences |= driver.unusable(self._spec.graph_files, self._family)
        if problem := unusable(self._spec, self._family):
            profile.differences["encoder"] = problem
        if (shape := self._family.model_shape()) and shape.blank is not None:
            profile.hints.setdefault("step", []).append(_TRANSDUCER_STATE)
            if self._spec.limits.is_reduced:
                profile.not_checked.append("The joint network's output head was not compared row by row.")

    def start(self, family: Family, features: Tensors, encoded: Tensors | None) -> list[Session]:
        is_batch = len(next(iter(features.values()))) > 1
        if not self._drivers:
            if is_batch and not encodes_batch(self._graphs["encoder"], features):
                raise NotApplicableError(_NO_BATCH)
            return [_Frames(self._graphs["encoder"], features, family)]
        if not (drivers := [driver for driver in self._drivers if not is_batch or driver.takes_batch(features)]):
            raise NotApplicableError(_NO_BATCH)
        enter_stage("encoder")
        by_encoder = {driver.encoder: driver for driver in drivers}
        outputs = {graph: self._encode(driver, features, encoded) for graph, driver in by_encoder.items()}
        # What the user's own back end does cannot be seen.
        rounds = bool(self._spec.user_graphs) or any(
            file.quantises_dynamically for file in self._spec.graph_files if "logits" in file.outputs
        )
        return [_Decoder(one, features, outputs[one.encoder], rounds, self._with_float_cache(one)) for one in drivers]

    def _with_float_cache(self, driver: Driver) -> Driver:
        return driver

    def _encode(self, driver: Driver, features: Tensors, given: Tensors | None) -> Tensors:
        encoded = given if given and driver.encoder else driver.encode(features)
        if self._spec.checkpoint and not any(map(is_cross, encoded)):
            # Our torch decoder wants the cross-attention cache, which few other encoders give.
            return self._family.encoder_outputs(self._model, encoded[HIDDEN]) | encoded
        return encoded


class _Frames(Session):
    """One graph from audio to a score for every label at every frame."""

    def __init__(self, graph: BoundGraph, features: Tensors, family: Family) -> None:
        assert isinstance(family.decoding, Ctc)
        config, self._decoding = family.own.export_config, family.decoding
        self._graph, self._samples_per_frame = graph, config.samples_per_frame
        self._features = without_waveform(features)
        if config.takes_raw_audio:
            self._features[next(iter(features))] = features[WAVEFORM]
        self._output = graph.main_name("logits", "logprobs", "log_probs")
        self.encoded, self.gives_log_probabilities = {}, self._output in ("logprobs", "log_probs")

    def logits(self, prompt: list[int], path: list[int]) -> Array:
        enter_stage("encoder")
        logits = self._graph.main_output(self._graph.run(encoder_feed(self._graph, self._features)), self._output)
        logits = self._decoding.without_padding(self._features, logits)
        samples = next(iter(self._features.values())).shape[1]
        return logits[:, : samples // self._samples_per_frame + 1] if self._samples_per_frame else logits


class _Decoder(Session):
    def __init__(
        self, driver: Driver, features: Tensors, encoded: Tensors, rounds_activations: bool, with_float_cache: Driver
    ) -> None:
        self._driver, self._features, self._with_float_cache = driver, features, with_float_cache
        self._beams: Driver | BeamByBeam = driver
        self._step = 0
        self.encoded, self.files = encoded, driver.labels
        self.has_cache, self.rounds_activations = driver.has_cache, rounds_activations

    def shaken(self) -> "_Decoder":
        floats = {name: jitter(x, 0, _SHAKE) for name, x in self.encoded.items() if x.dtype.kind == "f"}
        return _Decoder(self._driver, self._features, self.encoded | floats, self.rounds_activations, self._driver)

    def with_float_cache(self) -> "_Decoder":
        other = self._with_float_cache
        return (
            self
            if other is self._driver
            else _Decoder(other, self._features, self.encoded, self.rounds_activations, other)
        )

    def uncached(self, ids: list[int]) -> Array:
        self._step, self._beams = 0, self._driver
        enter_stage("prefill", 0)
        logits = self._driver.start(self._features, self.encoded, ids)
        self.gives_log_probabilities = self._driver.gives_log_probabilities
        return logits[:, None] if logits.ndim == 2 else logits

    def step(self, tokens: Array) -> Array:
        self._step += 1
        enter_stage("step", self._step)
        return self._beams.step(tokens)

    def reorder(self, rows: Array) -> None:
        if self._beams is self._driver and not self._driver.decodes_batches:
            self._beams = BeamByBeam(self._driver)
        self._beams.reorder(rows)

    def logits(self, prompt: list[int], path: list[int]) -> Array:
        if not self.has_cache and len(path) > _LONG_PATH:
            # Each step would repeat all those before it, and perhaps the encoder. The last one holds them all.
            logits = self.uncached(prompt + path[:-1])[:, -len(path) :]
            if logits.shape[1] == len(path):
                return logits
        steps = [self.uncached(prompt)[:, -1]]
        steps += [self.step(np.full(len(steps[0]), token)) for token in path[:-1]]
        return np.stack(steps, axis=1)

    def cross_attention(self, prompt: list[int], path: list[int], heads: list[list[int]]) -> Array | None:
        if not all(f"{CROSS_ATTENTION}{layer}" in self._driver.decoders[-1].output_names for layer, _ in heads):
            return None
        self.uncached(prompt)
        rows = []
        for token in path[:-1]:
            self.step(np.array([token]))
            outputs = self._driver.last_outputs
            rows.append([outputs[f"{CROSS_ATTENTION}{layer}"][0, head, -1] for layer, head in heads])
        return np.array(rows, np.float32).reshape(len(rows), len(heads), -1 if rows else 0).swapaxes(0, 1)
