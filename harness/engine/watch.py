"""Notices a file that changes during a run, whose results would be kept under the digest of its old bytes."""

from collections.abc import Iterable
from pathlib import Path

from harness.engine.cache import Cache
from harness.errors import CannotCheckError


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Watch:
    def __init__(self) -> None:
        self._seen: dict[Path, tuple[tuple[int, ...], str]] = {}

    def digest(self, file: Path, cache: Cache) -> str:
        self._seen[file] = _stamp(file), cache.digest(file)
        return self._seen[file][1]

    def without(self, files: Iterable[Path | None]) -> "Watch":
        narrower, unwatched = Watch(), set(files)
        narrower._seen = {file: seen for file, seen in self._seen.items() if file not in unwatched}
        return narrower

    def verify(self, cache: Cache) -> None:
        """On a cluster, this also shows that a worker's copies are the files that were planned with."""
        for file, (stamp, digest) in self._seen.items():
            if (now := _stamp(file)) != stamp:
                if cache.digest(file) != digest:
                    raise CannotCheckError(f"{file}: has changed since the run began. Run again.")
                self._seen[file] = now, digest
