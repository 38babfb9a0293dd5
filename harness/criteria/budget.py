"""What a declared precision may cost, and the faults that it must not hide."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from harness.specs import Precision
from harness.trace import Trace


@dataclass(frozen=True)
class Budget:
    mean_kl: float
    worst_kl: float
    agreement: float
    cache_error: float
    """How far a cached step may be from the candidate's own uncached pass, at the least."""
    changed_words: float
    """The share of `native`'s words that may change, where a runtime gives only text and a clip has no reference."""


BUDGETS: dict[Precision, Budget] = {
    "fp16": Budget(1e-4, 1e-3, 0.98, 0.1, 0.1),
    "bf16": Budget(2e-3, 1e-2, 0.96, 0.1, 0.2),
    "int8": Budget(5e-3, 2.5e-2, 0.97, 0.02, 0.3),
    "int4": Budget(0.25, 0.7, 0.85, 0.02, 0.5),
}
# Probes are unnatural inputs, on which rounding costs more than on speech.
PROBE_ALLOWANCE = 10
RUN = 16
"""Cached steps are judged so many at a time."""
_SHORT_RUN = 4
_TIMES_ROUNDING = 2


def steps_kl(trace: Trace) -> list[float]:
    return [kl for window in trace.windows for kl in window.kl]


def mean_kl(traces: Sequence[Trace]) -> float:
    return fmean([kl for trace in traces for kl in steps_kl(trace)] or [0.0])


def measures(clips: Sequence[Trace]) -> dict[str, float]:
    steps = sum(len(steps_kl(trace)) for trace in clips)
    if not steps:
        return {}
    return {
        "mean KL": mean_kl(clips),
        "worst-clip KL": max(mean_kl([trace]) for trace in clips),
        "top-1 agreement": sum(window.agreed for trace in clips for window in trace.windows) / steps,
    }


def overspent(clips: Sequence[Trace], precision: Precision) -> list[str]:
    if not (found := measures(clips)):
        return []
    budget = BUDGETS[precision]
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


def cache_tolerance(traces: Sequence[Trace], precision: Precision) -> float:
    noise = [median(window.cache_noise) for trace in traces for window in trace.windows if window.cache_noise]
    return max(BUDGETS[precision].cache_error, _TIMES_ROUNDING * median(noise or [0.0]))


def miswired_step(trace: Trace, tolerance: float) -> int | None:
    """The first of a run of cached steps that depart from the uncached pass. One alone may be rounding."""
    offset = 0
    for window in trace.windows:
        errors = window.cache_errors
        for start in range(1, len(errors))[: max(len(errors) - _SHORT_RUN, 1)]:
            run = slice(start, start + RUN)
            rounding = _TIMES_ROUNDING * median(window.cache_noise[run]) * (2 if len(errors[run]) < _SHORT_RUN else 1)
            if min(errors[start], median(errors[run])) > max(tolerance, rounding):
                return offset + start
        offset += len(window.errors)
    return None


def derailed(trace: Trace, native: Trace) -> str | None:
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
