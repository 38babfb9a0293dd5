"""A case whose every logit is within tolerance, and whose transcript differs all the same."""

import math

from harness.criteria.budget import BUDGETS
from harness.judge.conduct import prompt_difference
from harness.judge.symptoms.case_run import CaseRun
from harness.judge.symptoms.symptom import ACCEPT_TIES, Symptom
from harness.results import Divergence, Stage
from harness.trace import Window

_OTHER_RULES = "it chooses other tokens from the same logits"


def transcript_symptom(run: CaseRun) -> Symptom | None:
    trace, native = run.trace, run.native
    # After a tie between two languages, nothing more of that window is expected to agree.
    pairs = [
        (ours, theirs) for ours, theirs in zip(trace.windows, native.windows, strict=True) if not ours.language_flip
    ]
    if all((ours.tokens, ours.stop) == (theirs.tokens, theirs.stop) for ours, theirs in pairs):
        differs = any(ours.text != theirs.text for ours, theirs in pairs)
        return Symptom("text", "the same tokens give other text") if differs else None
    if not (flip := trace.divergence):
        detail = f"{len(trace.tokens)} tokens ({trace.stop}) where native has {len(native.tokens)} ({native.stop})"
        return Symptom("rules", _OTHER_RULES, [detail])
    # A tie in one window must not excuse another.
    gaps = [
        ours.divergence.gap if ours.divergence else math.inf for ours, theirs in pairs if ours.tokens != theirs.tokens
    ]
    gap = max(gaps, default=math.inf) if run.beam_gap is None else run.beam_gap
    scored = "" if run.beam_gap is None else f"; native scores its result {gap:.2g} from its own"
    # Each of the two logits may be off by the tolerance, and by no more.
    if gap > 2 * run.tolerance:
        return Symptom("rules", _OTHER_RULES, [f"at {run.place_of(flip)}{scored}"], flip.step)
    stage = _choosing_stage(run, flip)
    detail = f"{run.place_of(flip)}: they are {gap:.2g} apart (tolerance {run.tolerance:.2g})"
    if not gap <= run.tolerance:
        return Symptom(stage, "it chooses another token", [detail], flip.step)
    if run.spec.limits.allow_ties:
        return None
    headline = "a tie: two tokens closer than the noise changed places"
    if run.beam_gap is not None:
        headline = "a tie: two beams closer than the noise changed places"
    return Symptom(stage, headline, [detail], flip.step, ACCEPT_TIES, tie=True)


def language_symptom(run: CaseRun, ours: Window, theirs: Window) -> Symptom | None:
    assert ours.language_flip
    flip, limits = ours.language_flip, run.spec.limits
    headline, where = "it detects another language than native", prompt_difference(ours.prompt, theirs.prompt)
    if limits.is_reduced:
        budget = BUDGETS[limits.precision].worst_kl
        detail = f"KL divergence over the languages {flip.kl:.2g} (budget for {limits.precision}: {budget:.2g})"
        return None if flip.kl <= budget else Symptom("prompt", headline, [where, detail])
    details = [where, f"native scores the two {flip.gap:.2g} apart (tolerance {run.tolerance:.2g})"]
    if not flip.gap <= run.tolerance:
        return Symptom("prompt", headline, details)
    headline = "a tie: two languages closer than the noise changed places"
    return None if limits.allow_ties else Symptom("prompt", headline, details, advice=ACCEPT_TIES, tie=True)


def _choosing_stage(run: CaseRun, flip: Divergence) -> Stage:
    if run.spec.kind == "rewrite":
        return "graph"
    if run.is_single_pass:
        return "encoder"
    return "step" if flip.step else "prefill"
