"""Which findings a new golden would settle."""

from harness.judge.suite import REGRESSION, worst
from harness.results import NATIVE, Finding, SuiteResult


def is_recordable(finding: Finding, accept_regression: bool) -> bool:
    return finding.stage == "golden" or (accept_regression and finding.message.startswith(REGRESSION))


def excuse(result: SuiteResult, findings: list[Finding], accept_regression: bool) -> list[Finding]:
    """Drops what recording settles, and gives the findings that remain."""
    remaining = [finding for finding in findings if not is_recordable(finding, accept_regression)]
    native = result.pipelines[NATIVE]
    if remaining or result.error:
        # Nothing will be recorded, so the differences from the golden stand.
        remaining = [finding for finding in findings if finding in remaining or finding.cases]
    else:
        for case in native.cases.values():
            if case.stage == "golden":
                case.status, case.stage, case.message = "pass", None, None
    native.verdict = "fail" if any(finding.pipeline == NATIVE for finding in remaining) else "pass"
    result.verdict = worst([pipeline.verdict for pipeline in result.pipelines.values()])
    return remaining
