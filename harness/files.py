"""Writes that leave a file wholly old or wholly new."""

import os
import uuid
from pathlib import Path

from harness.errors import CannotCheckError


def write_atomically(file: Path, content: bytes, durable: bool = True) -> None:
    """`durable` also survives a power cut, at the price of waiting for the disk."""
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
