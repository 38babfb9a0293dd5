"""Compares a runtime's logits with the recording's at every step, and lets it choose its own tokens too."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from harness.arrays import Array, Tensors, log_softmax, relative_error
from harness.clips.case import Case
from harness.clips.probes import Item
from harness.compare.configs import compare_configs
from harness.compare.summaries import compare_logits, compare_prompt, divergence, step_errors, worst_of
from harness.compare.tables import compare_tables
from harness.compare.weights import compare_weights
from harness.crashes import Crash, enter_stage
from harness.decoding.search import Steps
from harness.errors import CandidateError, CannotCheckError, LanguageError, require_resources
from harness.recording import Call, Recording
from harness.runtimes.offers import (
    Caches,
    Generates,
    GivesLogits,
    HoldsTables,
    HoldsWeights,
    Host,
    NotApplicableError,
    Session,
    SharesEncoder,
)
from harness.tolerances import RUN
from harness.trace import CandidateProfile, Trace, Window

# An uncached pass rounds all positions on one scale, and so more coarsely than a cached step does.
_DYNAMIC_SCALES = 4


class LogitsComparison:
    def __init__(self, runtime: GivesLogits, host: Host) -> None:
        self._runtime, self._host, self._limits = runtime, host, host.spec.limits

    def profile(self, seed: Case, sketches: Tensors) -> CandidateProfile:
        profile, runtime, host = CandidateProfile(), self._runtime, self._host
        if host.spec.folder:
            compare_configs(profile, host.family.for_configs(seed), host.reference_family.for_configs(seed))
        if isinstance(runtime, HoldsWeights):
            compare_weights(profile, runtime, sketches, host.reference_family, self._limits.precision)
        elif isinstance(runtime, HoldsTables):
            compare_tables(profile, runtime, sketches, host.reference_family, self._limits.precision)
        else:
            profile.not_checked.append("Its weights cannot be read, so those that no case uses were not compared.")
        return profile

    def trace(self, item: Item, recording: Recording) -> Trace:
        own_features = self._own_features(item)
        return self._run(item, recording, own_features, gives_encoder=False, is_free=not item.probe)

    def replay(self, item: Item, recording: Recording, gives_encoder: bool) -> Trace:
        """Along the recorded tokens, on the recorded features or encoder output."""
        return self._run(item, recording, None, gives_encoder, is_free=False)

    @cached_property
    def _has_other_front_end(self) -> bool:
        family, reference = self._host.family, self._host.reference_family
        if family.takes == "text":
            return bool(family.own.files.tokenizer or family.own.turns)
        return bool(family.own.files.extractor) and (
            family.extractor.to_json_string() != reference.extractor.to_json_string()
        )

    def _own_features(self, item: Item) -> Iterator[Tensors] | None:
        if not self._has_other_front_end:
            return None
        batches = item.passes(self._host.profile.sample_rate, self._host.profile.window)
        return map(self._host.family.for_case(item.case).features, batches)

    @cached_property
    def _shares_encoder(self) -> bool:
        digest = self._host.profile.encoder_digest
        return bool(digest) and isinstance(self._runtime, SharesEncoder) and digest == self._runtime.encoder_digest()

    def _run(
        self, item: Item, recording: Recording, own: Iterator[Tensors] | None, gives_encoder: bool, is_free: bool
    ) -> Trace:
        trace, family = Trace(), self._host.family.for_case(item.case)
        try:
            for call in recording:
                features = _next_features(own) if own else call.features
                window = Window(prompt=call.prompt, stage_errors={"features": _features_error(features, call.features)})
                trace.windows.append(window)
                # The batch probe is left to run the encoder itself.
                is_same = features is call.features and call.rows == 1 and self._shares_encoder
                sessions = self._runtime.start(family, features, call.encoded if gives_encoder or is_same else None)
                results = [self._window(window, session, item, features, call, is_free) for session in sessions]
                trace.windows[-1] = worst_of(results, len(call.path), self._limits)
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

    def _window(
        self, start: Window, session: Session, item: Item, features: Tensors, call: Call, is_free: bool
    ) -> Window:
        family, decoded = self._host.family.for_case(item.case), None
        _note_encoder_error(start, session, call)
        window = start.model_copy(update={"graphs": list(session.files)})
        if is_free and isinstance(session, Steps):
            compare_prompt(window, family, session, call)
            decoded = family.decoding.decode(session, features, window.prompt)
        if decoded and decoded.logits and (window.prompt, decoded.path) == (call.prompt, call.path):
            logits = np.stack(decoded.logits, axis=1)
        else:
            logits = session.logits(call.prompt, call.path)
        if session.gives_log_probabilities and logits.shape == call.logits.shape:
            logits = logits + (call.logits - log_softmax(call.logits))
        _note_encoder_error(start, session, call)
        steps = family.decoding.steps
        enter_stage(steps.first, 0 if steps.has_decoder else None)
        compare_logits(window, logits, call, self._limits.is_reduced)
        if self._limits.is_reduced and isinstance(session, Caches) and session.has_cache:
            _compare_cache(window, session, call, logits)
        if is_free and (decoded or np.isfinite(window.errors).all()):
            path = decoded.path if decoded else self._own_path(window, session, item, features, call, logits)
            family.transcribe(window, path)
            window.divergence = divergence(self._host.reference_family.for_case(item.case), path, logits, call)
        return window

    def _own_path(
        self, window: Window, session: Session, item: Item, features: Tensors, call: Call, logits: Array
    ) -> list[int]:
        """Where one forced pass agrees at every step, decoding would too. The sampled cases show that it runs."""
        family = self._host.family.for_case(item.case)
        compare_prompt(window, family, session, call)
        path = family.decoding.implied_path(call, logits) if window.prompt == call.prompt else None
        if isinstance(session, Generates) and (path is None or item.is_sampled):
            own = session.generate()
            window.prompt = own.prompt
            if (own.prompt, own.path) == (call.prompt, call.path):
                window.errors = np.maximum(window.errors, step_errors(own.logits, call.logits)).tolist()
            return own.path
        return family.decoding.decode(session, features, window.prompt).path if path is None else path


def _next_features(own: Iterator[Tensors]) -> Tensors:
    enter_stage("features")
    try:
        return next(own)
    except CannotCheckError as refusal:
        # The reference took the same input, so even a refusal is the candidate's fault.
        raise CandidateError(str(refusal)) from None


def _features_error(actual: Tensors, expected: Tensors) -> float:
    if actual is expected:
        return 0.0
    # A mask that is left out hides nothing.
    return max(relative_error(actual.get(name, np.ones_like(x)), x) for name, x in expected.items())


def _note_encoder_error(window: Window, session: Session, call: Call) -> None:
    for name, expected in call.encoded.items():
        if (actual := session.encoded.get(name)) is not None:
            error = 0.0 if actual is expected else relative_error(actual, expected)
            window.stage_errors["encoder"] = max(error, window.stage_errors.get("encoder", 0.0))


def _compare_cache(window: Window, session: Caches, call: Call, cached: Array) -> None:
    """A wiring fault moves the cached steps further from the uncached pass than rounding does."""
    uncached = _uncached(session, call, cached)
    window.cache_errors = step_errors(cached, uncached)
    noise = step_errors(_uncached(session.shaken(), call, cached), uncached)
    window.cache_noise = [value * (_DYNAMIC_SCALES if session.rounds_activations else 1) for value in noise]


def _uncached(session: Steps, call: Call, cached: Array) -> Array:
    steps = len(call.path)
    logits = session.uncached(call.prompt + call.path[:-1])[:, -steps:]
    if logits.shape[1] == steps:
        return logits
    # The graph gives only its last position, so each of the first steps gets a pass of its own.
    logits = cached.copy()
    for step in range(min(steps, RUN + 1)):
        logits[:, step] = session.uncached(call.prompt + call.path[:step])[:, -1]
    return logits
