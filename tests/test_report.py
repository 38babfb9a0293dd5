import base64
import io
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import expect, sync_playwright

from harness.cases.preview import make_preview
from harness.report.case_view import exact_diff, normalised_diff
from harness.report.html import render_html
from harness.report.markdown import MAX_CHARACTERS, render_markdown
from harness.report.terminal import format_finding, format_summary
from harness.results import CaseInfo, CaseResult, Finding, PipelineResult, Results
from tests.sample_results import SUITE, broken_step, passing, unchecked, with_text_everywhere

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = """</script><!--<script></title><b class="x">'&amp; #1 100% </b>"""


@pytest.fixture(scope="module")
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
    """Opens a report, and fails the test if the page logs an error or asks for another file."""
    pages, problems = [], []
    file = tmp_path / "index.html"

    def open_report(results, address="", **options):
        file.write_text(render_html(results), encoding="utf-8")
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


def address(case, pipeline=""):
    return f"#suite={SUITE}&case={case}&pipeline={pipeline}"


def listed(page):
    return page.locator(".matrix tbody th").all_text_contents()


def tone(seconds, rate=16_000):
    return np.sin(np.arange(int(seconds * rate)) * 2 * np.pi * 220 / rate).astype(np.float32) / 2


def test_a_failure_is_plain_without_javascript(show):
    results = broken_step()
    results.complete = False
    results.suites[SUITE].pipelines["onnx"].not_checked = ["tokenizer"]
    page = show(results, java_script_enabled=False)
    banner = page.inner_text(".banner")
    assert "Not equivalent" in banner
    assert "partial run" in banner
    assert "manual / en_2: the decoder's cached step differs from native" in banner
    assert "Not checked: tokenizer (onnx)" in banner
    states = page.locator(".card .state").all_text_contents()
    assert states == ["Passed", "Passed", "First to fail: step", "Follows from manual"]
    assert "look at position ids" in page.inner_text("#findings")
    assert "+10.00 to +40.00" in page.inner_text("#wer")
    assert "ab12" * 16 in page.text_content("#run")


def test_an_error_gives_its_cause_and_remedy(show):
    page = show(unchecked())
    assert "Could not be checked" in page.inner_text("h1")
    assert page.inner_text(".cause") == f"{SUITE}: there is no golden"
    assert "equiv check --update" in page.inner_text("#findings")


def test_matrix_lists_failures_first_and_filters(show):
    page = show(broken_step())
    assert listed(page) == ["en_2", "zh_1", "ar_1", "en_1", "probe:silence"]
    page.select_option("[name=language]", "en")
    assert listed(page) == ["en_2", "en_1"]
    page.fill("[name=search]", "LAZY fox")
    assert listed(page) == ["en_1"]
    page.fill("[name=search]", "")
    page.select_option("[name=stage]", "step")
    assert listed(page) == ["en_2"]
    page.select_option("[name=pipeline]", "merged")
    assert "No case matches" in page.inner_text("#cases")


def test_a_long_matrix_is_drawn_in_parts(show):
    page = show(passing({f"clip_{index}": ("en", "Hello.") for index in range(40)}))
    assert len(listed(page)) < 41
    page.get_by_role("button", name="Show more").click()
    assert len(listed(page)) == 41


def test_a_large_report_is_compressed_and_still_opens(show, monkeypatch):
    plain = render_html(broken_step())
    monkeypatch.setattr("harness.report.html.MAX_PLAIN_BYTES", 0)
    assert len(render_html(broken_step())) < len(plain)
    expect(show(broken_step(), address("zh_1")).locator("ins").first).to_have_text("汽")


def test_a_finding_links_to_its_evidence(show):
    page = show(broken_step())
    page.get_by_role("link", name="Open en_2").first.click()
    case = page.get_by_role("dialog")
    expect(case.locator("[aria-current=true]")).to_contain_text("manual")
    headings = case.locator(".diff h4").all_text_contents()
    assert headings == ["Against native and the golden", "Against the reference text"]
    assert case.locator("del").all_text_contents() == ["tomorrow"] * 2
    assert case.locator("ins").all_text_contents() == ["to morrow"] * 2
    assert case.locator(".choices tbody tr:first-child code").all_text_contents() == ['" tomorrow"', '" to"']
    assert (case.locator(".plot rect").count(), case.locator(".plot rect.over").count()) == (23, 22)
    assert case.locator(".command code").inner_text() == "pytest -m equivalence -k en_2"


def test_arabic_runs_right_to_left(show):
    page = show(broken_step(), address("ar_1"))
    assert page.locator("dialog ins").first.evaluate("node => getComputedStyle(node).direction") == "rtl"


def test_cases_open_and_close_by_keyboard(show):
    page = show(broken_step())
    link = page.locator(".matrix tbody th a").first
    link.press("Enter")
    page.locator("#next-case").press("Enter")
    expect(page.locator("#case-title")).to_contain_text("zh_1")
    expect(page.locator("#next-case")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page).to_have_url(re.compile(r"index\.html$"))
    expect(link).to_be_focused()


@pytest.mark.parametrize("seconds", [0.0, 2.0])
def test_audio_plays(show, seconds):
    results = passing()
    results.suites[SUITE].cases["en_1"].preview = make_preview(tone(seconds), 16_000)
    page = show(results, address("en_1"))
    page.click(".waveform")
    played = page.locator("audio").evaluate("audio => audio.play().then(() => audio.duration)")
    assert played == pytest.approx(seconds, abs=0.3)


