"""A clip made small enough to embed in the report."""

import base64
import io

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from harness.results import Preview

PREVIEW_RATE = 16_000
PEAK_COUNT = 120
MP3_COMPRESSION = 0.75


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
