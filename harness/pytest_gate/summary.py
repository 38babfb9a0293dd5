"""The gate's part of pytest's output, in which one cause reads as one however many tests it fails."""

from collections.abc import Generator
from typing import Any

import pytest

from harness.pytest_gate.items import GateItem

# An attribute of the report, because xdist sends those along and junit files leave them out.
_ECHO = "equivalence_echo"


class Summary:
    def __init__(self) -> None:
        self.findings: list[str] = []
        self.lines: list[str] = []
        self._failures: list[str] = []
        self._echoes = 0

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.failed and isinstance(item, GateItem):
            setattr(report, _ECHO, item.is_echo)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_list_only_causes(self, terminalreporter: Any) -> Generator[None, None, None]:
        """Echoes are left out of the lists of failures, and still count as failed."""
        failed = terminalreporter.stats.get("failed")
        if not (failed and self.lines):
            return (yield)
        causes = terminalreporter.stats["failed"] = [report for report in failed if not getattr(report, _ECHO, False)]
        self._echoes = len(failed) - len(causes)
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
        if self._echoes:
            unseen.append(f"Not listed: {self._echoes} of the failed tests, which only repeat a cause.")
        terminalreporter.write_line("\n".join([*unseen, *self.lines]))
