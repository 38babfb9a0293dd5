"""The report: one HTML file that needs no server and no network."""

import base64
import hashlib
import json
import zlib
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from harness.report import overview, phrases
from harness.report.case_data import case_data
from harness.results import Results

MAX_PLAIN_BYTES = 20_000_000
"""More case data than this is compressed: thousands of failures carry twice as much evidence."""

_HERE = Path(__file__).parent
_STYLES = ("theme.css", "page.css", "case.css")
_SCRIPTS = ("data.js", "dom.js", "links.js", "charts.js", "transcripts.js", "case.js", "matrix.js", "main.js")

_TEMPLATES = Environment(
    loader=FileSystemLoader(_HERE / "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals.update(phrases=phrases, overview=overview)


def render_html(results: Results) -> str:
    script = f'"use strict";\n{_joined(_SCRIPTS)}'
    data_type, data = _embedded(case_data(results))
    return _TEMPLATES.get_template("page.html").render(
        results=results,
        style=_joined(_STYLES),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data_type=data_type,
        data=data,
    )


def _joined(assets: tuple[str, ...]) -> str:
    return "\n".join((_HERE / "assets" / name).read_text(encoding="utf-8") for name in assets)


def _embedded(data: object) -> tuple[str, str]:
    """The type and the text of a script element that holds the data."""
    # Without a literal `<`, no transcript can close the element.
    text = json.dumps(data, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    encoded = text.encode()
    if len(encoded) <= MAX_PLAIN_BYTES:
        return "application/json", text
    return "application/zlib", base64.b64encode(zlib.compress(encoded, level=4)).decode()
