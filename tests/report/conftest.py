import shutil
from pathlib import Path

import pytest
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import sync_playwright

from harness.report.html import render_html

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="package")
def browser():
    installed = next(filter(None, map(shutil.which, BROWSERS)), None)
    with sync_playwright() as playwright:
        try:
            launched = playwright.chromium.launch(executable_path=installed, args=OFFLINE_FLAGS)
        except PlaywrightError:
            if installed:
                raise
            launched = None
        if launched is None:
            pytest.fail("No browser: put chromium on PATH, or run `playwright install chromium`.", pytrace=False)
        yield launched


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report, from results or a file, and fails the test if the page logs an error or asks for another file."""
    pages, problems = [], []

    def open_report(report, address="", **options):
        file = report if isinstance(report, Path) else tmp_path / "index.html"
        if file is not report:
            file.write_text(render_html(report), encoding="utf-8")
        page = browser.new_page(**options)
        pages.append(page)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("request", lambda sent: sent.url.startswith((file.as_uri(), "data:")) or problems.append(sent.url))
        page.goto(file.as_uri() + address)
        return page

    yield open_report
    for page in pages:
        page.close()
    assert not problems
