"""The gate's time against a hand-written check, as ratios from one run.

usage: python -m benchmarks.speed [--part targets|probes|scale|others] [--clips N]

It makes its own inputs: clips, an adapter for whisper-tiny, and Optimum's export of the merged model.
"""

import argparse
import random
import shutil
import sys
import tempfile
import uuid
from collections.abc import Callable
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import soundfile

from benchmarks.process import EQUIV, PYTEST, Measured, expect, measure
from benchmarks.tables import header, print_row
from devkit.graphs import edited_model
from devkit.projects import CLIPS, MODELS, read_rows, write_rows, write_suite
from tests.artefacts.optimum import optimum_export

MODEL = "openai/whisper-tiny"
BASELINE = Path(__file__).with_name("baseline.py")
FRONTS = {"equiv": (EQUIV, "--update"), "pytest": (PYTEST, "--equiv-update")}


def make_clips(folder: Path, count: int) -> None:
    """Each joins two or three of the repository's English recordings, and no two are alike."""
    english = [row for row in read_rows(CLIPS / "manifest.jsonl") if row["language"] == "en"]
    choices = [*permutations(english, 2), *permutations(english[-6:], 3)]
    rows = []
    for number, parts in enumerate(random.Random(0).sample(choices, count)):
        samples = np.concatenate([soundfile.read(part["audio_filepath"], dtype="int16")[0] for part in parts])
        soundfile.write(folder / f"{number}.flac", samples, 16_000)
        text = " ".join(part["text"] for part in parts)
        rows.append({"id": f"clip_{number}", "audio_filepath": f"{number}.flac", "text": text, "language": "en"})
    write_rows(folder / "clips.jsonl", rows)


