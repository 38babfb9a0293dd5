"""Compares one session with one recorded call, and reduces the logits to the per-step summaries that a trace keeps."""

from collections.abc import Callable, Mapping

import numpy as np

from harness.arrays import Array, Tensors, absolute_error, log_softmax, relative_error, scale_between, step_kl
from harness.crashes import enter_stage
from harness.decoding.search import Steps
from harness.decoding.strategies import Decoding, Forced, detector
from harness.errors import ShapeError
from harness.families.kinds.family import Family
from harness.graphs.protocol import graphs_run_by
from harness.graphs.quantised import run_dequantised
from harness.recording import LENGTHS, Call
from harness.results import Choice, Divergence
from harness.runtimes.offers import Caches, Session
from harness.specs import Limits, Precision
from harness.tolerances import BUDGETS, FLOOR, RUN, cache_tolerance, miswired_step
from harness.trace import LanguageFlip, Trace, Window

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
    compare_logits(window, logits, call, limits.is_reduced, family.decoding.heads)
    if limits.is_reduced and isinstance(session, Caches) and session.has_cache:
        _compare_cache(window, session, call, logits, limits.precision)
    return logits


def _features_error(actual: Tensors, expected: Tensors) -> float:
    if actual is expected:
        return 0.0
    # A mask that is left out hides nothing.
    return max(relative_error(actual.get(name, np.ones_like(x)), x) for name, x in expected.items())


def note_encoder_error(window: Window, session: Session, call: Call) -> None:
    ours, theirs = (encoded.get(LENGTHS) for encoded in (session.encoded, call.encoded))
    if ours is not None and theirs is not None and ours.tolist() != theirs.tolist():
        enter_stage("encoder")
        raise ShapeError(
            f"the encoder's lengths are {ours.tolist()} frames, and native's are {theirs.tolist()}\n"
            "Decoding stops by that length, so a shorter one drops the last words."
        )
    for name, expected in call.encoded.items():
        if (actual := session.encoded.get(name)) is not None:
            error = 0.0 if actual is expected else relative_error(actual, expected)
            window.stage_errors["encoder"] = max(error, window.stage_errors.get("encoder", 0.0))


def _compare_cache(window: Window, session: Caches, call: Call, cached: Array, precision: Precision) -> None:
    """A wiring fault moves the cached steps further from the uncached pass than rounding does."""
    if (with_floats := session.with_float_cache()) is not session:
        session, cached = with_floats, with_floats.logits(call.prompt, call.path)
    _hold_against_uncached(window, session, call, cached)
    if session.rounds_activations and miswired_step(Trace(windows=[window]), BUDGETS[precision].cache_error):
        # Where few nodes are quantised, shaking draws too little of their rounding anew. A fault shows without it too.
        with graphs_run_by(run_dequantised):
            _hold_against_uncached(window, session, call, session.logits(call.prompt, call.path))


def _hold_against_uncached(window: Window, session: Caches, call: Call, cached: Array) -> None:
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


_PATTERN_STEPS = 8
_FAR = 1e30
"""The gap to a token that is banned. JSON has no infinity."""
# Of an adapter, on a typical logit. Below this, rounding would decide its strength.
_LEAST_EFFECT = 1e-4


def step_errors(actual: Array, expected: Array) -> list[float]:
    if actual.shape != expected.shape:
        raise ShapeError(f"the logits have shape {actual.shape}, and native's have {expected.shape}")
    return list(absolute_error(actual, expected).max(axis=(0, 2)).tolist())


def _pattern(actual: Array, expected: Array) -> str | None:
    ratio = scale_between(actual, expected)
    if ratio and relative_error(ratio * expected, actual) < 0.01:
        return f"the logits are {ratio:.4g} times native's, as when an output scale is lost or repeated"
    errors = actual - expected
    if len(errors) > 2 and errors.std(axis=0).max() < np.abs(errors).max() / 100:
        return "each token's logit is off by the same amount at every step, as when an output bias is lost"
    return None


def _one_head(actual: Array, expected: Array, heads: Mapping[str, slice]) -> str | None:
    """Of a model that makes several choices at a step, if only one of them is off."""
    # Log-probabilities of all heads together shift each one's by what is wrong with the others.
    errors = {name: np.ptp((actual - expected)[:, head], axis=-1).max() for name, head in heads.items()}
    name = max(errors, key=errors.__getitem__)
    if len(heads) == 1 or sorted(errors.values())[-2] > errors[name] / 100:
        return None
    ours, theirs = actual[:, heads[name]], expected[:, heads[name]]
    shifts = {"later": ours[:, 1:] - theirs[:, :-1], "earlier": ours[:, :-1] - theirs[:, 1:]}
    way = next((way for way, rest in shifts.items() if np.ptp(rest, axis=-1).max() < errors[name] / 100), None)
    return f"only the {name} logits differ" + (f": they are native's, one place {way}" if way else "")


