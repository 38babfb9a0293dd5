"""All the evidence of a suite, and its golden, as a result and findings."""

from dataclasses import dataclass

from harness.cases.case import Case
from harness.judge.candidate import CandidateJudge, transcript_result
from harness.judge.drift import drift_findings
from harness.judge.golden import comparable_errors, golden_case, golden_findings
from harness.judge.scoring import Counts, Scorer, over_limit
from harness.results import NATIVE, CaseInfo, Finding, Golden, Normaliser, PipelineResult, SuiteResult, Verdict
from harness.specs import CandidateSpec, Limits
from harness.trace import Evidence
from harness.wording import count, names

REGRESSION = "WER has risen since the golden was recorded"


@dataclass(frozen=True)
class Brief:
    """What the judge is told besides the evidence."""

    cases: list[Case]
    """All the suite's, whether or not they ran."""
    inputs: dict[str, str]
    limits: Limits
    candidates: list[CandidateSpec]
    normaliser: Normaliser
    heading: Golden
    """A golden of this run, still without cases."""
    has_golden_file: bool
    golden: Golden | None


def worst(verdicts: list[Verdict]) -> Verdict:
    """Knowing that a model is broken outranks not knowing about another."""
    return "fail" if "fail" in verdicts else "error" if "error" in verdicts else "pass"


def _wer_finding(pipeline: str, headline: str, groups: list[str], advice: str = "") -> list[Finding]:
    message = "\n".join(filter(None, [headline, *groups, advice]))
    return [Finding(pipeline=pipeline, stage="wer", message=message)] if groups else []


def regression(scorer: Scorer, old: Golden, new: Golden, allow_ties: bool) -> list[Finding]:
    now = {case: entry.word_errors for case, entry in new.cases.items() if entry.word_errors}
    groups = scorer.increases(comparable_errors(old, new, scorer, allow_ties), now)
    advice = "To record it all the same, add --accept-regression (for pytest, --equiv-accept-regression)."
    return _wer_finding(NATIVE, REGRESSION, groups, advice)


