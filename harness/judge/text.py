"""A runtime that gives only text."""

from collections.abc import Sequence
from functools import cached_property

from harness.clips.case import is_probe
from harness.judge.criterion import Criterion, Fault
from harness.judge.normalise import normalise, units
from harness.judge.wer import Scorer, total
from harness.results import WordErrors
from harness.specs import CandidateSpec
from harness.tolerances import BUDGETS, budget_of
from harness.trace import Observations, PipelineTraces
from harness.wording import count, names

# On a few words, one or two that change are a large share.
_SPARE_WORDS = 2


def _wrong_length(errors: WordErrors, may_lack: int = 0) -> str | None:
    words = errors.words - errors.deletions + errors.insertions
    if errors.words and not words:
        return "it gives no text where native does"
    if words > 2 * errors.words + _SPARE_WORDS:
        return f"it loops or runs on: {words} words where native has {errors.words}"
    if words < (errors.words - may_lack) / 2 - _SPARE_WORDS:
        return f"it stops early: {words} words where native has {errors.words}"
    return None


def _derailed(errors: WordErrors) -> str | None:
    if problem := _wrong_length(errors):
        return problem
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

    def _changes_in(self, case: str) -> WordErrors:
        assert self._scorer
        return self._scorer.count(self.native[case].text, self.run.traces[case].text)

    @cached_property
    def _ran(self) -> list[str]:
        return [case for case, trace in self.run.traces.items() if not (is_probe(case) or trace.crash)]

    @cached_property
    def _changes(self) -> dict[str, WordErrors]:
        assert self._scorer
        return {case: self._changes_in(case) for case in self._ran if not self._scorer.has_reference(case)}

    @property
    def _share_that_may_change(self) -> float:
        return budget_of(self.limits).changed_words

    def fault(self, case: str) -> Fault | None:
        problem = case in self._changes and _derailed(self._changes[case])
        return Fault("derailed", "text", problem) if problem else None

    def faults(self, cases: Sequence[str]) -> dict[str, Fault]:
        changed, precision = total(self._changes.values()), self.limits.precision
        allowed = self._share_that_may_change + self.limits.max_wer_increase
        if (faults := super().faults(cases)) or changed.errors <= allowed * changed.words + _SPARE_WORDS:
            return faults
        headline = f"{changed.rate:.0%} of its words differ from native's (budget for {precision}: {allowed:.0%})"
        return {
            case: Fault("over-budget", "text", headline) for case, one in self._changes.items() if one.rate > allowed
        }


class ClientText(SimilarText):
    """A client has a front end of its own, so its text may differ at any precision."""

    wer_may_differ = True

    @property
    def _share_that_may_change(self) -> float:
        return max(BUDGETS["int8"].changed_words, super()._share_that_may_change if self.limits.is_reduced else 0.0)

    def texts_to_explain(self) -> list[str]:
        return sorted(case for case in self._ran if self.run.traces[case].text != self.native[case].text)

    def _is_by_front_end(self, case: str) -> bool:
        return self.run.native_on_its_features.get(case) == self.run.traces[case].text

    def _changes_in(self, case: str) -> WordErrors:
        """From the nearer of what `native` says on its own features and on the client's."""
        assert self._scorer
        texts = self.native[case].text, self.run.native_on_its_features.get(case, self.native[case].text)
        return min((self._scorer.count(one, self.run.traces[case].text) for one in texts), key=lambda one: one.errors)

    def fault(self, case: str) -> Fault | None:
        if is_probe(case):
            return None
        native, changes = self.native[case], super()._changes_in(case)
        is_long = native.transcript and native.transcript.is_long
        if self.run.profile.hears_one_window and is_long and changes.deletions - changes.insertions > _SPARE_WORDS:
            advice = "Cut long recordings before you give them to it, and gate such clips."
            return Fault("derailed", "text", "it hears only the first 30 s of a clip", advice=advice)
        # Going silent or looping fails even where the client's features explain it. Other words then do not.
        problem = _wrong_length(changes, self._looped_words(case))
        if case in self._changes and not (problem or self._looped_words(case)):
            problem = _derailed(self._changes[case])
        return Fault("derailed", "text", problem, self._why([case])) if problem else None

    def _looped_words(self, case: str) -> int:
        """Those of `native`'s windows that ran to the length limit. A client that stops sooner there is no worse."""
        return sum(
            len(units(normalise(window.text))) for window in self.native[case].windows if window.stop == "length"
        )

    def notes(self) -> list[str]:
        if not (cases := self.texts_to_explain()):
            return []
        share = f"{len(cases)} of {count(len(self._ran), 'clip')}"
        return [" ".join([f"The text of {self.spec.name} differs from native's on {share}.", *self._why(cases)])]

    def _why(self, cases: list[str]) -> list[str]:
        def on(some: list[str]) -> str:
            return "" if some == cases else f" on {len(some)} ({names(some)})"

        (artefact,) = self.spec.derived_from
        direct = self.observations.pipelines.get(artefact, PipelineTraces()).traces
        by_front_end = list(filter(self._is_by_front_end, cases))
        rest = [case for case in cases if case not in by_front_end]
        by_artefact = [case for case in rest if case in direct and direct[case].text == self.run.traces[case].text]
        unexplained = [case for case in rest if case not in by_artefact]
        front_end, lines = self.run.profile.front_end, []
        if by_front_end:
            lines.append(f"{front_end}; given those features, native says the same{on(by_front_end)}.")
        if by_artefact:
            lines.append(f"The pipeline {artefact} says the same{on(by_artefact)}, so the client is not the cause.")
        if unexplained:
            rounding = f"{self.limits.precision} rounding, " if self.limits.is_reduced else ""
            lines.append(
                f"Its features do not explain it{on(unexplained)}, which leaves {rounding}its search and tokenizer."
                if self.observations.reference.decodes_long_clips
                else f"The cause{on(unexplained)} is among {rounding}its own features, search and tokenizer."
            )
        return lines
