"""One candidate's trace against `native`'s."""

import math

from harness.cases.case import is_probe
from harness.cases.probes import REPEAT
from harness.criteria import budget
from harness.criteria.tolerance import CEILING, TIMES_NOISE, first_bad_step, window_of
from harness.judge.causes import HEADLINES, KEEPS_STATE, Locator, repeat_shift
from harness.judge.conduct import prompt_difference
from harness.judge.symptom import Symptom
from harness.results import NATIVE, Divergence, Stage
from harness.specs import CandidateSpec
from harness.trace import Evidence, Trace

_CRASHES: dict[Stage, str] = {
    "weights": "its checkpoint does not load",
    "features": "it crashed while preparing the model's input",
    "encoder": "it crashed in the encoder",
    "embed": "it crashed in the embedding graph",
    "prefill": "it crashed in the decoder's first call",
    "step": "it crashed in the decoder's cached step",
}


def first_divergence(trace: Trace) -> Divergence | None:
    offset = 0
    for window in trace.windows:
        if window.divergence:
            return window.divergence.model_copy(update={"step": offset + window.divergence.step})
        offset += len(window.errors)
    return None


def _place(flip: Divergence, unit: str = "step") -> str:
    return f"{unit} {flip.step}" + f", after {flip.after[-40:]!r}" * bool(flip.after)


