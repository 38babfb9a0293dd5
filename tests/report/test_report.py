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

from harness.clips.audio import make_preview
from harness.report.case_view import exact_diff, normalised_diff
from harness.report.html import render_html
from harness.report.markdown import MAX_CHARACTERS, render_markdown
from harness.report.terminal import format_finding, format_summary
from harness.results import CaseInfo, CaseResult, Finding, PipelineResult, Results
from harness.wording import side_by_side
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
    assert page.locator(".not-checked li").all_text_contents() == ["onnx: tokenizer"]
    facts = page.locator(".card .facts").last.inner_text().split("\n")
    assert facts[:2] == ["1/4 clips, 1/1 probe passed", "over tolerance"]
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
    suite.complete, suite.not_checked = False, ["No golden: WER was held to no limit."]
    suite.pipelines["manual"].not_checked = suite.pipelines["onnx"].not_checked = ["It has no tokenizer."]
    lines = format_summary(results).split("\n")
    cells = re.split(r"  +", lines[5].strip())
    assert cells == ["onnx", "pass", "4/4 clips, 1/1 probe", "1.0e-4", "5.0x", "0.00%", "3.2 s"]
    assert lines[-4:] == [
        "EQUIVALENT (partial run)",
        "Not checked:",
        "  - No golden: WER was held to no limit.",
        "  - manual, onnx: It has no tokenizer.",
    ]


def test_a_clip_that_was_never_run_counts_and_a_probe_that_does_not_apply_does_not():
    results = passing()
    cases = results.suites[SUITE].pipelines["onnx"].cases
    del cases["en_1"]
    cases["probe:silence"].status = "not applicable"
    assert re.search(r"onnx +pass +3/4 clips  ", format_summary(results))


def test_probes_are_counted_apart_in_a_finding():
    finding = Finding(pipeline="onnx", case="a", stage="step", message="x", cases=["a", "b", "probe:c", "probe:d"])
    assert format_finding(finding).endswith("\n  1 other case and 2 probes fail the same way")


def test_a_stand_in_is_on_the_verdict_line(show):
    results, entry = passing(), "encoder_model.onnx for the missing int8 encoder"
    results.suites[SUITE].stand_ins = [entry]
    assert format_summary(results).endswith(f"\nEQUIVALENT, using {entry}")
    assert render_markdown(results).startswith(f"## ✅ Equivalent, using `{entry}`\n")
    assert f"using {entry}" in show(results).inner_text("h1")


def test_the_case_view_gives_adapter_strength_and_no_step_for_the_encoder(show):
    results = broken_step()
    onnx = results.suites[SUITE].pipelines["onnx"]
    onnx.adapter_strength, onnx.cases["en_2"].stage, onnx.cases["en_2"].step = 0.0, "encoder", 0

    def figures(pipeline):
        shown = show(results, address("en_2", pipeline)).locator(".figures").first
        expect(shown).to_be_visible()
        names = [name.partition(" of ")[0] for name in shown.locator("dt").all_text_contents()]
        return dict(zip(names, shown.locator("dd").all_text_contents(), strict=True))

    of_onnx, of_manual = figures("onnx"), figures("manual")
    assert (of_onnx.get("adapter strength"), of_onnx.get("step")) == ("0.00", None)
    assert (of_manual.get("adapter strength"), of_manual.get("step")) == (None, "1")


@pytest.mark.parametrize("before", [0, 30, 200])
def test_transcripts_are_shown_around_their_first_difference(before):
    texts = {name: "word " * before + word + " more" * 200 for name, word in (("native", "cat"), ("onnx", "hat"))}
    results = broken_step()
    results.findings[0].message = "\n".join(["it differs", *side_by_side(texts)])
    for shown in (format_finding(results.findings[0]), render_markdown(results)):
        assert re.search(r"native  .*cat more.*\.\.\.\n  onnx    .*hat more.*\.\.\.\n", shown)


@pytest.mark.parametrize(
    ("one", "other", "shown"),
    [
        ("Call me.", "", ["Call me.", "(no text)"]),
        ("call me", "call me ", ["'call me'", "'call me '"]),
        ("caf\u00e9", "cafe\u0301", [r"'caf\xe9'", r"'cafe\u0301'"]),
        ("ab", "a\u200bb", ["'ab'", r"'a\u200bb'"]),
        ("one\ntwo", "one", [r"one\ntwo", "one"]),
    ],
)
def test_transcripts_that_differ_never_look_the_same(one, other, shown):
    assert side_by_side({"a": one, "b": other}) == [f"a  {shown[0]}", f"b  {shown[1]}"]


def test_a_space_that_differs_deep_in_long_transcripts_is_shown():
    lines = side_by_side({"a": "так " * 100 + "ні " * 100, "b": "так " * 100 + " " + "ні " * 100})
    assert ["так ні" in lines[0], "так  ні" in lines[1]] == [True, True]


def test_summary_of_a_run_that_could_not_start():
    results = Results(verdict="error", error="no suites\nAdd one.")
    assert format_summary(results) == "ERROR no suites\n  Add one.\n\nCOULD NOT BE CHECKED"


def test_markdown_gives_verdict_findings_and_table():
    summary = render_markdown(broken_step())
    assert summary.startswith("## ❌ Not equivalent\n")
    assert "FAILED whisper-tiny / manual / en_2" in summary
    assert "| `onnx` | FAIL | 1/4 clips, 1/1 probe | 2.9 | over tolerance |" in summary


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
