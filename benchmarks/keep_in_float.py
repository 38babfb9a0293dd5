"""What following the advice gains: quantises again without the listed nodes, and measures on other clips.

usage: python -m benchmarks.keep_in_float CLIPS SENTENCES [--only NAME ...] [--most N]
"""

import tempfile
from pathlib import Path

import onnx
from onnxruntime.quantization import quantize_dynamic

from benchmarks.process import EQUIV, measure
from benchmarks.real_weights import parse_arguments, write_sample
from benchmarks.tables import header, print_row
from devkit.projects import read_rows, results_in, write_rows, write_suite
from harness.results import CostlyNode
from tests.artefacts.optimum import optimum_export
from tests.artefacts.suites import SPLIT
from tests.artefacts.surgery import copy_of

SPEECH = "automatic-speech-recognition"
MODELS = {
    "openai/whisper-tiny": (f"{SPEECH}-with-past", SPLIT),
    "openai/whisper-base": (f"{SPEECH}-with-past", SPLIT),
    "google-t5/t5-small": ("text2text-generation-with-past", SPLIT),
    "facebook/wav2vec2-base-960h": (SPEECH, ("model",)),
}
SEEN = 3
MOST_IN_FLOAT = 0.05


def quantised(export: Path, graphs: tuple[str, ...], folder: Path, kept: list[CostlyNode]) -> Path:
    copy_of(export, folder)
    for file in (f"{graph}.onnx" for graph in graphs):
        excluded = [node.node for node in kept if node.file == file]
        quantize_dynamic(export / file, folder / file, ["MatMul"], nodes_to_exclude=excluded)
    return folder


def quantised_bytes(folder: Path) -> int:
    tensors = (tensor for file in folder.glob("*.onnx") for tensor in onnx.load(file).graph.initializer)
    return sum(len(tensor.raw_data) for tensor in tensors if tensor.data_type == onnx.TensorProto.INT8)


def within(advice: list[CostlyNode], weights: float) -> list[CostlyNode]:
    """In their order, each module that still fits."""
    kept, listed = [], 0
    for module, added in {node.module: node.added_bytes for node in advice}.items():
        # A weight in float takes three bytes more.
        size, listed = (added - listed) / 3, added
        if size <= weights:
            weights -= size
            kept += [node for node in advice if node.module == module]
    return kept


def follow_advice(model: str, manifest: Path, most: int, folder: Path) -> None:
    task, graphs = MODELS[model]
    export, rows = optimum_export(model, task), read_rows(write_sample(manifest, SEEN + most, folder / "all.jsonl"))
    suite = {"model": model} | ({"prompt": "translate English to German: "} if "t5" in model else {})

    def check(rows: list[dict[str, object]], max_kl: float, **exports: Path) -> None:
        extra = {name: {"onnx": path, "precision": "int8", "max_kl": max_kl} for name, path in exports.items()}
        write_suite(folder, clips=write_rows(folder / "clips.jsonl", rows), pipelines=list(extra), extra=extra, **suite)
        measure([*EQUIV, "--no-probes", "--update"], folder, folder / "cache")

    # A tight budget asks for the advice, and a loose one only for the figures.
    check(rows[:SEEN], 1e-4, plain=(plain := quantised(export, graphs, folder / "plain", [])))
    advice = next(finding.keep_in_float for finding in results_in(folder).findings if finding.keep_in_float)
    total = quantised_bytes(plain)
    kept = within(advice, MOST_IN_FLOAT * total)
    check(rows[SEEN:], 100, plain=plain, advised=(advised := quantised(export, graphs, folder / "advised", kept)))
    before, after = (
        results_in(folder).suites["suite"].pipelines[name].measures["mean KL"] for name in ("plain", "advised")
    )
    modules, share = ", ".join(dict.fromkeys(str(node.module) for node in kept)), 1 - quantised_bytes(advised) / total
    print_row(model, modules, f"{share:.1%}", before, after, f"{before / after:.1f}x")


def main() -> None:
    arguments = parse_arguments(__doc__)
    print(header("Model", "Kept in float", "Share of the weights", "Mean KL before", "After", "Gain"))
    for model in (model for model in MODELS if any(part in model for part in arguments.only)):
        with tempfile.TemporaryDirectory() as scratch:
            manifest = arguments.sentences if "t5" in model else arguments.clips
            follow_advice(model, manifest, arguments.most, Path(scratch))


if __name__ == "__main__":
    main()
