"""Runs `equiv` inside the test's process, so that all runs share one import of torch."""

import contextlib
import io
import os
from dataclasses import dataclass
from pathlib import Path

from devkit.projects import results_in
from harness.cli import main
from harness.results import Results


@dataclass
class Outcome:
    status: int
    output: str
    results: Results | None

    @property
    def findings(self):
        return self.results.findings

    @property
    def suite(self):
        (suite,) = self.results.suites.values()
        return suite

    @property
    def causes(self):
        """The pipeline and stage of each finding that follows from no other."""
        return [(finding.pipeline, finding.stage) for finding in self.findings if not finding.follows]


def equiv(folder, *arguments, diagnosis=False):
    """Runs the command in that folder. Most tests plant faults to see the verdict, and need no diagnosis."""
    arguments += ("--no-diagnosis",) * (arguments[:1] == ("check",) and not diagnosis)
    if "PYTEST_XDIST_WORKER" in os.environ and arguments[:1] in (("check",), ("export",)):
        # The other cores are busy, and a second worker would only load each model again.
        arguments = (arguments[0], "--workers=1", *arguments[1:])
    output = io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = main([str(argument) for argument in arguments])
    file = Path(folder) / "reports" / "results.json"
    return Outcome(status, output.getvalue(), results_in(folder) if file.exists() else None)


def check(folder, *switches, **flags):
    """`equiv check` on one suite from flags: `check(tmp_path, "--no-probes", model=..., clips=...)`."""
    return equiv(folder, "check", *switches, *(f"--{key.replace('_', '-')}={value}" for key, value in flags.items()))
