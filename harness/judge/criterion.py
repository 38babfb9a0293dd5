"""What a criterion is, and the faults that every criterion fails: a crash, a NaN, another prompt."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import get_args

from harness.clips.case import is_probe
from harness.crashes import Crash
from harness.diagnose.stage import HEADLINES, Locator, Pattern
from harness.judge.rules import prompt_difference
from harness.results import NATIVE, Code, Stage
from harness.specs import CandidateSpec
from harness.tolerances import window_of
from harness.trace import LanguageFlip, Observations, SiteSearch, Trace, Window

ACCEPT_TIES = "`allow_ties = true` accepts such flips."
# Locating replays a case twice, so a long one is chosen only if no short one fails alike.
_QUICK_STEPS = 64
_STAGES: tuple[Stage, ...] = get_args(Stage)
_HAVE_A_SITE: tuple[Code, ...] = (
    "logits-differ", "output-differs", "not-finite", "overflow", "over-budget", "cache-miswired",
)  # fmt: skip
_PLACES: dict[Stage | None, str] = {
    "weights": " while loading its checkpoint",
    "features": " while preparing the model's input",
    "prompt": " while making its prompt",
    "rules": " in generate(), with its own generation config",
    "timing": " while timing its tokens",
    "encoder": " in the encoder",
    "embed": " in the embedding graph",
    "prefill": " in the decoder's first call",
    "step": " in the decoder's cached step",
}


@dataclass
class Fault:
    """How one case fails, before the cases that fail alike are gathered into a finding."""

    code: Code
    stage: Stage
    headline: str
    details: list[str] = field(default_factory=list)
    step: int | None = None
    advice: str = ""
    is_numeric: bool = False
    """Whether wrong weights would explain it."""


class Criterion(ABC):
    """How the cases of one pipeline are judged. There is one for each kind of precision, and two for bare text."""

    def __init__(self, observations: Observations, spec: CandidateSpec) -> None:
        self.observations, self.spec, self.limits = observations, spec, spec.limits
        self.run, self.native = observations.pipelines[spec.name], observations.pipelines[NATIVE].traces
        self.steps = observations.reference.steps

    @abstractmethod
    def fault(self, case: str) -> Fault | None:
        """The first way in which a case that did not crash fails."""

    def crash(self, case: str, crash: Crash) -> Fault:
        code: Code = "hang" if crash.kind == "hung" else "crash"
        headline = ("it hung" if code == "hang" else "it crashed") + _PLACES.get(crash.stage, "")
        return Fault(code, crash.stage or self.spec.first_stage, headline, [crash.message], crash.step)

    def faults(self, cases: Sequence[str]) -> dict[str, Fault]:
        traces = {case: self.run.traces[case] for case in cases if not self.why_not_counted(case)}
        found = {
            case: self.crash(case, trace.crash) if trace.crash else self.fault(case) for case, trace in traces.items()
        }
        return {case: fault for case, fault in found.items() if fault}

    def why_not_counted(self, case: str) -> str | None:
        return self.run.traces[case].not_applicable

    def tolerance(self, case: str) -> float | None:
        return None

    def measures(self) -> dict[str, float]:
        return {}

    @property
    def wer_may_differ(self) -> bool:
        """If not, any other text fails already, unless it is a tie that the user accepts."""
        return self.limits.is_reduced

    def notes(self) -> list[str]:
        """Why its text differs where that is no fault."""
        return []

    # What the phases that follow the traces should run.

    def needs_noise(self) -> set[str]:
        return set()

    def beams_to_score(self) -> dict[str, list[list[int]]]:
        return {}

    def cases_to_locate(self) -> list[str]:
        return []

    def cases_to_rank(self) -> list[str]:
        return []

    def site_search(self) -> SiteSearch | None:
        return None

    def texts_to_explain(self) -> list[str]:
        return []


class LogitsCriterion(Criterion):
    @abstractmethod
    def first_bad_step(self, case: str) -> int | None: ...

    @abstractmethod
    def language_fault(self, case: str, flip: LanguageFlip, where: str) -> Fault | None: ...

    @abstractmethod
    def fault_within_bounds(self, case: str) -> Fault | None:
        """Of a case with no bad step and with `native`'s prompt."""

    @property
    @abstractmethod
    def locator(self) -> Locator: ...

    @cached_property
    def patterns(self) -> dict[str, Pattern | None]:
        def pattern(case: str, trace: Trace) -> Pattern | None:
            if crash := trace.crash:
                return Pattern(is_probe(case), True, not crash.step) if crash.stage and not crash.is_fatal else None
            step = self.first_bad_step(case)
            return None if step is None else Pattern(is_probe(case), False, window_of(trace, step)[1] == 0)

        return {case: pattern(case, trace) for case, trace in self.run.traces.items()}

    @cached_property
    def clips(self) -> dict[str, Trace]:
        return {case: trace for case, trace in sorted(self.run.traces.items()) if not is_probe(case) and trace.errors}

    def cases_to_locate(self) -> list[str]:
        traces = self.run.traces
        order = sorted(traces, key=lambda case: (len(traces[case].errors) <= _QUICK_STEPS, traces[case].error, case))
        return sorted({pattern: case for case in order if (pattern := self.patterns[case])}.values())

    def site_search(self) -> SiteSearch | None:
        """In the earliest stage that fails by its numbers, on the case that shows it best."""
        traces = self.run.traces
        faults = {case: fault for case, fault in self.faults(sorted(traces)).items() if fault.code in _HAVE_A_SITE}
        faults = {case: fault for case, fault in faults.items() if fault.stage != "features" and traces[case].errors}
        wrong = [module for problem in self.run.profile.differences.values() for module in problem.modules]
        if not faults:
            return SiteSearch(case=next(iter(self.clips)), wrong_weights=wrong) if wrong and self.clips else None

        def rank(case: str) -> tuple[object, ...]:
            excess = traces[case].error / (self.tolerance(case) or 1.0)
            return faults[case].code != "overflow", _STAGES.index(faults[case].stage), is_probe(case), -excess

        case = min(faults, key=rank)
        fault, trace = faults[case], traces[case]
        overflows = [(index, one.overflow) for index, one in enumerate(trace.windows) if one.overflow]
        step = fault.step if fault.step is not None else self.first_bad_step(case)
        index, within = window_of(trace, trace.errors.index(trace.error) if step is None else step)
        errors = trace.windows[index].errors
        steps = [within] if fault.stage == "step" else [0, errors.index(max(errors))]
        if overflows:
            index, steps = overflows[0][0], [overflows[0][1].step or 0]
        return SiteSearch(
            case=case,
            window=index,
            steps=list(dict.fromkeys(steps)) if self.steps.has_decoder else [0],
            graphs=trace.windows[index].graphs,
            tolerance=self.tolerance(case),
            overflows=bool(overflows),
            wrong_weights=wrong,
        )

    def crash(self, case: str, crash: Crash) -> Fault:
        fault = super().crash(case, crash)
        if not self.patterns[case]:
            return fault
        stage = self.locator.stage(case)
        if crash.kind == "misshapen":
            fault = replace(fault, code="shape-differs", headline=f"{HEADLINES[stage]} differs from native in shape")
        elif stage != crash.stage:
            fault = replace(fault, headline=f"it crashed, because {HEADLINES[stage]} differs from native")
        return replace(fault, stage=stage, is_numeric=True)

    def fault(self, case: str) -> Fault | None:
        trace = self.run.traces[case]
        if (step := self.first_bad_step(case)) is not None:
            return self._output_differs(case, step) if trace.windows[0].outputs else self._logits_differ(case, step)
        for ours, theirs in zip(trace.windows, self.native[case].windows, strict=True):
            if ours.prompt == theirs.prompt:
                continue
            where = prompt_difference(ours.prompt, theirs.prompt)
            if not ours.language_flip:
                return Fault("prompt-differs", "prompt", "its prompt differs from native's", [where])
            if fault := self.language_fault(case, ours.language_flip, where):
                return fault
        return self.fault_within_bounds(case)

    def place(self, step: int, after: str, of: int | None = None) -> str:
        words = f"{self.steps.name} {step}" + (f" of {of}" if of else "")
        return f"{words}, after {after[-40:]!r}" if after else words

    def _size(self, case: str, error: float) -> str:
        return f"error {error:.2g} (tolerance {self.tolerance(case):.3g})"

    def _output_differs(self, case: str, step: int) -> Fault:
        """A lone graph's steps are its outputs."""
        trace = self.run.traces[case]
        error, (index, within) = trace.errors[step], window_of(trace, step)
        name = trace.windows[index].outputs[within]
        headline = f"the output {name!r} differs"
        size = "NaN, infinity or another shape" if math.isinf(error) else self._size(case, error)
        return Fault(
            "output-differs", "graph", headline, [f"output {name!r}: {size}", *trace.patterns], is_numeric=True
        )

    def _logits_differ(self, case: str, step: int) -> Fault:
        trace, stage = self.run.traces[case], self.locator.stage(case)
        error, (index, within) = trace.errors[step], window_of(trace, step)
        size = "the logits hold NaN or infinity" if math.isinf(error) else f"logit {self._size(case, error)}"
        size += f", later up to {trace.error:.2g}" if trace.error > 2 * error else ""
        size += "; encoder and prefill agree" if stage == "step" else ""
        # A fault before the decoder has no step of its own. A CTC model's frame does tell where it is.
        has_step = not (self.steps.has_decoder and stage in ("features", "encoder"))
        after = "".join(self.native[case].windows[index].pieces[within - 1 : within])
        place = self.place(step, after, of=len(trace.errors)) if has_step else "its effect on the decoder"
        details = [f"{place}: {size}", *filter(None, [trace.windows[index].pattern])]
        if (flip := trace.divergence) and (flip.step != step or not has_step):
            how = "the tokens diverge" if self.steps.has_decoder else "the labels differ most"
            details.append(f"{how} at {self.place(flip.step, flip.after)}")
        code: Code = "not-finite" if math.isinf(error) else "logits-differ"
        headline, advice = f"{HEADLINES[stage]} differs from native", self.locator.advice(stage, trace)
        return Fault(code, stage, headline, details, step if has_step else None, advice, is_numeric=True)


