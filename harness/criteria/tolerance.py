"""How far a correct candidate's logits may be from the reference's."""

from harness.specs import Limits
from harness.trace import Evidence, Trace

FLOOR = 5e-4
CEILING = 0.1
TIMES_NOISE = 8
NOISE_SEEDS = (0, 1, 2)


def measured_tolerance(noise: float) -> float:
    return min(max(TIMES_NOISE * noise, FLOOR), CEILING)


def tolerance_of(evidence: Evidence, limits: Limits, case: str, trace: Trace) -> float:
    if limits.tolerance:
        return limits.tolerance
    if case in evidence.noise:
        return measured_tolerance(evidence.noise[case])
    if trace.error > CEILING:
        # It fails at any tolerance, so its noise is not measured. Other cases' noise tells which step is first.
        return measured_tolerance(max(evidence.noise.values(), default=0.0))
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
