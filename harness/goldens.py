"""The file `golden/<suite>.json`: reads it, and records a finished run in it unless that must not become the golden."""

import json
import re
from collections.abc import Mapping
from pathlib import Path, PurePath

from pydantic import ValidationError

from harness.clips.case import Case
from harness.clips.validation import former_ids, nfc
from harness.errors import CannotCheckError
from harness.execution.cache import key
from harness.execution.machine import environment
from harness.files import TOO_DEEP, remove_partials, sha256, write_atomically
from harness.judge.golden import DIGEST_LENGTH, is_recordable, regression, suite_changes, wer_change
from harness.judge.normalise import normaliser_name
from harness.judge.wer import Scorer
from harness.results import Finding, Golden, Results, SuiteResult
from harness.suite.config import Config, Suite
from harness.suite.inventory import input_digests
from harness.suite.plan import cases_of
from harness.wording import count, names

FORMAT = 1
# JSON escapes the line breaks in strings, so this matches only lists of numbers.
_NUMBER_LIST = re.compile(r"\[\n\s+((?:(?:-?\d+|null),?\n\s+)+)\]")
_SHOWN_CHANGES = 20


def read_golden(file: Path) -> Golden | None:
    remedy = "Restore it from version control, or delete it and record again."
    try:
        text = file.read_text(encoding="utf-8-sig")
        if conflict := re.search(r"^(<{7}|={7}|>{7})", text, re.MULTILINE):
            line = text.count("\n", 0, conflict.start()) + 1
            raise CannotCheckError(f"{file}:{line}: holds merge-conflict markers. Keep one side, then record again.")
        table = json.loads(text)
        if isinstance(table, dict) and isinstance(version := table.get("format"), int) and version > FORMAT:
            raise CannotCheckError(
                f"{file}: has format {version}, newer than this version reads ({FORMAT}). Upgrade equivalence-harness."
            )
        return Golden.model_validate(table)
    except FileNotFoundError:
        return None
    except ValidationError as error:
        problem = error.errors()[0]
        raise CannotCheckError(f"{file}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}. {remedy}") from None
    except (OSError, ValueError) as error:
        raise CannotCheckError(f"{file}: cannot be read as JSON: {error}. {remedy}") from None
    except RecursionError:
        raise CannotCheckError(f"{file}: {TOO_DEEP} {remedy}") from None


def with_current_ids(golden: Golden, cases: list[Case]) -> Golden:
    """The golden with each case under the id that it has now, if it was recorded under a former one."""
    former, renamed = former_ids(cases), {}
    for name, entry in golden.cases.items():
        current = former.get(name, nfc(name))
        renamed[name if current in golden.cases or current in renamed else current] = entry
    return golden.model_copy(update={"cases": dict(sorted(renamed.items()))})


def golden_text(golden: Golden) -> str:
    table = golden.model_dump(mode="json")
    table["cases"] = {
        case: {k: v for k, v in entry.items() if v not in (None, []) or k == "tokens"}
        for case, entry in table["cases"].items()
    }
    text = json.dumps(table, ensure_ascii=False, indent=2)
    return _NUMBER_LIST.sub(lambda match: f"[{' '.join(match[1].split())}]", text) + "\n"


def golden_header(suite: Suite, artefacts: Mapping[str, Mapping[str, str]]) -> Golden:
    """A golden of this suite, still without cases."""

    def portable(name: str) -> str:
        return PurePath(name).name if PurePath(name).is_absolute() else name

    model = {"model": portable(suite.model)} | ({"adapter": portable(suite.adapter)} if suite.adapter else {})
    model |= {f"{role} files": key(artefacts[role])[:16] for role in ("model", "adapter") if role in artefacts}
    told = {"revision", "language", "source_language", "system", "prompt", "generate", "sample_rate"}
    return Golden(
        model=model,
        settings=suite.model_dump(mode="json", include=told, exclude_defaults=True),
        normaliser=normaliser_name(suite.normaliser),
        environment=environment(),
        cases={},
    )


def record_goldens(config: Config, results: Results, accept_regression: bool) -> tuple[list[str], bool]:
    """What happened, a line each, and whether every suite was recorded."""
    said, recorded_all = [], bool(results.suites)
    for name, result in results.suites.items():
        file = config.golden_path(name)
        if name not in config.suites or not file:
            reason: str | None = f"{config.file} has no such suite"
        elif not (reason := _unfinished(result, [one for one in results.findings if one.suite == name])):
            assert result.golden
            suite, cases = config.suites[name], cases_of(config, name)
            new = with_current_ids(result.golden, cases)
            reason = _outdated(suite, cases, result, new)
            if not (reason or accept_regression):
                reason = _regression(file, suite, cases, new)
            if not reason:
                said += _record(file, suite, cases, new)
        if reason:
            said.append(f"{name}: golden not updated: {reason}")
            recorded_all = False
    return said, recorded_all


def _unfinished(result: SuiteResult, findings: list[Finding]) -> str | None:
    if result.error:
        return "the suite could not be checked"
    if not (result.complete and result.golden):
        return "only part of the suite ran"
    if blocking := [finding for finding in findings if not is_recordable(finding, accept_regression=True)]:
        return f"the pipeline {blocking[0].pipeline} fails at `{blocking[0].stage}`. Fix that first."
    return None


def _outdated(suite: Suite, cases: list[Case], result: SuiteResult, golden: Golden) -> str | None:
    """The run may have been made elsewhere, or before an edit."""
    if changed := suite_changes(golden_header(suite, result.artefacts), golden):
        return f"the run was made with another {', '.join(changed)} than the suite has now. Run it again."
    if changed := _other_inputs(cases, golden):
        return f"the run was made with other clips than the suite has now ({names(changed, 8)}). Run it again."
    return None


def _other_inputs(cases: list[Case], golden: Golden) -> list[str]:
    """The cases that are not, here and now, what they were in that run."""
    digests = input_digests(cases, sha256)
    here = {case.id: (digests[case.id][:DIGEST_LENGTH], case.reference_text, case.language) for case in cases}
    there = {name: (entry.input, entry.reference_text, entry.language) for name, entry in golden.cases.items()}
    return [name for name in here | there if here.get(name) != there.get(name)]


def _regression(file: Path, suite: Suite, cases: list[Case], new: Golden) -> str | None:
    """Against the golden as it is now: the run may have had another, or none."""
    if not (old := read_golden(file)):
        return None
    found = regression(Scorer(cases, suite.normaliser), with_current_ids(old, cases), new, suite.allow_ties)
    return found[0].message if found else None


def _record(file: Path, suite: Suite, cases: list[Case], golden: Golden) -> list[str]:
    """Gives what changed, a line each."""
    remove_partials(file)
    stored = read_golden(file)
    if stored and stored.cases == golden.cases and not suite_changes(stored, golden):
        return [f"{file.name} is up to date"]
    write_atomically(file, golden_text(golden).encode())
    lines = [f"recorded {count(len(golden.cases), 'case')} in {file.parent.name}/{file.name}"]
    if not stored:
        return lines
    old = with_current_ids(stored, cases)
    changes = wer_change(Scorer(cases, suite.normaliser), old, golden)
    changes += [f"changed: {name}" for name in suite_changes(old, golden)]
    if renamed := [case for case in old.cases if case not in stored.cases]:
        changes.append(f"renamed {count(len(renamed), 'case')}: {names(renamed)}")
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
