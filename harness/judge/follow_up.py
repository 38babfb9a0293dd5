"""Which cases deserve a closer look. Cases that fail alike are located once."""

import math
from collections.abc import Mapping, Sequence

from harness.cases.case import is_probe
from harness.criteria.budget import mean_kl, overspent
from harness.criteria.tolerance import CEILING, FLOOR, first_bad_step, tolerance_of, window_of
from harness.results import NATIVE
from harness.specs import CandidateSpec
from harness.trace import Evidence, Trace

# Locating replays a case twice, so a long one is chosen only if no short one fails alike.
_QUICK_STEPS = 64
Manner = tuple[bool, bool, bool]


def cases_to_measure(evidence: Evidence, candidates: Sequence[CandidateSpec]) -> list[str]:
    cases: set[str] = set()
    for spec in candidates:
        if spec.limits.measures_tolerance:
            errors = {case: trace.error for case, trace in evidence.pipelines[spec.name].traces.items()}
            cases |= {case for case, error in errors.items() if FLOOR < error <= CEILING}
            far_off = sorted(case for case, error in errors.items() if error > CEILING)
            # Such a clip fails whatever its noise, and two tell whose fault it is. Noise can excuse a probe.
            cases |= set(far_off if all(map(is_probe, far_off)) else far_off[:2])
    return sorted(cases)


def manner(evidence: Evidence, spec: CandidateSpec, case: str, trace: Trace) -> Manner | None:
    """How a case's numbers fail: whether it is a probe, crashed, and went wrong at once. None if they do not."""
    if trace.crash:
        return (is_probe(case), True, not trace.crash.step) if trace.crash.stage and not trace.crash.is_fatal else None
    if spec.limits.is_reduced:
        return (is_probe(case), False, True) if math.isinf(trace.error) else None
    step = first_bad_step(trace, tolerance_of(evidence, spec.limits, case, trace))
    return None if step is None else (is_probe(case), False, window_of(trace, step)[1] == 0)


def cases_to_locate(evidence: Evidence, spec: CandidateSpec) -> list[str]:
    traces = evidence.pipelines[spec.name].traces
    if spec.kind == "outside":
        return []
    worst: dict[Manner, str] = {}
    for case in sorted(traces, key=lambda case: (len(traces[case].errors) <= _QUICK_STEPS, traces[case].error, case)):
        if how := manner(evidence, spec, case, traces[case]):
            worst[how] = case
    clips = measured_clips(traces)
    if spec.limits.is_reduced and overspent(list(clips.values()), spec.limits.precision):
        return sorted({*worst.values(), worst_clip(clips)})
    return sorted(worst.values())


def measured_clips(traces: Mapping[str, Trace]) -> dict[str, Trace]:
    """Those that a budget is about."""
    return {case: trace for case, trace in sorted(traces.items()) if not is_probe(case) and trace.errors}


def worst_clip(clips: Mapping[str, Trace]) -> str:
    return max(clips, key=lambda case: mean_kl([clips[case]]))


def other_beam_results(evidence: Evidence, spec: CandidateSpec) -> dict[str, list[list[int]]]:
    """The tokens of each case that beam search decoded otherwise from logits that agree. It may be a tie."""
    if evidence.reference.beams == 1 or spec.limits.is_reduced or spec.kind == "outside":
        return {}
    native = evidence.pipelines[NATIVE].traces
    return {
        case: [window.tokens for window in trace.windows]
        for case, trace in measured_clips(evidence.pipelines[spec.name].traces).items()
        if trace.tokens != native[case].tokens and not (trace.crash or manner(evidence, spec, case, trace))
    }
