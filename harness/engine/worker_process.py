"""Starts a worker from a server that has done the imports, and sees that none outlives the gate."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from itertools import takewhile
from multiprocessing import connection
from pathlib import Path
from typing import Any

_FOR_MODELS = ("transformers.modeling_utils", "transformers.generation.utils", "peft")
_SERVER_ENVIRONMENT = {
    # Otherwise the current folder is on its path, where a user's `torch.py` would be taken for torch.
    "PYTHONSAFEPATH": "1",
    # After a kill, Python's tracker removes the pool's semaphores, which needs no warning.
    "PYTHONWARNINGS": "ignore:resource_tracker",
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
