"""Runs each suite once for all its tests, under xdist too, and writes one report."""

import sys
import tempfile
from contextlib import closing, nullcontext, suppress
from pathlib import Path
from typing import Any

import pytest
from filelock import FileLock

from harness.errors import CannotCheckError, explain
from harness.files import relative, write_atomically
from harness.gate import check_suite
from harness.judge.suite import Checked
from harness.progress import ProgressDisplay
from harness.publish import Run
from harness.pytest_gate.items import GateFile, GateItem, Summary, selection_for, tests_of
from harness.redaction import without_secrets
from harness.report.terminal import format_error, format_finding
from harness.suite.config import load_config
from harness.suite.options import Options
from harness.suite.plan import outline

_SHARED = "equivalence_folder"
_PREFIX = "equiv_"


class GateSession:
    def __init__(self, config: pytest.Config, file: Path) -> None:
        self._pytest, self._file = config, file
        switches = {
            name.removeprefix(_PREFIX): v for name, v in vars(config.option).items() if name.startswith(_PREFIX)
        }
        self._options = Options.from_switches(switches, file.parent)
        worker: dict[str, Any] | None = getattr(config, "workerinput", None)
        self._run: Run | None = None
        try:
            if not (worker or any(map(config.getoption, ("collectonly", "setuponly", "setupplan")))):
                self._run = Run(self._options.report)
            self._gate = load_config(file)
            self._tests = {suite: self._tests_of(suite) for suite in self._gate.suites}
        except Exception as error:
            if self._run:
                # If the report cannot be written either, the first error is still the one to tell.
                with suppress(CannotCheckError):
                    self._run.abandon(explain(error))
            raise pytest.UsageError(explain(error)) from None
        # xdist's workers leave each suite's result here, for each other and for the report.
        self._folder = Path(worker[_SHARED]) if worker else self._new_folder()
        self._checked: dict[str, Checked] = {}
        self._items: list[GateItem] = []
        self._is_interrupted = False
        self._summary = Summary()
        config.pluginmanager.register(self._summary)

    def _tests_of(self, suite: str) -> list[tuple[str, str]]:
        try:
            return tests_of(outline(self._gate, suite), self._options.probes)
        except CannotCheckError as error:
            raise CannotCheckError(f"{suite}: {error}") from None

    def _new_folder(self) -> Path:
        folder = tempfile.TemporaryDirectory(prefix="equivalence-")
        self._pytest.add_cleanup(folder.cleanup)
        return Path(folder.name)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SHARED] = str(self._folder)

    def _collector(self, parent: pytest.Collector, path: Path) -> GateFile:
        name = relative(path, self._pytest.rootpath)
        return GateFile.from_parent(parent, path=path, nodeid=name, tests=self._tests, checked=self._result)

    def pytest_collect_file(self, file_path: Path, parent: pytest.Collector) -> GateFile | None:
        is_ours = file_path.name == self._file.name and file_path.samefile(self._file)
        return self._collector(parent, file_path) if is_ours else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session, items: list[pytest.Item]) -> None:
        # `testpaths` or `norecursedirs` can keep pytest from ever seeing the file, and it would exit 0.
        if not any(isinstance(item, GateItem) for item in items):
            items.extend(session.genitems(self._collector(session, self._file)))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._items = [item for item in session.items if isinstance(item, GateItem)]

    def _result_file(self, suite: str) -> Path:
        return self._folder / f"{list(self._gate.suites).index(suite)}.json"

    def _result(self, suite: str) -> Checked:
        if suite not in self._checked:
            file = self._result_file(suite)
            # One suite at a time: each already uses all the cores.
            with FileLock(self._folder / "lock"):
                if not file.exists():
                    self._checked[suite] = without_secrets(self._check(suite))
                    write_atomically(file, self._checked[suite].model_dump_json().encode(), durable=False)
                else:
                    self._checked[suite] = Checked.model_validate_json(file.read_bytes())
        return self._checked[suite]

    def _check(self, suite: str) -> Checked:
        chosen = [(item.pipeline, item.subject) for item in self._items if item.suite == suite]
        capture = self._pytest.pluginmanager.getplugin("capturemanager")
        with (
            capture.global_and_fixture_disabled() if capture else nullcontext(),
            closing(ProgressDisplay(sys.stderr, starts_mid_line=True)) as progress,
        ):
            return check_suite(self._gate, suite, self._options, progress, selection_for(chosen, self._tests[suite]))

    def pytest_keyboard_interrupt(self) -> None:
        self._is_interrupted = True

    def pytest_internalerror(self) -> None:
        self._is_interrupted = True

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._run:
            return
        # xdist and --stepwise stop at a failure by way of an interrupt.
        stopped_at_failure = (
            bool(session.shouldstop) or 0 < (self._pytest.getoption("maxfail") or 0) <= session.testsfailed
        )
        try:
            if self._is_interrupted and not stopped_at_failure:
                self._run.abandon("pytest was interrupted.")
            else:
                session.exitstatus = self._publish(self._run, stopped_at_failure) or session.exitstatus
        except Exception as error:
            self._summary.lines, session.exitstatus = [format_error(explain(error))], pytest.ExitCode.USAGE_ERROR

    def _publish(self, run: Run, is_partial: bool) -> pytest.ExitCode:
        """The gate's own exit status: the cause of a failure may lie in a test that was not selected."""
        checked = {suite: self._result(suite) for suite in self._gate.suites if self._result_file(suite).exists()}
        if is_partial:
            for one in checked.values():
                one.result.complete, one.result.golden = False, None
        results, self._summary.lines = run.finish(self._gate, self._options, checked)
        self._summary.findings = list(map(format_finding, results.findings))
        if not checked or results.verdict == "pass":
            return pytest.ExitCode.OK
        return pytest.ExitCode.TESTS_FAILED if results.verdict == "fail" else pytest.ExitCode.USAGE_ERROR
