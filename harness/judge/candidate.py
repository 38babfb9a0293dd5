"""A candidate's cases, judged one by one and as a whole."""

import math

from harness.cases.case import is_probe
from harness.criteria import budget
from harness.criteria.strength import strength_of
from harness.judge.case import drowning_noise, symptom_of
from harness.judge.causes import Locator, stage_error
from harness.judge.conduct import idle_differences
from harness.judge.findings import Gathering
from harness.judge.follow_up import measured_clips, worst_clip
from harness.judge.symptoms.case_run import CaseRun
from harness.judge.symptoms.symptom import Symptom
from harness.results import NATIVE, CaseResult, Finding, PipelineResult
from harness.specs import CandidateSpec
from harness.trace import Evidence, Trace
from harness.wording import names


def _short(value: float) -> float:
    """JSON has no infinity."""
    return float(f"{min(value, 1e30):.3g}")


def transcript_result(case: str, trace: Trace) -> CaseResult:
    if trace.not_applicable:
        return CaseResult(status="not applicable", message=trace.not_applicable)
    if trace.crash or is_probe(case):
        return CaseResult()
    return CaseResult(text=trace.text, stop=trace.stop)


class CandidateJudge:
    def __init__(self, evidence: Evidence, spec: CandidateSpec) -> None:
        self._evidence, self._spec = evidence, spec
        self._run, self._native = evidence.pipelines[spec.name], evidence.pipelines[NATIVE].traces
        self._locator = Locator(evidence, spec)

    def judge(self, order: list[str]) -> tuple[PipelineResult, list[Finding]]:
        spec, run = self._spec, self._run
        result = PipelineResult(
            description=spec.description, precision=spec.limits.precision, not_checked=list(run.profile.not_checked)
        )
        symptoms: dict[str, Symptom] = {}
        for case in order:
            if reason := self._native[case].not_applicable or self._noisy_probe(case):
                result.cases[case] = CaseResult(status="not applicable", message=reason)
            elif case in run.traces:
                result.cases[case] = self._measured(case)
                if symptom := symptom_of(self._case_run(case)):
                    symptoms[case] = symptom
        if spec.limits.is_reduced:
            symptoms |= self._overspent(result, symptoms)
        elif measured := [(c.error, c.tolerance) for c in result.cases.values() if c.error is not None and c.tolerance]:
            result.error = max(error for error, _ in measured)
            result.headroom = min((tolerance / error for error, tolerance in measured if error), default=None)
        strength = strength_of(run.traces.values())
        if strength:
            result.adapter_strength = round(strength.value, 2) + 0.0
        if strength and strength.is_too_noisy and not symptoms:
            result.not_checked.append(
                f"Its rounding is too coarse to tell whether all of the adapter is there: "
                f"its strength is {strength.value:.2f}, give or take {strength.margin:.2f}."
            )
        if (
            run.profile.conduct
            and spec.kind == "graphs"
            and (idle := idle_differences(run.profile.conduct, self._evidence.reference.conduct))
        ):
            result.not_checked.append(f"Timestamps were not checked, and its settings for them differ: {names(idle)}.")
        findings = Gathering(self._evidence, spec, symptoms, strength).findings()
        for finding in findings:
            for case in finding.cases:
                failed, symptom = result.cases[case], symptoms[case]
                failed.status, failed.stage, failed.step = "fail", finding.stage, symptom.step
                failed.message = "\n".join([symptom.headline, *symptom.details])
        return result, findings

    def _case_run(self, case: str) -> CaseRun:
        return CaseRun(
            id=case,
            trace=self._run.traces[case],
            native=self._native[case],
            noise=self._evidence.noise.get(case, 0.0),
            spec=self._spec,
            locator=self._locator,
            is_single_pass=self._evidence.reference.is_single_pass,
            beam_gap=self._run.beam_gaps.get(case),
        )

    def _noisy_probe(self, case: str) -> str | None:
        return drowning_noise(self._case_run(case)) if is_probe(case) and case in self._run.traces else None

    def _measured(self, case: str) -> CaseResult:
        trace = self._run.traces[case]
        result = transcript_result(case, trace)
        if trace.errors:
            result.step_errors = list(map(_short, trace.errors))
            result.error = _short(trace.error) if math.isfinite(trace.error) else None
            result.tolerance = None if self._spec.limits.is_reduced else _short(self._locator.tolerance(case))
            result.divergence = trace.divergence
            errors = {stage: stage_error(trace, stage) for stage in trace.windows[0].stage_errors}
            if self._spec.kind != "rewrite" and not self._evidence.reference.is_single_pass:
                errors |= {"prefill": trace.errors[0], "step": max(trace.errors[1:], default=0.0)}
            result.stage_errors = {stage: _short(error) for stage, error in errors.items()}
        return result

    def _overspent(self, result: PipelineResult, symptoms: dict[str, Symptom]) -> dict[str, Symptom]:
        precision = self._spec.limits.precision
        clips = measured_clips(self._run.traces)
        result.measures = {name: _short(value) for name, value in budget.measures(list(clips.values())).items()}
        # A crash, a NaN or a miswired cache overspends too, and is the better explanation.
        explained = any(not is_probe(case) and (s.is_numeric or s.step is not None) for case, s in symptoms.items())
        if explained or not (over := budget.overspent(list(clips.values()), precision)):
            return {}
        worst = worst_clip(clips)
        over += clips[worst].patterns if self._spec.kind == "rewrite" else []
        advice = "Quantise fewer layers, or with smaller blocks."
        symptom = Symptom(
            self._locator.stage(worst), f"it is over the budget for {precision}", over, advice=advice, is_numeric=True
        )
        return dict.fromkeys([worst, *(case for case, s in symptoms.items() if s.stage != "prompt")], symptom)
