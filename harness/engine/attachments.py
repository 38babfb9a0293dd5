"""Adds what a reader of the report needs to hear a case and to run it again."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from harness.cases.case import Case
from harness.engine.cache import Cache, key
from harness.engine.machine import software_key
from harness.engine.plan import Plan
from harness.files import write_atomically
from harness.results import Preview, SuiteResult
from harness.trace import ReferenceProfile

_PREVIEW_RATE = 16000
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


def add_previews(result: SuiteResult, plan: Plan, cache: Cache, suites: int) -> None:
    """Failures first, within this suite's share of what the report can carry."""
    failing, spent = _failing(result), 0.0
    for case in sorted(plan.cases, key=lambda case: case.id not in failing):
        if case.id in result.cases and case.id in plan.seconds:
            seconds = result.cases[case.id].seconds = plan.seconds[case.id]
            if suites and spent + seconds <= (_FAILING_SECONDS if case.id in failing else _PASSING_SECONDS) / suites:
                spent += seconds
                result.cases[case.id].preview = _preview(case, plan.inputs[case.id], cache)


def prepare_previews(plan: Plan, cache: Cache, suites: int) -> None:
    """Those that a passing run shows. Called while the workers start, when a core would be idle."""
    spent = 0.0
    for case in plan.cases:
        if suites and case.id in plan.seconds and (spent := spent + plan.seconds[case.id]) <= _PASSING_SECONDS / suites:
            _preview(case, plan.inputs[case.id], cache)


def _preview(case: Case, digest: str, cache: Cache) -> Preview:
    name = key("preview", software_key(), digest)
    if stored := cache.get(name):
        return Preview.model_validate_json(stored)
    from harness.cases.audio import load_audio
    from harness.cases.preview import make_preview

    preview = make_preview(load_audio(case, _PREVIEW_RATE), _PREVIEW_RATE)
    cache.put(name, preview.model_dump_json().encode())
    return preview


def save_failing_probes(result: SuiteResult, suite: str, seed: Case, profile: ReferenceProfile, report: Path) -> None:
    failing = _failing(result)
    for probe in profile.probes:
        if probe.id not in failing or seed.kind == "feed":
            continue
        from harness.cases.audio import load_audio, wav_bytes
        from harness.cases.probes import render

        source = load_audio(seed, profile.sample_rate) if seed.source_text is None else seed.source_text
        inputs = [render(signal, source) for signals in probe.passes for signal in signals]
        for number, rendered in reversed(list(enumerate(inputs))):
            stem = f"{SAVED_INPUTS}/{suite}/{probe.id.partition(':')[2]}{f'-{number + 1}' * bool(number)}"
            name = f"{stem}.txt" if isinstance(rendered, str) else f"{stem}.wav"
            write_atomically(
                report / name,
                rendered.encode() if isinstance(rendered, str) else wav_bytes(rendered, profile.sample_rate),
                durable=False,
            )
            result.cases[probe.id].saved_input = name