def _strength(actual: Array, adapted: Array, base: Array) -> tuple[list[float], list[float]]:
    """At each step that the adapter changes: the share of that change in `actual`, and the size of the rest."""
    effect, found = (change - change.mean(axis=-1, keepdims=True) for change in (adapted - base, actual - base))
    size = np.linalg.norm(effect, axis=-1)
    steps = size > _LEAST_EFFECT * np.sqrt(effect.shape[-1])
    effect, found, size = effect[steps], found[steps], size[steps]
    share = (effect * found).sum(axis=-1) / size**2
    return share.tolist(), (np.linalg.norm(found - share[:, None] * effect, axis=-1) / size).tolist()


def compare_prompt(window: Window, prompt: list[int], family: Family, model: Forced, reference: Call) -> None:
    """Notes the candidate's own prompt, and tells a flip of the detected language from other differences."""
    window.prompt, expected, start = prompt, reference.detection_logits, family.detection_prompt()
    if expected is None or not start or prompt == reference.prompt or len(prompt) != len(reference.prompt):
        return
    place, choices = family.language_place(reference.prompt), family.language_choices()
    theirs, ours = reference.prompt[place], prompt[place]
    if ours in choices and sum(a != b for a, b in zip(prompt, reference.prompt, strict=True)) == 1 and ours != theirs:
        (kl,) = step_kl(detector(model)(start)[None, None, choices], expected[None, None, choices])
        window.language_flip = LanguageFlip(gap=float(expected[theirs] - expected[ours]), kl=kl)


def compare_logits(
    window: Window, logits: Array, reference: Call, reduced: bool, heads: Mapping[str, slice] = Decoding.heads
) -> None:
    """`logits` run along the reference's path."""
    window.errors = step_errors(logits, reference.logits)
    if FLOOR < max(window.errors) < np.inf:
        first = logits[0, :_PATTERN_STEPS], reference.logits[0, :_PATTERN_STEPS]
        window.pattern = _one_head(*first, heads) or _pattern(*first)
    if reference.base_logits is not None and np.isfinite(logits).all():
        window.strength, window.strength_noise = _strength(logits[0], reference.logits[0], reference.base_logits[0])
    if reduced:
        parts = [(logits[..., head], reference.logits[..., head]) for head in heads.values()]
        window.kl = np.sum([step_kl(*part) for part in parts], axis=0).tolist()
        # Only the token counts here: neighbouring durations are often close, and mostly give the same text.
        window.agreed = int((parts[0][0].argmax(-1) == parts[0][1].argmax(-1)).all(axis=0).sum())


def best_choices(scores: Array, spell: Callable[[int], str]) -> list[Choice]:
    ids = np.argsort(-scores)[:5].tolist()
    return [Choice(id=i, token=spell(i), logit=float(np.nan_to_num(scores[i]))) for i in ids]


def divergence(family: Family, path: list[int], logits: Array, reference: Call) -> Divergence | None:
    """`family` is the reference's. Tokens are compared on the scores that choose them, after its rules."""
    differing = [step for step, pair in enumerate(zip(path, reference.path, strict=False)) if pair[0] != pair[1]]
    decoding = family.decoding
    if not differing or decoding.is_same(path, reference.path):
        return None

    def scores(all_logits: Array, step: int) -> Array:
        return decoding.scores(reference, step, all_logits[0, step])

    def gap(step: int) -> float:
        is_known = decoding.token(path[step]) < reference.logits.shape[-1]
        return min(decoding.gap(reference, step, path[step]), _FAR) if is_known else _FAR

    def best(all_logits: Array) -> list[Choice]:
        return best_choices(scores(all_logits, step), lambda token: family.tokenizer.decode([token]))

    # A tie at one step must not excuse another that does not follow from it.
    step = max(decoding.independent(differing), key=gap)
    return Divergence(
        step=step,
        after=family.text(decoding.tokens(reference.path[:step])),
        native=best(reference.logits),
        candidate=best(logits),
        gap=gap(step),
    )


def worst_of(windows: list[Window], native_tokens: int, limits: Limits) -> Window:
    """Of a folder's split and merged decoders: the transcript that departs further, with the larger errors."""

    def departure(window: Window) -> tuple[float, ...]:
        misaligned = round(window.alignment_error, 3)
        if not limits.is_reduced:
            gap = window.divergence.gap if window.divergence else -1
            return gap, window.decision_gap < np.inf, misaligned, max(window.errors)
        trace = Trace(windows=[window])
        miswired = miswired_step(trace, cache_tolerance([trace], limits.precision))
        return miswired is not None, abs(len(window.tokens) - native_tokens), misaligned, max(window.errors)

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
