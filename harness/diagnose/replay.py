"""Runs a failing case again with the reference's tensors in place of each stage, or with inner tensors shown."""

import numpy as np
import onnx
import onnxruntime as ort

from harness.arrays import Tensors
from harness.clips.probes import Item
from harness.compare.comparison import Comparison, LogitsComparison
from harness.compare.outputs import OutputsComparison
from harness.graphs.onnx_files import load_structure, open_session
from harness.graphs.output_error import jittered, pair, scale_of, scaled_error
from harness.graphs.protocol import cast
from harness.recording import Recording
from harness.specs import CPU, GraphFile
from harness.tolerances import NOISE_SEEDS, TIMES_NOISE
from harness.trace import Location

# Below the floor for outputs: a logarithm can make much of a small error in a spectrum.
_INNER_FLOOR = 1e-4


def locate(comparison: Comparison, item: Item, recording: Recording, threads: int) -> Location:
    if isinstance(comparison, OutputsComparison):
        return _first_tensor(comparison.original, comparison.rewritten, recording, threads)
    assert isinstance(comparison, LogitsComparison)
    given_features = comparison.replay(item, recording, gives_encoder=False)
    has_encoder = bool(recording.read(0).encoded)
    given_encoder = comparison.replay(item, recording, gives_encoder=True) if has_encoder else None
    return Location(given_features=given_features, given_encoder=given_encoder)


def _first_tensor(first: GraphFile, second: GraphFile, recording: Recording, threads: int) -> Location:
    original, rewritten = (load_structure(file.path) for file in (first, second))
    kept = {name for node in rewritten.graph.node for name in node.output}
    makers = {name: node for node in original.graph.node for name in node.output if name and name in kept}
    run_original, run_rewritten = (
        _Exposed(model, file, list(makers), threads) for model, file in ((original, first), (rewritten, second))
    )
    for one in recording:
        expected, actual = run_original(one.features), run_rewritten(pair(one.features, list(second.inputs)))
        draws = [run_original(jittered(one.features, seed)) for seed in NOISE_SEEDS]
        for name, node in makers.items():
            # A rewrite may keep a name for a tensor that it lays out otherwise, or for a shape.
            if expected[name].squeeze().shape != actual[name].squeeze().shape or expected[name].dtype.kind != "f":
                continue
            scale = scale_of(expected[name])
            error = scaled_error(actual[name].reshape(expected[name].shape), expected[name], scale)
            tolerance = max(
                _INNER_FLOOR, *(TIMES_NOISE * scaled_error(draw[name], expected[name], scale) for draw in draws)
            )
            if error > tolerance:
                return Location(
                    first_tensor=f"{name!r} (from {node.op_type}): error {error:.2g} (tolerance {tolerance:.2g})"
                )
    return Location()


class _Exposed:
    """A graph that also gives some of its inner tensors."""

    def __init__(self, model: onnx.ModelProto, file: GraphFile, names: list[str], threads: int) -> None:
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in file.outputs)
        options = ort.SessionOptions()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(file.path.parent))
        self._session = open_session(model.SerializeToString(), [CPU], threads, options)
        self._names, self._specs = names, file.inputs

    def __call__(self, feed: Tensors) -> Tensors:
        outputs = self._session.run(self._names, {name: cast(x, self._specs[name]) for name, x in feed.items()})
        return {name: np.asarray(output) for name, output in zip(self._names, outputs, strict=False)}
