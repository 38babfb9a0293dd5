"""A candidate's cases and files, judged and gathered into one finding for each cause."""

import math
from typing import get_args

from harness.judge import budget
from harness.judge.case import CaseJudge, Symptom, default_stage, first_divergence
from harness.judge.causes import stage_error
from harness.judge.conduct import conduct_differences
from harness.judge.tolerance import is_probe
from harness.results import NATIVE, CaseResult, Finding, PipelineResult, Stage
from harness.specs import CandidateSpec
from harness.trace import Evidence, Trace

STAGE_ORDER: tuple[Stage, ...] = get_args(Stage)
_SHOWN_TEXT = 300


def _short(value: float) -> float:
    """JSON has no infinity."""
    return float(f"{min(value, 1e30):.3g}")


def transcript_result(case: str, trace: Trace) -> CaseResult:
    if trace.not_applicable:
        return CaseResult(status="not applicable", message=trace.not_applicable)
    if trace.crash or is_probe(case):
        return CaseResult()
    return CaseResult(text=trace.text, stop=trace.stop)


def side_by_side(texts: dict[str, str]) -> list[str]:
    width = max(map(len, texts))
    return [f"{name:<{width}}  {text[:_SHOWN_TEXT]}{'...' * (len(text) > _SHOWN_TEXT)}" for name, text in texts.items()]


