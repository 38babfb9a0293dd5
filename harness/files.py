"""Small file operations whose failures read as messages."""

import hashlib
import json
import os
import sys
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from harness.errors import CannotCheckError

TOO_DEEP = "its brackets are nested too deeply: the limit is about 900 levels."
_LFS_POINTER = b"version https://git-lfs"


def write_atomically(file: Path, content: bytes, durable: bool = True) -> None:
    """Leaves the file wholly old or wholly new. `durable` waits for the disk, to survive a power cut too."""
    partial = file.with_name(f"{_partial_prefix(file)}{uuid.uuid4().hex}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            if not (durable and _write_then_name(partial, content)):
                with partial.open("wb") as stream:
                    _write(stream, content, durable)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CannotCheckError(
            f"{file}: cannot be written: {error.strerror}. Free some space, or check the folder's permissions."
        ) from None


def _write(stream: BinaryIO, content: bytes, durable: bool) -> None:
    stream.write(content)
    if durable:
        stream.flush()
        os.fsync(stream.fileno())


def _write_then_name(file: Path, content: bytes) -> bool:
    """On Linux a file can be written before it has a name, so that a kill leaves nothing. False where it cannot."""
    if sys.platform != "linux":
        return False
    with suppress(OSError), os.fdopen(os.open(file.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb") as stream:
        _write(stream, content, durable=True)
        # Only with a descriptor, which an absolute path then ignores, does Python follow the link in /proc.
        os.link(f"/proc/self/fd/{stream.fileno()}", file, src_dir_fd=stream.fileno())
        return True
    return False


def _partial_prefix(file: Path) -> str:
    return f".{zlib.crc32(os.fsencode(file.name)):08x}-"


def remove_partials(file: Path) -> None:
    """What a killed write of this file left beside it. Version 0.1.1 did not mark whose they are."""
    for prefix in (_partial_prefix(file), "."):
        for partial in file.parent.glob(f"{prefix}{'[0-9a-f]' * 32}.partial"):
            with suppress(OSError):
                partial.unlink()


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_json(file: Path) -> dict[str, Any]:
    try:
        table = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CannotCheckError(f"{file}: cannot be read as JSON: {error}") from None
    except RecursionError:
        raise CannotCheckError(f"{file}: {TOO_DEEP}") from None
    if not isinstance(table, dict):
        raise CannotCheckError(f"{file}: expected a JSON object")
    return table


def relative(path: Path, start: Path = Path()) -> str:
    return Path(os.path.relpath(path, start)).as_posix()


def is_lfs_pointer(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_LFS_POINTER)) == _LFS_POINTER


def typed_path(name: str) -> Path:
    """A path as people type it: with either slash, and `~` for a home folder."""
    return Path(os.path.expanduser(name.replace("\\", "/")))  # noqa: PTH111 (`Path.expanduser` raises on "~1.wav")
