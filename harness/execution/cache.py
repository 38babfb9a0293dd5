"""A store of results by the content that made them. It holds JSON, safetensors and model folders."""

import hashlib
import json
import os
import shutil
import tempfile
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from stat import S_ISDIR

import psutil
from platformdirs import user_cache_path

from harness.errors import CannotCheckError
from harness.files import sha256, write_atomically

DEFAULT_SIZE_GB = 10.0
_REMEMBER_FROM = 1 << 20
_SETTLED_NS = 2 * 10**9


def key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:40]


def default_root() -> Path:
    return Path(os.environ.get("EQUIV_CACHE") or user_cache_path("equivalence-harness")).absolute()


def _size_cap() -> float:
    setting = os.environ.get("EQUIV_CACHE_GB") or DEFAULT_SIZE_GB
    with suppress(ValueError):
        if float(setting) >= 0:
            return float(setting) * 1e9
    raise CannotCheckError(f"EQUIV_CACHE_GB: expected a number of gigabytes, not {setting!r}")


def _checksum(name: str, payload: bytes) -> bytes:
    return zlib.crc32(payload, zlib.crc32(name.encode())).to_bytes(4)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


class Cache:
    def __init__(self, root: Path) -> None:
        # Everything is under names of our own, so clearing never touches a file of the user's.
        self._entries, self._runs = root / "equiv-entries", root / "equiv-runs"

    def get(self, name: str) -> bytes | None:
        """None for an entry that is absent or damaged."""
        file = self._entries / name
        try:
            with file.open("rb") as stream:
                checksum, payload = stream.read(4), stream.read()
            os.utime(file)
        except OSError:
            return None
        return payload if checksum == _checksum(name, payload) else None

    def put(self, name: str, payload: bytes) -> None:
        write_atomically(self._entries / name, _checksum(name, payload) + payload, durable=False)

    def digest(self, file: Path) -> str:
        """SHA-256. A large file is read again only when its size, inode, or change times differ."""
        status = file.stat()
        memo = key("digest", file, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        is_large = status.st_size >= _REMEMBER_FROM
        if is_large and (known := self.get(memo)):
            return known.decode()
        # An edit in the same tick of the clock as the last one would leave the times as they are.
        is_settled = time.time_ns() - status.st_ctime_ns > _SETTLED_NS
        digest = sha256(file)
        if is_large and is_settled:
            self.put(memo, digest.encode())
        return digest

    def folder(self, name: str) -> Path | None:
        """A folder that `filling` has stored, if every file in it is as it was."""
        if not (stored := self.get(name)):
            return None
        folder_name, listing = json.loads(stored)
        folder: Path = self._entries / folder_name
        try:
            os.utime(folder)
            return folder if self._listing(folder) == listing else None
        except OSError:
            return None

    def new_folder(self) -> Path:
        self._entries.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="folder-", dir=self._entries))

    @contextmanager
    def filling(self, name: str) -> Iterator[Path]:
        """A new folder, which is stored once it is whole. Half of a model would only keep a full disk full."""
        folder = self.new_folder()
        try:
            yield folder
            self.put(name, json.dumps([folder.name, self._listing(folder)]).encode())
        except BaseException:
            _remove(folder)
            raise

    def _listing(self, folder: Path) -> dict[str, str]:
        return {file.name: self.digest(file) for file in sorted(folder.iterdir())}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """While this lasts, no run evicts an entry that was read or written since it began."""
        marker = self._runs / f"{os.getpid()}-{uuid.uuid4().hex}"
        write_atomically(marker, b"", durable=False)
        try:
            yield
        finally:
            marker.unlink(missing_ok=True)

    def _in_use_since(self) -> float:
        starts = [float("inf")]
        for marker in self._runs.glob("[0-9]*"):
            with suppress(OSError):
                if psutil.pid_exists(int(marker.name.partition("-")[0])):
                    starts.append(marker.stat().st_mtime)
                else:
                    marker.unlink()
        return min(starts)

    def _sizes(self) -> list[tuple[float, int, Path]]:
        """When each entry was last used, and its size."""
        entries = []
        for path in self._entries.glob("*"):
            with suppress(OSError):
                status = path.stat()
                size = sum(f.stat().st_size for f in path.rglob("*")) if S_ISDIR(status.st_mode) else status.st_size
                entries.append((status.st_mtime, size, path))
        return entries

    def size(self) -> int:
        return sum(size for _, size, _ in self._sizes())

    def prune(self, cap: float | None = None) -> None:
        """Evicts the least recently used, large entries first: the small ones are what make a rerun free."""
        cap = _size_cap() if cap is None else cap
        entries, protected = self._sizes(), self._in_use_since()
        total = sum(size for _, size, _ in entries)
        for used, size, path in sorted(
            entries, key=lambda entry: (entry[1] <= cap, entry[1] < _REMEMBER_FROM, entry[0])
        ):
            if total <= cap and cap:
                break
            if used < protected:
                _remove(path)
                total -= size


@contextmanager
def open_cache(reuse: bool) -> Iterator[Cache]:
    cache = Cache(default_root())
    _size_cap()
    if reuse:
        try:
            yield cache
        finally:
            cache.prune()
        return
    with ExitStack() as stack:
        try:
            # Rather than /tmp, which is often too small for a model, and is not pruned after a kill.
            stack.enter_context(cache.in_use())
            scratch = cache.new_folder()
        except (CannotCheckError, OSError):
            scratch = Path(tempfile.mkdtemp(prefix="equivalence-"))
        stack.callback(_remove, scratch)
        yield Cache(scratch)


def _stamp(file: Path) -> tuple[int, ...]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class FileWatch:
    def __init__(self) -> None:
        self._seen: dict[Path, tuple[tuple[int, ...], str]] = {}

    def digest(self, file: Path, cache: Cache) -> str:
        self._seen[file] = _stamp(file), cache.digest(file)
        return self._seen[file][1]

    def seen_digest(self, file: Path) -> str:
        return self._seen[file][1]

    def without(self, files: Iterable[Path | None]) -> "FileWatch":
        narrower, unwatched = FileWatch(), set(files)
        narrower._seen = {file: seen for file, seen in self._seen.items() if file not in unwatched}
        return narrower

    def verify(self, cache: Cache) -> None:
        """On a cluster, this also shows that a worker's copies are the files that were planned with."""
        for file, (stamp, digest) in self._seen.items():
            if (now := _stamp(file)) != stamp:
                if cache.digest(file) != digest:
                    raise CannotCheckError(f"{file}: has changed since the run began. Run again.")
                self._seen[file] = now, digest
