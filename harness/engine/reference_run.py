"""`native`'s share of a shard: its traces, and the tensors that candidates are compared with."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

from harness.cases.item import Item
from harness.engine.memo import Job, finished
from harness.engine.workshop import PROFILE, Workshop
from harness.errors import CannotCheckError
from harness.results import NATIVE
from harness.trace import Crash, Measure, PipelineTraces, Record, ReferenceProfile, Trace


class ReferenceRun:
    def __init__(self, shop: Workshop) -> None:
        self._shop, self._tasks, self._memo = shop, shop.tasks, shop.memo
        self._seed = Item(shop.plan.seed)
        self._tensors = shop.keys.reference("tensors", self._seed)
        self._profile_job = Job(
            shop.keys.reference("profile", self._seed),
            partial(self._tasks.reference_profile, self._seed.case, self._tensors),
            shop.time_limit(),
        )
        self._on_disk: set[str] = set()
        self.items: dict[str, Item] = {}
        self.traces = PipelineTraces()

    def run(self, items: list[Item], wants_probe: Callable[[str], bool]) -> ReferenceProfile:
        profile: Record | None = self._memo.known(ReferenceProfile, self._profile_job.key)
        jobs = ({} if profile else {PROFILE: self._profile_job}) | self._take_on(items)
        # The profile tells which probes there are. They go to the same workers, which have the model loaded.
        with self._shop.workers() as workers:
            results = self._required(self._memo.compute(workers, NATIVE, jobs))
            profile = results.pop(PROFILE, profile)
            assert isinstance(profile, ReferenceProfile)
            probes = [Item(self._seed.case, probe) for probe in profile.probes if wants_probe(probe.id)]
            results |= self._required(self._memo.compute(workers, f"{NATIVE} probes", self._take_on(probes)))
        self.traces.add_computed(results)
        self._on_disk |= set(results)
        return profile

    def _required(self, results: dict[str, Record]) -> dict[str, Record]:
        """Without the reference there is no verdict on any candidate."""
        for name, result in results.items():
            if isinstance(result, Crash):
                if name == PROFILE:
                    raise CannotCheckError(f"model: the reference cannot be run: {result.message}")
                raise self.items[name].cannot_run(result.message)
        return results

    def _compute(self, label: str, jobs: dict[str, Job]) -> dict[str, Record]:
        return self._required(self._shop.compute(label, jobs))

    def _job(self, name: str, key: str | None, run: Callable[[], Record]) -> Job:
        return Job(key, run, self._shop.time_limit(self._shop.plan.seconds.get(name, 0.0)))

    def _take_on(self, items: list[Item]) -> dict[str, Job]:
        """Gives the jobs for those whose traces are not in the cache."""
        self.items |= {item.id: item for item in items}
        known, missing = self._memo.recall(Trace, {item.id: self._key("trace", item.id) for item in items})
        self.traces.add_reused(known)
        return {name: self._trace_job(name) for name in missing}

    def _key(self, what: str, name: str) -> str:
        return self._shop.keys.reference(what, self.items[name])

    def _trace_job(self, name: str) -> Job:
        run = partial(self._tasks.reference_trace, self.items[name], self._key("passes", name))
        return self._job(name, self._key("trace", name), run)

    # Tensors are large and evicted first, so each of the next three makes them again if it must.
    # They give the names under which the cache has them.

    def tensors(self) -> str:
        if self._memo.lacks(self._tensors):
            self._compute(NATIVE, {PROFILE: self._profile_job})
        return self._tensors

    def passes(self, names: Iterable[str]) -> dict[str, str]:
        keys = {name: self._key("passes", name) for name in names}
        evicted = [name for name, key in keys.items() if name not in self._on_disk and self._memo.lacks(key)]
        self._compute(NATIVE, {name: self._trace_job(name) for name in evicted})
        self._on_disk.update(keys)
        return keys

    def stages(self, names: Iterable[str]) -> dict[str, str]:
        keys = {name: self._key("stages", name) for name in names}
        passes = self.passes(name for name, key in keys.items() if self._memo.lacks(key))
        jobs = {name: self._job(name, None, partial(self._tasks.stages, passes[name], keys[name])) for name in passes}
        self._compute(NATIVE, jobs)
        return keys

    def noise(self, names: Iterable[str]) -> dict[str, float]:
        keys = {name: self._key("noise", name) for name in names}
        return self._measure("measuring noise", keys, lambda name, at: partial(self._tasks.noise, self.items[name], at))

    def beam_gaps(self, results: Mapping[str, list[list[int]]]) -> dict[str, float]:
        keys = {name: self._key(f"gap to {paths}", name) for name, paths in results.items()}
        return self._measure(
            "scoring beams", keys, lambda name, at: partial(self._tasks.beam_gap, self.items[name], at, results[name])
        )

    def _measure(
        self, label: str, keys: dict[str, str], task: Callable[[str, str], Callable[[], Record]]
    ) -> dict[str, float]:
        known, missing = self._memo.recall(Measure, keys)
        jobs = {name: self._job(name, keys[name], task(name, at)) for name, at in self.passes(missing).items()}
        known |= finished(Measure, self._compute(label, jobs))
        return {name: measure.value for name, measure in known.items()}
