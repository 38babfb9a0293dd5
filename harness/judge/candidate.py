"""Judges one candidate: chooses its criterion, and gathers its faults into one finding for each cause."""

import math
from collections.abc import Iterator
from typing import get_args

from harness.clips.case import is_probe, probe_name
from harness.diagnose.stage import stage_error
from harness.judge.budgeted import Budgeted
from harness.judge.criterion import Criterion, Fault
from harness.judge.diagnosis import with_diagnosis
from harness.judge.exact import Exact
from harness.judge.rules import idle_differences, rule_differences, uses_every_setting
from harness.judge.strength import Strength, adapter_fault, strength_of
from harness.judge.text import ClientText, SameText, SimilarText
from harness.judge.wer import Counts, Scorer
from harness.results import NATIVE, CaseResult, Finding, PipelineResult, Stage
from harness.specs import CandidateSpec, ClientSpec
from harness.tolerances import budget_of
from harness.trace import Diagnosis, Observations, Problem, Trace
from harness.wording import names, side_by_side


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


_STAGE_ORDER: tuple[Stage, ...] = get_args(Stage)


class FindingsOf:
    def __init__(
        self, observations: Observations, spec: CandidateSpec, faults: dict[str, Fault], strength: Strength | None
    ) -> None:
        self._observations, self._spec, self._faults = observations, spec, faults
        self._run, self._native = observations.pipelines[spec.name], observations.pipelines[NATIVE].traces
        self._numeric_stages = {fault.stage for fault in faults.values() if fault.is_numeric}
        self._differences = self._file_differences()
        self._adapter = None
        if strength and strength.is_wrong:
            at = self._stage_of_weights()
            if weights := self._differences.get(at):
                said = f"\nBy its logits, {adapter_fault(strength)}" if strength.explains_the_error else ""
                self._differences[at] = Problem(code=weights.code, message=weights.message + said)
            elif not self._numeric_stages:
                self._differences["weights"] = Problem(code="adapter-strength", message=adapter_fault(strength))
            elif strength.explains_the_error:
                self._adapter = adapter_fault(strength)

    def findings(self) -> list[Finding]:
        """Root cause first."""
        groups: dict[tuple[Stage, bool], list[str]] = {(stage, False): [] for stage in self._differences}
        for case, fault in self._faults.items():
            groups.setdefault((self._root(fault), fault.code == "tie"), []).append(case)
        findings = [self._finding(stage, tie, cases) for (stage, tie), cases in groups.items()]
        findings.sort(key=lambda finding: (finding.tie, _STAGE_ORDER.index(finding.stage)))
        if (diagnosis := self._run.diagnosis) and (explained := self._explained_by(diagnosis, findings)):
            advice = self._faults[explained.case].advice if explained.case else ""
            budget = budget_of(self._spec.limits).mean_kl if diagnosis.keep_in_float else 0.0
            findings[findings.index(explained)] = with_diagnosis(explained, diagnosis, advice, budget)
        return findings

    def _explained_by(self, diagnosis: Diagnosis, findings: list[Finding]) -> Finding | None:
        of_weights = (finding for finding in findings if finding.code == "weights-differ")
        return next((finding for finding in findings if diagnosis.case in finding.cases), next(of_weights, None))

    def _file_differences(self) -> dict[Stage, Problem]:
        profile = self._run.profile
        differences = dict(profile.differences)
        if self._numeric_stages == {"step"} and "prefill" in differences and "step" not in differences:
            # A graph may look its positions up in another way once it has a cache, which only the cases show.
            differences["step"] = differences.pop("prefill")
        if profile.decoding_rules:
            with_idle = uses_every_setting(self._spec, self._native)
            rules = rule_differences(profile.decoding_rules, self._observations.reference.decoding_rules, with_idle)
            # What a runtime says of its own files is the more exact.
            differences = rules | differences
        if crash := profile.crash:
            differences[crash.stage or self._spec.first_stage] = Problem(
                code="crash", message=f"it crashed before any case\n{crash.message}"
            )
        return differences

    def _stage_of_weights(self) -> Stage:
        """A checkpoint's have a stage of their own. Another runtime's count towards the stage that uses them."""
        for stage, difference in self._differences.items():
            if difference.code == "weights-differ":
                return stage
        return "weights"

    def _root(self, fault: Fault) -> Stage:
        if fault.stage == "features" or not fault.is_numeric:
            is_vocabulary = "text" in self._differences and self._observations.reference.takes_text
            return "text" if fault.stage == "features" and is_vocabulary else fault.stage
        if (stage := self._stage_of_weights()) in self._differences:
            return stage
        # A fault in the decoder need not show at the first step of every case.
        return "prefill" if fault.stage == "step" and "prefill" in self._numeric_stages else fault.stage

    def _finding(self, stage: Stage, tie: bool, cases: list[str]) -> Finding:
        difference = None if tie else self._differences.get(stage)
        case = min(cases, key=lambda case: self._rank(case, stage), default=None)
        code = difference.code if difference else self._faults[cases[0]].code
        lines = [difference.message] if difference else []
        if case:
            fault = self._faults[case]
            details = self._details(case, cases, "".join(lines))
            if self._adapter and fault.is_numeric:
                code, lines = "adapter-strength", [self._adapter, *(lines or [fault.headline]), *details]
            elif difference:
                lines += details
            else:
                code, lines = fault.code, [fault.headline, *details, fault.advice]
        if not tie:
            lines += [*self._run.profile.hints.get(stage, ()), *self._run.lint.get(stage, ())]
        return Finding(
            code=code,
            pipeline=self._spec.name,
            stage=stage,
            case=case,
            step=self._faults[case].step if case else None,
            message="\n".join(filter(None, lines)),
            cases=cases,
            tie=tie,
            in_files=bool(difference),
        )

    def _rank(self, case: str, stage: Stage) -> tuple[bool, ...]:
        """The case to describe is one that ran, shows the cause itself, and whose text changed."""
        trace = self._run.traces[case]
        return (
            bool(trace.crash and not trace.crash.was_run),
            self._faults[case].stage != stage,
            is_probe(case),
            trace.text == self._native[case].text,
        )

    def _details(self, case: str, cases: list[str], said: str) -> list[str]:
        trace, native = self._run.traces[case], self._native[case]
        details = [detail for detail in self._faults[case].details if detail not in said]
        if is_probe(case):
            description = next(probe.description for probe in self._observations.reference.probes if probe.id == case)
            others = [probe_name(other) for other in cases if other != case and is_probe(other)]
            return [f"the input: {description}" + (f" (likewise {names(others, 8)})" if others else ""), *details]
        if trace.crash:
            return details
        if trace.text == native.text:
            return [*details, "the text is unchanged"]
        return details + side_by_side({NATIVE: native.text, self._spec.name: trace.text})
