"""`native`'s share of a shard: its traces, and the tensors that candidates are compared with."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from pydantic import BaseModel

from harness.clips.probes import Item
from harness.crashes import Crash
from harness.errors import CannotCheckError
from harness.execution.memo import Job, finished
from harness.phases.context import PROFILE, Context
from harness.phases.tasks import Stored
from harness.results import NATIVE
from harness.trace import Measure, PipelineTraces, ReferenceProfile, Trace


class ReferencePhase:
    def __init__(self, context: Context) -> None:
        self._context, self._tasks, self._memo = context, context.tasks, context.memo
        self._seed = Item(context.plan.seed)
        self._tensors = context.keys.reference("tensors", self._seed)
        self._profile_job = Job(
            context.keys.reference("profile", self._seed),
            partial(self._tasks.reference_profile, self._seed.case, self._tensors),
            context.time_limit(),
        )
        self._on_disk: set[str] = set()
        self.items: dict[str, Item] = {}
        self.traces = PipelineTraces()

    def run(self, items: list[Item], wants_probe: Callable[[str], bool]) -> ReferenceProfile:
        profile: BaseModel | None = self._memo.known(ReferenceProfile, self._profile_job.key)
        jobs = ({} if profile else {PROFILE: self._profile_job}) | self._jobs_for(items)
        # The profile tells which probes there are. They go to the same workers, which have the model loaded.
        with self._context.workers() as workers:
            results = self._required(self._memo.compute(workers, self._context.label(NATIVE, jobs), jobs))
            profile = results.pop(PROFILE, profile)
            assert isinstance(profile, ReferenceProfile)
            probes = [Item(self._seed.case, probe) for probe in profile.probes if wants_probe(probe.id)]
            jobs = self._jobs_for(probes)
            results |= self._required(self._memo.compute(workers, self._context.label(NATIVE, jobs), jobs))
        self.traces.add_computed(results)
        self._on_disk |= set(results)
        return profile

    def _required(self, results: dict[str, BaseModel]) -> dict[str, BaseModel]:
        """Without the reference there is no verdict on any candidate."""
        for name, result in results.items():
            if isinstance(result, Crash):
                if name == PROFILE:
                    raise CannotCheckError(f"model: the reference cannot be run: {result.message}")
                raise self.items[name].cannot_run(result.message)
        return results

    def _compute(self, label: str, jobs: dict[str, Job]) -> dict[str, BaseModel]:
        return self._required(self._context.compute(self._context.label(label, jobs), jobs))

    def _job(self, name: str, key: str | None, run: Callable[[], BaseModel]) -> Job:
        return Job(key, run, self._context.time_limit(self._context.plan.seconds.get(name, 0.0)))

    def _jobs_for(self, items: list[Item]) -> dict[str, Job]:
        """Gives the jobs for those whose traces are not in the cache."""
        self.items |= {item.id: item for item in items}
        known, missing = self._memo.recall(Trace, {item.id: self._key("trace", item.id) for item in items})
        self.traces.add_reused(known)
        return {name: self._trace_job(name) for name in missing}

    def _key(self, what: str, name: str) -> str:
        return self._context.keys.reference(what, self.items[name])

    def _trace_job(self, name: str) -> Job:
        run = partial(self._tasks.reference_trace, self.items[name], self._key("recording", name))
        return self._job(name, self._key("trace", name), run)

    # Tensors are large and evicted first, so each of the next three makes them again if it must.
    # They give the names under which the cache has them.

    def sketches(self) -> str:
        if self._memo.lacks(self._tensors):
            self._compute(NATIVE, {PROFILE: self._profile_job})
        return self._tensors

    def _stored(self, what: str, name: str) -> Stored:
        return Stored(self._key(what, name), len(self.traces.traces[name].windows))

    def _is_evicted(self, stored: Stored) -> bool:
        return any(self._memo.lacks(stored.call(number)) for number in range(stored.calls))

    def recordings(self, names: Iterable[str]) -> dict[str, Stored]:
        stored = {name: self._stored("recording", name) for name in names}
        evicted = [name for name, one in stored.items() if name not in self._on_disk and self._is_evicted(one)]
        self._compute(NATIVE, {name: self._trace_job(name) for name in evicted})
        self._on_disk.update(stored)
        return stored

    def with_stages(self, names: Iterable[str]) -> dict[str, Stored]:
        stored = {name: self._stored("stages", name) for name in names}
        plain = self.recordings(name for name, one in stored.items() if self._is_evicted(one))
        jobs = {name: self._job(name, None, partial(self._tasks.stages, plain[name], stored[name])) for name in plain}
        self._compute("preparing to locate a fault", jobs)
        return stored

    def noise(self, names: Iterable[str]) -> dict[str, float]:
        keys = {name: self._key("noise", name) for name in names}
        return self._measure("measuring noise", keys, lambda name, at: partial(self._tasks.noise, self.items[name], at))

    def beam_gaps(self, results: Mapping[str, list[list[int]]]) -> dict[str, float]:
        keys = {name: self._key(f"gap to {paths}", name) for name, paths in results.items()}
        return self._measure(
            "scoring beams", keys, lambda name, at: partial(self._tasks.beam_gap, self.items[name], at, results[name])
        )

    def _measure(
        self, label: str, keys: dict[str, str], task: Callable[[str, Stored], Callable[[], BaseModel]]
    ) -> dict[str, float]:
        known, missing = self._memo.recall(Measure, keys)
        jobs = {name: self._job(name, keys[name], task(name, at)) for name, at in self.recordings(missing).items()}
        known |= finished(Measure, self._compute(label, jobs))
        return {name: measure.value for name, measure in known.items()}
