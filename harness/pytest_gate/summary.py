"""The gate's part of pytest's output, which shows each cause once, however many tests it fails."""

from collections.abc import Generator
from typing import Any

import pytest

from harness.pytest_gate.items import GateItem
from harness.wording import count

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
