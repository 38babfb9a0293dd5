"""A rewritten ONNX graph, held against the graph that it was made from."""

import math

import numpy as np
import onnx
import onnxruntime as ort

from harness.arrays import Tensors
from harness.cases.case import Case
from harness.cases.item import Item
from harness.criteria.budget import BUDGETS
from harness.criteria.tolerance import FLOOR, NOISE_SEEDS, TIMES_NOISE
from harness.errors import CannotCheckError, describe
from harness.graphs.feeding import cast
from harness.graphs.ort_graph import onnx_port, open_session
from harness.graphs.signature import load_structure
from harness.pipelines.comparison import best_choices
from harness.pipelines.lone_graph import jittered, label, pair, top_labels
from harness.pipelines.output_error import (
    Cost,
    cost_of,
    is_one_row,
    pattern_of,
    scale_of,
    scaled_error,
    with_original_masks,
)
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
        self._limits = spec.limits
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
            trace.windows.append(self._window(outputs, one))
        return trace

    def _window(self, outputs: Tensors, reference: Pass) -> Window:
        window, expected = top_labels(outputs), reference.encoded
        if self._limits.is_reduced:
            outputs = {name: with_original_masks(output, expected[name]) for name, output in outputs.items()}
        window.errors = [scaled_error(x, expected[name], reference.scales[name]) for name, x in outputs.items()]
        flips = 0
        for step, (name, output) in enumerate(outputs.items()):
            original, rewritten = expected[name].squeeze(), output.squeeze()
            if is_one_row(original) and original.shape == rewritten.shape and original.argmax() != rewritten.argmax():
                flips += 1
                native, candidate = (best_choices(row, label) for row in (original, rewritten))
                gap = float(original.max() - original[rewritten.argmax()])
                flip = Divergence(step=step, after="", native=native, candidate=candidate, gap=gap)
                window.divergence = window.divergence or flip
        if self._limits.is_reduced:
            window.agreed = len(outputs) - flips
            self._add_cost(window, outputs, reference)
        elif max(window.errors) > FLOOR:
            name = window.outputs[int(np.argmax(window.errors))]
            pattern = pattern_of(outputs[name], expected[name])
            window.pattern = pattern and f"output {name!r}: {pattern}"
        return window

    def _add_cost(self, window: Window, outputs: Tensors, reference: Pass) -> None:
        precision = self._limits.precision
        costs = {
            name: cost_of(output, reference.encoded[name], reference.scales[name], precision)
            if math.isfinite(error)
            else Cost(math.inf, "NaN, infinity or another shape")
            for (name, output), error in zip(outputs.items(), window.errors, strict=True)
        }
        name = max(costs, key=lambda name: costs[name].kl)
        # The budget is for a mean, in which good outputs must not make up for a bad one.
        window.kl = [costs[name].kl] * len(outputs)
        if BUDGETS[precision].mean_kl < costs[name].kl < math.inf:
            reason = pattern_of(outputs[name], reference.encoded[name]) or costs[name].reason
            window.pattern = f"output {name!r}: {reason}"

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