def _frame_times_fault(ours: Window, theirs: Window, allowed: float) -> Fault | None:
    pairs = list(zip(ours.segments, theirs.segments, strict=False))
    shifts = [max(abs(one.start - other.start), abs(one.end - other.end)) for one, other in pairs]
    if sum(shifts) <= allowed * len(shifts):
        return None
    one, other = pairs[shifts.index(max(shifts))]
    detail = f"{other.text!r} is at {one.start} to {one.end} s, not {other.start} to {other.end} s"
    advice = "Look at its duration logits, and at its limit of symbols for a frame."
    return Fault("times-differ", "timing", "the same tokens get other times", [detail], advice=advice)


def times_fault(ours: Window, theirs: Window, allowed: float) -> Fault | None:
    """`allowed` is how many seconds the times of the same tokens may be apart on average."""
    if theirs.segments and ours.tokens == theirs.tokens:
        return _frame_times_fault(ours, theirs, allowed)
    if not (ours.times and theirs.times) or ours.tokens != theirs.tokens:
        return None
    shifts = [abs(one - other) for one, other in zip(ours.times, theirs.times, strict=True)]
    if sum(shifts) <= allowed * len(shifts):
        return None
    worst, start = shifts.index(max(shifts)), theirs.start or 0.0
    details = [
        f"{sum(map(bool, shifts))} of {len(shifts)} tokens of the window at {start} s; {theirs.pieces[worst]!r} "
        f"starts at {start + ours.times[worst]:.2f} s, not {start + theirs.times[worst]:.2f} s"
    ]
    advice = "Look at its alignment_heads, and at the order and the values of its cross-attention outputs."
    return Fault("times-differ", "timing", "the same tokens get other times", details, advice=advice)
