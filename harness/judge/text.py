"""A runtime that gives only text."""

from collections.abc import Sequence
from functools import cached_property

from harness.clips.case import is_probe
from harness.judge.criterion import Criterion, Fault
from harness.judge.wer import Scorer, total
from harness.results import WordErrors
from harness.specs import CandidateSpec
from harness.tolerances import BUDGETS
from harness.trace import Observations

# On a few words, one or two that change are a large share.
_SPARE_WORDS = 2


def _derailed(errors: WordErrors) -> str | None:
    words = errors.words - errors.deletions + errors.insertions
    if errors.words and not words:
        return "it gives no text where native does"
    if words > 2 * errors.words + _SPARE_WORDS:
        return f"it loops or runs on: {words} words where native has {errors.words}"
    if words < errors.words / 2 - _SPARE_WORDS:
        return f"it stops early: {words} words where native has {errors.words}"
    if errors.words > _SPARE_WORDS and errors.substitutions + errors.deletions == errors.words:
        return "its text has no word in common with native's"
    return None


class SameText(Criterion):
    def fault(self, case: str) -> Fault | None:
        differs = not is_probe(case) and self.run.traces[case].text != self.native[case].text
        return Fault("text-differs", "text", "its text differs from native's") if differs else None


class SimilarText(Criterion):
    """At reduced precision, WER decides. Clips without a reference text are held against `native`'s text."""

    def __init__(self, observations: Observations, spec: CandidateSpec, scorer: Scorer | None) -> None:
        super().__init__(observations, spec)
        self._scorer = scorer

    @cached_property
    def _changes(self) -> dict[str, WordErrors]:
        assert self._scorer
        return {
            case: self._scorer.count(self.native[case].text, trace.text)
            for case, trace in self.run.traces.items()
            if not (is_probe(case) or trace.crash or self._scorer.has_reference(case))
        }

    def fault(self, case: str) -> Fault | None:
        problem = case in self._changes and _derailed(self._changes[case])
        return Fault("derailed", "text", problem) if problem else None

    def faults(self, cases: Sequence[str]) -> dict[str, Fault]:
        changed, precision = total(self._changes.values()), self.limits.precision
        allowed = BUDGETS[precision].changed_words + self.limits.max_wer_increase
        if (faults := super().faults(cases)) or changed.errors <= allowed * changed.words + _SPARE_WORDS:
            return faults
        headline = f"{changed.rate:.0%} of its words differ from native's (budget for {precision}: {allowed:.0%})"
        return {
            case: Fault("over-budget", "text", headline) for case, one in self._changes.items() if one.rate > allowed
        }
