"""Worker processes. Every model and all of the user's code runs in one, so no fault there ends the gate."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from itertools import islice, takewhile
from multiprocessing import connection
from pathlib import Path
from types import TracebackType
from typing import Any, Self, TypeVar

from harness.trace import Crash

T = TypeVar("T")
# After this many, the rest would only cost one time limit each.
_MOST_DEATHS = 2
_FOR_MODELS = ("transformers.modeling_utils", "transformers.generation.utils", "peft")
_SERVER_ENVIRONMENT = {
    # Otherwise the current folder is on its path, where a user's `torch.py` would be taken for torch.
    "PYTHONSAFEPATH": "1",
    # Huge pages, and freed blocks kept for the next tensor: a tenth less time in both torch and ONNX Runtime.
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}"
        for setting in ("hugetlb=1", f"mmap_threshold={32 << 20}", f"trim_threshold={128 << 20}")
    ),
}
# A Dask worker runs shards in several threads.
_ENVIRONMENT_LOCK = threading.Lock()


def start_importing(loads_models: bool) -> Any:
    """Returns at once, so a caller that knows work is coming can have the imports run beside its own."""
    if sys.platform == "win32":
        return multiprocessing.get_context("spawn")
    from multiprocessing import forkserver, resource_tracker

    forkserver.set_forkserver_preload(["harness.engine.preload", *(_FOR_MODELS if loads_models else ())])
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


def _start_worker(environment: dict[str, str], threads: int) -> None:
    if sys.platform != "win32":
        _leave_nothing_behind()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # `python -m pytest` and a conftest.py put the user's folders before the libraries.
    libraries = Path(os.__file__).parent
    first = takewhile(lambda folder: Path(folder) != libraries, sys.path)
    late = set(first) - set(environment.get("PYTHONPATH", "").split(os.pathsep))
    sys.path.sort(key=lambda folder: folder in late)
    from tqdm import tqdm

    from harness.engine import kernels

    # The user's code may start processes of its own.
    multiprocessing.current_process().daemon = False
    for name in _SERVER_ENVIRONMENT:
        os.environ.pop(name, None)
    os.environ.update(environment)
    if not environment.get("EQUIV_DEBUG"):
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    # Its default is a named semaphore, which a worker that is stopped would leave behind.
    tqdm.set_lock(threading.RLock())
    kernels.configure(threads)
    # The collector would otherwise walk, and so copy, all of the libraries' objects in every worker.
    gc.freeze()
    gc.enable()


class Workers:
    """For one phase: each worker loads one pipeline, and its memory goes back when the phase ends."""

    def __init__(self, count: int, threads: int, loads_models: bool = True) -> None:
        self._count, self._threads, self._loads_models = count, threads, loads_models
        self._pool: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._pool:
            self._pool.stop()
            self._pool.join()

    def run(
        self, jobs: Mapping[str, Callable[[], T]], timeout: Callable[[str], float | None]
    ) -> Iterator[tuple[str, T | Crash]]:
        """In the order in which they finish. An exception that a job raises is raised here."""
        if not jobs:
            return
        from pebble import ProcessExpired, ProcessPool

        if not self._pool:
            with _ENVIRONMENT_LOCK:
                settings = dict(os.environ), self._threads
            context = start_importing(self._loads_models)
            self._pool = ProcessPool(min(self._count, len(jobs)), 0, _start_worker, settings, context)
        waiting = iter(jobs.items())
        deaths: list[Crash] = []
        running: dict[Future[T], str] = {}
        while len(deaths) < _MOST_DEATHS:
            for name, job in islice(waiting, 2 * self._count - len(running)):
                running[self._pool.schedule(job, timeout=timeout(name))] = name
            if not running:
                return
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                name = running.pop(future)
                try:
                    result: T | Crash = future.result()
                except TimeoutError:
                    result = Crash(message=f"no answer within {timeout(name):.4g} s (`timeout` sets the limit)")
                    deaths.append(result)
                except ProcessExpired as death:
                    result = Crash(message=_cause_of_death(death.exitcode))
                    deaths.append(result)
                yield name, result
        for future in running:
            future.cancel()
        for name in [*running.values(), *dict(waiting)]:
            yield name, Crash(message=f"not run, after other cases ended so: {deaths[0].message}", was_run=False)


def _cause_of_death(status: int) -> str:
    if status >= 0:
        return f"its process exited with status {status}"
    name = signal.Signals(-status).name
    return f"its process was killed by {name}" + (", as happens when memory runs out" if name == "SIGKILL" else "")
