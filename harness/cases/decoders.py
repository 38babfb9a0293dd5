"""Opens an audio or video file as mono samples, and refuses one that is truncated."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

Samples = NDArray[np.float32]

TRUNCATED = "is truncated or damaged. Copy it again, or re-encode it."
NO_SAMPLES = "is empty: it has no samples. Record it again, or remove the clip."

# For any other format, FFmpeg's duration is an estimate or is measured from the file as it is.
_FORMATS_WITH_DURATION = {"mov", "matroska", "flv", "flac", "nistsphere", "ape", "tta", "wv"}
# Encoder delay, and a last packet that has no duration.
_DURATION_SLACK_SECONDS = 0.2


class BadAudioError(Exception):
    """The cause and the remedy, worded to follow the file's name."""


@dataclass(frozen=True)
class Audio:
    frames: int
    rate: int
    read: Callable[[int, int], Samples]
    """Mono samples from one frame up to another."""


def decode_with_ffmpeg(path: Path) -> Audio:
    status = path.stat()
    return _decoded(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=2)
def _decoded(path: Path, version: object) -> Audio:
    """FFmpeg cannot seek to an exact sample, so a file is decoded whole, once for all the clips that it holds."""
    rates = set()
    with path.open("rb") as file, _open_container(file) as container, tempfile.TemporaryFile() as scratch:
        to_float = av.AudioResampler(format="flt")
        try:
            for frame in _audio_frames(container):
                rates.add((frame.sample_rate, frame.layout.nb_channels))
                if len(rates) > 1:
                    raise BadAudioError("changes its sample rate or channels midway. Convert it to WAV or FLAC.")
                for converted in to_float.resample(frame):
                    scratch.write(converted.to_ndarray().reshape(converted.samples, -1).mean(axis=1).tobytes())
        except av.FFmpegError:
            raise BadAudioError(TRUNCATED) from None
        if not scratch.tell():
            raise BadAudioError("has no samples: it is empty or truncated. Copy it again, or remove the clip.")
        # On disk, since hours of audio would take gigabytes in every worker.
        samples = np.memmap(scratch, np.float32, "r")
    return Audio(len(samples), rates.pop()[0], lambda start, stop: np.array(samples[start:stop]))


def _open_container(file: BinaryIO) -> InputContainer:
    try:
        # With no protocol allowed, a playlist cannot pull in a URL, or a file that the cache's keys do not cover.
        return av.open(file, "r", container_options={"protocol_whitelist": "none"})
    except av.FFmpegError:
        raise BadAudioError("is not audio that can be decoded, or is truncated. Convert it to WAV or FLAC.") from None


def _audio_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    if not container.streams.audio:
        raise BadAudioError("has no audio track, or is truncated. Copy it again, or remove the clip.")
    track, end = container.streams.audio[0], 0.0
    if not track.codec_context:
        raise BadAudioError("has audio in a codec that FFmpeg cannot decode. Convert it to WAV or FLAC.")
    # A video's stated duration is that of its longest stream, so all are demuxed.
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is track:
            # The last packet of a WAV that states no size is always flagged.
            if packet.is_corrupt and container.format.name != "wav":
                raise BadAudioError(TRUNCATED)
            yield from track.decode(packet)
    if end < _stated_seconds(container, track) - _DURATION_SLACK_SECONDS:
        raise BadAudioError(TRUNCATED)


def _stated_seconds(container: InputContainer, track: av.AudioStream) -> float:
    """0 if the header does not say."""
    name, unit = container.format.name.partition(",")[0], float(track.time_base or 0)
    if name in ("avi", "caf"):
        return track.frames * unit
    if name not in _FORMATS_WITH_DURATION:
        return 0
    return track.duration * unit if track.duration else (container.duration or 0) / av.time_base
