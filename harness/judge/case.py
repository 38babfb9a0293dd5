"""One candidate's trace against `native`'s: the first way in which it fails, if any."""

from harness.cases.case import is_probe
from harness.criteria.tolerance import CEILING, TIMES_NOISE
from harness.judge.conduct import prompt_difference
from harness.judge.symptoms.case_run import CaseRun
from harness.judge.symptoms.crash import crash_symptom
from harness.judge.symptoms.numbers import numbers_symptom
from harness.judge.symptoms.reduced import reduced_symptom
from harness.judge.symptoms.symptom import Symptom
from harness.judge.symptoms.transcript import language_symptom, transcript_symptom


def symptom_of(run: CaseRun) -> Symptom | None:
    is_reduced = run.spec.limits.is_reduced
    if run.trace.not_applicable:
        return None
    if run.trace.crash:
        return crash_symptom(run, run.trace.crash)
    if noise := drowning_noise(run):
        advice = "Set `tolerance` to judge anyway."
        return Symptom("reference", "the reference is too noisy to judge by", [noise], advice=advice)
    if run.spec.kind == "outside":
        differs = not is_reduced and run.trace.text != run.native.text
        return Symptom("text", "its text differs from native's") if differs else None
    if run.locator.manners[run.id]:
        return numbers_symptom(run)
    for ours, theirs in zip(run.trace.windows, run.native.windows, strict=True):
        if ours.language_flip and (symptom := language_symptom(run, ours, theirs)):
            return symptom
        if ours.prompt != theirs.prompt and not ours.language_flip:
            return Symptom(
                "prompt", "its prompt differs from native's", [prompt_difference(ours.prompt, theirs.prompt)]
            )
    if is_reduced:
        return reduced_symptom(run)
    return None if is_probe(run.id) else transcript_symptom(run)


def drowning_noise(run: CaseRun) -> str | None:
    """Set if the case is over the ceiling, and so is the reference's own noise."""
    if run.spec.limits.measures_tolerance and CEILING < run.trace.error <= TIMES_NOISE * run.noise:
        return f"native's logits move by {run.noise:.2g} when its input's last bit does"
    return None
