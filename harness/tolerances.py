"""How far a correct candidate may be from the reference: a tolerance at fp32, a budget at reduced precision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

from harness.specs import Limits, Precision
from harness.trace import Observations, Trace

FLOOR = 5e-4
CEILING = 0.1
TIMES_NOISE = 8
NOISE_SEEDS = (0, 1, 2)


def measured_tolerance(noise: float) -> float:
    return min(max(TIMES_NOISE * noise, FLOOR), CEILING)


def tolerance_of(observations: Observations, limits: Limits, case: str, trace: Trace) -> float:
    if limits.tolerance:
        return limits.tolerance
    if case in observations.noise:
        return measured_tolerance(observations.noise[case])
    if trace.error > CEILING:
        # It fails at any tolerance, so its noise is not measured. Other cases' noise tells which step is first.
        return measured_tolerance(max(observations.noise.values(), default=0.0))
    return FLOOR


def first_bad_step(trace: Trace, tolerance: float) -> int | None:
    return next((step for step, error in enumerate(trace.errors) if not error <= tolerance), None)


def window_of(trace: Trace, step: int) -> tuple[int, int]:
    """Steps are counted through all of a case's windows. Gives the window's index and the step within it."""
    for index, window in enumerate(trace.windows):
        if step < len(window.errors):
            return index, step
        step -= len(window.errors)
    raise IndexError(step)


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


# CTranslate2 rounds the input of every product to 8 bits too. Its weights are compared whole, which makes up for this.
_OF_RUNTIMES = {("ctranslate2", "int8"): replace(BUDGETS["int8"], mean_kl=0.04, worst_kl=0.2, agreement=0.9)}


def budget_of(limits: Limits) -> Budget:
    """Ours for that precision, or in the same proportions around the user's `max_kl`."""
    ours = _OF_RUNTIMES.get((limits.runtime, limits.precision), BUDGETS[limits.precision])
    factor = (limits.max_kl or ours.mean_kl) / ours.mean_kl
    # KL grows with the square of the logits' error, and the share of flipped tokens with the error itself.
    flips = factor**0.5
    return replace(
        ours,
        mean_kl=ours.mean_kl * factor,
        worst_kl=ours.worst_kl * factor,
        agreement=max(1 - (1 - ours.agreement) * flips, 0.0),
        changed_words=min(ours.changed_words * flips, 1.0),
    )


RUN = 16
"""Cached steps are judged so many at a time."""
_SHORT_RUN = 4
_TIMES_ROUNDING = 2


def steps_kl(trace: Trace) -> list[float]:
    return [kl for window in trace.windows for kl in window.kl]


def mean_kl(traces: Sequence[Trace]) -> float:
    return fmean([kl for trace in traces for kl in steps_kl(trace)] or [0.0])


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
