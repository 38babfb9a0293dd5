"""Plants trials and runs the gate on them, with its default settings."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults.subjects import Subject, silently
from benchmarks.faults.trial import Bench, Exported, Trial
from harness.clips.case import is_probe
from harness.gate import check_suite
from harness.judge.suite import Checked
from harness.results import NATIVE, Finding
from harness.suite.config import Config, Suite
from harness.suite.options import Options


@dataclass(frozen=True)
class Outcome:
    trial: Trial
    findings: list[Finding]
    error: str | None
    """Why the gate could not check it."""
    shows_in_text: bool

    @property
    def located(self) -> str | None:
        return self.findings[0].stage if self.findings else None

    @property
    def is_right(self) -> bool:
        says = not self.findings or self.trial.says in self.findings[0].message
        return not self.error and self.located == self.trial.stage and says


@dataclass(frozen=True)
class Planted:
    """One suite, and the trial in each of its further pipelines, or under None in the whole of it."""

    config: Config
    trials: dict[str | None, Trial]
    environment: dict[str, str]

    def check(self) -> list[Outcome]:
        (name,) = self.config.suites
        # The cache would answer for a run under other environment variables.
        options = Options(self.config.root / "reports", cache=not self.environment, diagnosis=False)
        with _environment(self.environment):
            checked = check_suite(self.config, name, options, silently)
        return [_outcome(trial, pipeline, checked) for pipeline, trial in self.trials.items()]


def plant(trials: Sequence[Trial], folder: Path, exported: Exported) -> Iterator[Planted]:
    """Trials that leave the reference alone share a suite."""
    for number, subject in enumerate(dict.fromkeys(trial.subject for trial in trials)):
        root = folder / str(number)
        extras, shared = {}, dict[str | None, Trial]()
        for trial in (trial for trial in trials if trial.subject == subject):
            bench = Bench(subject, root / trial.name, exported)
            trial.plant(bench)
            if "model" in bench.keys:
                yield Planted(_config(subject, root, bench.keys), {None: trial}, bench.environment)
            else:
                extras[trial.name], shared[trial.name] = bench.keys, trial
        if extras:
            keys = {"model": subject.model, "adapter": subject.adapter, "extra": extras, "pipelines": list(extras)}
            yield Planted(_config(subject, root, keys), shared, {})


def _config(subject: Subject, root: Path, keys: dict[str, Any]) -> Config:
    return Config(root, {subject.name: Suite(clips=str(subject.write_clips(root)), generate=subject.generate, **keys)})


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _outcome(trial: Trial, pipeline: str | None, checked: Checked) -> Outcome:
    results = checked.result.pipelines
    if not results:
        return Outcome(trial, [], checked.result.error, shows_in_text=False)
    names = [NATIVE, pipeline] if pipeline else list(results)
    return Outcome(
        trial,
        [finding for finding in checked.findings if finding.pipeline in names],
        next(filter(None, (results[name].problem for name in names)), None),
        shows_in_text=any(
            case not in results[name].cases or results[name].cases[case].text != results[NATIVE].cases[case].text
            for name in names
            for case in results[NATIVE].cases
            if not is_probe(case)
        ),
    )
