"""A case whose logits, or a graph's outputs, are beyond tolerance."""

import math
import sys

from harness.criteria.tolerance import first_bad_step, window_of
from harness.judge.causes import HEADLINES
from harness.judge.symptoms.case_run import CaseRun
from harness.judge.symptoms.symptom import Symptom


def numbers_symptom(run: CaseRun) -> Symptom:
    # At reduced precision, only a NaN or an infinity comes here.
    step = first_bad_step(run.trace, sys.float_info.max if run.spec.limits.is_reduced else run.tolerance)
    assert step is not None
    return _output_differs(run, step) if run.spec.kind == "rewrite" else _logits_differ(run, step)


def _output_differs(run: CaseRun, step: int) -> Symptom:
    """A lone graph's steps are its outputs."""
    error, (index, within) = run.trace.errors[step], window_of(run.trace, step)
    name = run.trace.windows[index].outputs[within]
    tensor = run.locator.located(run.id)[1].first_tensor
    headline = f"the first tensor that differs is {tensor}" if tensor else f"the output {name!r} differs"
    size = "NaN, infinity or another shape" if math.isinf(error) else _size(error, run)
    return Symptom("graph", headline, [f"output {name!r}: {size}", *run.trace.patterns], is_numeric=True)


def _logits_differ(run: CaseRun, step: int) -> Symptom:
    trace, stage = run.trace, run.locator.stage(run.id)
    error, (index, within) = trace.errors[step], window_of(trace, step)
    place = run.place(step, "".join(run.native.windows[index].pieces[within - 1 : within]), of=len(trace.errors))
    size = "the logits hold NaN or infinity" if math.isinf(error) else f"logit {_size(error, run)}"
    if trace.error > 2 * error:
        size += f", later up to {trace.error:.2g}"
    # A fault before the decoder has no step of its own. A CTC model's frame does tell where it is.
    has_step = run.is_single_pass or stage not in ("features", "encoder")
    place = place if has_step else "its effect on the decoder"
    details = [f"{place}: {size}; encoder and prefill agree" if stage == "step" else f"{place}: {size}"]
    if pattern := trace.windows[index].pattern:
        details.append(pattern)
    if (flip := trace.divergence) and (flip.step != step or not has_step):
        details.append(f"the tokens diverge at {run.place_of(flip)}")
    headline = f"{HEADLINES[stage]} differs from native"
    return Symptom(
        stage, headline, details, step if has_step else None, run.locator.advice(stage, trace), is_numeric=True
    )


def _size(error: float, run: CaseRun) -> str:
    return f"error {error:.2g} (tolerance {run.tolerance:.2g})"
