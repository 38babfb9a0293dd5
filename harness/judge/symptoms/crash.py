"""A case that raised, hung or killed its process."""

from harness.judge.causes import HEADLINES
from harness.judge.symptoms.case_run import CaseRun
from harness.judge.symptoms.symptom import Symptom
from harness.results import Stage
from harness.trace import Crash

_PLACES: dict[Stage | None, str] = {
    "weights": " while loading its checkpoint",
    "features": " while preparing the model's input",
    "prompt": " while making its prompt",
    "rules": " in generate(), with its own generation config",
    "encoder": " in the encoder",
    "embed": " in the embedding graph",
    "prefill": " in the decoder's first call",
    "step": " in the decoder's cached step",
}


def crash_symptom(run: CaseRun, crash: Crash) -> Symptom:
    what = "it hung" if crash.kind == "hung" else "it crashed"
    headline = what + _PLACES.get(crash.stage, "")
    if crash.is_fatal or not crash.stage or run.spec.kind == "outside":
        return Symptom(crash.stage or run.spec.first_stage, headline, [crash.message], crash.step)
    stage = run.locator.stage(run.id)
    if crash.kind == "misshapen":
        headline = f"{HEADLINES[stage]} differs from native in shape"
    elif stage != crash.stage:
        headline = f"{what}, because {HEADLINES[stage]} differs from native"
    return Symptom(stage, headline, [crash.message], crash.step, is_numeric=True)
