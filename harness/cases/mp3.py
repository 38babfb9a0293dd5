"""Counts the frames of an MP3 that has no Xing header to state its length.

libsndfile guesses that length from the first frame, and stops reading there: at a variable bit rate it
may drop most of the audio.
"""

import io
from pathlib import Path
from typing import NamedTuple

_MPEG1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_RATES_BY_VERSION = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_TRAILING_TAGS = (b"", b"TAG", b"APE", b"ID3", b"LYR")


class Frames(NamedTuple):
    cut_short: bool
    with_length: bytes | None
    """The frames behind a Xing header, where the bit rate varies."""


def scan(path: Path) -> Frames | None:
    """None if the file states its length, or is not MP3."""
    with path.open("rb") as file:
        _skip_id3(file)
        first = file.read(48)
        if not _frame_size(first[:4]) or b"Xing" in first or b"Info" in first:
            return None
        stream = first + file.read()
    end, bit_rates = 0, []
    while size := _frame_size(stream[end : end + 4]):
        bit_rates.append(stream[end + 2] >> 4)
        end += size
    needs_length = len(set(bit_rates)) > 1 and stream[end : end + 3] in _TRAILING_TAGS
    return Frames(end > len(stream), _xing_frame(first, len(bit_rates)) + stream if needs_length else None)


def _skip_id3(file: io.BufferedReader) -> None:
    head = file.read(10)
    size = sum(byte << 7 * place for place, byte in enumerate(reversed(head[6:])))
    file.seek(10 + size if head.startswith(b"ID3") else 0)


def _frame_size(header: bytes) -> int:
    """0 for anything but the header of a Layer III frame."""
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    version, rate_index, padding = header[1] >> 3 & 3, header[2] >> 2 & 3, header[2] >> 1 & 1
    kbps = (_MPEG1_KBPS if version == 3 else _MPEG2_KBPS)[header[2] >> 4]
    if not kbps or version not in _RATES_BY_VERSION or rate_index == 3:
        return 0
    return (144_000 if version == 3 else 72_000) * kbps // _RATES_BY_VERSION[version][rate_index] + padding


def _xing_frame(first: bytes, count: int) -> bytes:
    # The first frame's header, without a checksum and at the top bit rate so that the tag fits.
    header = bytes([0xFF, first[1] | 1, 0xE0 | first[2] & 0x0C, first[3]])
    mpeg1, mono = first[1] >> 3 & 3 == 3, first[3] >> 6 == 3
    side_info = (17 if mono else 32) if mpeg1 else (9 if mono else 17)
    tag = b"Xing" + (1).to_bytes(4) + count.to_bytes(4)
    return (header + bytes(side_info) + tag).ljust(_frame_size(header), b"\0")
