"""Our decode loop over graphs: torch modules, ONNX files, the user's own back ends, or a mix."""

from contextlib import suppress
from functools import cached_property

import numpy as np

from harness.arrays import Array, Tensors, log_softmax, relative_error
from harness.cases.item import Item
from harness.criteria import budget
from harness.families.kinds.generative import GenerativeFamily
from harness.graphs.feeding import UnknownInputError
from harness.graphs.layouts.driver import Driver, encodes_batch
from harness.graphs.layouts.frames import Frames
from harness.graphs.protocol import HIDDEN
from harness.pipelines import weights
from harness.pipelines.assembly import Ports, drivers_for, layout_error, open_ports
from harness.pipelines.candidate import ModelCandidate, NotApplicableError
from harness.pipelines.checkpoint import Checkpoint
from harness.pipelines.comparison import compare_logits, divergence, step_errors, transcribe
from harness.pipelines.passes import Pass
from harness.pipelines.session import Session
from harness.specs import CandidateSpec, ReferenceSpec
from harness.trace import CandidateProfile, Crash, ReferenceProfile, Trace, Window

_NO_BATCH = "the graphs declare no batch axis, or no mask for the padding"
# An uncached pass rounds all positions on one scale, and so more coarsely than a cached step does.
_DYNAMIC_SCALES = 4


