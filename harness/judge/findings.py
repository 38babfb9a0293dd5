"""Gathers a candidate's failing cases and differing files into one finding for each cause."""

from typing import get_args

from harness.cases.case import is_probe, probe_name
from harness.criteria.strength import Strength
from harness.judge.conduct import conduct_differences
from harness.judge.symptoms.symptom import Symptom
from harness.results import NATIVE, Finding, Stage
from harness.specs import CandidateSpec
from harness.trace import Evidence
from harness.wording import names, side_by_side

_STAGE_ORDER: tuple[Stage, ...] = get_args(Stage)
_SCALE = "Look at lora_alpha, r and use_rslora in the merge."
_STRENGTHS = {
    0.0: ("is missing", "It was made from the base model, or with another adapter. Merge this one first."),
    0.5: ("is halved", _SCALE),
    2.0: ("is doubled", f"It may have been merged twice. {_SCALE}"),
}


def _adapter_fault(strength: Strength) -> str:
    nearest = min(_STRENGTHS, key=lambda usual: abs(usual - strength.value))
    is_usual = abs(nearest - strength.value) <= max(strength.margin, 0.15)
    what, advice = _STRENGTHS[nearest] if is_usual else ("has the wrong scale", _SCALE)
    return f"the adapter {what}: it has {strength.value:.2f} times the adapter's effect on the logits\n{advice}"


class Gathering:
    def __init__(
        self, evidence: Evidence, spec: CandidateSpec, symptoms: dict[str, Symptom], strength: Strength | None
    ) -> None:
        self._evidence, self._spec, self._symptoms = evidence, spec, symptoms
        self._run, self._native = evidence.pipelines[spec.name], evidence.pipelines[NATIVE].traces
        self._numeric_stages = {symptom.stage for symptom in symptoms.values() if symptom.is_numeric}
        self._differences = self._file_differences()
        self._adapter = None
        if strength and strength.is_wrong and "weights" not in self._differences:
            if not self._numeric_stages:
                self._differences["weights"] = _adapter_fault(strength)
            elif strength.explains_the_error:
                self._adapter = _adapter_fault(strength)

    def findings(self) -> list[Finding]:
        """Root cause first."""
        groups: dict[tuple[Stage, bool], list[str]] = {(stage, False): [] for stage in self._differences}
        for case, symptom in self._symptoms.items():
            groups.setdefault((self._root(symptom), symptom.tie), []).append(case)
        findings = [self._finding(stage, tie, cases) for (stage, tie), cases in groups.items()]
        return sorted(findings, key=lambda finding: (finding.tie, _STAGE_ORDER.index(finding.stage)))

    def _file_differences(self) -> dict[Stage, str]:
        profile = self._run.profile
        differences = dict(profile.differences)
        if profile.conduct:
            # A checkpoint's own generate() reads every setting, and graphs only those that our loop does.
            is_checkpoint = self._spec.kind == "checkpoint"
            differences |= conduct_differences(profile.conduct, self._evidence.reference.conduct, is_checkpoint)
        if crash := profile.crash:
            differences[crash.stage or self._spec.first_stage] = f"it crashed before any case\n{crash.message}"
        return differences

    def _root(self, symptom: Symptom) -> Stage:
        if symptom.stage == "features" or not symptom.is_numeric:
            is_vocabulary = "text" in self._differences and self._evidence.reference.takes_text
            return "text" if symptom.stage == "features" and is_vocabulary else symptom.stage
        if "weights" in self._differences:
            return "weights"
        # A fault in the decoder need not show at the first step of every case.
        return "prefill" if symptom.stage == "step" and "prefill" in self._numeric_stages else symptom.stage

    def _finding(self, stage: Stage, tie: bool, cases: list[str]) -> Finding:
        finding = Finding(pipeline=self._spec.name, stage=stage, message="", cases=cases, tie=tie)
        difference = None if tie else self._differences.get(stage)
        finding.in_files = bool(difference)
        lines = [difference] if difference else []
        if cases:
            finding.case = min(cases, key=lambda case: self._obscurity(case, stage))
            symptom = self._symptoms[finding.case]
            finding.step = symptom.step
            lines = [difference or symptom.headline, *self._evidence_of(finding.case, cases, difference or "")]
            if self._adapter and symptom.is_numeric:
                lines.insert(0, self._adapter)
            elif not difference:
                lines.append(symptom.advice)
        if not tie:
            lines += [*self._run.profile.hints.get(stage, ()), *self._run.lint.get(stage, ())]
        finding.message = "\n".join(filter(None, lines))
        return finding

    def _obscurity(self, case: str, stage: Stage) -> tuple[bool, ...]:
        """The case to describe is one that ran, shows the cause itself, and whose text changed."""
        trace = self._run.traces[case]
        return (
            bool(trace.crash and not trace.crash.was_run),
            self._symptoms[case].stage != stage,
            is_probe(case),
            trace.text == self._native[case].text,
        )

    def _evidence_of(self, case: str, cases: list[str], said: str) -> list[str]:
        trace, native = self._run.traces[case], self._native[case]
        details = [detail for detail in self._symptoms[case].details if detail not in said]
        if is_probe(case):
            description = next(probe.description for probe in self._evidence.reference.probes if probe.id == case)
            others = [probe_name(other) for other in cases if other != case and is_probe(other)]
            return [f"the input: {description}" + (f" (likewise {names(others, 8)})" if others else ""), *details]
        if trace.crash:
            return details
        if trace.text == native.text:
            return [*details, "the text is unchanged"]
        return details + side_by_side({NATIVE: native.text, self._spec.name: trace.text})
