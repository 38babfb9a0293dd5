"""A rewritten ONNX graph, held against the graph that it was made from."""

import math
from functools import partial

import numpy as np

from harness.arrays import Tensors
from harness.clips.case import Case
from harness.clips.probes import Item
from harness.compare.calls import best_choices
from harness.compare.overflow import first_overflow
from harness.graphs.output_error import (
    Cost,
    cost_of,
    is_one_row,
    label,
    pair,
    pattern_of,
    scaled_error,
    top_labels,
    with_original_masks,
)
from harness.recording import Call, Recording
from harness.results import Divergence
from harness.runtimes.offers import GivesOutputs, Host, NotApplicableError
from harness.tolerances import FLOOR, budget_of
from harness.trace import CandidateProfile, Problem, Trace, Window


class OutputsComparison:
    def __init__(self, runtime: GivesOutputs, host: Host) -> None:
        assert host.reference.graph
        self.runtime, self.host, self._limits = runtime, host, host.spec.limits
        self.original, self.rewritten = host.reference.graph, runtime.file
        self._lacks_outputs = len(self.rewritten.outputs) < len(self.original.outputs)

    def profile(self, seed: Case, sketches: Tensors) -> CandidateProfile:
        message = f"the graph gives {list(self.rewritten.outputs)}, and the original {list(self.original.outputs)}"
        lacking = Problem(code="output-differs", message=message)
        return CandidateProfile(differences={"graph": lacking} if self._lacks_outputs else {})

    def trace(self, item: Item, recording: Recording) -> Trace:
        if self._lacks_outputs:
            return Trace(not_applicable="an output is missing")
        is_batch, trace = bool(item.probe and len(item.probe.passes[0]) > 1), Trace()
        for call in recording:
            try:
                outputs = self.runtime.outputs(call.features, is_batch)
            except NotApplicableError as reason:
                return Trace(not_applicable=str(reason))
            trace.windows.append(window := self._window(pair(outputs, list(call.encoded)), call))
            if self._limits.precision == "fp16":
                window.overflow = first_overflow(partial(self.runtime.outputs, call.features, is_batch))
        return trace

    def _window(self, outputs: Tensors, reference: Call) -> Window:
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

    def _add_cost(self, window: Window, outputs: Tensors, reference: Call) -> None:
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
        if budget_of(self._limits).mean_kl < costs[name].kl < math.inf:
            reason = pattern_of(outputs[name], reference.encoded[name]) or costs[name].reason
            window.pattern = f"output {name!r}: {reason}"
