"""Runs a case through a runtime and compares it with the recording, as deeply as the runtime allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from harness.arrays import Array, Tensors
from harness.clips.case import Case
from harness.clips.probes import Item
from harness.compare.calls import (
    compare_call,
    compare_prompt,
    divergence,
    note_encoder_error,
    step_errors,
    window_for,
    worst_of,
)
from harness.compare.configs import compare_configs
from harness.compare.long_form import LongFormComparison
from harness.compare.matrices import compare_matrices
from harness.compare.outputs import OutputsComparison
from harness.compare.overflow import overflow_in_call
from harness.compare.tables import compare_tables
from harness.compare.weights import compare_weights
from harness.crashes import Crash, enter_stage
from harness.decoding.search import Steps
from harness.decoding.strategies import Searches, detector
from harness.errors import CandidateError, CannotCheckError, LanguageError, require_resources
from harness.recording import Call, Recording
from harness.runtimes.offers import (
    Describes,
    Generates,
    GivesLogits,
    GivesOutputs,
    GivesText,
    HoldsMatrices,
    HoldsTables,
    HoldsWeights,
    Host,
    NotApplicableError,
    ReadsFiles,
    Session,
    SharesEncoder,
    open_runtime,
)
from harness.specs import GraphsSpec
from harness.trace import CandidateProfile, Trace, Window


class Comparison(Protocol):
    def profile(self, seed: Case, sketches: Tensors) -> CandidateProfile:
        """What shows without any case. `sketches` are those of the reference's weights or tables."""

    def trace(self, item: Item, recording: Recording) -> Trace: ...


def comparison_for(host: Host) -> Comparison:
    runtime = open_runtime(host)
    if isinstance(runtime, GivesLogits):
        return LogitsComparison(runtime, host)
    if isinstance(runtime, GivesOutputs):
        return OutputsComparison(runtime, host)
    assert isinstance(runtime, GivesText), f"{host.spec.runtime} has no `start`, `outputs` or `transcribe` method"
    return _TextComparison(runtime, host)


@dataclass
class _TextComparison:
    runtime: GivesText
    host: Host

    def profile(self, seed: Case, sketches: Tensors) -> CandidateProfile:
        lacking = "It gives only text: logits, tokens and rules were not compared, and no probe was run."
        # A client's artefact has a pipeline of its own for those.
        profile = CandidateProfile(gives_logits=False, not_checked=[] if self.host.spec.derived_from else [lacking])
        if isinstance(self.runtime, Describes):
            self.runtime.describe(profile)
        return profile

    def trace(self, item: Item, recording: Recording) -> Trace:
        if item.probe:
            return Trace()
        profile = self.host.profile
        hears_all = profile.decodes_long_clips or (isinstance(self.runtime, ReadsFiles) and self.runtime.reads_the_file)
        enter_stage("text")
        batches = item.passes(profile.sample_rate, None if hears_all else profile.window)
        return Trace(windows=[Window(text=self.runtime.transcribe(source, item.case).strip()) for (source,) in batches])


