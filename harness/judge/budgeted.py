"""At reduced precision: a budget of KL divergence, and the faults that rounding must not hide."""

import math
import sys
from collections.abc import Sequence
from functools import cached_property

from harness.clips.case import REPEAT, is_probe
from harness.diagnose.stage import KEEPS_STATE, BudgetLocator, Locator, repeat_shift
from harness.judge.criterion import Fault, LogitsCriterion, times_fault
from harness.specs import GraphsSpec
from harness.tolerances import (
    Budget,
    budget_of,
    cache_tolerance,
    first_bad_step,
    mean_kl,
    miswired_step,
    steps_kl,
    window_of,
)
from harness.trace import LanguageFlip, SiteSearch, Trace


def measures(clips: Sequence[Trace]) -> dict[str, float]:
    steps = sum(len(steps_kl(trace)) for trace in clips)
    if not steps:
        return {}
    return {
        "mean KL": mean_kl(clips),
        "worst-clip KL": max(mean_kl([trace]) for trace in clips),
        "top-1 agreement": sum(window.agreed for trace in clips for window in trace.windows) / steps,
    }


def overspent(clips: Sequence[Trace], budget: Budget) -> list[str]:
    if not (found := measures(clips)):
        return []
    steps = sum(len(steps_kl(trace)) for trace in clips)
    # On a few clips, one near tie is a large share of all steps.
    allowed = steps * (1 - budget.agreement)
    least_agreement = 1 - (allowed + math.sqrt(allowed) + 1) / steps
    over = [
        f"{name} {found[name]:.2g} (budget {limit:.2g})"
        for name, limit in (("mean KL", budget.mean_kl), ("worst-clip KL", budget.worst_kl))
        if not found[name] <= limit
    ]
    if found["top-1 agreement"] < least_agreement:
        over.append(f"top-1 agreement {found['top-1 agreement']:.1%} (budget {budget.agreement:.0%})")
    return over


def derailed(trace: Trace, native: Trace) -> str | None:
    if native.transcript:
        # One window's loop may be put right by a retry, so the whole text counts.
        ours, theirs = len(trace.text), len(native.text)
        is_off = ours > 2 * theirs + _SPARE_LETTERS or ours < theirs / 2 - _SPARE_LETTERS / 4
        what = "loops or runs on" if ours > theirs else "stops early"
        return f"it {what}: {ours} characters where native has {theirs}" if is_off else None
    return _derailed_window(trace, native)


def _derailed_window(trace: Trace, native: Trace) -> str | None:
    for ours, theirs in zip(trace.windows, native.windows, strict=False):
        if theirs.stop == "length" or ours.language_flip:
            continue
        if len(ours.tokens) > 2 * len(theirs.tokens) + 10 or (
            ours.stop == "length" and len(ours.tokens) > len(theirs.tokens) + 10
        ):
            return f"it loops or runs on: {len(ours.tokens)} tokens where native has {len(theirs.tokens)}"
        if len(ours.tokens) < len(theirs.tokens) / 2 - 2:
            return f"it stops early: {len(ours.tokens)} tokens where native has {len(theirs.tokens)}"
    return None


# Probes are unnatural inputs, on which rounding costs more than on speech.
PROBE_ALLOWANCE = 10
_SPARE_LETTERS = 40
_RANKED_CLIPS = 2
_MEAN_SHIFT = 0.2
"""In seconds. Rounding moves a few tokens across a pause; a fault moves most."""


