"""Gathers checked suites into results, records their goldens, and writes the reports."""

import shutil
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from harness.errors import CannotCheckError
from harness.execution.machine import environment
from harness.files import relative, write_atomically
from harness.goldens import record_goldens
from harness.judge.suite import Checked, worst
from harness.phases.attachments import SAVED_INPUTS
from harness.redaction import without_secrets
from harness.report.html import render_html
from harness.report.markdown import render_markdown
from harness.report.terminal import format_summary
from harness.results import Results
from harness.suite.config import Config
from harness.suite.options import Options

_REPORTS = ("results.json", "index.html", "summary.md")


def write_reports(results: Results, folder: Path) -> Results:
    """Gives the results as they were written."""
    results = without_secrets(results)
    text = results.model_dump_json()
    contents = dict(zip(_REPORTS, (text, render_html(results), render_markdown(results)), strict=True))
    # results.json goes last, so that it never says more than the pages beside it.
    for name in reversed(_REPORTS):
        write_atomically(folder / name, contents[name].encode(), durable=False)
    return results


class Run:
    def __init__(self, report: Path) -> None:
        """Takes down earlier reports at once, so that none can be taken for this run's if it is cut short."""
        self._report, self._started = report, datetime.now(UTC)
        try:
            for name in (*_REPORTS, "compare.html"):
                (report / name).unlink(missing_ok=True)
        except OSError as error:
            raise CannotCheckError(
                f"{error.filename}: cannot be replaced: {error.strerror}. Give --report a folder that can be written."
            ) from None
        shutil.rmtree(report / SAVED_INPUTS, ignore_errors=True)
        self.abandon("The run has not finished.")

    def _results(self, **facts: object) -> Results:
        seconds = round((datetime.now(UTC) - self._started).total_seconds(), 2)
        when = self._started.isoformat(timespec="seconds")
        return Results.model_validate(facts | {"environment": environment(), "started": when, "seconds": seconds})

    def abandon(self, why: str) -> Results:
        return write_reports(self._results(verdict="error", complete=False, error=why), self._report)

    def finish(self, config: Config, options: Options, checked: Mapping[str, Checked]) -> tuple[Results, list[str]]:
        """The results, and the last lines to print."""
        results = self._results(
            verdict=worst([one.result.verdict for one in checked.values()]) if checked else "error",
            complete=set(checked) == set(config.suites) and all(one.result.complete for one in checked.values()),
            error=None if checked else "No test of the gate was run.",
            findings=[finding for one in checked.values() for finding in one.findings],
            suites={name: one.result for name, one in checked.items()},
        )
        said: list[str] = []
        if options.update:
            said, recorded_all = record_goldens(config, results, options.accept_regression)
            if not recorded_all and results.verdict == "pass":
                results.verdict, results.error = "error", "A golden was not recorded."
        results = write_reports(results, self._report)
        return results, [*said, f"Report: {relative(self._report / 'index.html')}", format_summary(results)]
