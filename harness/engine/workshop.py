"""What every phase of a shard works with."""

from collections.abc import Mapping

from harness.cases.case import PROBE_PREFIX, Case
from harness.engine import machine
from harness.engine.cache import Cache
from harness.engine.keys import Keys
from harness.engine.memo import Job, Memo
from harness.engine.plan import Plan
from harness.engine.tasks import Tasks
from harness.engine.workers import Workers
from harness.progress import Progress
from harness.trace import Record

PROFILE = f"{PROBE_PREFIX}profile"
"""The name of a pipeline's one job that is no case. No case can have it, as `probe:` is reserved."""


class Workshop:
    def __init__(self, plan: Plan, cases: list[Case], cache: Cache, workers: int | None, progress: Progress) -> None:
        self._threads = machine.threads_per_worker(plan.weights_size)
        self._count = workers or machine.default_workers(plan.weights_size, plan.reference.settings.device)
        # Probes are made from one case of the suite, whichever shard it is in.
        unread = {case.path for case in plan.cases} - {case.path for case in (plan.seed, *cases)}
        self.plan, self.keys = plan, Keys(plan)
        self.memo = Memo(cache, progress, plan.watch.without(unread))
        self.tasks = Tasks(plan.reference, cache, self._threads)

    def time_limit(self, seconds_of_audio: float = 0.0) -> float:
        """For the reference, a merge or an export. Far above what a slow machine needs: it is there to end a hang."""
        gigabytes = self.plan.weights_size / 1e9
        return self.plan.timeout or 600 + 1200 * gigabytes + seconds_of_audio * (5 + 20 * gigabytes)

    def workers(self, loads_models: bool = True) -> Workers:
        return Workers(self._count, self._threads, loads_models)

    def compute(self, label: str, jobs: Mapping[str, Job], loads_models: bool = True) -> dict[str, Record]:
        """In workers that end with these jobs."""
        with self.workers(loads_models) as workers:
            return self.memo.compute(workers, label, jobs)
