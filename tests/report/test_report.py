import base64
import io
import re
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from harness.clips.audio import make_preview
from harness.report.html import render_html
from harness.report.markdown import MAX_CHARACTERS, render_markdown
from harness.report.terminal import format_finding, format_summary
from harness.report.word_diff import exact_diff, normalised_diff
from harness.results import CaseInfo, CaseResult, Finding, PipelineResult, Results
from harness.wording import side_by_side
from tests.report.pages import address, listed, tone
from tests.sample_results import SUITE, broken_step, passing, unchecked, with_segments, with_text_everywhere

MARKUP = """</script><!--<script></title><b class="x">'&amp; #1 100% </b>"""


def test_a_failure_is_plain_without_javascript(show):
    results = broken_step()
    results.complete = False
    results.suites[SUITE].pipelines["onnx"].not_checked = ["tokenizer"]
    page = show(results, java_script_enabled=False)
    banner = page.inner_text(".banner")
    assert "Not equivalent" in banner
    assert "partial run" in banner
    assert "manual / en_2: the decoder's cached step differs from native" in banner
    assert page.locator(".not-checked li").last.text_content() == "onnx: tokenizer"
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
    assert case.locator(".diff h4").all_text_contents() == ["Against native"]
    assert case.locator("del").all_text_contents() == ["tomorrow"]
    assert case.locator("ins").all_text_contents() == ["to morrow"]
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


NATIVE_SEGMENTS = [(0, 2, " Good morning."), (2, 6, " Call me at noon today."), (6, 6, ""), (7, 9, " Thank you.")]
ONNX_SEGMENTS = [
    (0, 2, " Good morning."),
    (2, 4, " Call me"),
    (4, 6, " at moon today."),
    (7.02, 9, " Thank you."),
    (9, 3700, MARKUP),
]
# Notes the pitch of whatever reaches the speakers.
LISTEN = """() => {
  window.heard = [];
  const connect = AudioNode.prototype.connect;
  AudioNode.prototype.connect = function (target) {
    const analyser = new AnalyserNode(this.context, { fftSize: 512, smoothingTimeConstant: 0 });
    const levels = new Float32Array(256);
    connect.call(this, analyser);
    setInterval(() => {
      analyser.getFloatFrequencyData(levels);
      const loudest = Math.max(...levels);
      if (loudest > -30) heard.push(Math.round((levels.indexOf(loudest) * this.context.sampleRate) / 512 / 500) * 500);
    }, 10);
    return connect.call(this, target);
  };
}"""


def segment_rows(page):
    expect(page.locator(".segments")).to_be_visible()
    rows = page.locator(".segments tbody tr").all()
    return [[cell.locator(".words").all_text_contents() for cell in row.locator("td").all()] for row in rows]


def test_segments_are_aligned_by_time_with_their_differences_marked(show):
    page = show(with_segments(NATIVE_SEGMENTS, ONNX_SEGMENTS), address("long"))
    assert segment_rows(page) == [
        [[" Good morning."], [" Good morning."]],
        [[" Call me at noon today."], [" Call me", " at moon today."]],
        [["empty"], []],
        [[" Thank you."], [" Thank you."]],
        [[], [MARKUP]],
    ]
    assert page.locator(".words del").all_text_contents() == ["noon"]
    assert page.locator(".words ins").all_text_contents() == ["moon", MARKUP]
    assert page.locator(".times del").all_text_contents() == ["0:06.00", "0:06.00", "0:07.00"]
    assert page.locator(".times ins").all_text_contents() == ["0:04.00", "0:04.00", "0:07.02", "0:09.00", "1:01:40.00"]
    assert "4 of 5 rows differ" in page.inner_text(".segment-tools")
    assert "no audio" in page.inner_text(".segment-tools")
    assert page.locator("b, button.segment").count() == 0


def test_segments_of_pipelines_that_agree_or_have_none(show):
    page = show(with_segments(NATIVE_SEGMENTS, ONNX_SEGMENTS), address("long"))
    for pipeline, columns, note in [
        ("merged", ["native", "merged"], "Same segments as native"),
        ("app", ["native"], "app gave no segments"),
        ("native", ["native"], "4 segments"),
    ]:
        page.locator(".tabs a", has_text=pipeline).click()
        expect(page.locator(".segment-tools")).to_contain_text(note)
        assert page.locator(".segments th").all_text_contents() == columns
        assert (len(segment_rows(page)), page.locator(".differs").count()) == (4, 0)


