"""One candidate's share of a shard: its traces, and the follow-ups that explain a failure."""

from contextlib import suppress
from functools import cached_property, partial

from harness.cases.item import Item
from harness.engine.builds import Builds
from harness.engine.memo import Job, finished
from harness.engine.reference_run import ReferenceRun
from harness.engine.workshop import PROFILE, Workshop
from harness.errors import CannotCheckError
from harness.specs import CandidateSpec
from harness.trace import CandidateProfile, Crash, Lint, Location, PipelineTraces, Record, ReferenceProfile, Trace


class CandidateRun:
    def __init__(self, shop: Workshop, spec: CandidateSpec, native: ReferenceRun, reference: ReferenceProfile) -> None:
        self._shop, self._tasks, self._memo, self._builds = shop, shop.tasks, shop.memo, Builds(shop)
        self._native, self._reference = native, reference
        self._is_opaque = spec.kind == "outside"
        self._profile_key = shop.keys.candidate("profile", spec, Item(shop.plan.seed))
        self.spec = spec
        self.traces = PipelineTraces()

    @cached_property
    def _ready(self) -> CandidateSpec:
        """Merging and exporting are slow, so they wait until a job needs them."""
        return self._builds.ready(self.spec)

    def _key(self, what: str, name: str | None = None) -> str | None:
        return self._shop.keys.candidate(what, self.spec, None if name is None else self._native.items[name])

    def _timeout(self, name: str) -> float:
        """Generous, as a worker's first job also loads the model."""
        native, gigabytes = self._native.traces.traces.get(name), self._shop.plan.weights_size / 1e9
        return self.spec.timeout or 60 + 120 * gigabytes + 50 * (native.seconds if native else 0)

    def run(self) -> None:
        try:
            self._run()
        except CannotCheckError as error:
            self.traces.error = str(error)

    def _run(self) -> None:
        known, missing = self._memo.recall(Trace, {name: self._key("trace", name) for name in self._comparable()})
        self.traces.add_reused(known)
        profile: Record | None = self._memo.known(CandidateProfile, self._profile_key)
        if jobs := ({} if profile else {PROFILE: self._profile_job()}) | self._trace_jobs(missing):
            results = self._shop.compute(self.spec.name, jobs, loads_models=bool(self._ready.checkpoint))
            profile = results.pop(PROFILE, profile)
            self.traces.add_computed(results)
        profile = CandidateProfile(crash=profile) if isinstance(profile, Crash) else profile
        assert isinstance(profile, CandidateProfile)
        self.traces.profile = profile

    def _comparable(self) -> list[str]:
        """What `native` could run. The longest goes first, so that no worker is left with it at the end."""
        items = [
            item
            for name, item in self._native.items.items()
            if self._native.traces.traces[name].windows and not (self._is_opaque and item.probe)
        ]
        return [item.id for item in sorted(items, key=lambda item: not (item.probe and item.probe.steps is None))]

    def _profile_job(self) -> Job:
        # A merge leaves the sketches behind, so it goes before asking for them.
        ready = self._ready
        tensors = self._builds.weights() if self.spec.kind == "checkpoint" else self._native.tensors()
        run = partial(self._tasks.profile, ready, self._reference, self._shop.plan.seed, tensors)
        return Job(self._profile_key, run, self._timeout(PROFILE))

    def _trace_jobs(self, names: list[str]) -> dict[str, Job]:
        passes = {} if self._is_opaque else self._native.passes(names)
        jobs = {}
        for name in names:
            run = partial(self._tasks.trace, self._ready, self._reference, self._native.items[name], passes.get(name))
            jobs[name] = Job(self._key("trace", name), run, self._timeout(name))
        return jobs

    def explain(self, cases: list[str]) -> None:
        # The failure stands without its explanation.
        with suppress(CannotCheckError):
            self._locate(cases)
        if cases and (self.spec.graph_files or self.spec.builds_export):
            with suppress(CannotCheckError):
                self._lint()

    def _locate(self, cases: list[str]) -> None:
        known, missing = self._memo.recall(Location, {name: self._key("location", name) for name in cases})
        jobs = {}
        for name, stages in self._native.stages(missing).items():
            run = partial(self._tasks.locate, self._ready, self._reference, self._native.items[name], stages)
            jobs[name] = Job(self._key("location", name), run, 3 * self._timeout(name))
        results = self._shop.compute(f"locating the fault in {self.spec.name}", jobs)
        self.traces.locations = known | finished(Location, results)

    def _lint(self) -> None:
        lint: Record | None = self._memo.known(Lint, self._key("lint"))
        if not lint:
            weights = None if self.spec.kind == "rewrite" else self._builds.weights()
            job = Job(self._key("lint"), partial(self._tasks.lint, self._ready, weights), self._shop.time_limit())
            lint = self._shop.compute(f"linting {self.spec.name}", {PROFILE: job})[PROFILE]
        if isinstance(lint, Lint):
            self.traces.lint = lint.lines
