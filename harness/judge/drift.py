"""A whole runtime at reduced precision, on clips without a reference text: its text against `native`'s."""

from collections.abc import Mapping

from harness.criteria.budget import BUDGETS
from harness.judge.scoring import Scorer
from harness.judge.wer import total
from harness.results import NATIVE, CaseResult, Finding, PipelineResult, WordErrors
from harness.specs import CandidateSpec
from harness.wording import side_by_side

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


def drift_findings(
    spec: CandidateSpec, result: PipelineResult, native: Mapping[str, CaseResult], scorer: Scorer
) -> list[Finding]:
    texts = {case: text for case in native if case in result.cases and (text := result.cases[case].text) is not None}
    changes = {case: scorer.count(native[case].text or "", text) for case, text in texts.items()}
    problems = {case: problem for case, errors in changes.items() if (problem := _derailed(errors))}
    changed, precision = total(changes.values()), spec.limits.precision
    allowed = BUDGETS[precision].changed_words + spec.limits.max_wer_increase
    if not problems and changed.errors > allowed * changed.words + _SPARE_WORDS:
        problem = f"{changed.rate:.0%} of its words differ from native's (budget for {precision}: {allowed:.0%})"
        problems = {case: problem for case, errors in changes.items() if errors.rate > allowed}
    if not problems:
        return []
    for case, problem in problems.items():
        result.cases[case].status, result.cases[case].stage, result.cases[case].message = "fail", "text", problem
    case, problem = next(iter(problems.items()))
    lines = [problem, *side_by_side({NATIVE: native[case].text or "", spec.name: texts[case]})]
    return [Finding(pipeline=spec.name, case=case, cases=list(problems), stage="text", message="\n".join(lines))]
