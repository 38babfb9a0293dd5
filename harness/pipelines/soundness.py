"""Checks of the reference itself: agreeing with a broken reference proves nothing."""

from collections.abc import Callable

import numpy as np

from harness.arrays import Array, absolute_error
from harness.pipelines.loading import Loaded
from harness.wording import names

Logits = Callable[[], Array]
"""Runs the model, as it is at that moment, on some input."""

NO_CHANGE = 1e-5


def change(one: Array, other: Array) -> float:
    return float(absolute_error(one, other).max())


def reads_missing_weights(loaded: Loaded, logits: Logits) -> bool:
    """Some weights are only for training. Filling them with NaN shows whether inference reads any."""
    tensors = [tensor for tensor in loaded.missing.values() if tensor.is_floating_point()]
    if not tensors:
        return False
    saved = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(float("nan"))
    is_read = not np.isfinite(logits()).all()
    for tensor, values in zip(tensors, saved, strict=True):
        tensor.copy_(values)
    return is_read


def unloaded_weights(loaded: Loaded, logits: Logits) -> str | None:
    if not reads_missing_weights(loaded, logits):
        return None
    return (
        f"the model's files lack {len(loaded.missing)} of its weights, which loading filled in at random\n"
        f"{names(list(loaded.missing))}\nThe checkpoint is incomplete, or its keys are named for another class."
    )
