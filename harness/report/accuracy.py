"""The page's word error tables."""

import heapq

from harness.report import phrases
from harness.report.links import case_link
from harness.report.markup import Content, Html, table, tag
from harness.results import Results, SuiteResult, WerSummary, WordErrors

WORST_CLIPS = 5
_COUNT_COLUMNS = ("WER", "substitutions", "deletions", "insertions", "words")
_SUMMARY_COLUMNS = (*_COUNT_COLUMNS, "change from golden", "95% interval")


def word_error_rates(results: Results) -> Html | None:
    suites = [
        [
            tag("h3", name) if len(results.suites) > 1 else None,
            _overall(suite),
            _by_language(suite),
            _worst(name, suite),
        ]
        for name, suite in results.suites.items()
        if any(pipeline.wer_overall for pipeline in suite.pipelines.values())
    ]
    if not suites:
        return None
    explanation = (
        "By character for unspaced scripts. Changes are in percentage points; "
        "their paired bootstrap interval is context, never a reason to pass."
    )
    return tag("section", tag("h2", "Word error rate"), tag("p.muted", explanation), suites, id="wer")


def _overall(suite: SuiteResult) -> Html:
    rows = ([name, *_summary(each.wer_overall)] for name, each in suite.pipelines.items() if each.wer_overall)
    return table(("pipeline", *_SUMMARY_COLUMNS), rows, text_columns=1)


def _by_language(suite: SuiteResult) -> Html | None:
    languages = sorted({language for each in suite.pipelines.values() for language in each.wer_by_language})
    if not languages:
        return None
    rows = (
        [language, name, *_summary(pipeline.wer_by_language[language])]
        for language in languages
        for name, pipeline in suite.pipelines.items()
        if language in pipeline.wer_by_language
    )
    rates = table(("language", "pipeline", *_SUMMARY_COLUMNS), rows, text_columns=2)
    return tag("details", tag("summary", f"By language ({', '.join(languages)})"), rates)


def _worst(suite_name: str, suite: SuiteResult) -> Html | None:
    """Each clip once, under the pipeline that did worst on it."""
    worst: dict[str, tuple[str, WordErrors]] = {}
    for name, pipeline in suite.pipelines.items():
        for case, result in pipeline.cases.items():
            counts = result.word_errors
            if counts and counts.errors > (worst[case][1].errors if case in worst else 0):
                worst[case] = name, counts
    if not worst:
        return None
    ranked = heapq.nlargest(WORST_CLIPS, worst.items(), key=lambda item: item[1][1].errors)
    rows = ([case_link(case, suite_name, case, name), name, *_counts(counts)] for case, (name, counts) in ranked)
    clips = table(("clip", "pipeline", *_COUNT_COLUMNS), rows, text_columns=2)
    return tag("details", tag("summary", "Worst clips, by number of errors"), clips, open="")


def _counts(counts: WordErrors) -> list[Content]:
    amounts = counts.substitutions, counts.deletions, counts.insertions, counts.words
    return [tag("strong", phrases.percent(counts.rate)), *(f"{amount:,}" for amount in amounts)]


def _summary(summary: WerSummary) -> list[Content]:
    change = phrases.ABSENT if summary.change is None else _points(summary.change)
    interval = " to ".join(map(_points, summary.interval)) if summary.interval else phrases.ABSENT
    worse = (summary.change or 0) > 0
    return [*_counts(summary.counts), tag("strong.fail", f"▲ {change}") if worse else change, interval]


def _points(change: float) -> str:
    return f"{100 * change:+.2f}" if change else "0"