class SuiteJudge:
    def __init__(self, brief: Brief, evidence: Evidence) -> None:
        self._brief, self._evidence = brief, evidence
        self._native = evidence.pipelines[NATIVE].traces
        self._cases = [case for case in brief.cases if case.id in self._native]
        self._probes = [probe for probe in evidence.reference.probes if probe.id in self._native]
        self._order = [item.id for item in self._cases] + [probe.id for probe in self._probes]
        self._scorer = Scorer(self._cases, brief.normaliser)

    def judge(self) -> tuple[SuiteResult, list[Finding]]:
        brief = self._brief
        result = SuiteResult(notes=list(self._evidence.reference.notes), cases=self._case_infos())
        native = result.pipelines[NATIVE] = PipelineResult(description="the reference")
        native.cases = {case: transcript_result(case, self._native[case]) for case in self._order}
        findings = [
            Finding(pipeline=NATIVE, stage="reference", message=one) for one in self._evidence.reference.problems
        ]
        result.golden = self._golden_now()
        recorded = (
            comparable_errors(brief.golden, result.golden, self._scorer, brief.limits.allow_ties)
            if brief.golden
            else {}
        )
        native_errors = self._scorer.score(native, recorded)
        for spec in brief.candidates:
            result.pipelines[spec.name], found = CandidateJudge(self._evidence, spec).judge(self._order)
            if spec.kind == "outside" and spec.limits.is_reduced:
                unlabelled = {case.id: native.cases[case.id] for case in self._cases if case.reference_text is None}
                found += drift_findings(spec, result.pipelines[spec.name], unlabelled, self._scorer)
            found += self._wer_limits(spec.name, spec.limits, result.pipelines[spec.name], recorded, native_errors)
            self._mark_as_following(spec, found, findings)
            findings += found
        findings += self._wer_limits(NATIVE, brief.limits, native, recorded, native_errors)
        findings += self._against_golden(native, result.golden)
        self._conclude(result, findings)
        return result, sorted(findings, key=lambda finding: (finding.stage != "reference", finding.follows is not None))

    def _case_infos(self) -> dict[str, CaseInfo]:
        recorded = self._brief.golden.cases if self._brief.golden else {}
        return {
            case.id: CaseInfo(
                language=case.language,
                source_text=case.source_text,
                reference_text=case.reference_text,
                golden_text=recorded[case.id].text if case.id in recorded else None,
            )
            for case in self._cases
        } | {probe.id: CaseInfo(probe=True, description=probe.description) for probe in self._probes}

    def _golden_now(self) -> Golden:
        cases = {}
        for case in sorted(self._cases, key=lambda case: case.id):
            if (trace := self._native[case.id]).windows:
                errors = None if case.reference_text is None else self._scorer.count(case.reference_text, trace.text)
                cases[case.id] = golden_case(
                    trace, self._brief.inputs[case.id], case.reference_text, case.language, errors
                )
        return self._brief.heading.model_copy(update={"cases": cases})

    def _wer_limits(
        self, name: str, limits: Limits, result: PipelineResult, recorded: Counts, native: Counts
    ) -> list[Finding]:
        counts, findings = self._scorer.score(result, recorded), []
        # At full precision any other text fails already, unless it is a tie that the user accepts.
        if limits.is_reduced:
            groups = self._scorer.increases(native, counts, limits.max_wer_increase)
            findings += _wer_finding(
                name, f"its WER is above native's by more than max_wer_increase ({limits.max_wer_increase:g})", groups
            )
        repeats_native = name != NATIVE and counts == native and limits.max_wer == self._brief.limits.max_wer
        if limits.max_wer is not None and len(self._cases) == len(self._brief.cases) and not repeats_native:
            groups = (
                over_limit(result, limits.max_wer) if not self._scorer.unscored else ["no clip has a reference text"]
            )
            findings += _wer_finding(name, "its WER is not within max_wer", groups)
        return findings

    def _mark_as_following(self, spec: CandidateSpec, found: list[Finding], earlier: list[Finding]) -> None:
        passed_on = ("weights", "features", "encoder", "embed", "prefill", "step")
        causes = [f.pipeline for f in earlier if f.pipeline in spec.derived_from and f.stage in passed_on and not f.tie]
        for finding in found:
            finding.follows = causes[0] if causes else None

    def _against_golden(self, native: PipelineResult, now: Golden) -> list[Finding]:
        brief = self._brief
        if not brief.has_golden_file:
            return []
        findings, changed = golden_findings(
            brief.golden, now, {case.id for case in brief.cases}, brief.limits.allow_ties
        )
        for case, message in changed.items():
            native.cases[case].status, native.cases[case].stage, native.cases[case].message = "fail", "golden", message
        return findings + (regression(self._scorer, brief.golden, now, brief.limits.allow_ties) if brief.golden else [])

    def _conclude(self, result: SuiteResult, findings: list[Finding]) -> None:
        errors = []
        for name, pipeline in result.pipelines.items():
            run, own = self._evidence.pipelines[name], [finding for finding in findings if finding.pipeline == name]
            pipeline.verdict = "fail" if own else "error" if run.error else "pass"
            pipeline.follows, pipeline.problem = own[0].follows if own else None, run.error
            pipeline.computed, pipeline.reused = run.computed, run.reused
            pipeline.seconds = round(run.seconds, 2) if run.computed else None
            errors += [f"{name}: {run.error}"] if run.error else []
        result.error = "\n".join(errors) or None
        result.verdict = worst([pipeline.verdict for pipeline in result.pipelines.values()])
        self._list_omissions(result)

    def _list_omissions(self, result: SuiteResult) -> None:
        rejected = [case for case in self._order if self._native[case].not_applicable]
        for case in rejected:
            result.not_checked.append(f"{case} was not run: {self._native[case].not_applicable}")
        for pipeline in result.pipelines.values():
            skipped: dict[str | None, list[str]] = {}
            for case, one in pipeline.cases.items():
                if one.status == "not applicable" and case not in rejected:
                    skipped.setdefault(one.message, []).append(case)
            lines = [f"{names(cases)} did not count: {why}." for why, cases in skipped.items()]
            pipeline.not_checked = [*pipeline.not_checked, *lines]
        if not self._brief.has_golden_file:
            result.not_checked.append("No golden: a change in the reference itself, or in its WER, would not show.")
        if unscored := sum(case.reference_text is None for case in self._cases):
            result.not_checked.append(f"No WER for {count(unscored, 'case')} without a reference text.")
