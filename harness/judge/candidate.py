"""Chooses a candidate's criterion, and gives its findings and the result of each of its cases."""

import math
from collections.abc import Iterator

from harness.clips.case import is_probe
from harness.diagnose.stage import stage_error
from harness.judge.budgeted import Budgeted
from harness.judge.criterion import Criterion
from harness.judge.exact import Exact
from harness.judge.findings import FindingsOf
from harness.judge.rules import idle_differences, uses_every_setting
from harness.judge.strength import strength_of
from harness.judge.text import ClientText, SameText, SimilarText
from harness.judge.wer import Counts, Scorer
from harness.results import CaseResult, PipelineResult, Stage
from harness.specs import CandidateSpec, ClientSpec
from harness.trace import Observations, Trace
from harness.wording import names


def _short(value: float) -> float:
    """JSON has no infinity."""
    return float(f"{min(value, 1e30):.3g}")


def criterion_for(observations: Observations, spec: CandidateSpec, scorer: Scorer | None = None) -> Criterion:
    """Without a scorer it can say what else to run, and cannot judge a text runtime."""
    if isinstance(spec, ClientSpec):
        return ClientText(observations, spec, scorer)
    if not observations.pipelines[spec.name].profile.gives_logits:
        return SimilarText(observations, spec, scorer) if spec.limits.is_reduced else SameText(observations, spec)
    return (Budgeted if spec.limits.is_reduced else Exact)(observations, spec)


def transcript_result(case: str, trace: Trace, word_errors: Counts) -> CaseResult:
    if trace.not_applicable:
        return CaseResult(status="not applicable", message=trace.not_applicable)
    if trace.crash or is_probe(case):
        return CaseResult()
    return CaseResult(text=trace.text, segments=trace.segments, stop=trace.stop, word_errors=word_errors.get(case))


class CandidateJudge:
    def __init__(self, observations: Observations, spec: CandidateSpec, scorer: Scorer, order: list[str]) -> None:
        self._criterion = criterion_for(observations, spec, scorer)
        self._reference, self._spec, self._order = observations.reference, spec, order
        self._run, self._native = self._criterion.run, self._criterion.native
        self._faults = self._criterion.faults([case for case in order if case in self._run.traces])
        self._strength = strength_of(self._run.traces.values())
        self.word_errors = scorer.counts(self._run.traces)
        self.notes = self._criterion.notes()
        self.wer_may_differ = self._criterion.wer_may_differ
        self.findings = FindingsOf(observations, spec, self._faults, self._strength).findings()

    def result(self) -> PipelineResult:
        """All but what depends on the other pipelines and on the golden."""
        stages = {case: finding.stage for finding in self.findings for case in finding.cases}
        cases = {case: result for case in self._order if (result := self._case(case, stages.get(case)))}
        measured = [(one.error, one.tolerance) for one in cases.values() if one.error is not None and one.tolerance]
        return PipelineResult(
            description=self._spec.description,
            precision=self._spec.limits.precision,
            runtime_options=self._run.profile.options,
            error=max((error for error, _ in measured), default=None),
            headroom=min((tolerance / error for error, tolerance in measured if error), default=None),
            measures={name: _short(value) for name, value in self._criterion.measures().items()},
            # Adding zero turns -0.0 into 0.0.
            adapter_strength=round(self._strength.value, 2) + 0.0 if self._strength else None,
            not_checked=[*self._run.profile.not_checked, *self._not_checked(cases)],
            cases=cases,
        )

    def _case(self, case: str, stage: Stage | None) -> CaseResult | None:
        trace = self._run.traces.get(case)
        if reason := self._native[case].not_applicable or (trace and self._criterion.why_not_counted(case)):
            return CaseResult(status="not applicable", message=reason)
        if is_probe(case) and not self._run.profile.gives_logits:
            return CaseResult(status="not applicable", message="it gives only text")
        if not trace:
            return None
        facts = self._numbers(case, trace) if trace.errors else {}
        if stage and (fault := self._faults[case]):
            message = "\n".join([fault.headline, *fault.details])
            facts |= {"status": "fail", "stage": stage, "step": fault.step, "message": message}
        return transcript_result(case, trace, self.word_errors).model_copy(update=facts)

    def _numbers(self, case: str, trace: Trace) -> dict[str, object]:
        steps, tolerance = self._reference.steps, self._criterion.tolerance(case)
        errors = {stage: stage_error(trace, stage) for stage in trace.windows[0].stage_errors}
        if steps.has_decoder:
            errors |= {steps.first: trace.errors[0], steps.later: max(trace.errors[1:], default=0.0)}
        return {
            "error": _short(trace.error) if math.isfinite(trace.error) else None,
            "tolerance": tolerance and _short(tolerance),
            "step_errors": list(map(_short, trace.errors)),
            "stage_errors": {stage: _short(error) for stage, error in errors.items()},
            "divergence": trace.divergence,
        }

    def _not_checked(self, cases: dict[str, CaseResult]) -> Iterator[str]:
        if (strength := self._strength) and strength.is_too_noisy and not self._faults:
            yield (
                "Its rounding is too coarse to tell whether all of the adapter is there: "
                f"its strength is {strength.value:.2f}, give or take {strength.margin:.2f}."
            )
        pairs = ((one.windows, self._native[case].windows) for case, one in self._run.traces.items() if one.transcript)
        if any(
            a.times is None and b.times and a.tokens == b.tokens for x, y in pairs for a, b in zip(x, y, strict=True)
        ):
            yield "Word times were not checked: its decoder gives no cross-attention (`cross_attentions.0` and so on)."
        rules = None if uses_every_setting(self._spec, self._native) else self._run.profile.decoding_rules
        if rules and (idle := idle_differences(rules, self._reference.decoding_rules)):
            yield f"Timestamps were not checked, and its settings for them differ: {names(idle)}."
        skipped: dict[str | None, list[str]] = {}
        for case, one in cases.items():
            if (
                one.status == "not applicable"
                and self._run.profile.gives_logits
                and not self._native[case].not_applicable
            ):
                skipped.setdefault(one.message, []).append(case)
        yield from (f"{names(cases)} did not count: {why}." for why, cases in skipped.items())
