"""A folder may ship a split and a merged decoder. Their runs become one, in which neither's fault is lost."""

import numpy as np

from harness.criteria import budget
from harness.criteria.tolerance import FLOOR
from harness.specs import Limits
from harness.trace import Trace, Window


def worst_of(windows: list[Window], native_tokens: int, limits: Limits) -> Window:
    """The transcript that departs further, with the larger of the errors."""

    def departure(window: Window) -> tuple[float, ...]:
        if not limits.is_reduced:
            return (window.divergence.gap if window.divergence else -1, max(window.errors))
        trace = Trace(windows=[window])
        miswired = budget.miswired_step(trace, budget.cache_tolerance([trace], limits.precision))
        return miswired is not None, abs(len(window.tokens) - native_tokens), max(window.errors)

    worst = max(windows, key=departure)
    furthest = max(windows, key=lambda window: max(window.errors))
    is_beyond_rounding = not limits.is_reduced and max(furthest.errors) > FLOOR
    return worst.model_copy(
        update={
            "graphs": (furthest if is_beyond_rounding else worst).graphs,
            "errors": np.max([window.errors for window in windows], axis=0).tolist(),
            "kl": max((window.kl for window in windows), key=sum),
            "agreed": min(window.agreed for window in windows),
        }
    )