class LogitsComparison:
    def __init__(self, runtime: GivesLogits, host: Host) -> None:
        self.runtime, self.host, self._limits = runtime, host, host.spec.limits

    def profile(self, seed: Case, sketches: Tensors) -> CandidateProfile:
        profile, runtime, host = CandidateProfile(), self.runtime, self.host
        if host.spec.folder:
            own, reference = (family.for_configs(seed) for family in (host.family, host.reference_family))
            compare_configs(profile, own, reference, is_checkpoint=isinstance(runtime, HoldsWeights))
        if isinstance(runtime, HoldsWeights):
            compare_weights(profile, runtime, sketches, host.reference_family, self._limits.precision)
        elif isinstance(runtime, HoldsTables):
            compare_tables(profile, runtime, sketches, host.reference_family, self._limits.precision)
        else:
            profile.not_checked.append("Its weights cannot be read, so those that no case uses were not compared.")
        if isinstance(runtime, HoldsMatrices):
            compare_matrices(profile, runtime, sketches, self._limits.precision)
        if isinstance(runtime, Describes):
            runtime.describe(profile)
        return profile

    def trace(self, item: Item, recording: Recording) -> Trace:
        trace, spec = self._trace(item, recording), self.host.spec
        if spec.limits.precision == "fp16" and isinstance(spec, GraphsSpec) and not trace.crash:
            family = self.host.family.for_case(item.case)
            for window, call in zip(trace.windows, recording, strict=False):
                window.overflow = overflow_in_call(self.runtime, family, call)
        return trace

    def _trace(self, item: Item, recording: Recording) -> Trace:
        if self.host.profile.decodes_long_clips and not item.probe and recording.read(0).attempt:
            comparison = LongFormComparison(
                self.runtime, self.host, item, self._has_other_front_end, self._shares_encoder
            )
            return _guarded(lambda trace: comparison.run(trace, recording))
        return _guarded(
            lambda trace: self._run(trace, item, recording, self._own_features(item), False, not item.probe)
        )

    def replay(self, item: Item, recording: Recording, gives_encoder: bool) -> Trace:
        """Along the recorded tokens, on the recorded features or encoder output."""
        return _guarded(lambda trace: self._run(trace, item, recording, None, gives_encoder, decodes=False))

    @cached_property
    def _has_other_front_end(self) -> bool:
        family, reference = self.host.family, self.host.reference_family
        if family.takes == "text":
            return bool(family.own.files.tokenizer or family.own.turns)
        return bool(family.own.files.extractor) and (
            family.extractor.to_json_string() != reference.extractor.to_json_string()
        )

    def _own_features(self, item: Item) -> Iterator[Tensors] | None:
        if not self._has_other_front_end:
            return None
        profile = self.host.profile
        batches = item.passes(
            profile.sample_rate, None if profile.decodes_long_clips and not item.probe else profile.window
        )
        return map(self.host.family.for_case(item.case).features, batches)

    @cached_property
    def _shares_encoder(self) -> bool:
        digest = self.host.profile.encoder_digest
        return bool(digest) and isinstance(self.runtime, SharesEncoder) and digest == self.runtime.encoder_digest()

    def _run(
        self,
        trace: Trace,
        item: Item,
        recording: Recording,
        own: Iterator[Tensors] | None,
        gives_encoder: bool,
        decodes: bool,
    ) -> None:
        family = self.host.family.for_case(item.case)
        for call in recording:
            features = _next_features(own) if own else call.features
            trace.windows.append(window := window_for(features, call))
            # The batch probe is left to run the encoder itself.
            is_same = features is call.features and call.rows == 1 and self._shares_encoder
            sessions = self.runtime.start(family, features, call.encoded if gives_encoder or is_same else None)
            # The copies share the errors of the features and the encoder, which a crash should leave in the trace.
            results = [self._window(window.model_copy(), one, item, features, call, decodes) for one in sessions]
            trace.windows[-1] = worst_of(results, len(call.path), self._limits)

    def _window(
        self, window: Window, session: Session, item: Item, features: Tensors, call: Call, decodes: bool
    ) -> Window:
        family, own = self.host.family.for_case(item.case), None
        if decodes and isinstance(session, Steps):
            note_encoder_error(window, session, call)
            compare_prompt(window, family.prompt(detector(session)), family, session, call)
            decoded = family.decoding.decode(session, features, window.prompt)
            own = Call(
                features, {}, np.stack(decoded.logits or [np.zeros((1, 0))], axis=1), window.prompt, decoded.path
            )
        logits = compare_call(window, session, call, own, family, self._limits)
        if decodes and (own or np.isfinite(window.errors).all()):
            path = own.path if own else self._own_path(window, session, item, features, call, logits)
            family.transcribe(window, path)
            window.divergence = divergence(self.host.reference_family.for_case(item.case), path, logits, call)
        return window

    def _own_path(
        self, window: Window, session: Session, item: Item, features: Tensors, call: Call, logits: Array
    ) -> list[int]:
        """Where one forced pass agrees at every step, decoding would too. The sampled cases show that it runs."""
        family = self.host.family.for_case(item.case)
        compare_prompt(window, family.prompt(detector(session)), family, session, call)
        path = family.decoding.implied_path(call, logits) if window.prompt == call.prompt else None
        if isinstance(session, Generates) and (path is None or item.is_sampled):
            own = session.generate()
            window.prompt = own.prompt
            if (own.prompt, own.path) == (call.prompt, call.path):
                window.errors = np.maximum(window.errors, step_errors(own.logits, call.logits)).tolist()
            return own.path
        if isinstance(session, Searches) and item.is_sampled:
            path = None
        return family.decoding.decode(session, features, window.prompt).path if path is None else path


def _guarded(fill: Callable[[Trace], None]) -> Trace:
    """What the candidate raises is part of its trace, with the windows that came before."""
    trace = Trace()
    try:
        fill(trace)
    except NotApplicableError as reason:
        return Trace(not_applicable=str(reason))
    except LanguageError as error:
        # The reference was told this language, so the fault is in the candidate's configs.
        trace.crash = Crash(message=str(error), stage="prompt")
    except CannotCheckError:
        raise
    except Exception as error:
        require_resources(error)
        trace.crash = Crash.of(error)
    return trace


def _next_features(own: Iterator[Tensors]) -> Tensors:
    enter_stage("features")
    try:
        return next(own)
    except CannotCheckError as refusal:
        # The reference took the same input, so even a refusal is the candidate's fault.
        raise CandidateError(str(refusal)) from None
