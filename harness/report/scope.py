"""What a verdict rests on and what it does not, in words for a reader who has not read the manual."""

from collections.abc import Callable, Iterator

from harness.report import phrases
from harness.results import NATIVE, PipelineResult, Results, SuiteResult
from harness.wording import count, names


def compared(results: Results) -> list[str]:
    return _of_each_suite(results, _comparisons)


def not_checked(results: Results) -> list[str]:
    return _of_each_suite(results, _missing_wer_limit) + phrases.not_checked(results)


def _of_each_suite(results: Results, sentences: Callable[[SuiteResult], Iterator[str]]) -> list[str]:
    return [
        f"{name}: {sentence}" if len(results.suites) > 1 else sentence
        for name, suite in results.suites.items()
        for sentence in sentences(suite)
    ]


def _comparisons(suite: SuiteResult) -> Iterator[str]:
    pipelines_of: dict[str, list[str]] = {}
    for name, pipeline in suite.pipelines.items():
        if name != NATIVE and (what := _what_was_compared(pipeline, suite)):
            pipelines_of.setdefault(what, []).append(name)
    for what, pipelines in pipelines_of.items():
        yield f"{names(pipelines, len(pipelines))} against native, the trained model: {what}."
    probes = {
        case
        for name, pipeline in suite.pipelines.items()
        for case, result in pipeline.cases.items()
        if name != NATIVE and result.status != "not applicable" and case in suite.cases and suite.cases[case].probe
    }
    if probes:
        yield f"That includes {count(len(probes), 'probe')}: edge cases that the gate makes up."
    yield from _against_golden(suite)
    if (limit := _max_wer(suite)) is not None and _native_wer(suite) is not None and suite.complete:
        yield f"Native's word error rate (WER) against a limit of {phrases.percent(limit)}."


def _what_was_compared(pipeline: PipelineResult, suite: SuiteResult) -> str | None:
    results = pipeline.cases.values()
    if not any(result.step_errors for result in results):
        return "only the text" if any(result.text is not None for result in results) else None
    is_exact = pipeline.precision == "fp32"
    bound = "a tolerance" if is_exact else f"a budget for {pipeline.precision}"
    if suite.model.endswith(".onnx"):
        return f"the graph's outputs, within {bound}"
    text = "and the text" if is_exact else "so the text may differ a little"
    return f"the scores (logits) at each step, within {bound}, {text}"


def _against_golden(suite: SuiteResult) -> Iterator[str]:
    native = suite.pipelines.get(NATIVE) or PipelineResult()
    recorded = {case: info.golden_text for case, info in suite.cases.items() if info.golden_text is not None}
    if not (pairs := [(native.cases[case], text) for case, text in recorded.items() if case in native.cases]):
        return
    also_wer = " and word error rate (WER)" if _has_golden_wer(suite) else ""
    # A run that records the golden passes whatever changed, and so does a tie that is allowed.
    accepted = sum(result.status == "pass" and result.text != text for result, text in pairs)
    changes = f" This run accepted a change in {count(accepted, 'case')}." if accepted else ""
    yield f"Native's text{also_wer} against the golden: what it gave when it was last reviewed.{changes}"


def _missing_wer_limit(suite: SuiteResult) -> Iterator[str]:
    if (wer := _native_wer(suite)) is None:
        return
    rate = f"Native's word error rate (WER) of {phrases.percent(wer)}"
    if _max_wer(suite) is None:
        limit = "no limit but the golden's" if _has_golden_wer(suite) else "no limit"
        yield f"Whether the model is accurate enough. {rate} was held to {limit}; max_wer sets one."
    elif not suite.complete:
        yield f"{rate} is of a partial run, and max_wer applies only when every clip runs."


def _native_wer(suite: SuiteResult) -> float | None:
    return suite.pipelines[NATIVE].wer if NATIVE in suite.pipelines else None


def _has_golden_wer(suite: SuiteResult) -> bool:
    overall = suite.pipelines[NATIVE].wer_overall
    return overall is not None and overall.change is not None


def _max_wer(suite: SuiteResult) -> float | None:
    limit = suite.settings.get("max_wer")
    return limit if isinstance(limit, int | float) else None
