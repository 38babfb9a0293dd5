"""At full precision: every logit within a tolerance that is measured from the reference, and the same tokens."""

import math
from functools import cached_property
from itertools import zip_longest

from harness.clips.case import is_probe
from harness.diagnose.stage import ExactLocator, Locator
from harness.judge.budgeted import derailed
from harness.judge.criterion import ACCEPT_TIES, Fault, LogitsCriterion, times_fault
from harness.results import NATIVE, Stage
from harness.tolerances import CEILING, FLOOR, TIMES_NOISE, first_bad_step, tolerance_of
from harness.trace import LanguageFlip
from harness.wording import count, names, side_by_side

_OTHER_RULES = "it chooses other tokens from the same logits"
# Attention is standardised before it is aligned, and rounding moves it by far less than this.
_SAME_ALIGNMENT = 1e-3


class Exact(LogitsCriterion):
    @cached_property
    def locator(self) -> Locator:
        return ExactLocator(self.observations, self.spec, self.patterns)

    def tolerance(self, case: str) -> float:
        return tolerance_of(self.observations, self.limits, case, self.run.traces[case])

    def first_bad_step(self, case: str) -> int | None:
        return first_bad_step(self.run.traces[case], self.tolerance(case))

    def needs_noise(self) -> set[str]:
        errors = {} if self.limits.tolerance else {case: trace.error for case, trace in self.run.traces.items()}
        far_off = sorted(case for case, error in errors.items() if error > CEILING)
        # A clip over the ceiling fails at any noise, so two suffice to tell whether the reference is to blame.
        # A probe over it may not count, so each of those is measured.
        return {case for case, error in errors.items() if FLOOR < error <= CEILING} | set(
            far_off if all(map(is_probe, far_off)) else far_off[:2]
        )

    def beams_to_score(self) -> dict[str, list[list[int]]]:
        """The results of beam search that differ though the logits agree. They may be ties."""
        return {
            case: [window.tokens for window in trace.windows]
            for case, trace in self.clips.items()
            if self.observations.reference.beams > 1 and trace.tokens != self.native[case].tokens
            if not (trace.crash or self.patterns[case] or self.run.profile.has_other_search)
        }

    def notes(self) -> list[str]:
        if not self.run.profile.has_other_search:
            return []
        others = [
            case
            for case, trace in self.clips.items()
            if trace.tokens != self.native[case].tokens and not self.patterns[case]
        ]
        if not others:
            return []
        return [
            f"{self.spec.name} has native's logits, and its own search makes other text of them in "
            f"{count(len(others), 'case')} ({names(others)}). It ranks beams and applies penalties in its own way."
        ]

    def _too_noisy(self, case: str) -> str | None:
        """Set if the case is over the ceiling, and so is the reference's own noise."""
        noise = self.observations.noise.get(case, 0.0)
        if not self.limits.tolerance and CEILING < self.run.traces[case].error <= TIMES_NOISE * noise:
            return f"native's logits move by {noise:.2g} when its input's last bit does"
        return None

    def why_not_counted(self, case: str) -> str | None:
        return super().why_not_counted(case) or (self._too_noisy(case) if is_probe(case) else None)

    def fault(self, case: str) -> Fault | None:
        if noise := self._too_noisy(case):
            headline, advice = "the reference is too noisy to judge by", "Set `tolerance` to judge anyway."
            return Fault("noisy-reference", "reference", headline, [noise], advice=advice)
        return super().fault(case)

    def _tie(self, stage: Stage, what: str, details: list[str], step: int | None = None) -> Fault | None:
        headline = f"a tie: two {what} closer than the noise changed places"
        return None if self.limits.allow_ties else Fault("tie", stage, headline, details, step, ACCEPT_TIES)

    def language_fault(self, case: str, flip: LanguageFlip, where: str) -> Fault | None:
        details = [where, f"native scores the two {flip.gap:.2g} apart (tolerance {self.tolerance(case):.3g})"]
        if flip.gap <= self.tolerance(case):
            return self._tie("prompt", "languages", details)
        return Fault("language-differs", "prompt", "it detects another language than native", details)

    def fault_within_bounds(self, case: str) -> Fault | None:
        if is_probe(case):
            return None
        trace, native, tolerance = self.run.traces[case], self.native[case], self.tolerance(case)
        # After a tie between two languages, nothing more of that window is expected to agree.
        pairs = [pair for pair in zip(trace.windows, native.windows, strict=True) if not pair[0].language_flip]
        if all((ours.tokens, ours.stop) == (theirs.tokens, theirs.stop) for ours, theirs in pairs):
            if any(ours.text != theirs.text for ours, theirs in pairs):
                return Fault("text-differs", "text", "the same tokens give other text")
            return self._long_form_fault(case) if len(pairs) == len(trace.windows) else None
        if self.run.profile.has_other_search:
            return Fault("derailed", "rules", problem) if (problem := derailed(trace, native)) else None
        if not (flip := trace.divergence):
            detail = f"{len(trace.tokens)} tokens ({trace.stop}) where native has {len(native.tokens)} ({native.stop})"
            return Fault("tokens-differ", "rules", _OTHER_RULES, [detail])
        # A tie in one window must not excuse another.
        flips = [ours.divergence for ours, theirs in pairs if ours.tokens != theirs.tokens]
        gap = self.run.beam_gaps.get(case, max((one.gap if one else math.inf for one in flips), default=math.inf))
        what, place = "beams" if case in self.run.beam_gaps else "tokens", self.place(flip.step, flip.after)
        details = [f"{place}: native scores the two {what} {gap:.2g} apart (tolerance {tolerance:.3g})"]
        # Each of the two logits may be off by the tolerance, and by no more.
        if gap > 2 * tolerance:
            return Fault("tokens-differ", "rules", _OTHER_RULES, details, flip.step)
        stage = self.steps.later if flip.step else self.steps.first
        if gap <= tolerance:
            return self._tie(stage, what, details, flip.step)
        return Fault("tokens-differ", stage, "it chooses another token", details, flip.step)

    def _long_form_fault(self, case: str) -> Fault | None:
        trace, native, tolerance = self.run.traces[case], self.native[case], self.tolerance(case)
        for ours, theirs in zip(trace.windows, native.windows, strict=True):
            if ours.decision != theirs.decision:
                details = [f"the window at {theirs.start} s: native {theirs.decision}, and it {ours.decision}"]
                if ours.decision_gap <= tolerance:
                    return self._tie("rules", "sides of a threshold", details)
                return Fault("decision-differs", "rules", "it decides otherwise from the same tokens", details)
            # A transducer's times come from its path, so the step at which that diverges tells a tie.
            is_far = ours.divergence.gap > tolerance if ours.divergence else ours.alignment_error > _SAME_ALIGNMENT
            if (fault := times_fault(ours, theirs, allowed=0)) and is_far:
                return fault
            if fault and (tie := self._tie("timing", "alignments", fault.details)):
                return tie
        if trace.text != native.text:
            return Fault("text-differs", "text", "the same tokens give other text")
        for one, other in zip_longest(trace.segments, native.segments) if native.transcript else ():
            if one != other:
                shown = {
                    name: f"{s.start} to {s.end} s: {s.text}" if s else ""
                    for name, s in ((NATIVE, other), (self.spec.name, one))
                }
                return Fault("times-differ", "timing", "the same tokens give other segments", side_by_side(shown))
        return None
