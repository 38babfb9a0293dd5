"""A rewritten ONNX graph, held against the graph that it was made from."""

import numpy as np
import onnx
import onnxruntime as ort

from harness.arrays import Tensors
from harness.cases.case import Case
from harness.cases.item import Item
from harness.criteria.tolerance import NOISE_SEEDS, TIMES_NOISE
from harness.errors import CannotCheckError, describe
from harness.graphs.feeding import cast
from harness.graphs.ort_graph import onnx_port, open_session
from harness.graphs.signature import load_structure
from harness.pipelines.comparison import best_choices, step_kl
from harness.pipelines.lone_graph import jittered, label, pair, scaled_error, top_labels
from harness.pipelines.passes import Pass
from harness.results import Divergence
from harness.specs import CPU, CandidateSpec, GraphFile, ReferenceSpec
from harness.trace import CandidateProfile, Crash, Location, Trace, Window

# Below the floor for outputs: a logarithm can make much of a small error in a spectrum.
_INNER_FLOOR = 1e-4


class Rewrite:
    def __init__(self, spec: CandidateSpec, reference: ReferenceSpec, threads: int) -> None:
        assert reference.graph
        self._original, self._file = reference.graph, spec.graph_files[0]
        self._port = onnx_port(self._file, spec.providers, threads)
        self._is_reduced = spec.limits.is_reduced
        self._threads = threads
        self._lacks_outputs = len(self._file.outputs) < len(self._original.outputs)

    def profile(self, seed: Case, tensors: Tensors) -> CandidateProfile:
        profile = CandidateProfile()
        if self._lacks_outputs:
            profile.differences["graph"] = (
                f"the graph gives {list(self._file.outputs)}, and the original {list(self._original.outputs)}"
            )
        return profile

    def run(self, item: Item, passes: list[Pass]) -> Trace:
        if item.probe and len(item.probe.passes[0]) > 1 and not self._port.takes_batches:
            return Trace(not_applicable="the graph declares no batch axis")
        if self._lacks_outputs:
            return Trace(not_applicable="an output is missing")
        trace = Trace()
        for one in passes:
            try:
                outputs = pair(self._port.run(pair(one.features, self._port.input_names)), list(one.encoded))
            except CannotCheckError:
                raise
            except Exception as error:
                return Trace(crash=Crash(message=describe(error), stage="graph"))
            trace.windows.append(self._window(outputs, one.encoded))
        return trace

    def _window(self, outputs: Tensors, expected: Tensors) -> Window:
        window = top_labels(outputs)
        window.errors = [scaled_error(output, expected[name]) for name, output in outputs.items()]
        for step, (name, output) in enumerate(outputs.items()):
            original, rewritten = expected[name].squeeze(), output.squeeze()
            is_scores = original.ndim == 1 and original.dtype.kind == "f" and original.shape == rewritten.shape
            if is_scores and original.argmax() != rewritten.argmax() and not window.divergence:
                native, candidate = (best_choices(row, label) for row in (original, rewritten))
                gap = float(original.max() - original[rewritten.argmax()])
                window.divergence = Divergence(step=step, after="", native=native, candidate=candidate, gap=gap)
            if self._is_reduced and is_scores:
                are_shares = original.min() >= 0 and original.max() <= 1
                rows = [np.log(np.maximum(row, 1e-9)) if are_shares else row for row in (rewritten, original)]
                window.kl += step_kl(*(row.astype(np.float32)[None, None] for row in rows))
                window.agreed += int(original.argmax() == rewritten.argmax())
            elif self._is_reduced:
                # About the KL divergence that an error of this size gives in logits.
                window.kl.append(window.errors[step] ** 2 / 8)
                window.agreed += 1
        return window

    def locate(self, item: Item, passes: list[Pass]) -> Location:
        original, rewritten = (load_structure(file.path) for file in (self._original, self._file))
        kept = {name for node in rewritten.graph.node for name in node.output}
        makers = {name: node for node in original.graph.node for name in node.output if name and name in kept}
        run_original, run_rewritten = (
            _Exposed(model, file, list(makers), self._threads)
            for model, file in ((original, self._original), (rewritten, self._file))
        )
        for one in passes:
            expected, actual = run_original(one.features), run_rewritten(pair(one.features, list(self._file.inputs)))
            draws = [run_original(jittered(one.features, seed)) for seed in NOISE_SEEDS]
            for name, node in makers.items():
                # A rewrite may keep a name for a tensor that it lays out otherwise, or for a shape.
                if expected[name].squeeze().shape != actual[name].squeeze().shape or expected[name].dtype.kind != "f":
                    continue
                error = scaled_error(actual[name].reshape(expected[name].shape), expected[name])
                tolerance = max(
                    _INNER_FLOOR, *(TIMES_NOISE * scaled_error(draw[name], expected[name]) for draw in draws)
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
