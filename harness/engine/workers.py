"""Worker processes. Every model and all of the user's code runs in one, so no fault there ends the gate."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from itertools import islice
from types import FrameType, TracebackType
from typing import Any, Self, TypeVar

import psutil

from harness.trace import Crash

T = TypeVar("T")
# After this many, the rest would only cost one time limit each.
_MOST_DEATHS = 2


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["harness.engine.preload"])
    return context


def _exit_with_children(_signal: int = 0, _frame: FrameType | None = None) -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)


def _start_worker(environment: dict[str, str], threads: int) -> None:
    import torch
    from tqdm import tqdm

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            _exit_with_children()

    threading.Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGTERM, _exit_with_children)
    # The user's code may start processes of its own.
    multiprocessing.current_process().daemon = False
    os.environ.update(environment)
    if not environment.get("EQUIV_DEBUG"):
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    # Its default is a named semaphore, which a worker that is stopped would leave behind.
    tqdm.set_lock(threading.RLock())
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False


class Workers:
    """For one phase: each worker loads one pipeline, and its memory goes back when the phase ends."""

    def __init__(self, count: int, threads: int) -> None:
        self._count, self._threads = count, threads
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
            self._pool = ProcessPool(
                min(self._count, len(jobs)), 0, _start_worker, (dict(os.environ), self._threads), _context()
            )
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
                    result = Crash(message=f"no answer within {timeout(name):.0f} s (`timeout` sets the limit)")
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
