"""A case whose every logit is within tolerance, and whose transcript differs all the same."""

import math

from harness.judge.symptoms.case_run import CaseRun
from harness.judge.symptoms.symptom import ACCEPT_TIES, Symptom
from harness.results import Divergence, Stage

_OTHER_RULES = "it chooses other tokens from the same logits"


def transcript_symptom(run: CaseRun) -> Symptom | None:
    trace, native = run.trace, run.native
    if (trace.tokens, trace.stop) == (native.tokens, native.stop):
        return Symptom("text", "the same tokens give other text") if trace.text != native.text else None
    if not (flip := trace.divergence):
        detail = f"{len(trace.tokens)} tokens ({trace.stop}) where native has {len(native.tokens)} ({native.stop})"
        return Symptom("rules", _OTHER_RULES, [detail])
    gap = _widest_gap(run)
    # Each of the two logits may be off by the tolerance, and by no more.
    if gap > 2 * run.tolerance:
        return Symptom("rules", _OTHER_RULES, [f"at {run.place_of(flip)}"], flip.step)
    stage = _choosing_stage(run, flip)
    detail = f"{run.place_of(flip)}: they are {gap:.2g} apart (tolerance {run.tolerance:.2g})"
    if not gap <= run.tolerance:
        return Symptom(stage, "it chooses another token", [detail], flip.step)
    if run.spec.limits.allow_ties:
        return None
    headline = "a tie: two tokens closer than the noise changed places"
    return Symptom(stage, headline, [detail], flip.step, ACCEPT_TIES, tie=True)


def _widest_gap(run: CaseRun) -> float:
    """A tie in one window must not excuse another."""
    pairs = zip(run.trace.windows, run.native.windows, strict=True)
    flips = [ours.divergence for ours, theirs in pairs if ours.tokens != theirs.tokens]
    return max((flip.gap if flip else math.inf for flip in flips), default=math.inf)


def _choosing_stage(run: CaseRun, flip: Divergence) -> Stage:
    if run.spec.kind == "rewrite":
        return "graph"
    if run.is_single_pass:
        return "encoder"
    return "step" if flip.step else "prefill"
