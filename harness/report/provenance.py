"""The bottom of the page: what ran, for how long, with which files and settings."""

import json
from collections.abc import Mapping

from harness.report import phrases
from harness.report.markup import Html, table, tag
from harness.results import PipelineResult, Results, SuiteResult

_COLUMNS = ("pipeline", "precision", "measures", "largest error", "headroom", "computed", "reused", "time")


def run_details(results: Results) -> Html:
    run = {"started": results.started, "took": phrases.duration(results.seconds), **results.environment}
    return tag(
        "section",
        tag("h2", "What ran"),
        tag("details", tag("summary", "Versions and machine"), _definitions(run)),
        (_suite(name, suite) for name, suite in results.suites.items() if suite.pipelines or suite.model),
        id="run",
    )


def _suite(name: str, suite: SuiteResult) -> list[Html]:
    parts = [tag("h3", name)]
    if suite.pipelines:
        parts.append(table(_COLUMNS, (_row(key, each) for key, each in suite.pipelines.items()), text_columns=3))
    settings = _definitions({"model": suite.model, **suite.settings})
    parts.append(tag("details", tag("summary", "Model and settings"), settings))
    hashes = [
        [role, file, tag("code", digest)] for role, files in suite.artefacts.items() for file, digest in files.items()
    ]
    if hashes:
        files = table(("role", "file", "SHA-256"), hashes, text_columns=3)
        parts.append(tag("details", tag("summary", f"Files checked ({len(hashes)})"), files))
    return parts


def _row(name: str, pipeline: PipelineResult) -> list[str]:
    measures = ", ".join(f"{key} {phrases.magnitude(value)}" for key, value in pipeline.measures.items())
    unmeasured = "from cache" if pipeline.reused else phrases.ABSENT
    return [
        name,
        pipeline.precision,
        measures or phrases.ABSENT,
        phrases.magnitude(pipeline.error),
        phrases.headroom(pipeline.headroom),
        f"{pipeline.computed:,}",
        f"{pipeline.reused:,}",
        unmeasured if pipeline.seconds is None else phrases.duration(pipeline.seconds),
    ]


def _definitions(values: Mapping[str, object]) -> Html:
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
        for key, value in values.items()
    }
    return tag("dl", ([tag("dt", key), tag("dd", text)] for key, text in texts.items() if text))
