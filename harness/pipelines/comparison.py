"""Reduces full logits to the per-step summaries that a trace keeps."""

from collections.abc import Callable
from itertools import zip_longest

import numpy as np

from harness.arrays import Array, absolute_error, log_softmax, relative_error, scale_between
from harness.criteria.tolerance import FLOOR
from harness.errors import ShapeError
from harness.families.kinds.family import Detect, Family, Output
from harness.pipelines.passes import Pass
from harness.results import Choice, Divergence
from harness.trace import TIE_BAND, LanguageFlip, Tie, Window

_PATTERN_STEPS = 8
_FAR = 1e30
"""The gap to a token that is banned. JSON has no infinity."""
# Of an adapter, on a typical logit. Below this, rounding would decide its strength.
_LEAST_EFFECT = 1e-4


def step_errors(actual: Array, expected: Array) -> list[float]:
    if actual.shape != expected.shape:
        raise ShapeError(f"the logits have shape {actual.shape}, and native's have {expected.shape}")
    return list(absolute_error(actual, expected).max(axis=(0, 2)).tolist())


def step_kl(actual: Array, expected: Array) -> list[float]:
    with np.errstate(invalid="ignore"):
        truth = log_softmax(expected)
        kl = np.nansum(np.exp(truth) * (truth - log_softmax(actual)), axis=-1).max(axis=0)
    return list(np.maximum(kl, 0).tolist())


def _pattern(actual: Array, expected: Array) -> str | None:
    ratio = scale_between(actual, expected)
    if ratio and relative_error(ratio * expected, actual) < 0.01:
        return f"the logits are {ratio:.4g} times native's, as when an output scale is lost or repeated"
    errors = actual - expected
    if len(errors) > 2 and errors.std(axis=0).max() < np.abs(errors).max() / 100:
        return "each token's logit is off by the same amount at every step, as when an output bias is lost"
    return None


def _strength(actual: Array, adapted: Array, base: Array) -> tuple[list[float], list[float]]:
    """At each step that the adapter changes: the share of that change in `actual`, and the size of the rest."""
    effect, found = (change - change.mean(axis=-1, keepdims=True) for change in (adapted - base, actual - base))
    size = np.linalg.norm(effect, axis=-1)
    steps = size > _LEAST_EFFECT * np.sqrt(effect.shape[-1])
    effect, found, size = effect[steps], found[steps], size[steps]
    share = (effect * found).sum(axis=-1) / size**2
    return share.tolist(), (np.linalg.norm(found - share[:, None] * effect, axis=-1) / size).tolist()


def compare_prompt(window: Window, family: Family, detect: Detect, reference: Pass) -> None:
    """Fills in the candidate's own prompt, and tells a flip of the detected language from other differences."""
    window.prompt = family.prompt(detect)
    expected, start = reference.detection_logits, family.detection_prompt()
    if expected is None or not start or window.prompt == reference.prompt:
        return
    if family.prompt(lambda _: expected) == reference.prompt:
        choices, theirs, ours = family.language_choices(), reference.prompt[len(start)], window.prompt[len(start)]
        (kl,) = step_kl(detect(start)[None, None, choices], expected[None, None, choices])
        window.language_flip = LanguageFlip(gap=float(expected[theirs] - expected[ours]), kl=kl)


def compare_logits(window: Window, logits: Array, reference: Pass, reduced: bool) -> None:
    """`logits` run along the reference's path."""
    window.errors = step_errors(logits, reference.logits)
    if FLOOR < max(window.errors) < np.inf:
        window.pattern = _pattern(logits[0, :_PATTERN_STEPS], reference.logits[0, :_PATTERN_STEPS])
    if reference.base_logits is not None and np.isfinite(logits).all():
        window.strength, window.strength_noise = _strength(logits[0], reference.logits[0], reference.base_logits[0])
    if reduced:
        window.kl = step_kl(logits, reference.logits)
        window.agreed = int((logits.argmax(-1) == reference.logits.argmax(-1)).all(axis=0).sum())


def transcribe(window: Window, family: Family, path: list[int]) -> None:
    window.tokens, window.stop = family.tokens(path), family.stop(path)
    window.text = family.text(window.tokens)
    if not family.is_single_pass:
        window.pieces = [family.tokenizer.decode([token]) for token in path]


def best_choices(scores: Array, spell: Callable[[int], str]) -> list[Choice]:
    ids = np.argsort(-scores)[:5].tolist()
    return [Choice(id=i, token=spell(i), logit=float(np.nan_to_num(scores[i]))) for i in ids]


def divergence(family: Family, path: list[int], logits: Array, reference: Pass) -> Divergence | None:
    """`family` is the reference's. Tokens are compared on the scores that choose them, after its rules."""
    differing = [step for step, pair in enumerate(zip(path, reference.path, strict=False)) if pair[0] != pair[1]]
    if not differing or family.tokens(path) == family.tokens(reference.path):
        return None

    def scores(all_logits: Array, step: int) -> Array:
        row: Array = all_logits[0, step]
        if not family.is_single_pass:
            row = family.search(reference.features, reference.prompt).scores([reference.path[:step]], row[None])[0]
        return row

    def gap(step: int) -> float:
        row = scores(reference.logits, step)
        return min(abs(float(row[reference.path[step]] - row[path[step]])), _FAR) if path[step] < len(row) else _FAR

    def best(all_logits: Array) -> list[Choice]:
        return best_choices(scores(all_logits, step), lambda token: family.tokenizer.decode([token]))

    # Frames are independent, so a tie in one must not excuse another.
    step = max(differing if family.is_single_pass else differing[:1], key=gap)
    return Divergence(
        step=step,
        after=family.text(family.tokens(reference.path[:step])),
        native=best(reference.logits),
        candidate=best(logits),
        gap=gap(step),
    )


def near_ties(family: Family, output: Output, detection_logits: Array | None) -> list[Tie]:
    path, rivals = output.path, list(output.rivals)
    if output.scores is not None:
        steps, others = np.arange(len(path)), output.scores.copy()
        others[steps, path] = -np.inf
        close = np.flatnonzero(output.scores[steps, path] - others.max(axis=-1) < TIE_BAND).tolist()
        rivals += [[*path[:step], int(others[step].argmax()), *path[step + 1 :]] for step in close]
    tokens, ties = family.tokens(path), []
    for rival in rivals:
        pairs = enumerate(zip_longest(tokens, family.tokens(rival)))
        ties += [(place, new) for place, (old, new) in pairs if old != new][:1]
    if detection_logits is not None:
        place = len(family.detection_prompt() or ()) - len(output.prompt)
        chosen = output.prompt[place]
        is_close = detection_logits[chosen] - detection_logits < TIE_BAND
        ties += [(place, token) for token in family.language_choices() if token != chosen and is_close[token]]
    return list(dict.fromkeys(ties))
