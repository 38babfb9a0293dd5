"""A test for each suite, pipeline and case, and one for each check that is about no single case."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

from harness.clips.case import CHECK_PREFIX, is_probe
from harness.judge.suite import Checked
from harness.report.terminal import format_finding
from harness.results import NATIVE, Finding, PipelineResult
from harness.suite.options import WHOLE, Selection
from harness.suite.plan import Outline
from harness.wording import count

_CHECKS = REFERENCE, GOLDEN, WER, FILES, PROBES = [
    CHECK_PREFIX + name for name in ("reference", "golden", "wer", "files", "probes")
]


def tests_of(outline: Outline, probes: bool) -> list[tuple[str, str]]:
    """The pipeline and subject of each of a suite's tests."""
    cases = [case.id for case in outline.cases]
    native = [REFERENCE, *cases, GOLDEN, WER]
    candidate = [FILES, *cases, PROBES, WER] if probes else [FILES, *cases, WER]
    return [(name, subject) for name in outline.pipelines for subject in (native if name == NATIVE else candidate)]


def selection_for(chosen: Sequence[tuple[str, str]], every: Sequence[tuple[str, str]]) -> Selection:
    if set(chosen) == set(every):
        return WHOLE
    subjects = frozenset(subject for _, subject in chosen)
    return Selection(
        subjects.difference(_CHECKS),
        frozenset(pipeline for pipeline, _ in chosen),
        all_cases=bool(subjects & {GOLDEN, WER}),
        all_probes=PROBES in subjects,
    )


def _check_for(finding: Finding) -> str:
    """The test that reports a finding in full."""
    if finding.stage in ("golden", "wer"):
        return GOLDEN if finding.stage == "golden" else WER
    if finding.case:
        return PROBES if is_probe(finding.case) else finding.case
    return REFERENCE if finding.pipeline == NATIVE else FILES


class GateItem(pytest.Item):
    def __init__(
        self, *, suite: str, pipeline: str, subject: str, checked: Callable[[str], Checked], **rest: Any
    ) -> None:
        super().__init__(name=f"{suite}/{pipeline}/{subject}", **rest)
        self.suite, self.pipeline, self.subject = suite, pipeline, subject
        self.is_echo = False
        """Whether it failed for a cause that another test, or the summary, reports."""
        self._checked = checked
        self.add_marker("equivalence")

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name

    def runtest(self) -> None:
        checked = self._checked(self.suite)
        findings = [finding for finding in checked.findings if finding.pipeline == self.pipeline]
        if own := [format_finding(finding) for finding in findings if _check_for(finding) == self.subject]:
            pytest.fail("\n\n".join(own), pytrace=False)
        pipeline = checked.result.pipelines.get(self.pipeline)
        if pipeline and not pipeline.problem:
            echoes = self._echoes(pipeline, findings)
        else:
            echoes = [f"could not be checked: {pipeline.problem if pipeline else checked.result.error}"]
        if echoes:
            self.is_echo = True
            pytest.fail("\n\n".join(echoes), pytrace=False)

    def _echoes(self, pipeline: PipelineResult, findings: list[Finding]) -> list[str]:
        if self.subject == FILES:
            return [format_finding(finding) for finding in findings if finding.in_files]
        if self.subject == PROBES:
            cases = list(filter(is_probe, pipeline.cases))
        elif self.subject in _CHECKS:
            return []
        elif self.subject in pipeline.cases:
            cases = [self.subject]
        else:
            return [f"not run, because {findings[0].message if findings else 'native failed on this case'}"]
        failed = {case: result for case in cases if (result := pipeline.cases[case]).status == "fail"}
        return [f"{case}: {result.stage}: {result.message}" for case, result in failed.items()]


class GateFile(pytest.File):
    def __init__(
        self, *, tests: Mapping[str, list[tuple[str, str]]], checked: Callable[[str], Checked], **rest: Any
    ) -> None:
        super().__init__(**rest)
        self._tests, self._checked = tests, checked

    def collect(self) -> Iterator[GateItem]:
        for suite, tests in self._tests.items():
            for pipeline, subject in tests:
                yield GateItem.from_parent(self, suite=suite, pipeline=pipeline, subject=subject, checked=self._checked)


# Set as an attribute of the test's report: xdist sends those to its controller, and junit files leave them out.
_REPEATS = "equivalence_repeats_a_cause"


class Summary:
    def __init__(self) -> None:
        self.findings: list[str] = []
        self.lines: list[str] = []
        self._failures: list[str] = []
        self._repeats = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and isinstance(item, GateItem):
            setattr(report, _REPEATS, item.is_echo)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_list_only_causes(self, terminalreporter: Any) -> Generator[None, None, None]:
        """Tests that repeat a cause are left out of the lists of failures, and still count as failed."""
        failed = terminalreporter.stats.get("failed")
        if not (failed and self.lines):
            return (yield)
        causes = terminalreporter.stats["failed"] = [
            report for report in failed if not getattr(report, _REPEATS, False)
        ]
        self._repeats = len(failed) - len(causes)
        if terminalreporter.config.getoption("tbstyle") not in ("no", "line"):
            self._failures = [report.longreprtext for report in causes]
        try:
            return (yield)
        finally:
            terminalreporter.stats["failed"] = failed

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self.lines:
            return
        terminalreporter.section("equivalence")
        unseen = [finding for finding in self.findings if not any(finding in shown for shown in self._failures)]
        if self._repeats:
            unseen.append(f"Not listed: {count(self._repeats, 'more test')} that failed for the same reasons.")
        terminalreporter.write_line("\n".join([*unseen, *self.lines]))
