"""Phrases and number formats that the page, the terminal and the Markdown summary share."""

import json
import re

from harness.results import NATIVE, Finding, PipelineResult, Results, SuiteResult, Verdict
from harness.wording import count

VERDICT_TITLES: dict[Verdict, str] = {
    "pass": "Equivalent",
    "fail": "Not equivalent",
    "error": "Could not be checked",
}
VERDICT_MARKS: dict[Verdict, str] = {"pass": "✓", "fail": "✗", "error": "!"}
ABSENT = "-"
PIPELINE_COLUMNS = (
    "pipeline",
    "verdict",
    "cases passed",
    "largest error",
    "headroom",
    "WER",
    "computed/reused",
)

# Control characters move a terminal's cursor; direction overrides reorder the text around them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, with control characters spelled out as escapes."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def magnitude(value: float | None) -> str:
    if value is None:
        return ABSENT
    if 0 < abs(value) < 0.001:
        return f"{value:.1e}".replace("e-0", "e-")
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(rate: float | None) -> str:
    return ABSENT if rate is None else f"{rate:.2%}"


def points(change: float | None) -> str:
    """A change of a rate, in percentage points."""
    if change is None:
        return ABSENT
    return f"{100 * change:+.2f}" if change else "0"


def interval(ends: tuple[float, float] | None) -> str:
    return " to ".join(map(points, ends)) if ends else ABSENT


def setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s"


def headroom(ratio: float | None) -> str:
    if ratio is None:
        return ABSENT
    if ratio >= 1000:
        return ">999x"
    return f"{ratio:.1f}x" if ratio >= 1 else "none"


def cases_passed(pipeline: PipelineResult) -> str:
    statuses = [case.status for case in pipeline.cases.values()]
    passed = statuses.count("pass")
    judged = passed + statuses.count("fail")
    return f"{passed}/{judged}" if judged else ABSENT


def measures(pipeline: PipelineResult) -> str:
    return ", ".join(f"{name} {magnitude(value)}" for name, value in pipeline.measures.items()) or ABSENT


def time_spent(pipeline: PipelineResult) -> str:
    if pipeline.seconds is None:
        return "from cache" if pipeline.reused else ABSENT
    return duration(pipeline.seconds)


def pipeline_row(name: str, pipeline: PipelineResult) -> list[str]:
    """The cells under `PIPELINE_COLUMNS`."""
    return [
        name,
        "pass" if pipeline.verdict == "pass" else pipeline.verdict.upper(),
        cases_passed(pipeline),
        magnitude(pipeline.error),
        headroom(pipeline.headroom),
        percent(pipeline.wer),
        f"{pipeline.computed}/{pipeline.reused}",
    ]


def location(finding: Finding) -> str:
    return " / ".join(part for part in (finding.suite, finding.pipeline, finding.case) if part)


def other_cases(finding: Finding) -> list[str]:
    return [case for case in finding.cases if case != finding.case]


def reach(finding: Finding) -> str | None:
    """How many cases fail this way, besides the one that the message describes."""
    others = len(other_cases(finding))
    if not others:
        return None
    verb = "fails" if others == 1 else "fail"
    if finding.case is None:
        return f"{count(others, 'case')} {verb} this way"
    return f"{count(others, 'other case')} {verb} the same way"


def is_partial(results: Results) -> bool:
    return not results.complete or not all(suite.complete for suite in results.suites.values())


def errors(results: Results) -> list[str]:
    of_suites = [f"{name}: {suite.error}" for name, suite in results.suites.items() if suite.error]
    return [results.error, *of_suites] if results.error else of_suites


def not_checked(results: Results) -> list[str]:
    """Each omission once, with the suite and pipelines that it concerns."""
    several = len(results.suites) > 1
    return [
        f"{name}: {omission}" if several else omission
        for name, suite in results.suites.items()
        for omission in _omissions(suite)
    ]


def _omissions(suite: SuiteResult) -> list[str]:
    pipelines: dict[str, list[str]] = {}
    for name, pipeline in suite.pipelines.items():
        for omission in pipeline.not_checked:
            if omission not in suite.not_checked:
                pipelines.setdefault(omission, []).append(name)
    return suite.not_checked + [f"{omission} ({', '.join(names)})" for omission, names in pipelines.items()]


def cause(results: Results) -> str:
    """The reason for the verdict, in one sentence."""
    if results.verdict == "pass":
        return _agreement(results)
    found = [f"{location(finding)}: {finding.message}" for finding in results.findings[:1]]
    reasons = errors(results) + found if results.verdict == "error" else found + errors(results)
    return reasons[0].partition("\n")[0] if reasons else "The run recorded no cause."


def _agreement(results: Results) -> str:
    suites = results.suites.values()
    candidates = sum(name != NATIVE for suite in suites for name in suite.pipelines)
    cases = count(sum(len(suite.cases) for suite in suites), "case")
    if not candidates:
        return f"Only native ran, and it passed on {cases}."
    return f"{count(candidates, 'pipeline')} passed against native on {cases}."
