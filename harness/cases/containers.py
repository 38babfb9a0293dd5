"""What an audio file's own framing says about its length. libsndfile reads a cut file without complaint."""

import io
import struct
from pathlib import Path
from typing import BinaryIO

# A program that writes WAV to a pipe cannot know the size, and puts 0 or a number near 2 or 4 GiB.
_STREAMED_SIZES = 0x7FFF0000
_LONGEST_OGG_PAGE = 65_307
_OGG_HEADER = 27
_OGG_LAST_PAGE = 0x04


def is_cut_short(path: Path) -> bool:
    """For WAV and Ogg. FLAC and MP3 show it when they are decoded."""
    with path.open("rb") as file:
        size = path.stat().st_size
        if file.read(4) == b"OggS":
            file.seek(max(0, size - 2 * _LONGEST_OGG_PAGE))
            return not _holds_last_ogg_page(file.read())
        start, declared = _wav_data(file)
    return size - start < declared < _STREAMED_SIZES


def readable(path: Path) -> BinaryIO:
    """The open file; or a corrected copy of a streamed WAV of size 0, which libsndfile takes for empty."""
    with path.open("rb") as file:
        start, declared = _wav_data(file)
        streamed = start and not declared and file.read(4) not in (b"LIST", b"id3 ", b"")
    if not streamed:
        return path.open("rb")
    content = bytearray(path.read_bytes())
    content[4:8] = content[start - 4 : start] = b"\xff" * 4
    return io.BytesIO(content)


def mp3_states_length(path: Path) -> bool:
    """Without a Xing or Info frame, the length that libsndfile gives is only an estimate."""
    with path.open("rb") as file:
        head = file.read(10)
        if head.startswith(b"ID3"):
            file.seek(sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:]))), io.SEEK_CUR)
        frame = file.read(64)
    return b"Xing" in frame or b"Info" in frame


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
