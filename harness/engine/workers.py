"""A pool of worker processes. Every model and all of the user's code runs in one, so no fault there ends the gate."""

import signal
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice
from types import TracebackType
from typing import Any, Self, TypeVar

from harness import whereabouts
from harness.engine.worker_process import current_environment, set_up, start_importing
from harness.errors import CannotCheckError, require_resources
from harness.trace import Crash

T = TypeVar("T")

# After this many, the rest would only cost one time limit each.
_MOST_DEATHS = 2

_shared_cells: list[whereabouts.Cell] = []
"""In a worker: memory that the gate can read, a cell for each job that is under way."""


class Workers:
    """For one phase: each worker loads one pipeline, and its memory goes back when the phase ends."""

    def __init__(self, count: int, threads: int, loads_models: bool = True) -> None:
        self._count, self._threads, self._loads_models = count, threads, loads_models
        self._pool: Any = None
        self._cells: list[whereabouts.Cell] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._pool:
            self._pool.stop()
            self._pool.join()

    def _start(self, jobs: int) -> None:
        from pebble import ProcessPool

        context = start_importing(self._loads_models)
        # Two jobs for each worker, so that none waits for its next.
        self._cells = [context.RawValue(whereabouts.Cell) for _ in range(2 * self._count)]
        settings = current_environment(), self._threads, self._cells
        self._pool = ProcessPool(min(self._count, jobs), 0, _start_worker, settings, context)

    def run(
        self, jobs: Mapping[str, Callable[[], T]], timeout: Callable[[str], float | None] = lambda _: None
    ) -> Iterator[tuple[str, T | Crash]]:
        """In the order in which they finish. Only a job's CannotCheckError is raised here."""
        if jobs and not self._pool:
            self._start(len(jobs))
        waiting, free = iter(jobs.items()), list(range(len(self._cells)))
        deaths: list[Crash] = []
        running: dict[Future[T | Crash], tuple[str, int]] = {}
        while len(deaths) < _MOST_DEATHS:
            for name, job in islice(waiting, len(free)):
                cell = free.pop()
                self._cells[cell].value = 0
                running[self._pool.schedule(_guarded, (job, cell), timeout=timeout(name))] = name, cell
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                name, cell = running.pop(future)
                result = _outcome(future, self._cells[cell], timeout(name))
                free.append(cell)
                if isinstance(result, Crash) and result.is_fatal:
                    deaths.append(result)
                yield name, result
        for future in running:
            future.cancel()
        given_up = {"message": f"not run, after other cases ended so: {deaths[0].message}", "was_run": False}
        for name in [*(name for name, _ in running.values()), *dict(waiting)]:
            yield name, deaths[0].model_copy(update=given_up)


def _start_worker(environment: dict[str, str], threads: int, cells: list[whereabouts.Cell]) -> None:
    _shared_cells.extend(cells)
    set_up(environment, threads)


def _guarded(job: Callable[[], T], cell: int) -> T | Crash:
    """A pipeline's exception is evidence about the pipeline. Only bad input stops the run."""
    whereabouts.keep_in(_shared_cells[cell])
    try:
        return job()
    except CannotCheckError:
        raise
    except (Exception, SystemExit) as error:
        require_resources(error)
        return Crash.of(error)


def _outcome(future: "Future[T | Crash]", cell: whereabouts.Cell, timeout: float | None) -> T | Crash:
    from pebble import ProcessExpired

    try:
        return future.result()
    except TimeoutError:
        crash = Crash(message=f"no answer within {timeout:.4g} s (`timeout` sets the limit)", kind="hung")
    except ProcessExpired as death:
        crash = Crash(message=_cause_of_death(death.exitcode), kind="died")
    crash.stage, crash.step = whereabouts.read(cell)
    return crash


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    name = signal.Signals(-status).name
    return f"its process was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