class CandidateJudge:
    def __init__(self, evidence: Evidence, spec: CandidateSpec) -> None:
        self._evidence, self._spec = evidence, spec
        self._run, self._native = evidence.pipelines[spec.name], evidence.pipelines[NATIVE].traces
        self._cases = CaseJudge(evidence, spec)
        self._probes = {probe.id: probe.description for probe in evidence.reference.probes}

    def judge(self, order: list[str]) -> tuple[PipelineResult, list[Finding]]:
        spec, run = self._spec, self._run
        result = PipelineResult(
            description=spec.description, precision=spec.limits.precision, not_checked=run.profile.not_checked
        )
        symptoms: dict[str, Symptom] = {}
        findings = []
        for case in order:
            if case not in run.traces:
                if case in self._native and (reason := self._native[case].not_applicable):
                    result.cases[case] = CaseResult(status="not applicable", message=reason)
                continue
            result.cases[case] = self._measured(case)
            if self._cases.is_drowned_in_noise(case):
                noise = f"native's logits move by {self._evidence.noise[case]:.2g} when its input's last bit does"
                if is_probe(case):
                    result.cases[case] = CaseResult(status="not applicable", message=noise)
                else:
                    symptoms[case] = Symptom(
                        "reference",
                        "the reference is too noisy to judge by",
                        [noise],
                        advice="Set `tolerance` to judge anyway.",
                    )
            elif symptom := self._cases.symptom(case):
                symptoms[case] = symptom
        if spec.limits.precision != "fp32":
            symptoms |= self._overspent(result, symptoms)
        findings = self._findings(symptoms, result)
        if spec.limits.precision == "fp32" and (
            measured := [c for c in result.cases.values() if c.error is not None and c.tolerance]
        ):
            result.error = max(case.error or 0 for case in measured)
            result.headroom = min(((case.tolerance or 0) / case.error for case in measured if case.error), default=None)
        return result, findings

    def _measured(self, case: str) -> CaseResult:
        trace = self._run.traces[case]
        result = transcript_result(case, trace)
        if trace.errors:
            result.step_errors = list(map(_short, trace.errors))
            result.error = _short(trace.error) if math.isfinite(trace.error) else None
            result.tolerance = _short(self._cases.tolerance(case)) if self._spec.limits.precision == "fp32" else None
            result.divergence = first_divergence(trace)
            errors = {stage: stage_error(trace, stage) for stage in trace.windows[0].stage_errors}
            if self._spec.kind != "rewrite" and not self._evidence.reference.is_single_pass:
                errors |= {"prefill": trace.errors[0], "step": max(trace.errors[1:], default=0.0)}
            result.stage_errors = {stage: _short(error) for stage, error in errors.items()}
        return result

    def _overspent(self, result: PipelineResult, symptoms: dict[str, Symptom]) -> dict[str, Symptom]:
        precision = self._spec.limits.precision
        clips = {case: trace for case, trace in sorted(self._run.traces.items()) if not is_probe(case) and trace.errors}
        result.measures = {name: _short(value) for name, value in budget.measures(list(clips.values())).items()}
        # A crash, a NaN or a miswired cache overspends too, and is the better explanation.
        explained = any(not is_probe(case) and (s.is_numeric or s.step is not None) for case, s in symptoms.items())
        if explained or not (over := budget.overspent(list(clips.values()), precision)):
            return {}
        worst = max(clips, key=lambda case: budget.mean_kl([clips[case]]))
        advice = "Quantise fewer layers, or with smaller blocks."
        symptom = Symptom(
            self._cases.stage(worst), f"it is over the budget for {precision}", over, advice=advice, is_numeric=True
        )
        return dict.fromkeys([worst, *(case for case, s in symptoms.items() if s.stage != "prompt")], symptom)

    def _differences(self) -> dict[Stage, str]:
        profile = self._run.profile
        differences = dict(profile.differences)
        if profile.conduct:
            differences |= conduct_differences(profile.conduct, self._evidence.reference.conduct)
        if profile.crash:
            differences[profile.crash.stage or default_stage(self._spec)] = (
                f"it crashed before any case\n{profile.crash.message}"
            )
        return differences

    def _findings(self, symptoms: dict[str, Symptom], result: PipelineResult) -> list[Finding]:
        differences = self._differences()
        stages = {symptom.stage for symptom in symptoms.values() if symptom.is_numeric}
        groups: dict[tuple[Stage, bool], list[str]] = {(stage, False): [] for stage in differences}
        for case, symptom in symptoms.items():
            stage = symptom.stage
            if symptom.is_numeric and "weights" in differences:
                stage = "weights"
            elif stage == "features" and "text" in differences and not self._evidence.reference.sample_rate:
                stage = "text"
            elif symptom.is_numeric and stage == "step" and "prefill" in stages:
                # A small fault in the decoder crosses the tolerance at the first step of only some cases.
                stage = "prefill"
            groups.setdefault((stage, symptom.tie), []).append(case)
            failed = result.cases[case]
            failed.status, failed.stage, failed.step = "fail", stage, symptom.step
            failed.message = "\n".join([symptom.headline, *symptom.details])
        findings = [
            self._finding(stage, tie, cases, symptoms, differences.get(stage)) for (stage, tie), cases in groups.items()
        ]
        findings.sort(key=lambda finding: STAGE_ORDER.index(finding.stage))
        if findings and findings[0].stage not in ("rules", "prompt", "text") and not findings[0].tie:
            findings[0].message = "\n".join([findings[0].message, *self._run.profile.hints, *self._run.lint])
        return findings

    def _finding(
        self, stage: Stage, tie: bool, cases: list[str], symptoms: dict[str, Symptom], difference: str | None
    ) -> Finding:
        finding = Finding(pipeline=self._spec.name, stage=stage, message=difference or "", cases=cases, tie=tie)
        if not cases:
            return finding

        def telling(case: str) -> tuple[bool, ...]:
            trace = self._run.traces[case]
            return (
                bool(trace.crash and not trace.crash.was_run),
                symptoms[case].stage != stage,
                is_probe(case),
                trace.text == self._native[case].text,
            )

        case = finding.case = min(cases, key=telling)
        symptom, trace = symptoms[case], self._run.traces[case]
        lines = [difference] if difference else [symptom.headline]
        if is_probe(case):
            lines.append(f"the input: {self._probes.get(case)}")
        lines += [detail for detail in symptom.details if detail not in lines[0]]
        if not is_probe(case) and not trace.crash:
            native = self._native[case].text
            lines += (
                side_by_side({NATIVE: native, self._spec.name: trace.text})
                if trace.text != native
                else ["the text is unchanged"]
            )
        if symptom.advice and not difference:
            lines.append(symptom.advice)
        finding.message, finding.step = "\n".join(lines), symptom.step
        return finding
