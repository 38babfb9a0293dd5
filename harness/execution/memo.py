"""Runs jobs in workers, unless the cache already has their results."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from pydantic import BaseModel

from harness.crashes import Crash
from harness.execution.cache import Cache, FileWatch
from harness.execution.workers import Workers
from harness.progress import Progress

R = TypeVar("R", bound=BaseModel)


@dataclass(frozen=True)
class Job:
    key: str | None
    """None for work that is never reused."""
    run: Callable[[], BaseModel]
    timeout: float | None = None


@dataclass(frozen=True)
class Memo:
    cache: Cache
    progress: Progress
    watch: FileWatch

    def known(self, kind: type[R], key: str | None) -> R | None:
        stored = key and self.cache.get(key)
        return kind.model_validate_json(stored) if stored else None

    def recall(self, kind: type[R], keys: Mapping[str, str | None]) -> tuple[dict[str, R], list[str]]:
        """The results that the cache has, and the names of those that it lacks."""
        found = {name: result for name, key in keys.items() if (result := self.known(kind, key))}
        return found, [name for name in keys if name not in found]

    def lacks(self, tensors: str) -> bool:
        return self.cache.get(tensors) is None

    def compute(self, workers: Workers, label: str, jobs: Mapping[str, Job]) -> dict[str, BaseModel]:
        """Each result is stored as it arrives, so an interrupted run resumes. Crashes are never stored."""
        # Two cases with the same content are one job.
        same_work: dict[str, list[str]] = {}
        for name, job in jobs.items():
            same_work.setdefault(job.key or name, []).append(name)
        work = {names[0]: jobs[names[0]].run for names in same_work.values()}
        results: dict[str, BaseModel] = {}
        if jobs:
            self.progress(label, 0, len(jobs))
        for name, result in workers.run(work, lambda name: jobs[name].timeout):
            self.watch.verify(self.cache)
            key = jobs[name].key
            if key and not isinstance(result, Crash) and not getattr(result, "crash", None):
                self.cache.put(key, result.model_dump_json().encode())
            results |= dict.fromkeys(same_work[key or name], result)
            self.progress(label, len(results), len(jobs))
        return results


def finished(kind: type[R], results: Mapping[str, BaseModel]) -> dict[str, R]:
    """For follow-ups, which only add to what is known: those that crashed are left out."""
    return {name: result for name, result in results.items() if isinstance(result, kind)}
