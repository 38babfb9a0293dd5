"""`native`'s share of a shard: its traces, and the tensors that candidates are compared with."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from harness.cases.case import PROBE_PREFIX
from harness.cases.item import Item
from harness.engine.keys import Keys
from harness.engine.memo import Job, Memo
from harness.engine.plan import Plan
from harness.engine.tasks import Tasks
from harness.engine.workers import Workers
from harness.errors import CannotCheckError
from harness.results import NATIVE
from harness.trace import Crash, Noise, PipelineTraces, Record, ReferenceProfile, Trace

PROFILE = f"{PROBE_PREFIX}profile"
"""The name of a pipeline's one job that is no case. No case can have it, as `probe:` is reserved."""


def collect(traces: PipelineTraces, results: Mapping[str, Record]) -> None:
    for name, result in results.items():
        trace = Trace(crash=result) if isinstance(result, Crash) else result
        assert isinstance(trace, Trace)
        traces.traces[name] = trace
        traces.computed += 1
        traces.seconds += trace.seconds


class ReferenceRun:
    def __init__(self, plan: Plan, tasks: Tasks, keys: Keys, memo: Memo, workers: Callable[[], Workers]) -> None:
        self._tasks, self._keys, self._memo, self._workers = tasks, keys, memo, workers
        self._seed = Item(plan.cases[0])
        self._languages = {case.language: case.origin for case in reversed(plan.cases) if case.language}
        self._on_disk: set[str] = set()
        self.items: dict[str, Item] = {}
        self.traces = PipelineTraces()

    def _profile_job(self) -> Job[ReferenceProfile]:
        run = partial(self._tasks.reference_profile, self._seed.case, self._languages, self._tensors_name)
        return Job(ReferenceProfile, self._keys.reference("profile", self._seed, sorted(self._languages)), run)

    @property
    def _tensors_name(self) -> str:
        return self._keys.reference("tensors", self._seed)

    def _trace_job(self, item: Item) -> Job[Trace]:
        return Job(
            Trace, self._keys.reference("trace", item), partial(self._tasks.reference_trace, item, self.passes(item.id))
        )

    def _missing(self, items: Iterable[Item]) -> dict[str, Job[Record]]:
        jobs: dict[str, Job[Record]] = {}
        for item in items:
            self.items[item.id] = item
            job = self._trace_job(item)
            if trace := self._memo.known(Trace, job.key):
                self.traces.traces[item.id] = trace
                self.traces.reused += 1
            else:
                jobs[item.id] = job
        return jobs

    def run(self, items: list[Item], wants_probe: Callable[[str], bool]) -> ReferenceProfile:
        job = self._profile_job()
        profile: Record | None = self._memo.known(ReferenceProfile, job.key)
        jobs = self._missing(items)
        with self._workers() as workers:
            results = self._memo.compute(workers, NATIVE, jobs if profile else {PROFILE: job, **jobs})
            profile = results.pop(PROFILE, profile)
            if isinstance(profile, Crash):
                raise CannotCheckError(f"model: the reference cannot be run: {profile.message}")
            assert isinstance(profile, ReferenceProfile)
            probes = [Item(self._seed.case, probe) for probe in profile.probes if wants_probe(probe.id)]
            results |= self._memo.compute(workers, f"{NATIVE} probes", self._missing(probes))
        collect(self.traces, results)
        self._on_disk |= set(results)
        return profile

    def passes(self, name: str) -> str:
        return self._keys.reference("passes", self.items[name])

    def stages(self, name: str) -> str:
        return self._keys.reference("stages", self.items[name])

    def _restore(self, jobs: Mapping[str, Job[Record]]) -> None:
        with self._workers() as workers:
            self._memo.compute(workers, NATIVE, jobs)

    def restore_passes(self, names: Iterable[str]) -> None:
        """A trace can outlive its tensors, which are large and evicted first."""
        unseen = [name for name in names if name not in self._on_disk]
        self._restore(
            {n: self._trace_job(self.items[n]) for n in unseen if self._memo.cache.get(self.passes(n)) is None}
        )
        self._on_disk.update(unseen)

    def tensors(self) -> str:
        if self._memo.cache.get(self._tensors_name) is None:
            self._restore({PROFILE: self._profile_job()})
        return self._tensors_name

    def noise(self, names: Iterable[str]) -> dict[str, float]:
        jobs = {
            name: Job(
                Noise, self._keys.reference("noise", self.items[name]), partial(self._tasks.noise, self.passes(name))
            )
            for name in names
        }
        self.restore_passes(name for name, job in jobs.items() if not self._memo.known(Noise, job.key))
        with self._workers() as workers:
            return {name: noise.value for name, noise in self._memo.get(workers, "measuring noise", jobs).items()}

    def add_stages(self, names: list[str]) -> None:
        names = [name for name in names if self._memo.cache.get(self.stages(name)) is None]
        self.restore_passes(names)
        self._restore(
            {n: Job(Record, None, partial(self._tasks.stages, self.passes(n), self.stages(n))) for n in names}
        )
