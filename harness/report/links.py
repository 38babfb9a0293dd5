"""Addresses of single cases within the page. `assets/links.js` reads them."""

from urllib.parse import urlencode

from harness.report.markup import Html, tag


def case_link(label: str, suite: str, case: str, pipeline: str) -> Html:
    return tag("a", label, href="#" + urlencode({"suite": suite, "case": case, "pipeline": pipeline}))
