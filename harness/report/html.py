"""The report: one HTML file that needs no server and no network."""

import base64
import hashlib
import json
import zlib
from pathlib import Path

from harness.report import accuracy, overview, phrases, provenance
from harness.report.case_data import case_data
from harness.report.markup import Html, tag
from harness.results import Results

MAX_PLAIN_BYTES = 20_000_000
"""More case data than this is compressed: thousands of failures carry twice as much evidence."""

_ASSETS = Path(__file__).parent / "assets"
_STYLES = ("theme.css", "page.css", "case.css")
_SCRIPTS = ("data.js", "dom.js", "links.js", "charts.js", "transcripts.js", "case.js", "matrix.js", "main.js")


def render_html(results: Results) -> str:
    script = Html(f'"use strict";\n{_joined(_SCRIPTS)}')
    head = tag(
        "head",
        Html('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        _security_policy(script),
        tag("title", " · ".join([phrases.VERDICT_TITLES[results.verdict], *results.suites])),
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
    data = _data_element(case_data(results))
    return "<!doctype html>\n" + tag("html", head, tag("body", page, data, tag("script", script)), lang="en")


def _joined(assets: tuple[str, ...]) -> str:
    return "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in assets)


def _security_policy(script: str) -> Html:
    """Lets the page run its own script, and fetch nothing."""
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; media-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return Html(f'<meta http-equiv="Content-Security-Policy" content="{policy}">')


def _data_element(data: object) -> Html:
    # Without a literal `<`, no transcript can close the element.
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    encoded = text.encode()
    if len(encoded) <= MAX_PLAIN_BYTES:
        return tag("script", Html(text), type="application/json", id="case-data")
    packed = base64.b64encode(zlib.compress(encoded, level=4)).decode()
    return tag("script", Html(packed), type="application/zlib", id="case-data")
