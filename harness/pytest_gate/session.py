"""Runs each suite once for all its tests, under xdist too, and writes one report."""

import shutil
import sys
import tempfile
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

import pytest
from filelock import FileLock

from harness.config import load_config
from harness.engine.attachments import relative
from harness.engine.gate import Checked, Options, Selection, check_suite
from harness.engine.publish import Run, without_secrets
from harness.errors import CannotCheckError
from harness.progress import ProgressDisplay
from harness.pytest_gate.items import GOLDEN, PROBES, WER, GateFile, GateItem
from harness.report.terminal import format_finding, format_summary

_SHARED = "equivalence_folder"


class GateSession:
    def __init__(self, config: pytest.Config, file: Path) -> None:
        self._pytest, self._file = config, file
        switches = {
            name.removeprefix("equiv_"): value
            for name, value in vars(config.option).items()
            if name.startswith("equiv_")
        }
        self._options = Options.from_switches(switches, file.parent)
        self._worker: dict[str, Any] | None = getattr(config, "workerinput", None)
        self._run: Run | None = None
        self._checked: dict[str, Checked] = {}
        self._items: list[GateItem] = []
        self._summary: list[str] = []
        try:
            if not (self._worker or config.getoption("collectonly")):
                self._run = Run(self._options.report)
            self._gate = load_config(file)
        except CannotCheckError as error:
            if self._run:
                self._run.abandon(str(error))
            raise pytest.UsageError(str(error)) from None
        # xdist's workers leave each suite's result here, for each other and for the report.
        self._folder = Path(self._worker[_SHARED] if self._worker else tempfile.mkdtemp(prefix="equivalence-"))
        # Otherwise `testpaths` could keep pytest from ever seeing the file, and it would exit 0.
        here = config.invocation_params.dir
        if file not in [(here / argument.partition("::")[0]).resolve() for argument in config.args]:
            config.args.append(str(file))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SHARED] = str(self._folder)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> GateFile | None:
        if file_path.name != self._file.name or file_path.resolve() != self._file:
            return None
        return GateFile.from_parent(
            parent, path=file_path, gate=self._gate, probes=self._options.probes, checked=self._result
        )

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed and self._run:
            self._run.abandon(report.longreprtext)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._items = [item for item in session.items if isinstance(item, GateItem)]

    def _selection(self, suite: str) -> Selection:
        items = [item for item in self._items if item.suite == suite]
        subjects = {item.subject for item in items}
        pipelines = frozenset(item.pipeline for item in items)
        cases = frozenset(subject for subject in subjects if not subject.startswith("check:"))
        return Selection(cases, pipelines, all_cases=bool(subjects & {GOLDEN, WER}), all_probes=PROBES in subjects)

    def _result_file(self, suite: str) -> Path:
        return self._folder / f"{list(self._gate.suites).index(suite)}.json"

    def _result(self, suite: str) -> Checked:
        if suite not in self._checked:
            file = self._result_file(suite)
            # One suite at a time: each already uses all the cores.
            with FileLock(self._folder / "lock"):
                if not file.exists():
                    file.write_text(without_secrets(self._check(suite).model_dump_json()), encoding="utf-8")
            self._checked[suite] = Checked.model_validate_json(file.read_bytes())
        return self._checked[suite]

    def _check(self, suite: str) -> Checked:
        capture = self._pytest.pluginmanager.getplugin("capturemanager")
        with (
            capture.global_and_fixture_disabled() if capture else nullcontext(),
            closing(ProgressDisplay(sys.stderr, starts_mid_line=True)) as progress,
        ):
            return check_suite(self._gate, suite, self._options, progress, self._selection(suite))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._run or (
            session.exitstatus in (pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR)
            and not session.shouldfail
            and not self._pytest.getoption("maxfail")
        ):
            return
        checked = {suite: self._result(suite) for suite in self._gate.suites if self._result_file(suite).exists()}
        if not checked and session.testsfailed:
            return
        if self._stopped_early(session):
            for one in checked.values():
                one.result.complete, one.result.golden = False, None
        try:
            results, said = self._run.finish(self._gate, self._options, checked)
        except CannotCheckError as error:
            self._summary, session.exitstatus = [f"ERROR {error}"], pytest.ExitCode.USAGE_ERROR
            return
        self._summary = [
            *map(format_finding, results.findings),
            *said,
            f"Report: {relative(self._options.report / 'index.html')}",
            format_summary(results),
        ]
        if checked and results.verdict == "error":
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        elif results.verdict == "fail" and not session.exitstatus:
            # The cause may lie in a test that was not selected.
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _stopped_early(self, session: pytest.Session) -> bool:
        return 0 < (self._pytest.getoption("maxfail") or 0) <= session.testsfailed

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary:
            terminalreporter.section("equivalence")
            terminalreporter.write_line("\n".join(self._summary))

    def pytest_unconfigure(self) -> None:
        if not self._worker:
            shutil.rmtree(self._folder, ignore_errors=True)
