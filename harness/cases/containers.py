"""What an audio file's own framing says about its length. libsndfile reads a cut file without complaint."""

import io
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from harness.cases import mp3

# A program that writes WAV to a pipe cannot know the size, and puts 0 or a number near 2 or 4 GiB.
_STREAMED_SIZES = 0x7FFF0000
_LONGEST_OGG_PAGE = 65_307
_OGG_HEADER = 27
_OGG_LAST_PAGE = 0x04


class Container(NamedTuple):
    cut_short: bool = False
    """FLAC, and MP3 that states its length, show this only when they are decoded."""
    length_is_estimate: bool = False
    corrected: bytes | None = None
    """What to decode in place of a file whose length libsndfile would get wrong."""


def examine(path: Path) -> Container:
    if frames := mp3.scan(path):
        return Container(frames.cut_short, length_is_estimate=True, corrected=frames.with_length)
    size = path.stat().st_size
    with path.open("rb") as file:
        if file.read(4) == b"OggS":
            file.seek(max(0, size - 2 * _LONGEST_OGG_PAGE))
            return Container(cut_short=not _holds_last_ogg_page(file.read()))
        start, declared = _wav_data(file)
        if start and not declared and file.read(4) not in (b"LIST", b"id3 ", b""):
            content = bytearray(path.read_bytes())
            content[4:8] = content[start - 4 : start] = b"\xff" * 4
            return Container(corrected=bytes(content))
    return Container(cut_short=size - start < declared < _STREAMED_SIZES)


def _wav_data(file: BinaryIO) -> tuple[int, int]:
    """Where the samples start and their declared size; zeros for anything but WAV."""
    file.seek(0)
    head = file.read(12)
    while head[:4] == b"RIFF" and head[8:] == b"WAVE" and len(chunk := file.read(8)) == 8:
        name, size = struct.unpack("<4sI", chunk)
        if name == b"data":
            return file.tell(), size
        if not any(name):
            break
        file.seek(size + size % 2, io.SEEK_CUR)
    return 0, 0


def _holds_last_ogg_page(tail: bytes) -> bool:
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < _OGG_HEADER:
        return False
    body = _OGG_HEADER + page[_OGG_HEADER - 1]
    return bool(page[5] & _OGG_LAST_PAGE) and len(page) >= body + sum(page[_OGG_HEADER:body])
