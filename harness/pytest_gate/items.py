"""A test for each suite, pipeline and case, and one for each check that is about no single case."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from harness.config import Config
from harness.engine.gate import Checked
from harness.engine.outline import outline
from harness.errors import CannotCheckError
from harness.judge.tolerance import is_probe
from harness.report.terminal import format_finding
from harness.results import NATIVE, Finding

# No case can have such an id.
REFERENCE, GOLDEN, WER, FILES, PROBES = (f"check:{name}" for name in ("reference", "golden", "wer", "files", "probes"))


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
        self._checked = checked
        self.add_marker("equivalence")

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name

    def runtest(self) -> None:
        if problems := self._problems(self._checked(self.suite)):
            pytest.fail("\n\n".join(problems), pytrace=False)

    def _problems(self, checked: Checked) -> list[str]:
        if not (pipeline := checked.result.pipelines.get(self.pipeline)) or pipeline.problem:
            reason = pipeline.problem if pipeline else checked.result.error
            return [f"could not be checked: {reason if self.subject in (REFERENCE, FILES) else 'see the summary'}"]
        findings = [finding for finding in checked.findings if finding.pipeline == self.pipeline]
        if own := [format_finding(finding) for finding in findings if _check_for(finding) == self.subject]:
            return own
        cases = [case for case in pipeline.cases if is_probe(case)] if self.subject == PROBES else [self.subject]
        if self.subject in (REFERENCE, GOLDEN, WER, FILES):
            return []
        if not (self.subject == PROBES or self.subject in pipeline.cases):
            return [f"not run, because {findings[0].message if findings else 'native failed on this case'}"]
        failed = {case: result for case in cases if (result := pipeline.cases[case]).status == "fail"}
        return [f"{case}: {result.stage}: {result.message}" for case, result in failed.items()]


class GateFile(pytest.File):
    def __init__(self, *, gate: Config, probes: bool, checked: Callable[[str], Checked], **rest: Any) -> None:
        super().__init__(**rest)
        self._gate, self._probes, self._checked = gate, probes, checked

    def collect(self) -> Iterator[GateItem]:
        for suite in self._gate.suites:
            try:
                found = outline(self._gate, suite)
            except CannotCheckError as error:
                raise self.CollectError(f"{suite}: {error}") from None
            cases = [case.id for case in found.cases]
            for pipeline in found.pipelines:
                if pipeline == NATIVE:
                    subjects = [REFERENCE, *cases, GOLDEN, WER]
                else:
                    subjects = [FILES, *cases, *[PROBES] * self._probes, WER]
                for subject in subjects:
                    yield GateItem.from_parent(
                        self, suite=suite, pipeline=pipeline, subject=subject, checked=self._checked
                    )
