"""Small file operations whose failures read as messages."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from harness.errors import CannotCheckError

_LFS_POINTER = b"version https://git-lfs"


def write_atomically(file: Path, content: bytes, durable: bool = True) -> None:
    """Leaves the file wholly old or wholly new. `durable` waits for the disk, to survive a power cut too."""
    partial = file.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as stream:
                stream.write(content)
                if durable:
                    stream.flush()
                    os.fsync(stream.fileno())
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CannotCheckError(
            f"{file}: cannot be written: {error.strerror}. Free some space, or check the folder's permissions."
        ) from None


def read_json(file: Path) -> dict[str, Any]:
    try:
        table = json.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise CannotCheckError(f"{file}: cannot be read as JSON: {error}") from None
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
