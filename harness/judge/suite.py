"""All that was observed of a suite, and its golden, as a result and findings."""

from collections.abc import Iterator
from dataclasses import dataclass

from pydantic import BaseModel

from harness.clips.case import Case
from harness.judge.candidate import CandidateJudge, transcript_result
from harness.judge.golden import comparable_errors, golden_case, golden_findings, is_recordable, regression, wer_change
from harness.judge.wer import OVERALL, Counts, Scorer, wer_finding
from harness.results import NATIVE, CaseInfo, Finding, Golden, Normaliser, PipelineResult, Stage, SuiteResult, Verdict
from harness.specs import CandidateSpec, Limits
from harness.trace import Observations
from harness.wording import count

_PASSED_ON: tuple[Stage, ...] = ("weights", "features", "encoder", "embed", "prefill", "step")
"""A fault at these stages is also in whatever we derive from that pipeline."""


class Checked(BaseModel):
    result: SuiteResult
    findings: list[Finding] = []


@dataclass(frozen=True)
class SuiteFacts:
    """What the judge is told besides the observations."""

    name: str
    cases: list[Case]
    """All the suite's, whether or not they ran."""
    inputs: dict[str, str]
    limits: Limits
    candidates: list[CandidateSpec]
    normaliser: Normaliser
    header: SuiteResult
    """What is known of the result before anything has run. Its `golden` has no cases yet."""
    has_golden_file: bool
    golden: Golden | None
    updates_golden: bool
    accept_regression: bool


def worst(verdicts: list[Verdict]) -> Verdict:
    """Knowing that a model is broken outranks not knowing about another."""
    return "fail" if "fail" in verdicts else "error" if "error" in verdicts else "pass"


