"""Reduces full logits to the per-step summaries that a trace keeps."""

from collections.abc import Callable
from itertools import zip_longest

import numpy as np

from harness.arrays import Array, absolute_error, log_softmax, relative_error, scale_between
from harness.criteria.tolerance import FLOOR
from harness.errors import ShapeError
from harness.families.kinds.family import Family
from harness.pipelines.passes import Pass
from harness.results import Choice, Divergence
from harness.trace import TIE_BAND, Tie, Window

_PATTERN_STEPS = 8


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


def compare_logits(window: Window, logits: Array, reference: Pass, reduced: bool) -> None:
    """`logits` run along the reference's path."""
    window.errors = step_errors(logits, reference.logits)
    if FLOOR < max(window.errors) < np.inf:
        window.pattern = _pattern(logits[0, :_PATTERN_STEPS], reference.logits[0, :_PATTERN_STEPS])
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


def divergence(family: Family, path: list[int], logits: Array, reference: Pass, margin: float) -> Divergence | None:
    """`margin` is the closest call of a beam search, whose flips need not be between two tokens."""
    differing = [step for step, pair in enumerate(zip(path, reference.path, strict=False)) if pair[0] != pair[1]]
    if not differing or family.tokens(path) == family.tokens(reference.path):
        return None
    native = reference.logits[0]
    # Frames are independent, so a tie in one must not excuse another.
    decisive = differing if family.is_single_pass else differing[:1]
    gaps = {
        step: abs(float(native[step, reference.path[step]] - native[step, path[step] % native.shape[1]]))
        for step in decisive
    }
    step = max(gaps, key=gaps.__getitem__)

    def best(row: Array) -> list[Choice]:
        return best_choices(row, lambda token: family.tokenizer.decode([token]))

    return Divergence(
        step=step,
        after=family.text(family.tokens(reference.path[:step])),
        native=best(native[step]),
        candidate=best(logits[0, step]),
        gap=min(gaps[step], margin),
    )


def near_ties(family: Family, path: list[int], scores: Array) -> list[Tie]:
    steps = np.arange(len(path))
    others = scores.copy()
    others[steps, path] = -np.inf
    tokens, ties = family.tokens(path), []
    for step in np.flatnonzero(scores[steps, path] - others.max(axis=-1) < TIE_BAND).tolist():
        flipped = family.tokens([*path[:step], int(others[step].argmax()), *path[step + 1 :]])
        ties += [(place, new) for place, (old, new) in enumerate(zip_longest(tokens, flipped)) if old != new][:1]
    return ties
