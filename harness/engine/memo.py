"""Runs jobs in workers, unless the cache already has their results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

from harness.engine.cache import Cache
from harness.engine.tasks import guarded
from harness.engine.watch import Watch
from harness.engine.workers import Workers
from harness.trace import Crash, Record

R = TypeVar("R", bound=Record, covariant=True)
Progress = Callable[[str, int, int], None]
"""Told a phase's name, how many of its jobs are done, and how many it has."""


@dataclass(frozen=True)
class Job(Generic[R]):
    gives: type[R]
    key: str | None
    """None for work that is never reused."""
    run: Callable[[], R]
    timeout: float | None = None


@dataclass(frozen=True)
class Memo:
    cache: Cache
    progress: Progress
    watch: Watch

    def known(self, gives: type[R], key: str | None) -> R | None:
        stored = key and self.cache.get(key)
        return gives.model_validate_json(stored) if stored else None

    def compute(self, workers: Workers, label: str, jobs: Mapping[str, Job[Record]]) -> dict[str, Record]:
        """Each result is stored as it arrives, so an interrupted run resumes. Crashes are never stored."""
        # Two cases with the same content are one job.
        twins: dict[str, list[str]] = {}
        for name, job in jobs.items():
            twins.setdefault(job.key or name, []).append(name)
        work = {names[0]: partial(guarded, jobs[names[0]].run) for names in twins.values()}
        results: dict[str, Record] = {}
        if jobs:
            self.progress(label, 0, len(jobs))
        for name, result in workers.run(work, lambda name: jobs[name].timeout):
            self.watch.verify(self.cache)
            key = jobs[name].key
            if key and not isinstance(result, Crash) and not getattr(result, "crash", None):
                self.cache.put(key, result.model_dump_json().encode())
            results |= dict.fromkeys(twins[key or name], result)
            self.progress(label, len(results), len(jobs))
        return results

    def get(self, workers: Workers, label: str, jobs: Mapping[str, Job[R]]) -> dict[str, R]:
        """For follow-ups, which add to what is known: those that crash are left out."""
        known = {name: found for name, job in jobs.items() if (found := self.known(job.gives, job.key))}
        fresh = self.compute(workers, label, {name: job for name, job in jobs.items() if name not in known})
        return known | {name: result for name, result in fresh.items() if isinstance(result, jobs[name].gives)}
