"""Whisper's long form: each setting on real recordings, and the cost of an hour.

usage: python -m benchmarks.long_form settings CLIPS [--model NAME] [--most N] [--only SETTING]
       python -m benchmarks.long_form hour CLIPS
"""

import argparse
import tempfile
from itertools import cycle
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.process import EQUIV, expect, measure
from benchmarks.tables import header, print_row
from devkit.projects import Row, read_rows, results_in, write_rows, write_suite
from harness.clips.audio import load_audio
from harness.clips.case import Case
from tests.artefacts.optimum import optimum_export

RATE = 16000
SETTINGS: dict[str, dict[str, object]] = {
    "timestamps": {"return_timestamps": True},
    "word times": {"return_token_timestamps": True},
    "earlier text": {"condition_on_prev_tokens": True},
    "prompt": {"prompt_ids": [50361, 2221, 13, 23453, 6092]},
    "fallback by log-probability": {"temperature": [0.0, 0.4], "logprob_threshold": -0.3},
    "fallback by compression": {"temperature": [0.0, 0.4], "compression_ratio_threshold": 1.25},
    "no speech": {"no_speech_threshold": 0.02, "logprob_threshold": -0.3},
}
STOCK = """
import transformers
model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained({model!r})
processor = transformers.AutoProcessor.from_pretrained({model!r})

def hear(samples, language):
    inputs = processor(samples, sampling_rate=16000, truncation=False, padding="longest", return_tensors="pt")
    (tokens,) = model.generate(**inputs, language=language, return_timestamps=True)
    return processor.decode(tokens, skip_special_tokens=True)
"""


def samples_of(row: Row) -> np.ndarray:
    return load_audio(Case("", "audio", "", Path(row["audio_filepath"])), RATE)


def optimum(model: str) -> Path:
    return optimum_export(model, "automatic-speech-recognition-with-past")


def settings(folder: Path, rows: list[Row], model: str, most: int | None, only: str) -> None:
    """Our export and Optimum's. With no setting, a plain `generate()` also runs as a whole runtime."""
    rows = [row for row in rows if len(samples_of(row)) > 30 * RATE]
    together = {key: value for setting in SETTINGS.values() for key, value in setting.items()}
    (folder / "stock.py").write_text(STOCK.format(model=model))
    print(header("Setting", "Clips", "Windows", "Verdict", "Largest error", "Seconds"))
    for name, generate in {"none": {}, **SETTINGS, "all together": together}.items():
        if only not in name:
            continue
        clips = write_rows(folder / "clips.jsonl", rows[:most] if generate else rows)
        extra = {"optimum": {"onnx": optimum(model)}} | ({} if generate else {"stock": {"python": "stock:hear"}})
        write_suite(folder, model=model, clips=clips, generate=generate, pipelines=["onnx", *extra], extra=extra)
        (folder / "golden" / "suite.json").unlink(missing_ok=True)
        run = measure([*EQUIV, "--update", "--no-probes"], folder, folder / "cache")
        suite = results_in(folder).suites["suite"]
        cases = suite.golden.cases.values() if suite.golden else []
        error = max((pipeline.error or 0 for pipeline in suite.pipelines.values()), default=0)
        windows = sum(case.tokens.count(50257) for case in cases)
        print_row(name, len(cases), windows, suite.verdict, f"{error:.1e}", f"{run.seconds:.0f}")
        if run.status:
            print(run.output)


def hour(folder: Path, rows: list[Row], model: str) -> None:
    """The English clips, joined again and again, through `native` and Optimum's merged decoder."""
    export = folder / "onnx"
    export.mkdir()
    for file in optimum(model).iterdir():
        if file.name not in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
            (export / file.name).symlink_to(file)
    print(header("Minutes", "Seconds", "Peak memory"))
    for minutes in (5, 60):
        with soundfile.SoundFile(clip := folder / f"{minutes}.flac", "w", RATE, 1) as file:
            parts = cycle([samples_of(row) for row in rows if row.get("language") == "en"])
            while left := minutes * 60 * RATE - file.frames:
                file.write(next(parts)[:left])
        write_suite(folder, model=model, clips=clip, language="en", onnx=export, pipelines=["onnx"])
        run = expect(0, measure([*EQUIV, "--update"], folder, folder / f"cache-{minutes}", watch_memory=True))
        print_row(minutes, f"{run.seconds:.0f}", f"{run.peak_bytes / 1e9:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["settings", "hour"])
    parser.add_argument("clips", type=Path, help="a JSONL manifest of speech, with some clips over 30 s")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--most", type=int, help="run each setting on only so many of the long clips")
    parser.add_argument("--only", default="", help="run the settings whose names hold this")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.part == "hour":
            hour(Path(scratch), read_rows(arguments.clips), arguments.model)
        else:
            settings(Path(scratch), read_rows(arguments.clips), arguments.model, arguments.most, arguments.only)


if __name__ == "__main__":
    main()
