"""The repository's clips and sentences, as the training scripts read them."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

ROOT = Path(__file__).resolve().parent.parent
CLIPS = ROOT / "clips"
MANIFEST = CLIPS / "manifest.jsonl"
MODELS = ROOT / "models"
SAMPLE_RATE = 16_000


@dataclass(frozen=True)
class Clip:
    audio: np.ndarray
    text: str
    language: str


def read_rows(path: Path) -> list[dict[str, str]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def load_clips() -> list[Clip]:
    return [
        Clip(soundfile.read(CLIPS / row["audio_filepath"], dtype="float32")[0], row["text"], row["language"])
        for row in read_rows(MANIFEST)
    ]
