"""Adds what a reader of the report needs to hear a case, to run it again, and to know which clips ran."""

import functools
import shlex
from collections.abc import Collection
from pathlib import Path

from harness.clips.audio import PREVIEW_RATE, load_audio, make_preview, wav_bytes
from harness.clips.case import Case, probe_name
from harness.clips.manifest import manifests_of
from harness.clips.probes import Item
from harness.execution.cache import Cache, key
from harness.execution.machine import software_key
from harness.files import relative, typed_path, write_atomically
from harness.judge.suite import Checked
from harness.results import Preview
from harness.suite.config import Config
from harness.suite.options import Options
from harness.suite.plan import Plan
from harness.suite.sources import local
from harness.trace import Probe, ReferenceProfile

_FAILING_SECONDS = 2400
_PASSING_SECONDS = 600
SAVED_INPUTS = "probe-inputs"
_RERUN_REPORT = "rerun"


def _rerun_command(config: Config, suite: str, options: Options) -> list[str]:
    """To be run in the suite's root. Its report goes below this run's, which someone is reading."""
    report = options.report / _RERUN_REPORT
    flags = [f"--config={config.file.name}", f"--suite={suite}"] if config.file else options.rerun
    shown = relative(report, config.root) if report.is_relative_to(config.root) else report
    return ["equiv", "check", *flags, *([] if options.audio else ["--no-audio"]), f"--report={shown}"]


def _without_home(folder: Path) -> str:
    """Reports are passed around, and need not name anyone's account."""
    home = typed_path("~")
    return (("~" / folder.relative_to(home)) if folder.is_relative_to(home) else folder).as_posix()


class Attachments:
    def __init__(self, config: Config, suite: str, plan: Plan, options: Options, cache: Cache) -> None:
        self._suite, self._plan, self._options, self._cache = suite, plan, options, cache
        self._suites = len(config.suites)
        self._root, self._command = config.root, _rerun_command(config, suite, options)
        clips = local(config.suites[suite].clips, config.root)
        self._clips_folder = clips if clips.is_dir() else clips.parent
        # Hashed now, since they may be edited while the run goes on.
        self._manifests = {file: cache.digest(file) for file in manifests_of(clips)}
        self._preview = functools.cache(self._stored_or_made)

    def prepare(self) -> None:
        """Makes the previews that a passing run shows. Called while the workers start, when a core would be idle."""
        self._within_budget(self._plan.cases, failing=())

    def added_to(self, checked: Checked, profile: ReferenceProfile) -> Checked:
        result = checked.result
        failing = {
            name for one in result.pipelines.values() for name, case in one.cases.items() if case.status == "fail"
        }
        ran = [case for case in self._plan.cases if case.id in result.cases]
        previews = self._within_budget(ran, failing)
        saved = {probe.id: self._save(probe, profile.sample_rate) for probe in profile.probes if probe.id in failing}
        cases = {
            name: info.model_copy(
                update={
                    "seconds": self._plan.seconds.get(name),
                    "rerun": shlex.join([*self._command, f"--case={name}"]),
                    "preview": previews.get(name),
                    "saved_input": saved.get(name),
                }
            )
            for name, info in result.cases.items()
        }
        findings = [
            one.model_copy(update={"message": f"{one.message}\nThe input is saved in the report's folder as {file}."})
            if (file := saved.get(one.case or ""))
            else one
            for one in checked.findings
        ]
        added = {"cases": cases, "rerun_folder": _without_home(self._root), **self._digests(ran)}
        return Checked(result=result.model_copy(update=added), findings=findings)

    def _digests(self, cases: list[Case]) -> dict[str, object]:
        files = self._manifests | {case.path: self._plan.watch.seen_digest(case.path) for case in cases if case.path}
        contents = {
            case.id: (self._plan.inputs[case.id], case.reference_text, case.language, case.source_language)
            for case in cases
        }
        return {
            "clip_files": {relative(file, self._clips_folder): digest for file, digest in files.items()},
            "cases_digest": key(contents),
        }

    def _save(self, probe: Probe, rate: int) -> str | None:
        """Gives the name of its first input in the report's folder."""
        if not self._options.audio or self._plan.seed.kind == "feed":
            return None
        stem = f"{SAVED_INPUTS}/{self._suite}/{probe_name(probe.id)}"
        files: list[str] = []
        for source in (source for batch in Item(self._plan.seed, probe).batches(rate) for source in batch):
            suffix, content = (
                (".txt", source.encode()) if isinstance(source, str) else (".wav", wav_bytes(source, rate))
            )
            files.append(f"{stem}-{len(files) + 1}{suffix}" if files else stem + suffix)
            write_atomically(self._options.report / files[-1], content, durable=False)
        return files[0]

    def _within_budget(self, cases: list[Case], failing: Collection[str]) -> dict[str, Preview]:
        """Failures first, within this suite's share of what the report can carry."""
        previews, spent = {}, 0.0
        for case in sorted(cases, key=lambda case: case.id not in failing):
            budget = (_FAILING_SECONDS if case.id in failing else _PASSING_SECONDS) / self._suites
            if self._options.audio and case.kind == "audio" and spent + self._plan.seconds[case.id] <= budget:
                spent += self._plan.seconds[case.id]
                previews[case.id] = self._preview(case)
        return previews

    def _stored_or_made(self, case: Case) -> Preview:
        name = key("preview", software_key(), self._plan.inputs[case.id])
        if stored := self._cache.get(name):
            return Preview.model_validate_json(stored)
        preview = make_preview(load_audio(case, PREVIEW_RATE), PREVIEW_RATE)
        self._cache.put(name, preview.model_dump_json().encode())
        return preview
