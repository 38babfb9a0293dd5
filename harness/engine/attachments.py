"""Adds what a reader of the report needs to hear a case and to run it again."""

import functools
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from harness.cases.audio import load_audio, wav_bytes
from harness.cases.case import Case, probe_name
from harness.cases.item import Item
from harness.cases.preview import PREVIEW_RATE, make_preview
from harness.engine.cache import Cache, key
from harness.engine.machine import software_key
from harness.engine.plan import Plan
from harness.files import write_atomically
from harness.results import Finding, Preview, SuiteResult
from harness.trace import ReferenceProfile

_FAILING_SECONDS = 2400
_PASSING_SECONDS = 600
SAVED_INPUTS = "probe-inputs"


def _failing(result: SuiteResult) -> set[str]:
    return {
        name for pipeline in result.pipelines.values() for name, case in pipeline.cases.items() if case.status == "fail"
    }


def add_rerun_commands(result: SuiteResult, command: Sequence[str]) -> None:
    for name, info in result.cases.items():
        info.rerun = shlex.join([*command, f"--case={name}"])


class Previews:
    def __init__(self, plan: Plan, cache: Cache, suites: int) -> None:
        self._plan, self._cache, self._suites = plan, cache, suites
        self._preview = functools.cache(self._stored_or_made)

    def prepare(self) -> None:
        """Makes those that a passing run shows. Called while the workers start, when a core would be idle."""
        self._within_budget(self._plan.cases, failing=())

    def add_to(self, result: SuiteResult) -> None:
        ran = [case for case in self._plan.cases if case.id in result.cases]
        for name, preview in self._within_budget(ran, _failing(result)).items():
            result.cases[name].preview = preview

    def _within_budget(self, cases: list[Case], failing: Collection[str]) -> dict[str, Preview]:
        """Failures first, within this suite's share of what the report can carry."""
        previews, spent = {}, 0.0
        for case in sorted(cases, key=lambda case: case.id not in failing):
            budget = (_FAILING_SECONDS if case.id in failing else _PASSING_SECONDS) / self._suites
            if case.kind == "audio" and spent + self._plan.seconds[case.id] <= budget:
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


def save_failing_probes(result: SuiteResult, suite: str, seed: Case, profile: ReferenceProfile, report: Path) -> None:
    failing, rate = _failing(result), profile.sample_rate
    for probe in profile.probes:
        if probe.id not in failing or seed.kind == "feed":
            continue
        stem, info = f"{SAVED_INPUTS}/{suite}/{probe_name(probe.id)}", result.cases[probe.id]
        sources = [source for batch in Item(seed, probe).batches(rate) for source in batch]
        for number, source in enumerate(sources, start=1):
            suffix, content = (
                (".txt", source.encode()) if isinstance(source, str) else (".wav", wav_bytes(source, rate))
            )
            name = f"{stem}{suffix}" if number == 1 else f"{stem}-{number}{suffix}"
            write_atomically(report / name, content, durable=False)
            info.saved_input = info.saved_input or name


def point_to_saved_inputs(result: SuiteResult, findings: list[Finding]) -> None:
    for finding in findings:
        if finding.case in result.cases and (saved := result.cases[finding.case].saved_input):
            finding.message += f"\nThe input is saved in the report's folder as {saved}."
