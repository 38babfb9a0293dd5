"""Word errors: counted per clip, summed over clips."""

from collections import Counter
from collections.abc import Iterable, Sequence

import jiwer
import numpy as np

from harness.judge.normalise import normalise, units
from harness.results import Normaliser, WordErrors

_RESAMPLES = 1000


def count_errors(*, reference: str, hypothesis: str, normaliser: Normaliser = "basic") -> WordErrors:
    expected = units(normalise(reference, normaliser))
    found = units(normalise(hypothesis, normaliser))
    alignment = jiwer.process_words(" ".join(expected), " ".join(found))
    return WordErrors(
        substitutions=alignment.substitutions,
        deletions=alignment.deletions,
        insertions=alignment.insertions,
        words=len(expected),
    )


def total(counts: Iterable[WordErrors]) -> WordErrors:
    clips = list(counts)
    return WordErrors(
        substitutions=sum(clip.substitutions for clip in clips),
        deletions=sum(clip.deletions for clip in clips),
        insertions=sum(clip.insertions for clip in clips),
        words=sum(clip.words for clip in clips),
    )


def paired_interval(before: Sequence[WordErrors], after: Sequence[WordErrors]) -> tuple[float, float]:
    """The bootstrap 95% interval of WER after minus WER before, on the same clips and reference texts."""
    kinds = Counter((new.errors - old.errors, old.words) for old, new in zip(before, after, strict=True))
    if not any(change for change, _ in kinds):
        return 0.0, 0.0
    # Clips with equal counts are interchangeable, so draw how many of each kind and not which clips.
    changes, words, clips = np.array([(*kind, count) for kind, count in sorted(kinds.items())]).T
    drawn = np.random.default_rng(0).multinomial(len(before), clips / len(before), size=_RESAMPLES)
    low, high = np.percentile(drawn @ changes / np.maximum(drawn @ words, 1), [2.5, 97.5])
    return float(low), float(high)
