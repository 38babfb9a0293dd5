"""A clip that is decoded window by window: the candidate runs freely, and is held against every recorded window."""

import math
from functools import cached_property
from typing import cast

import numpy as np

from harness.arrays import Array, Tensors, absolute_error
from harness.clips.probes import Item
from harness.compare.calls import compare_call, compare_prompt, divergence, window_for, worst_of
from harness.crashes import enter_stage
from harness.decoding.long_form import SECONDS_PER_FRAME, note_attempt
from harness.decoding.strategies import Forced
from harness.families.kinds.long_form import LongFormFamily
from harness.recording import Attempt, Call, Recording
from harness.runtimes.offers import Attends, GeneratesLong, GivesLogits, Host, Session
from harness.trace import Trace, Transcript, Window


class LongFormComparison:
    """As long as the candidate keeps step with the recording, its own windows are the ones that are compared."""

    def __init__(
        self, runtime: GivesLogits, host: Host, item: Item, has_own_features: bool, shares_encoder: bool
    ) -> None:
        family, reference = host.family.for_case(item.case), host.reference_family.for_case(item.case)
        assert isinstance(family, LongFormFamily) and isinstance(reference, LongFormFamily)
        self._runtime, self._family, self._reference = runtime, family, reference
        self._item, self._limits = item, host.spec.limits
        self._has_own_features, self._shares_encoder = has_own_features, shares_encoder and not has_own_features
        self._decoder, self._decoders = 0, 1

    @cached_property
    def _clip(self) -> tuple[Array, int]:
        enter_stage("features")
        samples = self._item.batches(self._family.sample_rate)[0][0]
        assert not isinstance(samples, str)
        return self._family.clip_features(samples)

    def run(self, trace: Trace, recording: Recording) -> None:
        """A folder may ship several decoders. The transcript is that of the one that falls out of step first."""
        runs = []
        while self._decoder < self._decoders:
            trace.windows = []
            runs.append((*self._run_decoder(trace.windows, recording), trace.windows))
            self._decoder += 1
        by_window = zip(*(windows for _, _, windows in runs), strict=True)
        trace.windows = [worst_of(list(windows), len(windows[0].errors), self._limits) for windows in by_window]
        trace.transcript = min(runs, key=lambda run: run[0])[1]

    def _run_decoder(self, windows: list[Window], recording: Recording) -> tuple[float, Transcript]:
        """Gives the number of windows for which it kept step, and its transcript."""
        self._calls, self._windows, self._is_in_step = iter(recording), windows, True
        self._next: Call | None = next(self._calls)
        assert self._next.attempt
        frames = self._next.attempt.frames, self._next.attempt.audible_frames
        if isinstance(self._runtime, GeneratesLong):
            transcript = self._runtime.generate_long(self._family, *self._clip, self)
        else:
            frames = (self._clip[0].shape[-1], self._clip[1]) if self._has_own_features else frames
            transcript = self._family.decode_long(frames, self._open, self)
        kept_step = math.inf if self._is_in_step else len(windows)
        while call := self._next:
            assert call.attempt
            features, session = self._open(call.attempt.seek)
            windows.append(window := window_for(features, call))
            compare_call(window, session, call, None, self._family, self._limits)
            # Forced, so there is no choice of its own to judge.
            self._reference.transcribe(window, call.path)
            note_attempt(window, call)
            self._next = next(self._calls, None)
        return kept_step, transcript

    def _open(self, seek: int) -> tuple[Tensors, Session]:
        call = self._next if self._next and self._next.attempt and self._next.attempt.seek == seek else None
        features = call.features if call and not self._has_own_features else self._family.window_at(self._clip[0], seek)
        sessions = self._runtime.start(self._family, features, call.encoded if call and self._shares_encoder else None)
        self._decoders = len(sessions)
        return features, sessions[self._decoder]

    def _expected(self, attempt: Attempt) -> Call | None:
        recorded = self._next and self._next.attempt
        is_same = recorded and (recorded.seek, recorded.temperature) == (attempt.seek, attempt.temperature)
        return self._next if self._is_in_step and is_same else None

    def sampled_path(self, attempt: Attempt) -> list[int] | None:
        call = self._expected(attempt)
        return call.path if call else None

    def keep(self, call: Call, model: Forced | None) -> None:
        own, attempt = call, call.attempt
        assert attempt
        if not (recorded := self._expected(attempt)):
            if self._is_in_step and self._windows:
                self._windows[-1].decision = f"goes on at {attempt.seek * SECONDS_PER_FRAME:.2f} s"
            self._is_in_step = False
            return
        # A checkpoint's own copy of the features is rounded to its dtype.
        features = own.features if model else self._family.window_at(self._clip[0], attempt.seek)
        session = cast(Session, model) if model else self._runtime.start(self._family, features, own.encoded)[0]
        self._windows.append(window := window_for(features, recorded))
        compare_prompt(window, own.prompt, self._family, session, recorded)
        logits = compare_call(window, session, recorded, own, self._family, self._limits)
        self._family.transcribe(window, own.path)
        window.divergence = divergence(self._reference.for_call(recorded), own.path, logits, recorded)
        if is_same := (own.prompt, own.path) == (recorded.prompt, recorded.path):
            self._time(window, own, session, recorded)
        note_attempt(window, own)
        if own.outcome != recorded.outcome:
            window.decision_gap = self._reference.long_form.gap(recorded, own.outcome)
        self._is_in_step = is_same and own.outcome == recorded.outcome
        self._next = next(self._calls, None)

    def _time(self, window: Window, own: Call, session: Session, recorded: Call) -> None:
        heads = self._family.alignment_heads
        if heads and isinstance(session, Attends):
            enter_stage("timing")
            if (attention := session.cross_attention(own.prompt, own.path, heads)) is not None:
                self._family.add_times(own, attention)
        if own.alignment is not None and recorded.alignment is not None:
            is_alike = own.alignment.shape == recorded.alignment.shape
            errors = absolute_error(own.alignment, recorded.alignment) if is_alike else np.array([math.inf])
            window.alignment_error = float(errors.mean())
