"""Parakeet's published weights with a LoRA: `equiv export` through all four pipelines, then onnx-asr on that export.

usage: python -m benchmarks.parakeet CLIPS FOLDER [--only tdt|ctc] [--workers N]      (FOLDER needs 11 GB a model)
"""

import argparse
import multiprocessing
from itertools import chain, zip_longest
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.process import EQUIV, expect, measure
from benchmarks.tables import header, print_row
from devkit.projects import Row, read_rows, results_in, write_rows
from harness.results import PipelineResult

MODELS = {
    "tdt": ("nvidia/parakeet-tdt-0.6b-v3", ("en", "de", "es", "fr", "pt", "uk")),
    "ctc": ("nvidia/parakeet-ctc-0.6b", ("en",)),
}
CLIPS = 20


def shortest(rows: list[Row], languages: tuple[str, ...]) -> list[Row]:
    """Of each language in turn."""
    rows = sorted(rows, key=lambda row: row["duration"])
    turns = zip_longest(*([row for row in rows if row["language"] == language] for language in languages))
    return list(filter(None, chain.from_iterable(turns)))[:CLIPS]


def write_lora(model: Path, folder: Path) -> None:
    import torch

    from benchmarks.faults.making import write_adapter

    torch.manual_seed(0)
    write_adapter(model, folder, size=0.002, target_modules=r".*\.(q_proj|v_proj|decoder_projector|head)")


def _pipelines(folder: Path) -> dict[str, PipelineResult]:
    (suite,) = results_in(folder).suites.values()
    return suite.pipelines


def run(name: str, manifest: Path, folder: Path, workers: int) -> None:
    hub_id, languages = MODELS[name]
    model = Path(snapshot_download(hub_id, allow_patterns=["*.json", "*.safetensors"]))
    # In a process of its own, so that its memory is free again for the gate.
    writer = multiprocessing.get_context("spawn").Process(target=write_lora, args=(model, folder / "lora"))
    writer.start()
    writer.join()
    clips = write_rows(folder / "clips.jsonl", shortest(read_rows(manifest), languages))
    # A suite that is given by flags needs no golden.
    options = ["--model", hub_id, "--adapter", "lora", "--clips", clips, "--workers", workers]

    export = measure([*EQUIV[:-1], "export", "--out", "dist", *options], folder, folder / "cache", watch_memory=True)
    print(f"{hub_id}: `equiv export` took at most {export.peak_bytes / 1e9:.2f} GB", flush=True)
    print(expect(0, export).output, flush=True)
    pipelines = _pipelines(folder).values()

    options += ["--onnx", "dist/onnx", "--client", "onnx-asr", "--pipelines", "onnx-asr"]
    client = measure([*EQUIV, "--no-probes", *options], folder, folder / "cache", watch_memory=True)
    print(client.output)
    heard = _pipelines(folder)
    same = sum(case.text == heard["native"].cases[clip].text for clip, case in heard["onnx-asr"].cases.items())

    weights = sum(file.stat().st_size for file in model.glob("*.safetensors"))
    peak = max(export.peak_bytes, client.peak_bytes)
    print(header("Model", "Largest error", "Least headroom", "onnx-asr gives native's text", "Peak memory", "Seconds"))
    print_row(
        hub_id,
        f"{max(one.error or 0 for one in pipelines):.1e}",
        f"{min(one.headroom for one in pipelines if one.headroom):.1f}x",
        f"{same} of {len(heard['onnx-asr'].cases)}",
        f"{peak / 1e9:.1f} GB, {peak / weights:.2f} times the weights",
        f"{export.seconds:.0f}",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="a JSONL manifest of speech, with `language` and `duration`")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=MODELS)
    parser.add_argument("--workers", type=int, default=1)
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else MODELS:
        run(name, arguments.clips, arguments.folder.absolute() / name, arguments.workers)


if __name__ == "__main__":
    main()
