"""What the page picks out of the results: each suite's rungs, and its worst clips."""

import heapq
from dataclasses import dataclass

from harness.report import phrases
from harness.results import PipelineResult, Results, Stage, SuiteResult, WordErrors
from harness.wording import count

_WORST_CLIPS = 5


@dataclass(frozen=True)
class Rung:
    name: str
    pipeline: PipelineResult
    stage: Stage | None
    """Of its first finding."""
    is_first_broken: bool

    @property
    def state(self) -> str:
        if self.pipeline.verdict == "pass":
            return "Passed"
        if self.pipeline.follows:
            return f"Follows from {self.pipeline.follows}"
        if self.pipeline.verdict == "error":
            return phrases.VERDICT_TITLES["error"]
        state = "First broken rung" if self.is_first_broken else "Failed"
        return f"{state}: {self.stage}" if self.stage else state


def failures_first(results: Results) -> list[tuple[str, SuiteResult]]:
    return sorted(results.suites.items(), key=lambda item: item[1].verdict == "pass")


def suite_facts(suite: SuiteResult) -> list[str]:
    probes = sum(case.probe for case in suite.cases.values())
    cases = count(len(suite.cases), "case") + (f", including {count(probes, 'probe')}" if probes else "")
    return list(filter(None, [suite.model, cases, "" if suite.complete else "partial run"]))


def rungs(suite: str, results: Results) -> list[Rung]:
    pipelines = results.suites[suite].pipelines
    first_broken = next((name for name, one in pipelines.items() if one.verdict != "pass" and not one.follows), None)
    stages = {finding.pipeline: finding.stage for finding in reversed(results.findings) if finding.suite == suite}
    return [Rung(name, pipeline, stages.get(name), name == first_broken) for name, pipeline in pipelines.items()]


def scored_suites(results: Results) -> list[tuple[str, SuiteResult]]:
    return [
        (name, suite)
        for name, suite in results.suites.items()
        if any(pipeline.wer_overall for pipeline in suite.pipelines.values())
    ]


def languages(suite: SuiteResult) -> list[str]:
    return sorted({language for pipeline in suite.pipelines.values() for language in pipeline.wer_by_language})


def worst_clips(suite: SuiteResult) -> list[tuple[str, str, WordErrors]]:
    """Each clip once, with the pipeline that did worst on it."""
    worst: dict[str, tuple[str, str, WordErrors]] = {}
    for name, pipeline in suite.pipelines.items():
        for case, result in pipeline.cases.items():
            counts = result.word_errors
            if counts and counts.errors > (worst[case][2].errors if case in worst else 0):
                worst[case] = case, name, counts
    return heapq.nlargest(_WORST_CLIPS, worst.values(), key=lambda clip: clip[2].errors)