def test_a_case_without_segments_has_no_table(show):
    page = show(broken_step(), address("en_2"))
    expect(page.get_by_role("dialog")).to_contain_text("Transcript")
    assert "Segments" not in page.inner_text("dialog")


def test_an_hour_of_segments_opens_at_the_first_difference(show):
    native = [(2.4 * index, 2.4 * (index + 1), f" This is sentence {index}.") for index in range(1500)]
    onnx = [(start + 0.5 * (index in (900, 1400)), end, text) for index, (start, end, text) in enumerate(native)]
    results = with_segments(native, onnx)
    assert render_html(results).count("This is sentence 77.") == 2, "once in the transcript, once as a segment"
    page = show(results, address("long"), viewport={"width": 1200, "height": 1000})
    for sentence in (900, 1400, 900):
        expect(page.locator(".segments .current")).to_contain_text(f"sentence {sentence}.")
        expect(page.locator(".segments .current")).to_be_in_viewport()
        page.get_by_role("button", name="Next difference").click()


@pytest.fixture
def audible(show):
    """A clip of 93 s that ends with a second each of 1000, 2000 and 3000 Hz."""
    # Noise and silence make the bit rate vary, which is when a browser's own seeking misses.
    noise = np.random.default_rng(0).normal(0, 0.01, 90 * 16_000) * (np.arange(90 * 16_000) // 50_000 % 2)
    tones = [np.sin(np.arange(16_000) * 2 * np.pi * pitch / 16_000) / 2 for pitch in (1000, 2000, 3000)]
    segments = [(0, 90, "noise"), (91.05, 91.95, "middle"), (92, 92, "instant"), (92.3, 99, "last"), (99, 100, "past")]
    results = with_segments(segments, segments)
    results.suites[SUITE].cases["long"].preview = make_preview(np.concatenate([noise, *tones], dtype="f4"), 16_000)
    page = show(results, address("long"))
    page.evaluate(LISTEN)
    return page


@pytest.mark.parametrize(
    ("words", "pitches"), [("middle", {2000}), ("last", {3000}), ("instant", set()), ("past", set())]
)
def test_a_click_plays_just_that_segment(audible, words, pitches):
    audible.get_by_role("button", name=words).last.click()
    expect(audible.locator(".playing")).to_have_count(0)
    audible.wait_for_timeout(300)
    assert set(audible.evaluate("heard")) == pitches


def test_segments_play_by_keyboard_and_stop_when_asked(audible):
    first = audible.locator("button.segment").first
    first.focus()
    for key in ("ArrowDown", "ArrowRight", "Enter"):
        audible.keyboard.press(key)
    expect(audible.locator("td:last-child .playing")).to_contain_text("middle")
    for stop in (first.click, lambda: audible.evaluate("document.querySelector('audio').play()")):
        first.click()
        expect(first).to_have_class(re.compile("playing"))
        stop()
        expect(audible.locator(".playing")).to_have_count(0)
    audible.get_by_role("button", name="middle").first.click()
    assert audible.locator("audio").evaluate("audio => [audio.paused, audio.currentTime]") == [True, 91.05]
    audible.keyboard.press("Escape")
    audible.wait_for_timeout(300)
    audible.evaluate("heard.length = 0")
    audible.wait_for_timeout(300)
    assert audible.evaluate("heard") == []


def test_timing_is_a_stage_like_the_others(show):
    results = with_segments(NATIVE_SEGMENTS, ONNX_SEGMENTS)
    page = show(results)
    assert "First to fail: timing" in page.locator(".card .state").all_text_contents()
    assert "stage: timing" in page.inner_text("#findings")
    page.select_option("[name=stage]", "timing")
    assert listed(page) == ["long"]
    assert "onnx / long: the same tokens get other times" in render_markdown(results)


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
        pytest.param(exact_diff, "a b " * 5000 + "c d", "a b " * 5000 + "x d", ["c"], ["x"], id="an hour"),
        pytest.param(
            exact_diff, "a b " * 5000, " " + "a b " * 5000 + " ", ["", " "], [" ", "  "], id="an hour's spacing"
        ),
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
