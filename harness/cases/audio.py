"""Decodes a case's audio, once, for every pipeline."""

import io
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from harness.cases import containers, limits
from harness.cases.case import Case
from harness.cases.decoders import NO_SAMPLES, TRUNCATED, BadAudioError, decode_with_ffmpeg
from harness.errors import CannotCheckError
from harness.files import is_lfs_pointer

# Manifests round their times, and MP3 decoders disagree on the padding.
_ROUNDING_SECONDS = 0.1
_MP3_LEAD_IN_SECONDS = 3
_MOST_FRAMES_IN_VORBIS_PAGE = 255 * 4096
_UNKNOWN_LENGTH = 2**63 - 1


def load_audio(case: Case, rate: int) -> NDArray[np.float32]:
    """Mono samples at `rate`."""
    samples, file_rate = _decode(case)
    if file_rate == rate:
        return samples
    return np.asarray(soxr.resample(samples, file_rate, rate), dtype=np.float32)


def inspect_audio(case: Case) -> float:
    """The clip's seconds. Raises CannotCheckError if it cannot be used."""
    samples, rate = _decode(case)
    return len(samples) / rate


def _decode(case: Case) -> tuple[NDArray[np.float32], int]:
    assert case.path is not None
    try:
        _check_file(case.path)
        container = containers.examine(case.path)
        if container.cut_short:
            raise BadAudioError(TRUNCATED)
        # An open file, not a name, so that the content decides the format.
        file = io.BytesIO(container.corrected) if container.corrected else case.path.open("rb")
        with file:
            try:
                sound = soundfile.SoundFile(file)
            except soundfile.LibsndfileError:
                audio = decode_with_ffmpeg(case.path)
                return _finite(audio.read(*_span(case, audio.frames, audio.rate))), audio.rate
            if containers.log_shows_a_cut(sound.extra_info):
                raise BadAudioError(TRUNCATED)
            return _read_clip(sound, case, container.length_is_estimate), sound.samplerate
    except BadAudioError as error:
        cause = str(error)
    except OSError as error:
        cause = f"cannot be read: {error.strerror}. Check the path and its permissions."
    raise CannotCheckError(f"{case.origin}: {case.path} {cause}")


def _check_file(path: Path) -> None:
    if not path.stat().st_size:
        raise BadAudioError("is empty. Copy it again, or remove the clip.")
    if is_lfs_pointer(path):
        raise BadAudioError("is a Git LFS pointer, not audio. Run `git lfs pull`.")


def _read_clip(sound: soundfile.SoundFile, case: Case, length_is_estimate: bool) -> NDArray[np.float32]:
    start, stop = _span(case, sound.frames, sound.samplerate)
    first = max(0, _safe_seek_point(sound, start))
    try:
        if first:
            sound.seek(first)
        channels = sound.read(stop - first, dtype="float32", always_2d=True)[start - first :]
    except soundfile.LibsndfileError:
        raise BadAudioError(TRUNCATED) from None
    if len(channels) < (1 if length_is_estimate else stop - start):
        raise BadAudioError(TRUNCATED)
    return _finite(np.asarray(channels.mean(axis=1), dtype=np.float32))


def _finite(samples: NDArray[np.float32]) -> NDArray[np.float32]:
    if not np.isfinite(samples).all():
        raise BadAudioError("has NaN or infinite samples. Export it again from its source.")
    return samples


def _safe_seek_point(sound: soundfile.SoundFile, start: int) -> int:
    if sound.format == "MP3":
        # A frame borrows bits from earlier ones, so what directly follows a seek decodes as silence.
        return start - _MP3_LEAD_IN_SECONDS * int(sound.samplerate)
    if sound.subtype == "VORBIS":
        # libsndfile lands on the wrong sample when it seeks into the last page.
        return min(start, int(sound.frames) - _MOST_FRAMES_IN_VORBIS_PAGE)
    return start


def _span(case: Case, frames: int, rate: int) -> tuple[int, int]:
    """The clip's first frame and the one after its last, from the header alone."""
    if frames == 0:
        raise BadAudioError(NO_SAMPLES)
    if frames == _UNKNOWN_LENGTH:
        raise BadAudioError("does not state its length. Encode it again, to a file and not to a pipe.")
    length = frames / rate
    end = length if case.duration is None else case.offset + case.duration
    if case.offset >= length:
        raise BadAudioError(f"lasts {length:g} s, so offset {case.offset:g} is past its end. Correct the offset.")
    if end > length + _ROUNDING_SECONDS:
        raise BadAudioError(
            f"lasts {length:g} s, so the clip's end at {end:g} s is past its end. "
            "Correct the duration, or copy the file again if it is truncated."
        )
    if case.offset == 0 and end > length - _ROUNDING_SECONDS:
        end = length
    if end - case.offset > limits.MAX_CLIP_SECONDS:
        raise BadAudioError(
            f"gives a clip of {end - case.offset:g} s, over the limit of {limits.MAX_CLIP_SECONDS} s. "
            "Split it, or select parts with offset and duration."
        )
    start, stop = round(case.offset * rate), min(round(end * rate), frames)
    if stop <= start:
        raise BadAudioError("has no samples between the clip's offset and its end. Correct the duration.")
    return start, stop


def wav_bytes(samples: NDArray[np.float32], rate: int) -> bytes:
    """As 16-bit, which every reader takes, unless that would change a sample."""
    pcm = np.clip(samples * 32768, -32768, 32767).astype(np.int16)
    is_exact = np.array_equal(pcm / np.float32(32768), samples)
    stream = io.BytesIO()
    soundfile.write(stream, pcm if is_exact else samples, rate, "PCM_16" if is_exact else "FLOAT", format="WAV")
    return stream.getvalue()
