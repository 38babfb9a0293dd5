"""A pool of worker processes. Every model and all of the user's code runs in one, so no fault there ends the gate."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice, takewhile
from multiprocessing import connection
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from harness.crashes import Crash, StageCell, current_stage, keep_stage_in
from harness.errors import CannotCheckError, require_resources

T = TypeVar("T")

# After this many, the rest would only cost one time limit each.
_MOST_DEATHS = 2

_shared_cells: list[StageCell] = []
"""In a worker: memory that the gate can read, a cell for each job that is under way."""
_FOR_MODELS = ("transformers.modeling_utils", "transformers.generation.utils", "transformers.modeling_layers", "peft")
_SERVER_ENVIRONMENT = {
    # Otherwise the current folder is on its path, where a user's `torch.py` would be taken for torch.
    "PYTHONSAFEPATH": "1",
    # After a kill, Python's tracker removes the pool's semaphores, which needs no warning.
    "PYTHONWARNINGS": "ignore:resource_tracker",
}
# A Dask worker runs shards in several threads.
_ENVIRONMENT_LOCK = threading.Lock()


class Workers:
    """For one phase: each worker loads one pipeline, and its memory goes back when the phase ends."""

    def __init__(self, count: int, threads: int, loads_models: bool = True) -> None:
        self._count, self._threads, self._loads_models = count, threads, loads_models
        self._pool: Any = None
        self._cells: list[StageCell] = []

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
        self._cells = [context.RawValue(StageCell) for _ in range(2 * self._count)]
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


def _start_worker(environment: dict[str, str], threads: int, cells: list[StageCell]) -> None:
    _shared_cells.extend(cells)
    set_up(environment, threads)


def _guarded(job: Callable[[], T], cell: int) -> T | Crash:
    """A pipeline's exception is evidence about the pipeline. Only bad input stops the run."""
    keep_stage_in(_shared_cells[cell])
    try:
        return job()
    except CannotCheckError:
        raise
    except (Exception, SystemExit) as error:
        require_resources(error)
        return Crash.of(error)


def _outcome(future: "Future[T | Crash]", cell: StageCell, timeout: float | None) -> T | Crash:
    from pebble import ProcessExpired

    try:
        return future.result()
    except TimeoutError:
        crash = Crash(message=f"no answer within {timeout:.4g} s (`timeout` sets the limit)", kind="hung")
    except ProcessExpired as death:
        crash = Crash(message=_cause_of_death(death.exitcode), kind="died")
    crash.stage, crash.step = current_stage(cell)
    return crash


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    name = signal.Signals(-status).name
    return f"its process was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")


def start_importing(loads_models: bool, also: Sequence[str] = ()) -> Any:
    """Returns at once, so a caller that knows work is coming can have the imports run beside its own.

    The first call of a process decides what is imported. Each worker imports the rest for itself.
    """
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver, resource_tracker

    forkserver.set_forkserver_preload(["harness.phases.preload", *(_FOR_MODELS if loads_models else ()), *also])
    with _ENVIRONMENT_LOCK:
        added = {name: value for name, value in _SERVER_ENVIRONMENT.items() if name not in os.environ}
        os.environ.update(added)
        resource_tracker.ensure_running()
        # The server inherits this, so that Ctrl-C during its imports prints no traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            forkserver.ensure_running()
        finally:
            for name in added:
                del os.environ[name]
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return multiprocessing.get_context("forkserver")


def _leave_nothing_behind() -> None:
    """Forks a guard that kills this worker and all that it started, once the worker or the gate has ended.

    A thread or a signal handler would not do: neither runs after a segfault, or during a hang in compiled code.
    """
    gate = multiprocessing.parent_process()
    assert gate
    os.setsid()
    worker_ended, held_by_worker = os.pipe()
    if not os.fork():
        try:
            os.close(held_by_worker)
            connection.wait([worker_ended, gate.sentinel])
        finally:
            os.killpg(0, signal.SIGKILL)


def current_environment() -> dict[str, str]:
    with _ENVIRONMENT_LOCK:
        return dict(os.environ)


def silence() -> None:
    if not os.environ.get("EQUIV_DEBUG"):
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


def set_up(environment: dict[str, str], threads: int) -> None:
    if sys.platform != "win32":
        _leave_nothing_behind()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # `python -m pytest` and a conftest.py put the user's folders before the libraries.
    libraries = Path(os.__file__).parent
    first = takewhile(lambda folder: Path(folder) != libraries, sys.path)
    late = set(first) - set(environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path.sort(key=lambda folder: folder in late)
    import torch
    from tqdm import tqdm

    # The user's code may start processes of its own.
    multiprocessing.current_process().daemon = False
    for name in _SERVER_ENVIRONMENT:
        os.environ.pop(name, None)
    os.environ.update(environment)
    silence()
    # Its default is a named semaphore, which a worker that is stopped would leave behind.
    tqdm.set_lock(threading.RLock())
    torch.set_num_threads(threads)
    # The collector would otherwise walk, and so copy, all of the libraries' objects in every worker.
    gc.freeze()
    gc.enable()
