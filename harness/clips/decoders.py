"""Opens an audio or video file as mono samples, and refuses one that is truncated.

libsndfile decodes all that it can, because goldens were recorded from its samples. FFmpeg decodes the rest.
"""

import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
import soundfile
from av.container import InputContainer
from numpy.typing import NDArray

from harness.clips.files import BadAudioError
from harness.files import is_lfs_pointer

Samples = NDArray[np.float32]
Channels = tuple[int, ...] | None

_TRUNCATED = "is truncated or damaged. Copy it again, or re-encode it."

# For any other format, FFmpeg's duration is an estimate or is measured from the file as it is.
_FORMATS_WITH_DURATION = {"mov", "matroska", "flv", "flac", "nistsphere", "ape", "tta", "wv"}
# Encoder delay, and a last packet that has no duration.
_DURATION_SLACK_SECONDS = 0.2
_UNKNOWN_LENGTH = 2**63 - 1
# A program that writes to a pipe cannot know the size, and states 0 or a number near 2 or 4 GiB.
_STREAMED_SIZE = 0x7FFF0000
_LONGEST_OGG_PAGE = 65_307
_LONGEST_VORBIS_PAGE_FRAMES = 255 * 4096
_MP3_LEAD_IN_SECONDS = 3


@dataclass(frozen=True)
class Audio:
    frames: int
    rate: int
    read: Callable[[int, int], Samples]
    """Mono samples from one frame up to another."""


@contextmanager
def open_audio(path: Path, channels: Channels = None) -> Iterator[Audio]:
    status = path.stat()
    if not status.st_size:
        raise BadAudioError("is empty. Copy it again, or remove the clip.")
    if is_lfs_pointer(path):
        raise BadAudioError("is a Git LFS pointer, not audio. Run `git lfs pull`.")
    if _lacks_last_ogg_page(path):
        raise BadAudioError(_TRUNCATED)
    with ExitStack() as stack:
        sound = None
        with suppress(soundfile.LibsndfileError):
            # An open file, not a name, so that the content decides the format.
            sound = stack.enter_context(soundfile.SoundFile(stack.enter_context(path.open("rb"))))
        if sound is not None and _is_truncated(sound, path):
            raise BadAudioError(_TRUNCATED)
        if sound is None or not _knows_length(sound):
            yield _decode_with_ffmpeg(path, channels, (status.st_ino, status.st_size, status.st_ctime_ns))
        elif sound.format == "MP3":
            yield _open_mp3(sound, path, channels)
        else:
            yield Audio(sound.frames, sound.samplerate, partial(_read, sound, channels, sound.frames))


def _knows_length(sound: soundfile.SoundFile) -> bool:
    """A file written to a pipe may not state it. A WAV with tags in place of samples really is empty."""
    return 0 < sound.frames < _UNKNOWN_LENGTH or bool(re.search(r"\ndata : 0\n(LIST|id3)", sound.extra_info))


def _is_truncated(sound: soundfile.SoundFile, path: Path) -> bool:
    """libsndfile reads a truncated file of raw samples without complaint, and tells only its log."""
    if sound.format == "NIST":
        with path.open("rb") as file, _open_container(file) as container:
            return bool(sound.frames < (container.streams.audio[0].duration or 0))
    # Long tags can fill the log before it reaches a WAV's data chunk.
    wav_chunk = "data" if "\ndata : " in sound.extra_info else "RIFF"
    chunks = f"{wav_chunk if sound.format.startswith('WAV') else 'riff'}|SSND|Riff size|Data Size"
    sizes = re.findall(rf"^ *(?:{chunks}) *: (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
    # A writer may leave out the byte that pads a chunk to an even size.
    return any(int(real) + 1 < int(stated) < _STREAMED_SIZE for stated, real in sizes)


def _lacks_last_ogg_page(path: Path) -> bool:
    """Ogg states no length, and neither library reports a missing end-of-stream flag."""
    with path.open("rb") as file:
        if file.read(4) != b"OggS":
            return False
        file.seek(max(0, path.stat().st_size - 2 * _LONGEST_OGG_PAGE))
        page = file.read().rpartition(b"OggS\0")[2]
    # After the marker: the flags, 20 bytes, the number of segments, then their sizes.
    return len(page) < 22 or not page[0] & 4 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])


def _mono(frames: NDArray[Any], channels: Channels) -> Samples:
    if channels and max(channels) >= frames.shape[1]:
        raise BadAudioError(f"has no channel {max(channels)}, counting from 0. Write the manifest again.")
    return np.asarray((frames[:, channels] if channels else frames).mean(axis=1), dtype=np.float32)


