"""The report: one HTML file that needs no server and no network."""

import base64
import hashlib
import heapq
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from harness.report import phrases, scope
from harness.report.case_view import case_data, site_plot
from harness.results import PipelineResult, Results, Stage, SuiteResult, WordErrors

MAX_PLAIN_BYTES = 20_000_000
"""More case data than this is compressed: thousands of failures carry twice as much evidence."""

_WORST_CLIPS = 5
_HERE = Path(__file__).parent
_STYLES = ("theme.css", "page.css", "case.css", "plot.css", "print.css")
_SCRIPTS = (
    "dom.js", "address.js", "charts.js", "transcripts.js", "playback.js", "segments.js", "case.js", "matrix.js",
    "main.js",
)  # fmt: skip

TEMPLATES = Environment(
    loader=FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.globals.update(phrases=phrases, scope=scope, site_plot=site_plot)


def render_html(results: Results) -> str:
    script = f'"use strict";\n{joined_assets(_SCRIPTS)}'
    data_type, data = _embedded(case_data(results))
    return TEMPLATES.get_template("page.html").render(
        results=results,
        failures_first=failures_first,
        pipeline_cards=pipeline_cards,
        suite_facts=suite_facts,
        scored_suites=scored_suites,
        languages_of=languages_of,
        worst_clips=worst_clips,
        style=joined_assets(_STYLES),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data_type=data_type,
        data=data,
    )


def joined_assets(assets: tuple[str, ...]) -> str:
    return "\n".join((_HERE / "assets" / name).read_text(encoding="utf-8") for name in assets)


def _embedded(data: object) -> tuple[str, str]:
    """The type and the text of a script element that holds the data."""
    # Without a literal `<`, no transcript can close the element.
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    encoded = text.encode()
    if len(encoded) <= MAX_PLAIN_BYTES:
        return "application/json", text
    return "application/zlib", base64.b64encode(zlib.compress(encoded, level=4)).decode()


@dataclass(frozen=True)
class PipelineCard:
    name: str
    pipeline: PipelineResult
    stage: Stage | None
    """Of its first finding."""
    failed_first: bool

    @property
    def state(self) -> str:
        if self.pipeline.verdict == "pass":
            return "Passed"
        if self.pipeline.follows:
            return f"Follows from {self.pipeline.follows}"
        if self.pipeline.verdict == "error":
            return phrases.VERDICT_TITLES["error"]
        state = "First to fail" if self.failed_first else "Failed"
        return f"{state}: {self.stage}" if self.stage else state


def failures_first(results: Results) -> list[tuple[str, SuiteResult]]:
    return sorted(results.suites.items(), key=lambda item: item[1].verdict == "pass")


def suite_facts(suite: SuiteResult) -> list[str]:
    return list(
        filter(None, [suite.model, ", ".join(phrases.case_counts(suite)), "" if suite.complete else "partial run"])
    )


def pipeline_cards(suite: str, results: Results) -> list[PipelineCard]:
    pipelines = results.suites[suite].pipelines
    first_failed = next((name for name, one in pipelines.items() if one.verdict != "pass" and not one.follows), None)
    stages = {finding.pipeline: finding.stage for finding in reversed(results.findings) if finding.suite == suite}
    return [
        PipelineCard(name, pipeline, stages.get(name), name == first_failed) for name, pipeline in pipelines.items()
    ]


def scored_suites(results: Results) -> list[tuple[str, SuiteResult]]:
    return [
        (name, suite)
        for name, suite in results.suites.items()
        if any(pipeline.wer_overall for pipeline in suite.pipelines.values())
    ]


def languages_of(suite: SuiteResult) -> list[str]:
    return sorted({language for pipeline in suite.pipelines.values() for language in pipeline.wer_by_language})


def worst_clips(suite: SuiteResult) -> list[tuple[str, str, WordErrors]]:
    """Each clip once, with the pipeline that did worst on it."""
    worst: dict[str, tuple[str, str, WordErrors]] = {}
    for name, pipeline in suite.pipelines.items():
        for case, result in pipeline.cases.items():
            counts = result.word_errors
            if counts and counts.errors > (worst[case][2].errors if case in worst else 0):
                worst[case] = case, name, counts
    return heapq.nlargest(_WORST_CLIPS, worst.values(), key=lambda clip: clip[2].errors)
