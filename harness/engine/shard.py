"""Runs some cases of a suite through its pipelines: `native`, each candidate, then the follow-ups."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from harness.cases.case import Case
from harness.cases.item import Item
from harness.engine import machine
from harness.engine.builds import BuildError, Builds
from harness.engine.cache import Cache
from harness.engine.keys import Keys
from harness.engine.memo import Job, Memo, Progress
from harness.engine.plan import Plan
from harness.engine.reference_run import PROFILE, ReferenceRun, collect
from harness.engine.tasks import Tasks
from harness.engine.workers import Workers
from harness.errors import CannotCheckError
from harness.judge.follow_up import cases_to_locate, cases_to_measure
from harness.results import NATIVE
from harness.specs import CandidateSpec
from harness.trace import CandidateProfile, Crash, Evidence, Lint, Location, PipelineTraces, Record, Trace


@dataclass(frozen=True)
class Shard:
    plan: Plan
    cases: list[Case]
    probes: frozenset[str] | None
    """None for all."""


class Runner:
    def __init__(self, shard: Shard, cache: Cache, workers: int | None, progress: Progress) -> None:
        self._shard, plan = shard, shard.plan
        others = {case.path for case in plan.cases[1:]} - {case.path for case in (plan.cases[0], *shard.cases)}
        threads = machine.threads_per_worker(plan.weights_size)
        count = workers or machine.default_workers(plan.weights_size, plan.reference.settings.device)
        self._plan, self._keys, self._memo = plan, Keys(plan), Memo(cache, progress, plan.watch.without(others))
        self._tasks = Tasks(plan.reference, cache, threads)
        self._workers = partial(Workers, count, threads)
        self._native = ReferenceRun(plan, self._tasks, self._keys, self._memo, self._workers)
        self.builds = Builds(self._tasks, self._keys, self._memo, self._workers)

    def run(self) -> Evidence:
        shard = self._shard
        items = [Item(case) for case in shard.cases]
        self._profile = self._native.run(items, lambda name: shard.probes is None or name in shard.probes)
        evidence = Evidence(reference=self._profile, pipelines={NATIVE: self._native.traces})
        for spec in self._plan.candidates:
            traces = evidence.pipelines[spec.name] = PipelineTraces()
            try:
                self._run_candidate(spec, traces)
            except BuildError as error:
                traces.profile = CandidateProfile(crash=error.crash)
            except CannotCheckError as error:
                traces.error = str(error)
        evidence.noise = self._native.noise(cases_to_measure(evidence, self._plan.candidates))
        for spec in self._plan.candidates:
            # A follow-up only explains a failure that stands without it.
            with suppress(BuildError):
                self._explain(spec, evidence)
        return evidence

    def _timeout(self, spec: CandidateSpec, name: str) -> float:
        """Generous, as a worker's first job also loads the model."""
        native = self._native.traces.traces.get(name)
        return spec.timeout or 60 + 120 * self._plan.weights_size / 1e9 + 50 * (native.seconds if native else 0)

    def _run_candidate(self, spec: CandidateSpec, traces: PipelineTraces) -> None:
        native, keys, is_outside = self._native, self._keys, spec.kind == "outside"
        missing = []
        for name, item in native.items.items():
            if native.traces.traces[name].windows and not (is_outside and item.probe):
                if trace := self._memo.known(Trace, keys.candidate("trace", spec, item)):
                    traces.traces[name] = trace
                    traces.reused += 1
                else:
                    missing.append(item)
        profile: Record | None = self._memo.known(CandidateProfile, keys.candidate("profile", spec))
        if missing or not profile:
            ready = self.builds.ready(spec)
            jobs: dict[str, Job[Record]] = {}
            if not profile:
                tensors = self.builds.weights() if spec.kind == "checkpoint" else native.tensors()
                run = partial(self._tasks.profile, ready, self._profile, tensors)
                jobs[PROFILE] = Job(
                    CandidateProfile, keys.candidate("profile", spec), run, self._timeout(spec, PROFILE)
                )
            if not is_outside:
                native.restore_passes(item.id for item in missing)
            # The longest job goes first, so that no worker is left with it at the end.
            for item in sorted(missing, key=lambda item: not (item.probe and item.probe.steps is None)):
                trace_run = partial(
                    self._tasks.trace, ready, self._profile, item, None if is_outside else native.passes(item.id)
                )
                jobs[item.id] = Job(Trace, keys.candidate("trace", spec, item), trace_run, self._timeout(spec, item.id))
            with self._workers(bool(ready.checkpoint)) as workers:
                results = self._memo.compute(workers, spec.name, jobs)
            profile = results.pop(PROFILE, profile)
            collect(traces, results)
        traces.profile = (
            profile
            if isinstance(profile, CandidateProfile)
            else CandidateProfile(crash=profile if isinstance(profile, Crash) else None)
        )

    def _explain(self, spec: CandidateSpec, evidence: Evidence) -> None:
        native, keys, traces = self._native, self._keys, evidence.pipelines[spec.name]
        if not (names := cases_to_locate(evidence, spec)):
            return
        location_keys = {name: keys.candidate("location", spec, native.items[name]) for name in names}
        missing = [name for name in names if not self._memo.known(Location, location_keys[name])]
        lints = bool(spec.graph_files or spec.builds_export)
        must_lint = lints and not self._memo.known(Lint, keys.candidate("lint", spec))
        ready = self.builds.ready(spec) if missing or must_lint else spec
        native.add_stages(missing)
        weights = self.builds.weights() if must_lint and spec.kind != "rewrite" else None
        jobs = {
            name: Job(
                Location,
                key,
                partial(self._tasks.locate, ready, self._profile, native.items[name], native.stages(name)),
                3 * self._timeout(spec, name),
            )
            for name, key in location_keys.items()
        }
        with self._workers() as workers:
            traces.locations = self._memo.get(workers, f"locating the fault in {spec.name}", jobs)
            if lints:
                job = Job(Lint, keys.candidate("lint", spec), partial(self._tasks.lint, ready, weights))
                for lint in self._memo.get(workers, f"linting {spec.name}", {PROFILE: job}).values():
                    traces.lint = lint.lines


def run_shard(shard: Shard, cache: Cache, workers: int | None, progress: Progress) -> Evidence:
    with cache.in_use():
        return Runner(shard, cache, workers, progress).run()
