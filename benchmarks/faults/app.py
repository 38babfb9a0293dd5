"""A whole runtime for a CTC export, without torch: `python app.py FOLDER FILE`. Trials edit copies of it."""

import json
import sys
from itertools import groupby
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
import soxr


def transcribe(folder: Path, file: str) -> str:
    channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    samples = soxr.resample(channels.mean(axis=1), rate, 16000)
    samples = (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)
    (logits,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"input_values": samples[None]})
    letters = {label: letter for letter, label in json.loads((folder / "vocab.json").read_bytes()).items()}
    labels = logits[0].argmax(-1)
    return "".join(letters[label] for label, _ in groupby(labels) if label).replace("|", " ")


if __name__ == "__main__":
    sys.stdout.buffer.write(transcribe(Path(sys.argv[1]), sys.argv[2]).encode())
