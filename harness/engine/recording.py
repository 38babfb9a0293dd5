"""Turns a finished run into goldens, unless it must not become one."""

from pathlib import Path

from harness.cases.case import Case
from harness.config import Config
from harness.engine.cache import Cache, default_root
from harness.engine.goldens import golden_text, heading, read_golden
from harness.engine.inventory import input_digests
from harness.engine.outline import cases_of
from harness.files import write_atomically
from harness.judge.golden import DIGEST_LENGTH, suite_changes
from harness.judge.recording import is_recordable
from harness.judge.scoring import Scorer
from harness.judge.suite import regression
from harness.results import Finding, Golden, Results, SuiteResult
from harness.wording import names

_SHOWN_CHANGES = 20


def record_goldens(config: Config, results: Results, accept_regression: bool) -> tuple[list[str], bool]:
    """What happened, a line each, and whether every suite was recorded."""
    said, recorded_all = [], bool(results.suites)
    for name, result in results.suites.items():
        file = config.golden_path(name)
        if name not in config.suites or not file:
            reason: str | None = f"{config.file} has no such suite"
        else:
            findings = [finding for finding in results.findings if finding.suite == name]
            reason = _refusal(config, name, result, findings, accept_regression)
        if reason:
            said.append(f"{name}: NOT RECORDED: {reason}")
            recorded_all = False
        else:
            assert file
            assert result.golden
            said += _record(file, result.golden)
    return said, recorded_all


def _refusal(
    config: Config, name: str, result: SuiteResult, findings: list[Finding], accept_regression: bool
) -> str | None:
    """Why this result must not become the golden. It may have been made elsewhere, or before an edit."""
    if result.error:
        return "the suite could not be checked"
    if not (result.complete and result.golden):
        return "only part of the suite ran"
    blocking = [finding for finding in findings if not is_recordable(finding, accept_regression=True)]
    if blocking:
        return f"{blocking[0].pipeline} fails at `{blocking[0].stage}`; mend that first"
    suite, file, cases = config.suites[name], config.golden_path(name), cases_of(config, name)
    if changed := suite_changes(heading(suite, result.artefacts), result.golden):
        return f"the run was made with another {', '.join(changed)} than the suite has now. Run it again."
    if changed := _other_inputs(cases, result.golden):
        return f"the run was made with other clips than the suite has now ({names(changed, 8)}). Run it again."
    # Against the golden as it is now: the run may have had another, or none.
    old = read_golden(file) if file and not accept_regression else None
    if old and (found := regression(Scorer(cases, suite.normaliser), old, result.golden, suite.allow_ties)):
        return found[0].message
    return None


def _other_inputs(cases: list[Case], golden: Golden) -> list[str]:
    """The cases that are not, here and now, what they were in that run."""
    digests = input_digests(cases, Cache(default_root()).digest)
    here = {case.id: (digests[case.id][:DIGEST_LENGTH], case.reference_text, case.language) for case in cases}
    there = {name: (entry.input, entry.reference_text, entry.language) for name, entry in golden.cases.items()}
    return [name for name in here | there if here.get(name) != there.get(name)]


def _record(file: Path, golden: Golden) -> list[str]:
    """Gives what changed, a line each."""
    old = read_golden(file)
    if old and old.cases == golden.cases and not suite_changes(old, golden):
        return [f"{file.name} is up to date"]
    write_atomically(file, golden_text(golden).encode())
    lines = [f"recorded {len(golden.cases)} cases in {file.parent.name}/{file.name}"]
    if not old:
        return lines
    changes = [f"changed: {name}" for name in suite_changes(old, golden)]
    changes += [f"removed {case}" for case in old.cases if case not in golden.cases]
    for case, new in golden.cases.items():
        if case not in old.cases:
            changes.append(f"added {case}: {new.text!r}")
        elif old.cases[case].text != new.text:
            changes.append(f"{case}: {old.cases[case].text!r} -> {new.text!r}")
        elif fields := [name for name, value in new if getattr(old.cases[case], name) != value]:
            changes.append(f"{case}: changed: {', '.join(fields)}")
    more = [f"and {len(changes) - _SHOWN_CHANGES} more"] if len(changes) > _SHOWN_CHANGES else []
    return lines + [f"  {change}" for change in changes[:_SHOWN_CHANGES] + more]
