"""At full precision: every logit within a tolerance that is measured from the reference, and the same tokens."""

import math
from functools import cached_property

from harness.clips.case import is_probe
from harness.diagnose.stage import ExactLocator, Locator
from harness.judge.criterion import ACCEPT_TIES, Fault, LogitsCriterion
from harness.results import Stage
from harness.tolerances import CEILING, FLOOR, TIMES_NOISE, first_bad_step, tolerance_of
from harness.trace import LanguageFlip

_OTHER_RULES = "it chooses other tokens from the same logits"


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
        # A clip over the ceiling fails whatever its noise, and two tell whose fault it is. Noise can excuse a probe.
        return {case for case, error in errors.items() if FLOOR < error <= CEILING} | set(
            far_off if all(map(is_probe, far_off)) else far_off[:2]
        )

    def beams_to_score(self) -> dict[str, list[list[int]]]:
        """The results of beam search that differ though the logits agree. They may be ties."""
        return {
            case: [window.tokens for window in trace.windows]
            for case, trace in self.clips.items()
            if self.observations.reference.beams > 1 and trace.tokens != self.native[case].tokens
            if not (trace.crash or self.patterns[case])
        }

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
        details = [where, f"native scores the two {flip.gap:.2g} apart (tolerance {self.tolerance(case):.2g})"]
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
            differs = any(ours.text != theirs.text for ours, theirs in pairs)
            return Fault("text-differs", "text", "the same tokens give other text") if differs else None
        if not (flip := trace.divergence):
            detail = f"{len(trace.tokens)} tokens ({trace.stop}) where native has {len(native.tokens)} ({native.stop})"
            return Fault("tokens-differ", "rules", _OTHER_RULES, [detail])
        # A tie in one window must not excuse another.
        flips = [ours.divergence for ours, theirs in pairs if ours.tokens != theirs.tokens]
        gap = self.run.beam_gaps.get(case, max((one.gap if one else math.inf for one in flips), default=math.inf))
        what, place = "beams" if case in self.run.beam_gaps else "tokens", self.place(flip.step, flip.after)
        details = [f"{place}: native scores the two {what} {gap:.2g} apart (tolerance {tolerance:.2g})"]
        # Each of the two logits may be off by the tolerance, and by no more.
        if gap > 2 * tolerance:
            return Fault("tokens-differ", "rules", _OTHER_RULES, details, flip.step)
        stage = self.steps.later if flip.step else self.steps.first
        if gap <= tolerance:
            return self._tie(stage, what, details, flip.step)
        return Fault("tokens-differ", stage, "it chooses another token", details, flip.step)
