"""The data from which the page's scripts draw the matrix and the case view, word diffs included."""

import math

from harness.report import phrases
from harness.report.segments import Cue, cues, rows
from harness.report.word_diff import Runs, exact_diff, normalised_diff
from harness.results import NATIVE, CaseInfo, CaseResult, Choice, Divergence, Results, SuiteResult

MAX_BARS = 100
SMALLEST_PLOTTED_ERROR = 1e-8
# A fault there has no decoding step, though the logits of the first one show it.
_BEFORE_DECODING = ("features", "prompt", "encoder")

Fields = dict[str, object]


def case_data(results: Results) -> list[Fields]:
    return [_suite(name, suite) for name, suite in results.suites.items() if suite.pipelines]


def _suite(name: str, suite: SuiteResult) -> Fields:
    ids = dict.fromkeys([*suite.cases, *(case for each in suite.pipelines.values() for case in each.cases)])
    strengths = [each.adapter_strength for each in suite.pipelines.values()]
    return {
        "name": name,
        "pipelines": list(suite.pipelines),
        "adapterStrengths": [None if strength is None else f"{strength:.2f}" for strength in strengths],
        "cases": [_case(case, suite) for case in ids],
    }


def _case(case: str, suite: SuiteResult) -> Fields:
    info = suite.cases.get(case) or CaseInfo()
    outcomes = {name: pipeline.cases.get(case) for name, pipeline in suite.pipelines.items()}
    native = outcomes.get(NATIVE) or CaseResult()
    # Pipelines mostly agree, so each distinct text is compared and stored once.
    texts = list(dict.fromkeys(each.text for each in outcomes.values() if each and each.text is not None))
    segments = cues(native.segments)
    variants = list(
        dict.fromkeys(cues(each.segments) for each in outcomes.values() if segments and each and each.segments)
    )
    return _without_none(
        id=case,
        probe=info.probe or None,
        description=info.description,
        language=info.language,
        length=None if info.seconds is None else phrases.duration(info.seconds),
        source=info.source_text,
        reference=info.reference_text,
        savedInput=info.saved_input,
        rerun=info.rerun or None,
        preview=info.preview and info.preview.model_dump(),
        transcripts=[_transcript(text, native.text, info) for text in texts],
        segments=segments or None,
        segmentRows=[None if each == segments else rows(segments, each) for each in variants] or None,
        outcomes=[each and _outcome(each, texts, variants) for each in outcomes.values()],
    )


def _transcript(text: str, native_text: str | None, info: CaseInfo) -> Fields:
    diffs: dict[str, tuple[Runs, Runs]] = {}
    if native_text is not None:
        diffs["native"] = exact_diff(native_text, text)
    if info.golden_text is not None:
        diffs["golden"] = exact_diff(info.golden_text, text)
    if info.reference_text is not None:
        diffs["reference"] = normalised_diff(info.reference_text, text)
    changed = {baseline: sides if max(map(len, sides)) > 1 else None for baseline, sides in diffs.items()}
    return {"text": text, "against": changed}


def _outcome(result: CaseResult, texts: list[str], variants: list[tuple[Cue, ...]]) -> Fields:
    return _without_none(
        status=result.status,
        transcript=None if result.text is None else texts.index(result.text),
        segmentRows=variants.index(cues(result.segments)) if variants and result.segments else None,
        stop=result.stop,
        stage=result.stage,
        step=None if result.stage in _BEFORE_DECODING else result.step,
        message=result.message,
        error=None if result.error is None else phrases.magnitude(result.error),
        tolerance=None if result.tolerance is None else phrases.magnitude(result.tolerance),
        wordErrors=result.word_errors and f"{result.word_errors.errors} in {result.word_errors.words}",
        plot=_plot(result) if result.step_errors else None,
        stageErrors={stage: phrases.magnitude(error) for stage, error in result.stage_errors.items()} or None,
        divergence=result.divergence and _divergence(result.divergence),
    )


def _plot(result: CaseResult) -> Fields:
    """At most `MAX_BARS` bars, each the worst of its steps: a CTC clip has thousands."""
    errors = [math.inf if math.isnan(error) else error for error in result.step_errors]
    stride = math.ceil(len(errors) / MAX_BARS)
    return _without_none(
        steps=len(errors),
        stride=stride,
        levels=[_level(max(errors[start : start + stride])) for start in range(0, len(errors), stride)],
        limit=None if result.tolerance is None else _level(result.tolerance),
    )


def _level(error: float) -> int | None:
    """Hundredths of a decade, which are short to write; None for what is not a finite number."""
    return round(100 * math.log10(max(error, SMALLEST_PLOTTED_ERROR))) if math.isfinite(error) else None


def _divergence(divergence: Divergence) -> Fields:
    def choices(best: list[Choice]) -> list[Fields]:
        return [{"id": each.id, "token": each.token, "logit": f"{each.logit:.4f}"} for each in best]

    return {
        "step": divergence.step,
        "after": divergence.after,
        "gap": phrases.magnitude(divergence.gap),
        "native": choices(divergence.native),
        "candidate": choices(divergence.candidate),
    }


def _without_none(**fields: object) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}
