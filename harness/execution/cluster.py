"""Sends shards to the workers of a Dask scheduler."""

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

from harness.errors import CannotCheckError, explain
from harness.execution.cache import Cache, open_cache
from harness.execution.machine import shared_software
from harness.progress import Progress

T = TypeVar("T")
Work = Callable[[Cache, int, Progress], T]
"""A shard's work, given a cache and a number of workers."""

_CONNECT_SECONDS = 10
_NO_WORKER_SECONDS = 60
_POLL_SECONDS = 5


def _require_same(wanted: dict[str, str]) -> None:
    here = shared_software()
    if other := [
        f"{name} {here.get(name)}, not {version}" for name, version in wanted.items() if here.get(name) != version
    ]:
        raise CannotCheckError(f"--scheduler: a worker has {'; '.join(other)}. Install the same versions there.")


def _run_remotely(shard: Work[T], software: dict[str, str], reuse: bool, workers: int | None) -> T:
    _require_same(software)
    # Dask's nanny may start its worker as a daemon, which could not start the processes that hold the models.
    multiprocessing.current_process().daemon = False
    try:
        with open_cache(reuse) as cache:
            return shard(cache, workers or 1, lambda *_: None)
    except (OSError, ValueError) as error:
        raise CannotCheckError(
            f"on a worker: {explain(error)}. Workers need the same files at the same paths."
        ) from None


def run_on_cluster(
    address: str, shards: Sequence[Work[T]], reuse: bool, workers: int | None, progress: Progress
) -> Iterator[T]:
    try:
        from distributed import Client, KilledWorker, wait
    except ImportError:
        raise CannotCheckError("--scheduler needs Dask: run `pip install distributed`.") from None
    try:
        with Client(address, timeout=_CONNECT_SECONDS) as client:
            software = shared_software()
            futures = [client.submit(_run_remotely, shard, software, reuse, workers, pure=False) for shard in shards]
            progress("shards", 0, len(futures))
            pending = set(futures)
            while pending:
                # Again and again, or the loss of the last worker would be a wait without end.
                client.wait_for_workers(1, timeout=_NO_WORKER_SECONDS)
                with suppress(TimeoutError):
                    done, pending = wait(pending, _POLL_SECONDS, "FIRST_COMPLETED")
                    client.gather(list(done))
                    progress("shards", len(futures) - len(pending), len(futures))
            yield from client.gather(futures)
    except (OSError, ValueError, KilledWorker) as error:
        raise CannotCheckError(f"--scheduler {address}: {error}. Check that it is running and has workers.") from None
