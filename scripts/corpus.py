"""The repository's clips and sentences, as the training scripts read them."""

from dataclasses import dataclass

import numpy as np
import soundfile

from devkit.projects import CLIPS, read_rows

MANIFEST = CLIPS / "manifest.jsonl"
SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Clip:
    audio: np.ndarray
    text: str
    language: str


def load_clips() -> list[Clip]:
    return [
        Clip(soundfile.read(row["audio_filepath"], dtype="float32")[0], row["text"], row["language"])
        for row in read_rows(MANIFEST)
    ]