def make_adapter(folder: Path, modules: str | list[str]) -> Any:
    """Saves a random rank 8 adapter, small enough to leave the transcripts sensible. Gives the adapted model."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import WhisperForConditionalGeneration

    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules=modules)
    model = get_peft_model(WhisperForConditionalGeneration.from_pretrained(MODEL), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.005)
    model.save_pretrained(str(folder))
    return model


def make_inputs(folder: Path, clips: int) -> None:
    from huggingface_hub import snapshot_download

    make_clips(folder, clips)
    make_adapter(folder / "encoder-adapter", ["q_proj", "v_proj"])
    model = make_adapter(folder / "adapter", r".*decoder\..*\.self_attn\.[qv]_proj")
    model.merge_and_unload().save_pretrained(merged := folder / "whisper-tiny-merged")
    # Optimum runs on an older transformers, which needs the configs as they were published.
    for file in Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt"])).iterdir():
        if file.suffix in (".json", ".txt"):
            shutil.copyfile(file, merged / file.name)
    export = optimum_export(merged, "automatic-speech-recognition-with-past", "--no-post-process")
    shutil.copytree(export, folder / "onnx")


def edit_graphs(folder: Path, edit: Callable[[onnx.ModelProto], None]) -> None:
    for file in folder.glob("*.onnx"):
        with edited_model(file) as model:
            edit(model)


def new_bytes(model: onnx.ModelProto) -> None:
    model.doc_string = uuid.uuid4().hex


def wrong_weights(model: onnx.ModelProto) -> None:
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name.endswith("layer_norm.weight"))
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * 1.05, tensor.name))


def cold(front: str, folder: Path, status: int = 0, watch_memory: bool = False) -> Measured:
    command, update = FRONTS[front]
    shutil.rmtree(folder / "cache", ignore_errors=True)
    return expect(status, measure([*command, update], folder, folder / "cache", watch_memory))


def targets(inputs: Path, folder: Path) -> None:
    shutil.copytree(inputs / "onnx", folder / "onnx")
    write_suite(folder, model=MODEL, adapter=inputs / "adapter", onnx="onnx", clips=inputs / "clips.jsonl")
    script = [sys.executable, BASELINE, MODEL, inputs / "adapter", inputs / "onnx", inputs / "clips.jsonl"]
    by_hand = expect(0, measure(script, folder, folder)).seconds
    print(f"The baseline takes {by_hand:.1f} s.\n")
    print(header("Through", "Empty cache", "Only the ONNX files changed", "Nothing changed"))
    for front, (command, _) in FRONTS.items():
        runs = [cold(front, folder)]
        edit_graphs(folder / "onnx", new_bytes)
        runs += [expect(0, measure(command, folder, folder / "cache")) for _ in range(2)]
        print_row(front, *(f"{by_hand / run.seconds:.1f}x ({run.seconds:.1f} s)" for run in runs))


def probes(inputs: Path, folder: Path) -> None:
    write_suite(folder, model=MODEL, adapter=inputs / "adapter", onnx=inputs / "onnx", clips=inputs / "clips.jsonl")
    without = expect(0, measure([*EQUIV, "--update", "--no-probes"], folder, folder / "cache")).seconds
    seconds = cold("equiv", folder).seconds
    print(f"Probes add {seconds / without - 1:.0%}: {seconds:.1f} s against {without:.1f} s.")


def scale(inputs: Path, folder: Path) -> None:
    rows, copies = read_rows(inputs / "clips.jsonl"), []
    for number in range(10):
        for row in rows:
            # Cut differently, or the cache would compute each clip once.
            samples, rate = soundfile.read(row["audio_filepath"], dtype="int16")
            file = folder / f"{row['id']}-{number}.flac"
            soundfile.write(file, samples[number * 16 :], rate)
            copies.append({"audio_filepath": str(file), "text": row["text"], "language": row["language"]})
    print(header("Clips", "Seconds", "Peak memory"))
    for count in (len(rows), len(copies)):
        clips = write_rows(folder / "clips.jsonl", copies[:count])
        write_suite(folder, model=MODEL, adapter=inputs / "adapter", onnx=inputs / "onnx", clips=clips)
        run = cold("equiv", folder, watch_memory=True)
        print_row(count, f"{run.seconds:.0f}", f"{run.peak_bytes / 1e9:.2f} GB")


def others(inputs: Path, folder: Path) -> None:
    rows = read_rows(inputs / "clips.jsonl")
    four, twelve = (write_rows(folder / f"{count}.jsonl", rows[:count]) for count in (4, 12))
    edit_graphs(shutil.copytree(inputs / "onnx", folder / "broken"), wrong_weights)
    tiny = {"model": MODEL, "adapter": inputs / "adapter"}
    suites: dict[str, dict[str, object]] = {
        "4 clips": tiny | {"clips": four, "onnx": inputs / "onnx"},
        "12 clips": tiny | {"clips": twelve, "onnx": inputs / "onnx"},
        "12 clips, all failing": tiny | {"clips": twelve, "onnx": folder / "broken"},
        "4 clips, adapter on the encoder, our export": {
            "model": MODEL,
            "adapter": inputs / "encoder-adapter",
            "clips": four,
        },
        "whisper-small, 4 clips, our export": {"model": "openai/whisper-small", "clips": four},
        "Granite miniature, 12 clips, our export": {
            "model": MODELS / "granite-mini",
            "clips": CLIPS / "manifest.jsonl",
        },
        "t5-small, 4 beams, 12 texts, our export": {
            "model": "google-t5/t5-small",
            "clips": CLIPS / "sentences.jsonl",
            "generate": {"num_beams": 4},
        },
    }
    print(header("Suite", *(f"{front}: {run}" for front in FRONTS for run in ("empty cache", "unchanged"))))
    for number, (name, table) in enumerate(suites.items()):
        place, status, runs = folder / str(number), int("failing" in name), []
        write_suite(place, **table)
        for front, (command, _) in FRONTS.items():
            runs += [cold(front, place, status), expect(status, measure(command, place, place / "cache"))]
        print_row(name, *(f"{run.seconds:.1f} s" for run in runs))
        shutil.rmtree(place)


def main() -> None:
    parts = {"targets": targets, "probes": probes, "scale": scale, "others": others}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, default="targets")
    parser.add_argument("--clips", type=int, choices=range(1, 177), default=63, metavar="N", help="at most 176")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as inputs, tempfile.TemporaryDirectory() as scratch:
        make_inputs(Path(inputs), arguments.clips)
        parts[arguments.part](Path(inputs), Path(scratch))


if __name__ == "__main__":
    main()
