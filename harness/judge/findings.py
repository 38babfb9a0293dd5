"""Gathers a candidate's failing cases and differing files into one finding for each cause."""

from typing import get_args

from harness.clips.case import is_probe, probe_name
from harness.judge.criterion import Fault
from harness.judge.rules import rule_differences, uses_every_setting
from harness.judge.strength import Strength, adapter_fault
from harness.results import NATIVE, Finding, Stage
from harness.specs import CandidateSpec
from harness.trace import Observations, Problem
from harness.wording import names, side_by_side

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
        return sorted(findings, key=lambda finding: (finding.tie, _STAGE_ORDER.index(finding.stage)))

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
