"""Phrases and number formats that the page, the terminal and the Markdown summary share."""

import json
from collections import Counter

from harness.clips.case import is_probe
from harness.results import NATIVE, CaseInfo, Finding, PipelineResult, Results, SuiteResult, Verdict
from harness.wording import count

VERDICT_TITLES: dict[Verdict, str] = {
    "pass": "Equivalent",
    "fail": "Not equivalent",
    "error": "Could not be checked",
}
VERDICT_MARKS: dict[Verdict, str] = {"pass": "✓", "fail": "✗", "error": "!"}
ABSENT = "-"
PIPELINE_COLUMNS = ("pipeline", "verdict", "passed", "largest error", "headroom", "WER", "time")
WORD_COLUMNS = 3
"""How many of those come before the numbers."""


def magnitude(value: float | None) -> str:
    if value is None:
        return ABSENT
    if 0 < abs(value) < 0.001:
        return f"{value:.1e}".replace("e-0", "e-")
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def percent(rate: float | None) -> str:
    return ABSENT if rate is None else f"{rate:.2%}"


def score(chrf: float | None) -> str:
    return ABSENT if chrf is None else f"{chrf:.1f}"


def size(amount: int) -> str:
    """Of bytes."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(amount) >= scale:
            return f"{amount / scale:.1f} {unit}"
    return f"{amount} B"


def has_chrf(suite: SuiteResult) -> bool:
    return any(pipeline.chrf is not None for pipeline in suite.pipelines.values())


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
    return f"{ratio:.1f}x" if ratio >= 1 else "over tolerance"


def case_counts(*suites: SuiteResult) -> list[str]:
    """Such as `6 clips` and `12 probes`."""
    kinds = Counter(_noun(info) for suite in suites for info in suite.cases.values())
    return [count(kinds[noun], noun) for noun in sorted(kinds, key=lambda noun: noun == "probe")]


def _noun(case: CaseInfo) -> str:
    if case.probe:
        return "probe"
    if case.source_text is not None:
        return "text"
    return "input" if case.seconds is None else "clip"


def cases_passed(pipeline: PipelineResult, suite: SuiteResult) -> str:
    """A case that the pipeline never ran has not passed. A probe that does not apply is not counted."""
    passed: Counter[str] = Counter()
    total: Counter[str] = Counter()
    for case, info in suite.cases.items():
        status = pipeline.cases[case].status if case in pipeline.cases else None
        if not (info.probe and status == "not applicable"):
            total[_noun(info)] += 1
            passed[_noun(info)] += status == "pass"
    return ", ".join(f"{passed[noun]:,}/{count(amount, noun)}" for noun, amount in total.items()) or ABSENT


def measures(pipeline: PipelineResult) -> str:
    return ", ".join(f"{name} {magnitude(value)}" for name, value in pipeline.measures.items()) or ABSENT


def time_spent(pipeline: PipelineResult) -> str:
    if pipeline.seconds is None:
        return "from cache" if pipeline.reused else ABSENT
    return duration(pipeline.seconds)


def cached_share(pipeline: PipelineResult) -> str:
    total = pipeline.computed + pipeline.reused
    return f"{100 * pipeline.reused // total}%" if total else ABSENT


def pipeline_row(name: str, pipeline: PipelineResult, suite: SuiteResult) -> list[str]:
    """The cells under `PIPELINE_COLUMNS`."""
    return [
        name,
        "pass" if pipeline.verdict == "pass" else pipeline.verdict.upper(),
        cases_passed(pipeline, suite),
        f"KL {magnitude(kl)}" if (kl := pipeline.measures.get("mean KL")) is not None else magnitude(pipeline.error),
        headroom(pipeline.headroom),
        percent(pipeline.wer),
        time_spent(pipeline),
    ]


def location(finding: Finding) -> str:
    return " / ".join(part for part in (finding.suite, finding.pipeline, finding.case) if part)


def other_cases(finding: Finding) -> list[str]:
    return [case for case in finding.cases if case != finding.case]


def also_failing(finding: Finding) -> str | None:
    """How many cases fail this way, besides the one that the message describes."""
    if not (others := other_cases(finding)):
        return None
    probes = sum(map(is_probe, others))
    amounts = {"case": len(others) - probes, "probe": probes}
    # "Other" goes with the kind that the message describes.
    described = finding.case and ("probe" if is_probe(finding.case) else "case")
    parts = [
        count(amount, f"other {noun}" if noun == described else noun) for noun, amount in amounts.items() if amount
    ]
    return f"{' and '.join(parts)} {'fails' if len(others) == 1 else 'fail'} {'the same' if described else 'this'} way"


def is_partial(results: Results) -> bool:
    return not results.complete or not all(suite.complete for suite in results.suites.values())


def errors(results: Results) -> list[str]:
    of_suites = [f"{name}: {suite.error}" for name, suite in results.suites.items() if suite.error]
    return [results.error, *of_suites] if results.error else of_suites


def conditions(results: Results) -> str:
    """Files that stood in for missing ones, and the runtimes' options. They belong on the verdict's own line."""
    entries = []
    for name, suite in results.suites.items():
        with_options: dict[str, list[str]] = {}
        for pipeline, result in suite.pipelines.items():
            if options := ", ".join(f"{key}={value}" for key, value in result.runtime_options.items()):
                with_options.setdefault(options, []).append(pipeline)
        own = suite.stand_ins + [f"{options} for {', '.join(ones)}" for options, ones in with_options.items()]
        entries += [f"{entry} in {name}" if len(results.suites) > 1 else entry for entry in own]
    return "; ".join(entries)


def not_checked(results: Results) -> list[str]:
    """Each entry once, after the suite and the pipelines that it concerns, where that is not all of them."""
    lines = []
    for name, suite in results.suites.items():
        pipelines_of: dict[str, list[str]] = {entry: [] for entry in suite.not_checked}
        for pipeline, result in suite.pipelines.items():
            for entry in result.not_checked:
                if entry not in suite.not_checked:
                    pipelines_of.setdefault(entry, []).append(pipeline)
        for entry, pipelines in pipelines_of.items():
            scope = " / ".join(filter(None, [name if len(results.suites) > 1 else "", ", ".join(pipelines)]))
            lines.append(f"{scope}: {entry}" if scope else entry)
    return lines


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
    cases = " and ".join(case_counts(*suites)) or "no cases"
    if not candidates:
        return f"Only native ran, and it passed on {cases}."
    return f"{count(candidates, 'pipeline')} passed against native, the trained model, on {cases}."
