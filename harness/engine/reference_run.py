"""`native`'s share of a shard: its traces, and the tensors that candidates are compared with."""

from collections.abc import Callable, Iterable
from functools import partial

from harness.cases.item import Item
from harness.engine.memo import Job, finished
from harness.engine.workshop import PROFILE, Workshop
from harness.errors import CannotCheckError
from harness.results import NATIVE
from harness.trace import Crash, Noise, PipelineTraces, Record, ReferenceProfile, Trace


class ReferenceRun:
    def __init__(self, shop: Workshop) -> None:
        self._shop, self._tasks, self._memo = shop, shop.tasks, shop.memo
        self._seed = Item(shop.plan.cases[0])
        self._tensors = shop.keys.reference("tensors", self._seed)
        self._profile_job = Job(
            shop.keys.reference("profile", self._seed),
            partial(self._tasks.reference_profile, self._seed.case, self._tensors),
        )
        self._on_disk: set[str] = set()
        self.items: dict[str, Item] = {}
        self.traces = PipelineTraces()

    def run(self, items: list[Item], wants_probe: Callable[[str], bool]) -> ReferenceProfile:
        profile: Record | None = self._memo.known(ReferenceProfile, self._profile_job.key)
        jobs = ({} if profile else {PROFILE: self._profile_job}) | self._take_on(items)
        # The profile tells which probes there are. They go to the same workers, which have the model loaded.
        with self._shop.workers() as workers:
            results = self._memo.compute(workers, NATIVE, jobs)
            profile = results.pop(PROFILE, profile)
            if isinstance(profile, Crash):
                raise CannotCheckError(f"model: the reference cannot be run: {profile.message}")
            assert isinstance(profile, ReferenceProfile)
            probes = [Item(self._seed.case, probe) for probe in profile.probes if wants_probe(probe.id)]
            results |= self._memo.compute(workers, f"{NATIVE} probes", self._take_on(probes))
        self.traces.add_computed(results)
        self._on_disk |= set(results)
        return profile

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
        return Job(self._key("trace", name), run)

    # Tensors are large and evicted first, so each of the next three makes them again if it must.
    # They give the names under which the cache has them.

    def tensors(self) -> str:
        if self._memo.lacks(self._tensors):
            self._shop.compute(NATIVE, {PROFILE: self._profile_job})
        return self._tensors

    def passes(self, names: Iterable[str]) -> dict[str, str]:
        keys = {name: self._key("passes", name) for name in names}
        evicted = [name for name, key in keys.items() if name not in self._on_disk and self._memo.lacks(key)]
        self._shop.compute(NATIVE, {name: self._trace_job(name) for name in evicted})
        self._on_disk.update(keys)
        return keys

    def stages(self, names: Iterable[str]) -> dict[str, str]:
        keys = {name: self._key("stages", name) for name in names}
        passes = self.passes(name for name, key in keys.items() if self._memo.lacks(key))
        jobs = {name: Job(None, partial(self._tasks.stages, passes[name], keys[name])) for name in passes}
        self._shop.compute(NATIVE, jobs)
        return keys

    def noise(self, names: Iterable[str]) -> dict[str, float]:
        keys = {name: self._key("noise", name) for name in names}
        known, missing = self._memo.recall(Noise, keys)
        jobs = {name: Job(keys[name], partial(self._tasks.noise, at)) for name, at in self.passes(missing).items()}
        results = self._shop.compute("measuring noise", jobs)
        for name, result in results.items():
            # Without its noise, a correct candidate would be held to the floor.
            if isinstance(result, Crash):
                raise CannotCheckError(
                    f"the reference's noise cannot be measured on {name}: {result.message}. "
                    "Run again with fewer --workers, or set `tolerance`."
                )
        known |= finished(Noise, results)
        return {name: noise.value for name, noise in known.items()}