class CaseJudge:
    def __init__(self, evidence: Evidence, spec: CandidateSpec, locator: Locator) -> None:
        self._evidence, self._spec = evidence, spec
        self._run = evidence.pipelines[spec.name]
        self._precision = spec.limits.precision
        self._locator = locator
        if self._precision != "fp32":
            self._cache_tolerance = budget.cache_tolerance(list(self._run.traces.values()), self._precision)

    def drowning_noise(self, case: str) -> str | None:
        """Set if the case is over the ceiling, and so is the reference's own noise."""
        noise = self._evidence.noise.get(case, 0.0)
        is_measured = self._precision == "fp32" and not self._spec.limits.tolerance
        if is_measured and CEILING < self._run.traces[case].error <= TIMES_NOISE * noise:
            return f"native's logits move by {noise:.2g} when its input's last bit does"
        return None

    def symptom(self, case: str) -> Symptom | None:
        trace, native = self._run.traces[case], self._evidence.pipelines[NATIVE].traces[case]
        if trace.not_applicable:
            return None
        if trace.crash:
            return self._crash(case, trace)
        if noise := self.drowning_noise(case):
            advice = "Set `tolerance` to judge anyway."
            return Symptom("reference", "the reference is too noisy to judge by", [noise], advice=advice)
        if self._spec.kind == "outside":
            differs = self._precision == "fp32" and trace.text != native.text
            return Symptom("text", "its text differs from native's") if differs else None
        if self._locator.manners[case]:
            return self._numbers(case, trace, native)
        for ours, theirs in zip(trace.windows, native.windows, strict=True):
            if ours.prompt != theirs.prompt:
                return Symptom(
                    "prompt", "its prompt differs from native's", [prompt_difference(ours.prompt, theirs.prompt)]
                )
        if self._precision != "fp32":
            return self._reduced(case, trace, native)
        return None if is_probe(case) else self._transcript(case, trace, native)

    def _crash(self, case: str, trace: Trace) -> Symptom:
        assert trace.crash
        crash, kind = trace.crash, self._spec.kind
        if not crash.stage or kind == "outside":
            return Symptom(self._spec.first_stage, "it crashed", [crash.message])
        stage = self._locator.stage(case)
        headline = _CRASHES.get(stage, "it crashed")
        if stage != crash.stage:
            headline = f"it crashed, because {HEADLINES[stage]} differs from native"
        message = crash.message.removeprefix("ShapeError: ")
        if message != crash.message:
            headline = f"{HEADLINES[stage]} differs from native in shape"
        return Symptom(stage, headline, [message], crash.step, is_numeric=True)

    def _numbers(self, case: str, trace: Trace, native: Trace) -> Symptom:
        tolerance = self._locator.tolerance(case)
        step = first_bad_step(trace, tolerance if self._precision == "fp32" else 1e30)
        assert step is not None
        stage, error = self._locator.stage(case), trace.errors[step]
        index, within = window_of(trace, step)
        size = f"error {error:.2g} (tolerance {tolerance:.2g})"
        if stage == "graph":
            name = (trace.windows[index].source or "").split(", ")[within]
            tensor = self._locator.located(case)[1].first_tensor
            headline = f"the first tensor that differs is {tensor}" if tensor else f"the output {name!r} differs"
            size = "NaN, infinity or another shape" if math.isinf(error) else size
            return Symptom(stage, headline, [f"output {name!r}: {size}"], is_numeric=True)
        unit = "frame" if self._evidence.reference.is_single_pass else "step"
        before = native.windows[index].pieces[within - 1 : within]
        detail = f"{unit} {step} of {len(trace.errors)}{''.join(f', after {piece!r}' for piece in before)}: "
        detail += "the logits hold NaN or infinity" if math.isinf(error) else f"logit {size}"
        if trace.error > 2 * error:
            detail += f", later up to {trace.error:.2g}"
        details = [detail + "; encoder and prefill agree" * (stage == "step")]
        if pattern := trace.windows[index].pattern:
            details.append(pattern)
        if (flip := first_divergence(trace)) and flip.step != step:
            details.append(f"the tokens part at {_place(flip, unit)}")
        headline = f"{HEADLINES[stage]} differs from native"
        return Symptom(stage, headline, details, step, self._locator.advice(stage, trace), is_numeric=True)

    def _reduced(self, case: str, trace: Trace, native: Trace) -> Symptom | None:
        if (step := budget.miswired_step(trace, self._cache_tolerance)) is not None:
            index, within = window_of(trace, step)
            error = trace.windows[index].cache_errors[within]
            detail = f"step {step}: logit error {error:.2g} (tolerance {self._cache_tolerance:.2g})"
            return Symptom(
                "step",
                "the cached step differs from its own uncached pass",
                [detail],
                step,
                self._locator.advice("step", trace),
            )
        if case == REPEAT and (moved := repeat_shift(self._run.traces)) > self._cache_tolerance:
            detail = f"its logits move by {moved:.2g} (tolerance {self._cache_tolerance:.2g})"
            first, last = (trace.windows[end].stage_errors.get("encoder") for end in (0, -1))
            is_decoder = first == last and not self._evidence.reference.is_single_pass
            return Symptom("prefill" if is_decoder else "encoder", "it is not repeatable", [detail], advice=KEEPS_STATE)
        if not is_probe(case):
            problem = budget.derailed(trace, native)
            return Symptom("step", problem) if problem else None
        limit = budget.PROBE_ALLOWANCE * budget.BUDGETS[self._precision].worst_kl
        if (kl := budget.mean_kl([trace])) > limit:
            detail = f"KL divergence {kl:.2g} (budget for a probe {limit:.2g})"
            return Symptom(
                self._locator.stage(case),
                f"it departs from native further than {self._precision} explains",
                [detail],
                is_numeric=True,
            )
        return None

    def _transcript(self, case: str, trace: Trace, native: Trace) -> Symptom | None:
        """With every logit within tolerance."""
        if (trace.tokens, trace.stop) == (native.tokens, native.stop):
            return Symptom("text", "the same tokens give other text") if trace.text != native.text else None
        flip, tolerance = first_divergence(trace), self._locator.tolerance(case)
        parted = [
            ours for ours, theirs in zip(trace.windows, native.windows, strict=True) if ours.tokens != theirs.tokens
        ]
        gap = max((window.divergence.gap if window.divergence else math.inf for window in parted), default=math.inf)
        if not flip or gap > 2 * tolerance:
            detail = (
                f"at {_place(flip)}"
                if flip
                else f"{len(trace.tokens)} tokens ({trace.stop}) where native has {len(native.tokens)} ({native.stop})"
            )
            return Symptom(
                "rules", "it chooses other tokens from the same logits", [detail], flip.step if flip else None
            )
        is_tie = gap <= tolerance
        if is_tie and self._spec.limits.allow_ties:
            return None
        single = self._evidence.reference.is_single_pass
        stage: Stage = (
            "graph" if self._spec.kind == "rewrite" else "encoder" if single else "step" if flip.step else "prefill"
        )
        detail = f"{_place(flip)}: they are {gap:.2g} apart (tolerance {tolerance:.2g})"
        if is_tie:
            return Symptom(
                stage,
                "a tie: two tokens closer than the noise changed places",
                [detail],
                flip.step,
                "`allow_ties = true` accepts such flips.",
                tie=True,
            )
        return Symptom(stage, "it chooses another token", [detail], flip.step)