def test_cases_that_lack_text_numbers_or_a_run(show):
    results = passing(steps=1500)
    suite = results.suites[SUITE]
    suite.cases["pair"] = CaseInfo(source_text="Guten Morgen")
    suite.pipelines["app"] = PipelineResult(cases={"pair": CaseResult(text="")})
    probe = suite.pipelines["onnx"].cases["probe:silence"]
    probe.status, probe.error, probe.message = "fail", None, "the logits hold NaN"
    probe.step_errors[700] = float("nan")
    page = show(results, address("probe:silence"))
    case = page.get_by_role("dialog")
    assert "the logits hold NaN" in case.inner_text()
    assert case.locator(".plot rect.over").count() == 1
    assert case.locator(".diff").count() == 0
    page.goto(page.url.partition("#")[0] + address("pair"))
    expect(case.locator(".line p")).to_have_text(["Guten Morgen", "empty"])
    assert case.locator(".plot, audio").count() == 0
    assert "not run" in page.text_content(".matrix")
    assert not re.search(r"undefined|null|false", page.text_content("main") + case.text_content())


def test_user_text_stays_text_on_the_page(show):
    page = show(with_text_everywhere(MARKUP))
    page.locator("#findings a").click()
    expect(page.locator("#case-title")).to_contain_text(MARKUP)
    assert MARKUP in page.title()
    assert page.locator("b").count() == 0
    assert page.locator("script").count() == 2


def test_rendering_imports_no_numerical_library():
    program = (
        "import sys, harness.report.html, harness.report.markdown;print(sorted({'numpy', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("diff", "baseline", "text", "removed", "added"),
    [
        (exact_diff, "Call me now.", "call me now.", ["Call"], ["call"]),
        (exact_diff, "call me", " call me", [], [" "]),
        (exact_diff, "call me", "", ["call me"], []),
        (exact_diff, "今天天气很好", "今天天汽很好", ["气"], ["汽"]),
        (normalised_diff, "a well known cafe\u0301", "A well-known café!", [], []),
        (normalised_diff, "call me now", "Call us, now.", ["me"], ["us,"]),
        (normalised_diff, "one to one", "two-to-two", ["one", "one"], ["two-to-two", ""]),
    ],
)
def test_diff_marks_only_what_changed(diff, baseline, text, removed, added):
    left, right = diff(baseline, text)
    assert ("".join(left), "".join(right)) == (baseline, text)
    assert (left[1::2], right[1::2]) == (removed, added)


def test_finding_in_the_terminal():
    finding = Finding(
        suite="s",
        pipeline="onnx",
        case="a",
        stage="step",
        message="it differs\nnative  \x1b[2Jhello\r\u202e",
        cases=["a", "b", "c"],
        follows="manual",
    )
    assert format_finding(finding).split("\n") == [
        "FAILED s / onnx / a: it differs",
        r"  native  \x1b[2Jhello\r\u202e",
        "  2 other cases fail the same way",
        "  follows from manual",
    ]


def test_summary_ends_with_the_verdict_and_its_limits():
    results = passing()
    assert format_summary(results).endswith("\nEQUIVALENT")
    suite = results.suites[SUITE]
    suite.complete, suite.not_checked = False, ["golden"]
    suite.pipelines["manual"].not_checked = suite.pipelines["onnx"].not_checked = ["tokenizer"]
    lines = format_summary(results).split("\n")
    assert lines[5].split() == ["onnx", "pass", "5/5", "1.0e-4", "5.0x", "0.00%", "5/0"]
    assert lines[-1] == "EQUIVALENT (partial run); not checked: golden; tokenizer (manual, onnx)"


def test_summary_of_a_run_that_could_not_start():
    results = Results(verdict="error", error="no suites\nAdd one.")
    assert format_summary(results) == "ERROR no suites\n  Add one.\n\nCOULD NOT BE CHECKED"


def test_markdown_gives_verdict_findings_and_table():
    summary = render_markdown(broken_step())
    assert summary.startswith("## ❌ Not equivalent\n")
    assert "FAILED whisper-tiny / manual / en_2" in summary
    assert "| `onnx` | FAIL | 2/5 |" in summary


def test_user_text_stays_text_in_markdown():
    summary = render_markdown(with_text_everywhere("@someone | <b> `\n```\n# [x](y) @someone"))
    unfenced = re.sub(r"(?ms)^(`{3,})text\n.*?^ {0,3}\1`*$", "", summary)
    prose = re.sub(r"(?<!`)(`+)(?!`).+?(?<!`)\1(?!`)", "", unfenced)
    assert not re.search(r"[@<\[`]", prose)
    assert {line.count("|") for line in unfenced.split("\n") if line.startswith("|")} == {8}


def test_markdown_is_bounded():
    results = with_text_everywhere("word " * 1000 + "\nline" * 1000)
    results.findings *= 100
    results.suites = dict.fromkeys(map(str, range(100)), *results.suites.values())
    summary = render_markdown(results)
    assert len(summary) < MAX_CHARACTERS + 100
    assert summary.endswith("The rest is in the HTML report.\n")


@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100])
def test_preview_is_small_and_outlines_the_clip(rate):
    preview = make_preview(np.concatenate([np.zeros(2 * rate, np.float32), tone(2, rate)]), rate)
    encoded = base64.b64decode(preview.audio.partition(",")[2])
    assert soundfile.info(io.BytesIO(encoded)).duration == pytest.approx(4, abs=0.1)
    assert len(encoded) < 4 * 4000
    assert preview.peaks == [0] * 60 + [100] * 60
