"""The data from which the page's scripts draw the matrix and the case view, word diffs included."""

import math

from harness.report import phrases
from harness.report.segments import Cue, cues, rows
from harness.report.word_diff import Runs, exact_diff, normalised_diff
from harness.results import NATIVE, CaseInfo, CaseResult, Choice, Divergence, Finding, Results, Site, SuiteResult

MAX_BARS = 100
SMALLEST_PLOTTED_ERROR = 1e-8
# A fault there has no decoding step, though the logits of the first one show it.
_BEFORE_DECODING = ("features", "prompt", "encoder")
_OF_ONE_CASE = ("the text is unchanged", "the input: ", "The input is saved ")
"""How those lines of a finding start that hold only for the case that it describes."""

Fields = dict[str, object]


def case_data(results: Results) -> list[Fields]:
    return [_suite(name, suite, results.findings) for name, suite in results.suites.items() if suite.pipelines]


def _suite(name: str, suite: SuiteResult, findings: list[Finding]) -> Fields:
    ids = dict.fromkeys([*suite.cases, *(case for each in suite.pipelines.values() for case in each.cases)])
    strengths = [each.adapter_strength for each in suite.pipelines.values()]
    own = {index: finding for index, finding in enumerate(findings) if finding.suite == name}
    finding_of = {
        (finding.pipeline, case): index
        for index, finding in reversed(own.items())
        for case in (finding.case, *finding.cases)
    }
    return {
        "name": name,
        "pipelines": list(suite.pipelines),
        "adapterStrengths": [None if strength is None else f"{strength:.2f}" for strength in strengths],
        "advice": {index: _advice(finding, suite) for index, finding in own.items()},
        "rerunFolder": suite.rerun_folder,
        "cases": [_case(case, suite, finding_of) for case in ids],
    }


def _advice(finding: Finding, suite: SuiteResult) -> str:
    """What the finding says of all its cases. Each case has its own numbers and transcripts."""
    pipeline = suite.pipelines.get(finding.pipeline)
    described = pipeline.cases.get(finding.case or "") if pipeline else None
    said = (described.message or "").split("\n") if described else []
    starts = (*_OF_ONE_CASE, f"{NATIVE}  ", f"{finding.pipeline}  ")
    return "\n".join(line for line in finding.message.split("\n") if line not in said and not line.startswith(starts))


def _case(case: str, suite: SuiteResult, finding_of: dict[tuple[str, str | None], int]) -> Fields:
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
        human=info.reference_text,
        savedInput=info.saved_input,
        rerun=info.rerun or None,
        preview=info.preview and info.preview.model_dump(),
        transcripts=[{"text": text, "against": _diffs(text, native=native.text)} for text in texts],
        # Only native is held against these two: what it gets wrong is the model's doing, and no export's.
        nativeAgainst=_diffs(native.text, golden=info.golden_text, human=info.reference_text),
        segments=segments or None,
        segmentRows=[None if each == segments else rows(segments, each) for each in variants] or None,
        outcomes=[
            each and _outcome(each, texts, variants, finding_of.get((name, case))) for name, each in outcomes.items()
        ],
    )


def _diffs(text: str | None, **baselines: str | None) -> dict[str, tuple[Runs, Runs] | None]:
    """None for a baseline that the text agrees with."""
    diffs = {
        name: (normalised_diff if name == "human" else exact_diff)(baseline, text)
        for name, baseline in baselines.items()
        if text is not None and baseline is not None
    }
    return {name: sides if max(map(len, sides)) > 1 else None for name, sides in diffs.items()}


def _outcome(result: CaseResult, texts: list[str], variants: list[tuple[Cue, ...]], finding: int | None) -> Fields:
    return _without_none(
        status=result.status,
        finding=finding,
        transcript=None if result.text is None else texts.index(result.text),
        segmentRows=variants.index(cues(result.segments)) if variants and result.segments else None,
        stop=result.stop,
        stage=result.stage,
        step=None if result.stage in _BEFORE_DECODING else result.step,
        message=result.message,
        error=_figure(result.error),
        tolerance=_figure(result.tolerance),
        wordErrors=result.word_errors and f"{result.word_errors.errors} in {result.word_errors.words}",
        plot=_plot(result) if result.step_errors else None,
        stageErrors={stage: _figure(error) for stage, error in result.stage_errors.items()} or None,
        divergence=result.divergence and _divergence(result.divergence),
    )


def _figure(value: float | None) -> str | None:
    """As the case's message writes its tolerance."""
    return None if value is None else f"{value:.3g}"


def site_plot(site: Site) -> Fields:
    """A value is null where nothing was measured. JSON has no infinity, so that is a word."""
    modules = [each.module for each in site.errors]

    def place(module: str | None) -> int | None:
        return modules.index(module) if module is not None and module in modules else None

    span = None
    if site.module is None and site.between:
        agrees, differs = map(place, site.between)
        if all(index is not None or end is None for index, end in zip((agrees, differs), site.between, strict=True)):
            span = 0 if agrees is None else agrees + 1, len(modules) - 1 if differs is None else differs
    values = [each.over_noise for each in site.errors]
    return _without_none(
        modules=modules,
        values=[value if value is None or math.isfinite(value) else "Infinity" for value in values],
        threshold=site.threshold if site.threshold and math.isfinite(site.threshold) else None,
        first=place(site.module),
        second=place(site.second.module) if site.second else None,
        span=span,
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
        "gap": _figure(divergence.gap),
        "native": choices(divergence.native),
        "candidate": choices(divergence.candidate),
    }


def _without_none(**fields: object) -> Fields:
    return {name: value for name, value in fields.items() if value is not None}
