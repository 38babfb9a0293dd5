"""Faults of one case that a declared precision does not excuse."""

from harness.cases.case import is_probe
from harness.cases.probes import REPEAT
from harness.criteria import budget
from harness.criteria.tolerance import window_of
from harness.judge.causes import KEEPS_STATE, repeat_shift
from harness.judge.symptoms.case_run import CaseRun
from harness.judge.symptoms.symptom import Symptom


def reduced_symptom(run: CaseRun) -> Symptom | None:
    return _miswired(run) or _unrepeatable(run) or (_far_off(run) if is_probe(run.id) else _derailed(run))


def _miswired(run: CaseRun) -> Symptom | None:
    tolerance = run.locator.cache_tolerance
    if (step := budget.miswired_step(run.trace, tolerance)) is None:
        return None
    index, within = window_of(run.trace, step)
    detail = f"step {step}: logit error {run.trace.windows[index].cache_errors[within]:.2g} (tolerance {tolerance:.2g})"
    advice = run.locator.advice("step", run.trace)
    return Symptom("step", "the cached step differs from its own uncached pass", [detail], step, advice)


def _unrepeatable(run: CaseRun) -> Symptom | None:
    tolerance = run.locator.cache_tolerance
    if not (run.id == REPEAT and (moved := repeat_shift(run.trace)) > tolerance):
        return None
    detail = f"its logits move by {moved:.2g} (tolerance {tolerance:.2g})"
    first, last = (run.trace.windows[end].stage_errors.get("encoder") for end in (0, -1))
    is_decoder = first == last and not run.is_single_pass
    return Symptom("prefill" if is_decoder else "encoder", "it is not repeatable", [detail], advice=KEEPS_STATE)


def _derailed(run: CaseRun) -> Symptom | None:
    problem = budget.derailed(run.trace, run.native)
    return Symptom("step", problem) if problem else None


def _far_off(run: CaseRun) -> Symptom | None:
    precision = run.spec.limits.precision
    limit = budget.PROBE_ALLOWANCE * budget.BUDGETS[precision].worst_kl
    if (kl := budget.mean_kl([run.trace])) <= limit:
        return None
    headline = f"it departs from native further than {precision} explains"
    detail = f"KL divergence {kl:.2g} (budget for a probe {limit:.2g})"
    patterns = run.trace.patterns if run.spec.kind == "rewrite" else []
    return Symptom(run.locator.stage(run.id), headline, [detail, *patterns], is_numeric=True)
