"""Compares one session with one recorded call: its features, its encoder, and its logits along the call's path."""

import numpy as np

from harness.arrays import Array, Tensors, log_softmax, relative_error
from harness.compare.summaries import compare_logits, step_errors
from harness.crashes import enter_stage
from harness.decoding.search import Steps
from harness.families.kinds.family import Family
from harness.recording import Call
from harness.runtimes.offers import Caches, Session
from harness.specs import Limits
from harness.tolerances import RUN
from harness.trace import Window

# An uncached pass rounds all positions on one scale, and so more coarsely than a cached step does.
_DYNAMIC_SCALES = 4


def window_for(features: Tensors, call: Call) -> Window:
    return Window(prompt=call.prompt, stage_errors={"features": _features_error(features, call.features)})


def compare_call(
    window: Window, session: Session, call: Call, own: Call | None, family: Family, limits: Limits
) -> Array:
    """Gives the session's logits along the call's path. Those of its `own` decoding serve if it took that path."""
    window.graphs = list(session.files)
    note_encoder_error(window, session, call)
    is_same = own and own.logits.size and (own.prompt, own.path) == (call.prompt, call.path)
    logits = own.logits if own and is_same else session.logits(call.prompt, call.path)
    if session.unscored and logits.shape == call.logits.shape:
        logits = logits.copy()
        logits[..., session.unscored] = call.logits[..., session.unscored]
    if session.gives_log_probabilities and logits.shape == call.logits.shape:
        logits = logits + (call.logits - log_softmax(call.logits))
    note_encoder_error(window, session, call)
    steps = family.decoding.steps
    enter_stage(steps.first, 0 if steps.has_decoder else None)
    compare_logits(window, logits, call, limits.is_reduced)
    if limits.is_reduced and isinstance(session, Caches) and session.has_cache:
        _compare_cache(window, session, call, logits)
    return logits


def _features_error(actual: Tensors, expected: Tensors) -> float:
    if actual is expected:
        return 0.0
    # A mask that is left out hides nothing.
    return max(relative_error(actual.get(name, np.ones_like(x)), x) for name, x in expected.items())


def note_encoder_error(window: Window, session: Session, call: Call) -> None:
    for name, expected in call.encoded.items():
        if (actual := session.encoded.get(name)) is not None:
            error = 0.0 if actual is expected else relative_error(actual, expected)
            window.stage_errors["encoder"] = max(error, window.stage_errors.get("encoder", 0.0))


def _compare_cache(window: Window, session: Caches, call: Call, cached: Array) -> None:
    """A wiring fault moves the cached steps further from the uncached pass than rounding does."""
    if (with_floats := session.with_float_cache()) is not session:
        session, cached = with_floats, with_floats.logits(call.prompt, call.path)
    uncached = _uncached(session, call, cached)
    window.cache_errors = step_errors(cached, uncached)
    noise = step_errors(_uncached(session.shaken(), call, cached), uncached)
    window.cache_noise = [value * (_DYNAMIC_SCALES if session.rounds_activations else 1) for value in noise]


def _uncached(session: Steps, call: Call, cached: Array) -> Array:
    steps = len(call.path)
    logits = session.uncached(call.prompt + call.path[:-1])[:, -steps:]
    if logits.shape[1] == steps:
        return logits
    # The graph gives only its last position, so each of the first steps gets a pass of its own.
    logits = cached.copy()
    for step in range(min(steps, RUN + 1)):
        logits[:, step] = session.uncached(call.prompt + call.path[:step])[:, -1]
    return logits