def _read(sound: soundfile.SoundFile, channels: Channels, known_frames: int, start: int, stop: int) -> Samples:
    first = start
    if sound.format == "MP3":
        # A frame borrows bits from earlier ones, so what directly follows a seek decodes as silence.
        first = max(0, start - _MP3_LEAD_IN_SECONDS * sound.samplerate)
    elif sound.subtype == "VORBIS":
        # libsndfile lands on the wrong sample when it seeks into the last page.
        first = max(0, min(start, sound.frames - _LONGEST_VORBIS_PAGE_FRAMES))
    try:
        if first:
            sound.seek(first)
        frames = sound.read(stop - first, dtype="float32", always_2d=True)[start - first :]
    except soundfile.LibsndfileError:
        raise BadAudioError(_TRUNCATED) from None
    if len(frames) < max(1, min(stop, known_frames) - start):
        raise BadAudioError(_TRUNCATED)
    return _mono(frames, channels)


def _open_mp3(sound: soundfile.SoundFile, path: Path, channels: Channels) -> Audio:
    """Without a Xing header, libsndfile guesses the length from the first frame and stops reading there."""
    with path.open("rb") as file, suppress(av.FFmpegError), av.open(file, "r", format="mp3") as container:
        track = container.streams.audio[0]
        if packets := _packets_without_xing(container, path):
            sizes = [packet.size for packet in packets[:-1]] or [0]
            # At a constant bit rate, frames differ by one byte of padding at most, and the guess is good.
            varies = max(sizes) - min(sizes) > 1 and sound.subtype == "MPEG_LAYER_III"
            content = _with_xing_header(track, packets) if varies else path.read_bytes()
            frames = soundfile.info(io.BytesIO(content)).frames
            counted = min(frames, len(packets) * track.codec_context.frame_size)
            return Audio(frames, sound.samplerate, partial(_read_counted_mp3, content, channels, counted))
    return Audio(sound.frames, sound.samplerate, partial(_read, sound, channels, sound.frames))


def _read_counted_mp3(content: bytes, channels: Channels, counted: int, start: int, stop: int) -> Samples:
    if stop < counted:
        # An incomplete last frame is the only sign of a cut, so it is read even when the clip ends earlier.
        _read_counted_mp3(content, channels, counted, counted - 1, counted)
    with soundfile.SoundFile(io.BytesIO(content)) as sound:
        return _read(sound, channels, counted, start, stop)


def _packets_without_xing(container: InputContainer, path: Path) -> "list[av.Packet[av.AudioStream]]":
    """Empty if the MP3 has a Xing header, or is in the free format, where FFmpeg finds only stray frames."""
    packets = (packet for packet in container.demux(container.streams.audio[0]) if packet.size)
    if not (first := next(packets, None)):
        return []
    with path.open("rb") as file:
        if re.search(rb"\0{7}(Xing|Info)", file.read(first.pos)):
            return []
    # Tags and padding come as packets too, without the sync byte.
    frames = [packet for packet in (first, *packets) if bytes(packet)[0] == 0xFF]
    return frames if 2 * sum(packet.size for packet in frames) > path.stat().st_size - (first.pos or 0) else []


def _with_xing_header(track: av.AudioStream, packets: "list[av.Packet[av.AudioStream]]") -> bytes:
    copy = io.BytesIO()
    with av.open(copy, "w", format="mp3") as container:
        stream = container.add_stream_from_template(track)
        for packet in packets:
            packet.stream = stream
            container.mux(packet)
    return copy.getvalue()


@lru_cache(maxsize=2)
def _decode_with_ffmpeg(path: Path, channels: Channels, version: object) -> Audio:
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
                    scratch.write(_mono(converted.to_ndarray().reshape(converted.samples, -1), channels).tobytes())
        except av.FFmpegError:
            raise BadAudioError(_TRUNCATED) from None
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
                raise BadAudioError(_TRUNCATED)
            yield from track.decode(packet)
    if end < _stated_seconds(container, track) - _DURATION_SLACK_SECONDS:
        raise BadAudioError(_TRUNCATED)


def _stated_seconds(container: InputContainer, track: av.AudioStream) -> float:
    """0 if the header does not say."""
    name, unit = container.format.name.partition(",")[0], float(track.time_base or 0)
    if name in ("avi", "caf"):
        return track.frames * unit
    if name not in _FORMATS_WITH_DURATION:
        return 0
    return track.duration * unit if track.duration else (container.duration or 0) / av.time_base
