"""The top of the page: the verdict, the ladders and the findings."""

from harness.report import phrases
from harness.report.links import case_link
from harness.report.markup import Html, tag
from harness.results import Finding, PipelineResult, Results, SuiteResult
from harness.wording import count

MAX_LINKED_CASES = 8


def banner(results: Results) -> Html:
    partial = phrases.is_partial(results)
    omissions = phrases.not_checked(results)
    cause = phrases.cause(results)
    errors = [error.partition("\n")[0] for error in phrases.errors(results)]
    return tag(
        f"header.banner.{results.verdict}",
        tag(
            "h1",
            tag("span.mark", phrases.VERDICT_MARKS[results.verdict], aria_hidden="true"),
            phrases.VERDICT_TITLES[results.verdict],
            tag("span.badge", "partial run") if partial else None,
        ),
        tag("p.cause", cause),
        (tag("p", tag("strong", "Could not be checked: "), error) for error in errors if error != cause),
        tag("p", "This verdict covers only the part of the gate that ran.") if partial else None,
        tag("p", tag("strong", "Not checked: "), "; ".join(omissions)) if omissions else None,
    )


def ladders(results: Results) -> list[Html]:
    """Suites that did not pass come first."""
    suites = sorted(results.suites.items(), key=lambda item: item[1].verdict == "pass")
    return [_ladder(name, suite, results.findings) for name, suite in suites if suite.pipelines or suite.notes]


def findings(results: Results) -> Html | None:
    cards = [*map(_error, phrases.errors(results)), *(_finding(each, results) for each in results.findings)]
    return tag("section", tag("h2", "Findings"), cards, id="findings") if cards else None


def _ladder(name: str, suite: SuiteResult, found: list[Finding]) -> Html:
    broken = [key for key, pipeline in suite.pipelines.items() if pipeline.verdict != "pass"]
    first_broken = next((key for key in broken if not suite.pipelines[key].follows), None)
    stages = {each.pipeline: each.stage for each in reversed(found) if each.suite == name}
    probes = sum(case.probe for case in suite.cases.values())
    facts = [
        suite.model,
        count(len(suite.cases), "case") + (f", including {count(probes, 'probe')}" if probes else ""),
        "" if suite.complete else "partial run",
    ]
    rungs = (_rung(key, each, stages.get(key), key == first_broken) for key, each in suite.pipelines.items())
    return tag(
        "section.suite",
        tag("h2", name, " ", tag("small", " · ".join(filter(None, facts)))),
        tag("ol.ladder", rungs),
        tag("ul.notes", (tag("li", note) for note in suite.notes)) if suite.notes else None,
    )


def _rung(name: str, pipeline: PipelineResult, stage: str | None, first_broken: bool) -> Html:
    role = ".first-broken" if first_broken else ".follows" if pipeline.follows else ""
    passed = phrases.cases_passed(pipeline)
    facts = [
        "" if passed == phrases.ABSENT else f"{passed} cases passed",
        "" if pipeline.headroom is None else f"headroom {phrases.headroom(pipeline.headroom)}",
        "" if pipeline.wer is None else f"WER {phrases.percent(pipeline.wer)}",
    ]
    return tag(
        f"li.rung.{pipeline.verdict}{role}",
        tag(
            "h3",
            tag("span.mark", phrases.VERDICT_MARKS[pipeline.verdict], aria_hidden="true"),
            name,
            None if pipeline.precision == "fp32" else tag("span.badge", pipeline.precision),
        ),
        tag("p.state", _state(pipeline, stage, first_broken)),
        tag("p.muted", pipeline.description),
        tag("p.facts", (tag("span", fact) for fact in facts if fact)),
    )


def _state(pipeline: PipelineResult, stage: str | None, first_broken: bool) -> str:
    if pipeline.verdict == "pass":
        return "Passed"
    if pipeline.follows:
        return f"Follows from {pipeline.follows}"
    if pipeline.verdict == "error":
        return phrases.VERDICT_TITLES["error"]
    state = "First broken rung" if first_broken else "Failed"
    return f"{state}: {stage}" if stage else state


def _error(error: str) -> Html:
    cause, _, details = error.partition("\n")
    return tag("article.finding.error", tag("p.where", tag("span.badge", "error")), _message(cause, details))


def _finding(finding: Finding, results: Results) -> Html:
    cause, _, evidence = finding.message.partition("\n")
    badges = [
        f"stage: {finding.stage}",
        "tie" if finding.tie else "",
        f"follows from {finding.follows}" if finding.follows else "",
    ]
    return tag(
        "article.finding.fail" + (".follows" if finding.follows else ""),
        tag("p.where", phrases.location(finding), (tag("span.badge", badge) for badge in badges if badge)),
        _message(cause, evidence),
        _affected_cases(finding, results.suites.get(finding.suite, SuiteResult())),
    )


def _message(cause: str, evidence: str) -> list[Html]:
    return [tag("h3", cause), tag("pre", evidence)] if evidence.strip() else [tag("h3", cause)]


def _affected_cases(finding: Finding, suite: SuiteResult) -> Html | None:
    def link(label: str, case: str) -> Html:
        # A golden entry whose clip is gone has no case to open.
        return case_link(label, finding.suite, case, finding.pipeline) if case in suite.cases else tag("span", case)

    parts = []
    if finding.case is not None and finding.case in suite.cases:
        parts.append(tag("strong", link(f"Open {finding.case}", finding.case)))
    if others := phrases.other_cases(finding):
        parts.append(tag("span.muted", f"{phrases.reach(finding)}:"))
        parts += [link(case, case) for case in others[:MAX_LINKED_CASES]]
        parts += [tag("span.muted", "…")] if others[MAX_LINKED_CASES:] else []
    return tag("p.links", parts) if parts else None
