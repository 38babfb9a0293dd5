"""The report: one HTML file that needs no server and no network."""

import base64
import hashlib
import json
from pathlib import Path

from harness.report import accuracy, overview, provenance, wording
from harness.report.case_data import case_data
from harness.report.markup import Html, tag
from harness.results import Results

_ASSETS = Path(__file__).parent / "assets"
_STYLES = ("theme.css", "page.css", "case.css")
_SCRIPTS = ("dom.js", "links.js", "charts.js", "transcripts.js", "case.js", "matrix.js", "main.js")


def render_html(results: Results) -> str:
    script = Html(f'"use strict";\n{_joined(_SCRIPTS)}')
    head = tag(
        "head",
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        _security_policy(script),
        tag("title", " · ".join([wording.VERDICT_TITLES[results.verdict], *results.suites])),
        tag("style", Html(_joined(_STYLES))),
    )
    page = tag(
        "main",
        overview.banner(results),
        overview.ladders(results),
        overview.findings(results),
        tag("section", tag("noscript", "The view of single cases needs JavaScript."), id="cases"),
        accuracy.word_error_rates(results),
        provenance.run_details(results),
    )
    data = tag("script", _inert_json(case_data(results)), type="application/json", id="case-data")
    return "<!doctype html>\n" + tag("html", head, tag("body", page, data, tag("script", script)), lang="en")


def _joined(assets: tuple[str, ...]) -> str:
    return "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in assets)


def _security_policy(script: str) -> Html:
    """Lets the page run its own script, and fetch nothing."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; media-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return Html(f'<meta http-equiv="Content-Security-Policy" content="{policy}">')


def _inert_json(data: object) -> Html:
    """Without a literal `<`, no transcript can close the script element."""
    return Html(json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c"))
