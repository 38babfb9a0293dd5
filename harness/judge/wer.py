"""Word error rates, overall and by language, the limits on them, and a text model's chrF."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache

import jiwer
import numpy as np

from harness.clips.case import Case
from harness.judge.normalise import normalise, units
from harness.results import Code, Finding, Normaliser, WerSummary, WordErrors
from harness.trace import Trace

_RESAMPLES = 1000
OVERALL = "overall"
Counts = Mapping[str, WordErrors]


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


@lru_cache(maxsize=1)
def _chrf(references: tuple[str, ...], hypotheses: tuple[str, ...]) -> float:
    from sacrebleu.metrics.chrf import CHRF

    return float(CHRF().corpus_score(hypotheses, [references]).score)


class Scorer:
    def __init__(self, cases: Sequence[Case], normaliser: Normaliser) -> None:
        self._references = {case.id: case.reference_text for case in cases if case.reference_text is not None}
        self._groups = {OVERALL: list(self._references)}
        for case in sorted(cases, key=lambda case: case.language or ""):
            if case.language and case.id in self._references:
                self._groups.setdefault(case.language, []).append(case.id)
        # Pipelines mostly say the same.
        self.count = cache(
            lambda reference, text: count_errors(reference=reference, hypothesis=text, normaliser=normaliser)
        )

    @property
    def unscored(self) -> bool:
        return not self._references

    def has_reference(self, case: str) -> bool:
        return case in self._references

    def _texts(self, traces: Mapping[str, Trace]) -> dict[str, str]:
        ran = (case for case in self._references if case in traces and traces[case].windows and not traces[case].crash)
        return {case: traces[case].text for case in ran}

    def counts(self, traces: Mapping[str, Trace]) -> dict[str, WordErrors]:
        return {case: self.count(self._references[case], text) for case, text in self._texts(traces).items()}

    def chrf(self, traces: Mapping[str, Trace]) -> float | None:
        """Over all cases, with sacrebleu's defaults and no normaliser, as published figures are."""
        texts = self._texts(traces)
        return _chrf(tuple(self._references[case] for case in texts), tuple(texts.values())) if texts else None

    def summaries(self, counts: Counts, golden: Counts) -> dict[str, WerSummary]:
        """Overall and by language, with the change from the golden's."""
        summaries = {}
        for group, cases in self._groups.items():
            if not (scored := [counts[case] for case in cases if case in counts]):
                continue
            paired = [case for case in cases if case in counts and case in golden]
            before, after = ([side[case] for case in paired] for side in (golden, counts))
            summaries[group] = WerSummary(
                counts=total(scored),
                wer=total(scored).rate,
                change=total(after).rate - total(before).rate if paired else None,
                interval=paired_interval(before, after) if paired else None,
            )
        return summaries

    def increases(self, before: Counts, after: Counts, allowed: float = 0.0) -> list[str]:
        """Each group whose WER rose by more than is allowed, over the cases that both have."""
        found = []
        for group, cases in self._groups.items():
            old, new = (
                total(side[case] for case in cases if case in before and case in after) for side in (before, after)
            )
            if new.errors - old.errors > allowed * max(old.words, 1) + 1e-9:
                found.append(f"{group}: {old.rate:.1%} to {new.rate:.1%} ({old.errors} to {new.errors} errors)")
        return found


def wer_finding(code: Code, pipeline: str, headline: str, groups: list[str], advice: str = "") -> list[Finding]:
    message = "\n".join(filter(None, [headline, *groups, advice]))
    return [Finding(code=code, pipeline=pipeline, stage="wer", message=message)] if groups else []
