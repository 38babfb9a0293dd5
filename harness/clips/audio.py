"""Decodes a case's audio, once, for every pipeline."""

import base64
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from harness.clips.case import Case
from harness.clips.files import MAX_CLIP_SECONDS, BadAudioError, is_clip
from harness.clips.parquet import embedded_bytes
from harness.errors import CannotCheckError, require_resources
from harness.results import Preview

# Manifests round their times, and MP3 decoders disagree on the padding.
_ROUNDING_SECONDS = 0.1
PREVIEW_RATE = 16_000
PEAK_COUNT = 120
MP3_COMPRESSION = 0.75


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


@contextmanager
def audio_file(case: Case) -> Iterator[Path]:
    """The file that the clip is in. One that is embedded in a Parquet file is written out for as long as this lasts."""
    assert case.path is not None
    if not case.embedded:
        yield case.path
        return
    with tempfile.TemporaryDirectory() as folder:
        name = Path(case.embedded.name)
        file = Path(folder, "clip" + (name.suffix if is_clip(name) else ""))
        file.write_bytes(embedded_bytes(case.path, case.embedded))
        yield file


def _decode(case: Case) -> tuple[NDArray[np.float32], int]:
    # Imported here, so that a run that is wholly cached does not load FFmpeg.
    from harness.clips.decoders import open_audio

    try:
        with audio_file(case) as file, open_audio(file, case.channels) as audio:
            samples = audio.read(*_span(case, audio.frames, audio.rate))
        if not np.isfinite(samples).all():
            raise BadAudioError("has NaN or infinite samples. Export it again from its source.")
        return samples, audio.rate
    except BadAudioError as error:
        cause = str(error)
    except OSError as error:
        require_resources(error)
        cause = f"cannot be read: {error.strerror}. Check the path and its permissions."
    raise CannotCheckError(f"{case.origin}: {'its audio' if case.embedded else case.path} {cause}")


def _span(case: Case, frames: int, rate: int) -> tuple[int, int]:
    """The clip's first frame and the one after its last."""
    if frames == 0:
        raise BadAudioError("is empty: it has no samples. Record it again, or remove the clip.")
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
    if end - case.offset > MAX_CLIP_SECONDS:
        raise BadAudioError(
            f"gives a clip of {end - case.offset:g} s, over the limit of {MAX_CLIP_SECONDS} s. "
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


def make_preview(samples: NDArray[np.float32], rate: int) -> Preview:
    """Mono samples as MP3, the one compressed format that every browser plays, with the peaks of their waveform."""
    playable = np.clip(np.nan_to_num(samples), -1.0, 1.0)
    encoded = base64.b64encode(_mp3(playable, rate)).decode("ascii")
    return Preview(audio=f"data:audio/mpeg;base64,{encoded}", peaks=_peaks(playable))


def _mp3(samples: NDArray[np.float32], rate: int) -> bytes:
    if rate != PREVIEW_RATE:
        samples = soxr.resample(samples, rate, PREVIEW_RATE)
    # Browsers refuse an MP3 of fewer than a few frames.
    samples = np.pad(samples, (0, max(0, PREVIEW_RATE // 10 - len(samples))))
    file = io.BytesIO()
    soundfile.write(
        file, samples, PREVIEW_RATE, format="MP3", bitrate_mode="VARIABLE", compression_level=MP3_COMPRESSION
    )
    return file.getvalue()


def _peaks(samples: NDArray[np.float32]) -> list[int]:
    edges = np.arange(1, PEAK_COUNT) * len(samples) // PEAK_COUNT
    peaks = [float(part.max(initial=0.0)) for part in np.split(np.abs(samples), edges)]
    loudest = max(peaks) or 1.0
    return [round(100 * peak / loudest) for peak in peaks]
