"""A case that raised, hung or killed its process."""

from harness.judge.causes import HEADLINES
from harness.judge.symptoms.case_run import CaseRun
from harness.judge.symptoms.symptom import Symptom
from harness.results import Stage
from harness.trace import Crash

_CRASHES: dict[Stage, str] = {
    "weights": "its checkpoint does not load",
    "features": "it crashed while preparing the model's input",
    "encoder": "it crashed in the encoder",
    "embed": "it crashed in the embedding graph",
    "prefill": "it crashed in the decoder's first call",
    "step": "it crashed in the decoder's cached step",
}


def crash_symptom(run: CaseRun, crash: Crash) -> Symptom:
    if not crash.stage or run.spec.kind == "outside":
        return Symptom(run.spec.first_stage, "it crashed", [crash.message])
    if crash.is_fatal:
        return Symptom(crash.stage, _CRASHES.get(crash.stage, "it crashed"), [crash.message], crash.step)
    stage = run.locator.stage(run.id)
    if crash.is_misshapen:
        headline = f"{HEADLINES[stage]} differs from native in shape"
    elif stage != crash.stage:
        headline = f"it crashed, because {HEADLINES[stage]} differs from native"
    else:
        headline = _CRASHES.get(stage, "it crashed")
    return Symptom(stage, headline, [crash.message], crash.step, is_numeric=True)
