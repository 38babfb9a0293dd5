import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import sync_playwright

from harness.report.html import render_html

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
DESKTOP = {"width": 1280, "height": 720}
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


@pytest.fixture(scope="package")
def tab(browser):
    """One for all tests: a new one costs more than most of them do."""
    return browser.new_page(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture
def show(browser, tab, tmp_path):
    """Opens a report, from results or a file, and fails the test if the page logs an error or asks for another file.

    Each call replaces the report before it, unless it gives options of a browser context.
    """
    files, problems = [], []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda message: message.type == "error" and problems.append(message.text),
        "request": lambda sent: sent.url.startswith((*files, "data:")) or problems.append(sent.url),
    }

    def watched(page):
        for event, listener in listeners.items():
            page.on(event, listener)
            cleanup.callback(page.remove_listener, event, listener)
        return page

    def open_report(report, address="", viewport=DESKTOP, **options):
        file = report if isinstance(report, Path) else tmp_path / str(len(files)) / "index.html"
        if file is not report:
            file.parent.mkdir()
            file.write_text(render_html(report), encoding="utf-8")
        files.append(file.as_uri())
        page = watched(cleanup.enter_context(browser.new_page(**options))) if options else tab
        page.set_viewport_size(viewport)
        page.emulate_media(media="null")
        page.goto(file.as_uri() + address)
        return page

    with ExitStack() as cleanup:
        watched(tab)
        yield open_report
    assert not problems