class Graphs(ModelCandidate):
    def __init__(self, spec: CandidateSpec, reference: ReferenceSpec, profile: ReferenceProfile, threads: int) -> None:
        super().__init__(spec, reference, profile)
        self._threads = threads
        self._torch = Checkpoint(spec, reference, profile) if spec.checkpoint else None

    @cached_property
    def ports(self) -> Ports:
        self.stage = "weights" if self._torch else self.spec.first_stage
        return open_ports(self.spec, self._threads, self.family.graphs(self._torch.model) if self._torch else {})

    @cached_property
    def drivers(self) -> list[Driver]:
        return drivers_for(self.ports, self.family)

    def crash(self, error: Exception) -> Crash:
        if isinstance(error, UnknownInputError):
            raise layout_error(str(error), self.ports) from None
        crash = super().crash(error)
        if label := getattr(error, "__notes__", [None])[-1]:
            crash.message = f"{label}: {crash.message}"
            if self.stage in ("prefill", "step") and "embed" in self.ports and self.ports["embed"].label == label:
                crash.stage = "embed"
        return crash

    def profile(self, tensors: Tensors) -> CandidateProfile:
        profile = super().profile(tensors)
        if self.family.is_single_pass:
            return profile
        driver = self.drivers[0]
        if driver.embed and weights.EMBED in tensors:
            expected = tensors[weights.EMBED]
            # An export may leave out rows that are never looked up, such as the audio token's.
            with suppress(Exception):
                actual = weights.sketch_embedding(driver.embedded, expected.shape[1])
                weights.compare_embedding(profile, actual, expected, self.spec.limits.precision)
        return profile

    @property
    def has_separate_encoder(self) -> bool:
        return "whole" not in self.ports

    def window(self, window: Window, features: Tensors, reference: Pass, item: Item, free: bool) -> Window:
        if self.family.is_single_pass:
            return self._frames(window, features, reference, free)
        drivers = [driver for driver in self.drivers if reference.rows == 1 or driver.takes_batch(features)]
        if not drivers:
            raise NotApplicableError(_NO_BATCH)
        self.stage = "encoder"
        encodings = {driver.encoder: driver for driver in drivers}
        encoded = {port: self._encode(driver, features, reference) for port, driver in encodings.items()}
        errors = [
            relative_error(outputs[name], expected)
            for outputs in encoded.values()
            for name, expected in reference.encoded.items()
            if name in outputs
        ]
        if errors:
            window.stage_errors["encoder"] = max(errors)
        assert isinstance(self.family, GenerativeFamily)
        results = []
        for driver in drivers:
            session = Session(driver, self.family, features, encoded[driver.encoder])
            result = window.model_copy(update={"source": driver.label})
            try:
                logits = self._decode(result, session, reference, item.case.language, free)
            finally:
                self.stage, self.step = "step" if session.current_step else "prefill", session.current_step
            if self.is_reduced and driver.has_cache:
                self._check_cache(result, session, reference, logits)
            results.append(result)
        return max(results, key=lambda one: (self._is_broken(one), max(one.errors)))

    def _is_broken(self, window: Window) -> bool:
        """Of a folder's two decoders, the broken one need not have the larger error."""
        if not self.is_reduced:
            return window.divergence is not None
        trace = Trace(windows=[window])
        return budget.miswired_step(trace, budget.cache_tolerance([trace], self.spec.limits.precision)) is not None

    def _encode(self, driver: Driver, features: Tensors, reference: Pass) -> Tensors:
        if self._given_encoder:
            return reference.encoded
        # The batch probe is left to run our encoder graph itself.
        is_native_encoder = self.family.has_stock_encoder and "encoder" not in self.spec.user_graphs
        if self._torch and is_native_encoder and reference.rows == 1 and self._torch.shares_encoder:
            hidden = reference.encoded[HIDDEN]
            return {HIDDEN: hidden} | self.family.encoder_outputs(self._torch.model, hidden)
        encoded = driver.encode(features)
        if self._torch and "encoder" in self.spec.user_graphs:
            # Our torch decoder wants the cross-attention cache, which few encoders give.
            return self.family.encoder_outputs(self._torch.model, encoded[HIDDEN]) | encoded
        return encoded

    def _decode(self, window: Window, session: Session, reference: Pass, language: str | None, free: bool) -> Array:
        decoded = None
        if free:
            window.prompt = session.prompt(language)
            decoded = session.decode(window.prompt)
        if decoded and decoded.logits and (window.prompt, decoded.path) == (reference.prompt, reference.path):
            logits = np.stack(decoded.logits, axis=1)
        else:
            logits = session.force(reference.prompt, reference.path)
        session.current_step = 0
        compare_logits(window, logits, reference, self.is_reduced)
        if decoded:
            transcribe(window, self.family, decoded.path)
            window.divergence = divergence(self.family, decoded.path, logits, reference, decoded.margin)
        return logits

    def _check_cache(self, window: Window, session: Session, reference: Pass, cached: Array) -> None:
        """A wiring fault moves the cached steps further from the uncached pass than rounding does."""
        uncached = _uncached(session, reference, cached)
        window.cache_errors = step_errors(cached, uncached)
        noise = step_errors(_uncached(session.shaken(), reference, cached), uncached)
        # What the user's own back end does cannot be seen.
        is_dynamic = self.spec.user_graphs or any(
            file.quantises_dynamically for file in self.spec.graph_files if "logits" in file.outputs
        )
        window.cache_noise = [value * (_DYNAMIC_SCALES if is_dynamic else 1) for value in noise]

    def _frames(self, window: Window, features: Tensors, reference: Pass, free: bool) -> Window:
        if list(self.ports) != ["encoder"]:
            raise layout_error("a CTC model is one graph from audio to logits", self.ports)
        frames = Frames(self.ports["encoder"])
        if reference.rows > 1 and not encodes_batch(frames.graph, features):
            raise NotApplicableError(_NO_BATCH)
        self.stage = "encoder"
        logits = frames.scores(features)
        if frames.gives_log_probabilities and logits.shape == reference.logits.shape:
            logits = logits + (reference.logits - log_softmax(reference.logits))
        window.source = frames.graph.label
        compare_logits(window, logits, reference, self.is_reduced)
        if free:
            path = logits[0].argmax(-1).tolist()
            transcribe(window, self.family, path)
            window.divergence = divergence(self.family, path, logits, reference, float("inf"))
        return window


def _uncached(session: Session, reference: Pass, cached: Array) -> Array:
    steps = len(reference.path)
    logits = session.uncached(reference.prompt + reference.path[:-1])[:, -steps:]
    if logits.shape[1] == steps:
        return logits
    # The graph gives only its last position, so each of the first steps gets a pass of its own.
    logits = cached.copy()
    for step in range(min(steps, budget.RUN + 1)):
        logits[:, step] = session.uncached(reference.prompt + reference.path[:step])[:, -1]
    return logits
