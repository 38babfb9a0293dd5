"""What an audio file's own framing says about its length. libsndfile reads a cut file without complaint."""

import io
import math
import re
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from harness.cases import mp3

# A program that writes WAV to a pipe cannot know the size, and puts 0 or a number near 2 or 4 GiB.
_STREAMED_SIZES = 0x7FFF0000
# How libsndfile's log tells of a size that the file does not have, for AIFF, Wave64, RF64 and AU.
_MISSTATED_SIZE = re.compile(r"^ *(?:SSND|riff|Riff size|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
_SPHERE_HEADER = 1024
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
        head = file.read(_SPHERE_HEADER)
        if head.startswith(b"NIST_1A"):
            return Container(cut_short=size - _SPHERE_HEADER < _sphere_size(head))
        if head.startswith(b"OggS"):
            file.seek(max(0, size - 2 * _LONGEST_OGG_PAGE))
            return Container(cut_short=not _holds_last_ogg_page(file.read()))
        start, declared = _wav_data(file)
        if start and not declared and file.read(4) not in (b"LIST", b"id3 ", b""):
            content = bytearray(path.read_bytes())
            content[4:8] = content[start - 4 : start] = b"\xff" * 4
            return Container(corrected=bytes(content))
    return Container(cut_short=size - start < declared < _STREAMED_SIZES)


def log_shows_a_cut(log: str) -> bool:
    # A writer may leave out the byte that pads a chunk to an even size.
    return any(int(real) + 1 < int(stated) < _STREAMED_SIZES for stated, real in _MISSTATED_SIZE.findall(log))


def _sphere_size(header: bytes) -> int:
    """Of the samples. 0 for compressed ones, which are refused when they are decoded."""
    factors = re.findall(rb"(?:sample_count|sample_n_bytes|channel_count) -\w+ (\d+)", header)
    return 0 if b"embedded" in header else math.prod(map(int, factors))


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
