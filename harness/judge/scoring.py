"""Word error rates, overall and by language, and the limits on them."""

from collections.abc import Mapping, Sequence
from functools import cache

from harness.cases.case import Case
from harness.judge.wer import count_errors, paired_interval, total
from harness.results import Normaliser, PipelineResult, WerSummary, WordErrors

OVERALL = "overall"
Counts = Mapping[str, WordErrors]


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

    def score(self, result: PipelineResult, golden: Counts) -> Counts:
        """Fills in the result's word errors, with the change from the golden's."""
        counts = {}
        for case, outcome in result.cases.items():
            if outcome.text is not None and case in self._references:
                counts[case] = outcome.word_errors = self.count(self._references[case], outcome.text)
        for group, cases in self._groups.items():
            if not (scored := [counts[case] for case in cases if case in counts]):
                continue
            summary = WerSummary(counts=total(scored), wer=total(scored).rate)
            if paired := [case for case in cases if case in counts and case in golden]:
                before, after = ([side[case] for case in paired] for side in (golden, counts))
                summary.change, summary.interval = (
                    total(after).rate - total(before).rate,
                    paired_interval(before, after),
                )
            if group == OVERALL:
                result.wer, result.wer_overall = summary.wer, summary
            else:
                result.wer_by_language[group] = summary
        return counts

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


def over_limit(result: PipelineResult, limit: float) -> list[str]:
    summaries = ({OVERALL: result.wer_overall} if result.wer_overall else {}) | result.wer_by_language
    return [
        f"{group}: {summary.wer:.1%} (max_wer {limit:.1%})"
        for group, summary in summaries.items()
        if summary.wer > limit
    ]