class Budgeted(LogitsCriterion):
    @cached_property
    def locator(self) -> Locator:
        return BudgetLocator(self.observations, self.spec, self.patterns)

    @cached_property
    def _cache_tolerance(self) -> float:
        return cache_tolerance(list(self.run.traces.values()), self.limits.precision)

    @cached_property
    def _overspent(self) -> list[str]:
        return overspent(list(self.clips.values()), budget_of(self.limits))

    def _worst_clip(self) -> str:
        return max(self.clips, key=lambda case: mean_kl([self.clips[case]]))

    def first_bad_step(self, case: str) -> int | None:
        """One with a NaN or an infinity."""
        return first_bad_step(self.run.traces[case], sys.float_info.max)

    def measures(self) -> dict[str, float]:
        return measures(list(self.clips.values()))

    def cases_to_locate(self) -> list[str]:
        return sorted({*super().cases_to_locate(), *([self._worst_clip()] if self._overspent else [])})

    def cases_to_rank(self) -> list[str]:
        is_quantised = self.limits.precision in ("int8", "int4") and isinstance(self.spec, GraphsSpec)
        faults = self.faults(sorted(self.run.traces)).values() if is_quantised and self._overspent else ()
        if not any(fault.code == "over-budget" for fault in faults):
            return []
        return sorted(self.clips, key=lambda case: -mean_kl([self.clips[case]]))[:_RANKED_CLIPS]

    def site_search(self) -> SiteSearch | None:
        # If it is within its budget once all is in float, the ranking says all that there is to say.
        kl = self.run.diagnosis and self.run.diagnosis.kl
        return None if kl and kl[1] <= budget_of(self.limits).mean_kl else super().site_search()

    def fault(self, case: str) -> Fault | None:
        overflow = next((window.overflow for window in self.run.traces[case].windows if window.overflow), None)
        if not overflow:
            return super().fault(case)
        return Fault(
            "overflow",
            overflow.stage or self.spec.first_stage,
            "a tensor overflows fp16",
            [f"node {overflow.node} of {overflow.file} reaches {overflow.value:.3g}, and fp16 ends at 65,504"],
            advice="A CPU hides this by computing in fp32. Keep the nodes that make and read that tensor in fp32 "
            "(`node_block_list`), or use bf16.",
            is_numeric=True,
        )

    def faults(self, cases: Sequence[str]) -> dict[str, Fault]:
        faults = super().faults(cases)
        # A crash, a NaN or a miswired cache overspends too, and is the better explanation.
        is_explained = any(not is_probe(case) and (f.is_numeric or f.step is not None) for case, f in faults.items())
        if is_explained or not self._overspent:
            return faults
        worst = self._worst_clip()
        over = Fault(
            "over-budget",
            self.locator.stage(worst),
            "it is over max_kl" if self.limits.max_kl else f"it is over the budget for {self.limits.precision}",
            self._overspent + self.clips[worst].patterns,
            advice="Quantise fewer layers, or with smaller blocks. `max_kl` sets a budget of your own.",
            is_numeric=True,
        )
        far = [case for case, trace in self.clips.items() if mean_kl([trace]) > budget_of(self.limits).worst_kl]
        return faults | dict.fromkeys([worst, *far, *(case for case, f in faults.items() if f.stage != "prompt")], over)

    def language_fault(self, case: str, flip: LanguageFlip, where: str) -> Fault | None:
        if flip.kl <= (budget := budget_of(self.limits).worst_kl):
            return None
        detail = f"KL divergence over the languages {flip.kl:.2g} (budget for {self.limits.precision}: {budget:.2g})"
        return Fault("language-differs", "prompt", "it detects another language than native", [where, detail])

    def fault_within_bounds(self, case: str) -> Fault | None:
        trace = self.run.traces[case]
        if fault := self._miswired(trace) or (case == REPEAT and self._unrepeatable(trace)):
            return fault
        if is_probe(case):
            return self._far_off(case, trace)
        problem = derailed(trace, self.native[case])
        if problem:
            return Fault("derailed", "step", problem)
        pairs = zip(trace.windows, self.native[case].windows, strict=True)
        return next(filter(None, (times_fault(ours, theirs, _MEAN_SHIFT) for ours, theirs in pairs)), None)

    def _miswired(self, trace: Trace) -> Fault | None:
        if (step := miswired_step(trace, self._cache_tolerance)) is None:
            return None
        index, within = window_of(trace, step)
        error = trace.windows[index].cache_errors[within]
        detail = f"step {step}: logit error {error:.2g} (tolerance {self._cache_tolerance:.2g})"
        headline = "the cached step differs from its own uncached pass"
        return Fault("cache-miswired", "step", headline, [detail], step, self.locator.advice("step", trace))

    def _unrepeatable(self, trace: Trace) -> Fault | None:
        if not (moved := repeat_shift(trace)) > self._cache_tolerance:
            return None
        detail = f"its logits move by {moved:.2g} (tolerance {self._cache_tolerance:.2g})"
        first, last = (trace.windows[end].stage_errors.get("encoder") for end in (0, -1))
        stage = self.steps.first if first == last else "encoder"
        return Fault("not-repeatable", stage, "it is not repeatable", [detail], advice=KEEPS_STATE)

    def _far_off(self, case: str, trace: Trace) -> Fault | None:
        limit = PROBE_ALLOWANCE * budget_of(self.limits).worst_kl
        if (kl := mean_kl([trace])) <= limit:
            return None
        headline = f"it departs from native further than {self.limits.precision} explains"
        details = [f"KL divergence {kl:.2g} (budget for a probe {limit:.2g})", *trace.patterns]
        return Fault("over-budget", self.locator.stage(case), headline, details, is_numeric=True)