class SuiteJudge:
    def __init__(self, facts: SuiteFacts, observations: Observations) -> None:
        self._facts, self._observations = facts, observations
        self._native = observations.pipelines[NATIVE].traces
        self._cases = [case for case in facts.cases if case.id in self._native]
        self._probes = [probe for probe in observations.reference.probes if probe.id in self._native]
        self._order = [item.id for item in self._cases] + [probe.id for probe in self._probes]
        self._scorer = Scorer(self._cases, facts.normaliser)
        self._native_errors = self._scorer.counts(self._native)
        self._now = self._golden_now()
        old = facts.golden
        self._recorded_errors = comparable_errors(old, self._now, self._scorer, facts.limits.allow_ties) if old else {}

    def judge(self) -> Checked:
        facts, runs = self._facts, self._observations.pipelines
        judges = {
            spec.name: CandidateJudge(self._observations, spec, self._scorer, self._order) for spec in facts.candidates
        }
        errors = [f"{name}: {run.error}" for name, run in runs.items() if run.error]
        # Lost timestamps change every case of the golden, for one cause.
        lost = self._lost_timestamps()
        of_golden, changed = (lost, {}) if lost else self._against_golden()
        findings = self._findings(judges) + of_golden
        if facts.updates_golden:
            standing = [finding for finding in findings if not is_recordable(finding, facts.accept_regression)]
            if standing or errors:
                # Nothing will be recorded, so the differences from the golden stand.
                findings = [finding for finding in findings if finding in standing or finding.cases]
            else:
                findings, changed = [], {}
        pipelines = {NATIVE: self._concluded(NATIVE, self._native_result(changed), self._native_errors, findings)} | {
            name: self._concluded(name, judge.result(), judge.word_errors, findings) for name, judge in judges.items()
        }
        result = facts.header.model_copy(
            update={
                "verdict": worst([pipeline.verdict for pipeline in pipelines.values()]),
                "error": "\n".join(errors) or None,
                "notes": [*self._notes(), *(note for judge in judges.values() for note in judge.notes)],
                "not_checked": [*self._not_checked(), *facts.header.not_checked],
                "cases": self._case_infos(),
                "pipelines": pipelines,
                "golden": self._now if facts.header.complete else None,
            }
        )
        findings.sort(key=lambda finding: (finding.stage != "reference", finding.follows is not None))
        return Checked(result=result, findings=[one.model_copy(update={"suite": facts.name}) for one in findings])

    def _findings(self, judges: dict[str, CandidateJudge]) -> list[Finding]:
        findings = [
            Finding(code=problem.code, pipeline=NATIVE, stage="reference", message=problem.message)
            for problem in self._observations.reference.problems
        ]
        for spec in self._facts.candidates:
            judge = judges[spec.name]
            own = (
                judge.findings
                + self._wer_increase(spec, judge)
                + self._max_wer(spec.name, spec.limits, judge.word_errors)
            )
            causes = (
                f.pipeline for f in findings if f.pipeline in spec.derived_from and f.stage in _PASSED_ON and not f.tie
            )
            follows = next(causes, None)
            findings += [finding.model_copy(update={"follows": follows}) for finding in own]
        return findings + self._max_wer(NATIVE, self._facts.limits, self._native_errors)

    def _wer_increase(self, spec: CandidateSpec, judge: CandidateJudge) -> list[Finding]:
        allowed = spec.limits.max_wer_increase
        groups = self._scorer.increases(self._native_errors, judge.word_errors, allowed) if judge.wer_may_differ else []
        headline = f"its WER is above native's by more than max_wer_increase ({allowed:g})"
        return wer_finding("wer-increase", spec.name, headline, groups, "\n".join(judge.notes))

    def _max_wer(self, name: str, limits: Limits, counts: Counts) -> list[Finding]:
        findings = []
        limit = limits.max_wer
        repeats_native = name != NATIVE and counts == self._native_errors and limit == self._facts.limits.max_wer
        if limit is not None and len(self._cases) == len(self._facts.cases) and not repeats_native:
            rates = {group: summary.wer for group, summary in self._scorer.summaries(counts, {}).items()}
            groups = [f"{group}: {wer:.1%} (max_wer {limit:.1%})" for group, wer in rates.items() if wer > limit]
            groups += ["no clip has a human transcript"] if self._scorer.unscored else []
            findings += wer_finding("wer-limit", name, "its WER is not within max_wer", groups)
        return findings

    def _lost_timestamps(self) -> list[Finding]:
        # A window that was cut at the length limit may only not have reached its timestamp.
        spoken = {
            case: trace.transcript
            for case, trace in self._native.items()
            if trace.text and any(window.text and window.stop == "eos" for window in trace.windows)
        }
        untimed = [case for case in self._order if (transcript := spoken.get(case)) and not transcript.is_timed]
        if not self._observations.reference.gives_timestamps or 2 * len(untimed) <= len(spoken):
            return []
        message = (
            f"the model no longer gives timestamps: it ends no segment in {len(untimed)} of {len(spoken)} clips\n"
            "A fine-tune forgets them if its labels have none. Train with timestamps in some of the labels, "
            "or leave them out of `generate`."
        )
        return [
            Finding(
                code="timestamps-lost",
                pipeline=NATIVE,
                stage="reference",
                case=untimed[0],
                cases=untimed,
                message=message,
            )
        ]

    def _notes(self) -> Iterator[str]:
        reference = self._observations.reference
        yield from reference.notes
        cut = [
            case for case in self._cases if len((trace := self._native[case.id]).windows) > 1 and not trace.transcript
        ]
        if cut and reference.window:
            yield (
                f"The model hears {reference.window / reference.sample_rate:g} s at a time, so "
                f"{count(len(cut), 'longer clip')} went through every pipeline in equal parts."
            )

    def _golden_now(self) -> Golden:
        assert self._facts.header.golden
        cases = {
            case.id: golden_case(
                self._native[case.id],
                self._facts.inputs[case.id],
                case.reference_text,
                case.language,
                self._native_errors.get(case.id),
                self._observations.reference.gives_timestamps,
            )
            for case in sorted(self._cases, key=lambda case: case.id)
        }
        return self._facts.header.golden.model_copy(update={"cases": cases})

    def _against_golden(self) -> tuple[list[Finding], dict[str, str]]:
        facts, allow_ties = self._facts, self._facts.limits.allow_ties
        if not facts.has_golden_file:
            return [], {}
        wer = wer_change(self._scorer, facts.golden, self._now) if facts.golden else []
        findings, changed = golden_findings(facts.golden, self._now, {case.id for case in facts.cases}, allow_ties, wer)
        return findings + (
            regression(self._scorer, facts.golden, self._now, allow_ties) if facts.golden else []
        ), changed

    def _native_result(self, changed: dict[str, str]) -> PipelineResult:
        cases = {case: transcript_result(case, self._native[case], self._native_errors) for case in self._order}
        failed = {
            case: cases[case].model_copy(update={"status": "fail", "stage": "golden", "message": message})
            for case, message in changed.items()
        }
        return PipelineResult(description="the trained model, run stock", cases=cases | failed)

    def _concluded(self, name: str, result: PipelineResult, counts: Counts, findings: list[Finding]) -> PipelineResult:
        run, own = self._observations.pipelines[name], [finding for finding in findings if finding.pipeline == name]
        by_language = self._scorer.summaries(counts, self._recorded_errors)
        overall = by_language.pop(OVERALL, None)
        return result.model_copy(
            update={
                "verdict": "fail" if own else "error" if run.error else "pass",
                "follows": own[0].follows if own else None,
                "problem": run.error,
                "wer": overall and overall.wer,
                "wer_overall": overall,
                "wer_by_language": by_language,
                "chrf": self._scorer.chrf(run.traces) if self._observations.reference.takes_text else None,
                "computed": run.computed,
                "reused": run.reused,
                "seconds": round(run.seconds, 2) if run.computed else None,
            }
        )

    def _case_infos(self) -> dict[str, CaseInfo]:
        recorded = self._facts.golden.cases if self._facts.golden else {}
        return {
            case.id: CaseInfo(
                language=case.language,
                source_text=case.source_text,
                reference_text=case.reference_text,
                golden_text=recorded[case.id].text if case.id in recorded else None,
            )
            for case in self._cases
        } | {probe.id: CaseInfo(probe=True, description=probe.description) for probe in self._probes}

    def _not_checked(self) -> Iterator[str]:
        yield from (f"{case} was not run: {why}" for case in self._order if (why := self._native[case].not_applicable))
        if not self._facts.has_golden_file:
            yield "No golden: a change in the trained model's own transcripts, or in its WER, would not show."
        if unscored := sum(case.reference_text is None for case in self._cases):
            yield f"No WER for {count(unscored, 'case')} without a human transcript."
