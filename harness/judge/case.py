"""One candidate's trace against `native`'s."""

import math
from dataclasses import dataclass, field

from harness.judge import budget
from harness.judge.causes import HEADLINES, USUAL_CAUSES, locate
from harness.judge.conduct import prompt_difference
from harness.judge.follow_up import manner
from harness.judge.tolerance import CEILING, TIMES_NOISE, first_bad_step, is_probe, tolerance_of, window_of
from harness.results import NATIVE, Divergence, Stage
from harness.specs import CandidateSpec
from harness.trace import Evidence, Location, Trace


@dataclass
class Symptom:
    stage: Stage
    headline: str
    details: list[str] = field(default_factory=list)
    step: int | None = None
    advice: str = ""
    tie: bool = False
    is_numeric: bool = False


def first_divergence(trace: Trace) -> Divergence | None:
    offset = 0
    for window in trace.windows:
        if window.divergence:
            return window.divergence.model_copy(update={"step": offset + window.divergence.step})
        offset += len(window.errors)
    return None


class CaseJudge:
    def __init__(self, evidence: Evidence, spec: CandidateSpec) -> None:
        self._evidence, self._spec = evidence, spec
        self._run = evidence.pipelines[spec.name]
        self._precision = spec.limits.precision
        self._manners = {case: manner(evidence, spec, case, trace) for case, trace in self._run.traces.items()}
        if self._precision != "fp32":
            self._cache_tolerance = budget.cache_tolerance(list(self._run.traces.values()), self._precision)

    def tolerance(self, case: str) -> float:
        return tolerance_of(self._evidence, self._spec.limits, case, self._run.traces[case])

    def is_drowned_in_noise(self, case: str) -> bool:
        """It is over the ceiling, and so is the reference's own noise."""
        wanted = TIMES_NOISE * self._evidence.noise.get(case, 0.0)
        return (
            not self._spec.limits.tolerance
            and self._precision == "fp32"
            and CEILING < self._run.traces[case].error <= wanted
        )

    def symptom(self, case: str) -> Symptom | None:
        trace, native = self._run.traces[case], self._evidence.pipelines[NATIVE].traces[case]
        if trace.not_applicable:
            return None
        if trace.crash:
            return self._crash(case, trace)
        if self._spec.kind == "outside":
            differs = self._precision == "fp32" and trace.text != native.text
            return Symptom("text", "its text differs from native's") if differs else None
        if self._manners[case]:
            return self._numbers(case, trace)
        for ours, theirs in zip(trace.windows, native.windows, strict=True):
            if ours.prompt != theirs.prompt:
                return Symptom(
                    "prompt", "its prompt differs from native's", [prompt_difference(ours.prompt, theirs.prompt)]
                )
        if self._precision != "fp32":
            return self._reduced(case, trace, native)
        return None if is_probe(case) else self._transcript(case, trace, native)

    def _located(self, case: str) -> tuple[str, Location]:
        """The case that stands for this one: itself, or one that fails in the same manner."""
        locations = self._run.locations
        alike = [other for other in sorted(locations) if self._manners[other] == self._manners[case]]
        other = case if case in locations or not alike else alike[0]
        return other, locations.get(other, Location())

    def stage(self, case: str) -> Stage:
        if self._spec.kind == "rewrite":
            return "graph"
        other, location = self._located(case)
        if self._evidence.reference.is_single_pass:
            is_input = (
                locate(self._run.traces[other], location, self.tolerance(other), self._precision, False) == "features"
            )
            return "features" if is_input else "encoder"
        return locate(
            self._run.traces[other], location, self.tolerance(other), self._precision, self._run.profile.embed_differs
        )

    def _advice(self, stage: Stage, trace: Trace) -> str:
        graphs = (trace.windows[-1].source if trace.windows else None) or "the decoder"
        return USUAL_CAUSES.get(stage, "").format(
            decoder=graphs.rpartition(" and ")[2] if stage == "step" else graphs.partition(" and ")[0]
        )

    def _crash(self, case: str, trace: Trace) -> Symptom:
        assert trace.crash
        crash, kind = trace.crash, self._spec.kind
        if not crash.stage or kind == "outside":
            return Symptom(default_stage(self._spec), "it crashed", [crash.message])
        stage = self.stage(case)
        headline = (
            f"it crashed in {HEADLINES[stage]}"
            if stage in ("prefill", "step")
            else f"it crashed, because of {HEADLINES[stage]}"
        )
        return Symptom(stage, headline, [crash.message], crash.step, is_numeric=True)

    def _numbers(self, case: str, trace: Trace) -> Symptom:
        tolerance = self.tolerance(case)
        step = first_bad_step(trace, tolerance if self._precision == "fp32" else 1e30)
        assert step is not None
        stage, error = self.stage(case), trace.errors[step]
        size = (
            "NaN, infinity or another shape" if math.isinf(error) else f"error {error:.2g} (tolerance {tolerance:.2g})"
        )
        if stage == "graph":
            index, output = window_of(trace, step)
            name = (trace.windows[index].source or "").split(", ")[output]
            tensor = self._located(case)[1].first_tensor
            headline = f"the first tensor that differs is {tensor}" if tensor else f"the output {name!r} differs"
            return Symptom(stage, headline, [f"output {name!r}: {size}"], is_numeric=True)
        unit = "frame" if self._evidence.reference.is_single_pass else "step"
        detail = f"{unit} {step} of {len(trace.errors)}: {'logits hold' if math.isinf(error) else 'logit'} {size}"
        if trace.error > 1.05 * error:
            detail += f", at most {trace.error:.2g}"
        details = [detail + ("; encoder and prefill agree" if stage == "step" else "")]
        if flip := first_divergence(trace):
            details.append(f"the tokens part at {unit} {flip.step}, after {flip.after[-40:]!r}")
        headline = f"{HEADLINES[stage]} differs from native"
        return Symptom(stage, headline, details, step, self._advice(stage, trace), is_numeric=True)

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
                self._advice("step", trace),
            )
        if not is_probe(case):
            problem = budget.derailed(trace, native)
            return Symptom("step", problem) if problem else None
        limit = budget.PROBE_ALLOWANCE * budget.BUDGETS[self._precision].worst_kl
        if (kl := budget.mean_kl([trace])) > limit:
            detail = f"KL divergence {kl:.2g} (budget for a probe {limit:.2g})"
            return Symptom(
                self.stage(case),
                f"it departs from native further than {self._precision} explains",
                [detail],
                is_numeric=True,
            )
        return None

    def _transcript(self, case: str, trace: Trace, native: Trace) -> Symptom | None:
        """With every logit within tolerance."""
        if (trace.tokens, trace.stop) == (native.tokens, native.stop):
            return Symptom("text", "the same tokens give other text") if trace.text != native.text else None
        flip, tolerance = first_divergence(trace), self.tolerance(case)
        parted = [
            ours for ours, theirs in zip(trace.windows, native.windows, strict=True) if ours.tokens != theirs.tokens
        ]
        gap = max((window.divergence.gap if window.divergence else math.inf for window in parted), default=math.inf)
        if not flip or gap > 2 * tolerance:
            detail = (
                f"at step {flip.step}, after {flip.after[-40:]!r}"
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
        detail = f"step {flip.step}, after {flip.after[-40:]!r}: they are {gap:.2g} apart (tolerance {tolerance:.2g})"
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


def default_stage(spec: CandidateSpec) -> Stage:
    """For a process that died without saying where it was."""
    stages: dict[str, Stage] = {"outside": "text", "rewrite": "graph", "checkpoint": "weights"}
    return stages.get(spec.kind) or ("prefill" if spec.user_graphs and "encoder" not in spec.user_graphs else "encoder")
