"""The page as someone reads it: on a desk, on a phone and on paper."""

import hashlib
import math
import os
import re
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from devkit.projects import MODELS, our_rows, results_in, write_clips, write_suite
from harness.clips.audio import make_preview
from harness.report import scope
from harness.report.case_view import site_plot
from harness.report.markdown import render_markdown
from harness.results import CaseInfo, CaseResult, ModuleError, PipelineResult, Results, Site, WordErrors
from tests.gate import equiv
from tests.projects import EQUIV
from tests.report.pages import address, listed, tone
from tests.sample_results import SUITE, broken_step, diagnosed, passing, site, unchecked, without_golden

PHONE = {"width": 390, "height": 800}
RELEASED = Path(__file__).parents[1] / "released" / "format-1" / "results.json"
CUT_OFF = """nodes => nodes.filter((node) => {
  const { left, right, width } = node.getBoundingClientRect();
  return !width || left < 0 || right > document.documentElement.clientWidth;
}).map((node) => node.textContent)"""


def cut_off(page, selector):
    """The text of those elements that are hidden, or not wholly within the window's width."""
    expect(page.locator(selector).first).to_be_attached()
    return page.locator(selector).evaluate_all(CUT_OFF)


def copied(page, button):
    button.click()
    expect(page.get_by_role("button", name="Copied").last).to_be_visible()
    return page.evaluate("navigator.clipboard.readText()")


def test_a_pass_says_what_was_compared_and_that_no_limit_applied(show):
    results = without_golden(wer=0.53)
    page = show(results)
    assert page.locator(".compared li").all_text_contents() == [
        "merged, manual, onnx against native, the trained model: "
        "the scores (logits) at each step, within a tolerance, and the text.",
        "That includes 1 probe: edge cases that the gate makes up.",
    ]
    for shown in (page.inner_text(".not-checked"), render_markdown(results)):
        assert "(WER) of 53.00% was held to no limit; max_wer sets one" in shown
    page.get_by_role("link", name="en_1").click()
    expect(page.get_by_role("dialog")).to_contain_text("the human transcript")
    words = page.text_content("main") + page.text_content("dialog")
    assert re.findall(r"(?i)reference.{,20}", words) == ["reference” always means this."]


def test_each_kind_of_comparison_and_limit_has_its_own_words():
    results = passing()
    suite = results.suites[SUITE]
    suite.pipelines["onnx"].precision = "int8"
    suite.pipelines["app"] = PipelineResult(cases={"en_1": CaseResult(text="Hello.")})
    suite.pipelines["crashed"] = PipelineResult(cases={"en_1": CaseResult(status="fail")})
    exact, reduced, text, _, golden = scope.compared(results)
    assert exact.startswith("merged, manual against") and "budget for int8" in reduced
    assert text == "app against native, the trained model: only the text."
    assert "(WER) against the golden" in golden and "accepted" not in golden
    assert "no limit but the golden's" in scope.not_checked(results)[0]

    suite.settings["max_wer"], suite.cases["en_1"].golden_text = 0, "What it said before."
    golden, limit = scope.compared(results)[-2:]
    assert "accepted a change in 1 case" in golden and "a limit of 0.00%" in limit
    assert scope.not_checked(results) == []

    suite.complete = False
    assert "a limit of" not in " ".join(scope.compared(results))
    assert "max_wer applies only when every clip runs" in scope.not_checked(results)[0]


def test_a_case_tells_the_exports_errors_from_the_models_and_writes_one_tolerance(show):
    results = broken_step()
    suite = results.suites[SUITE]
    suite.cases["en_2"].reference_text = "please phone me tomorrow morning"
    suite.pipelines["native"].cases["en_2"].word_errors = WordErrors(substitutions=1, words=5)
    failed = suite.pipelines["manual"].cases["en_2"]
    failed.tolerance, failed.message = 0.000754, "it differs\nlogit error 2.9 (tolerance 0.000754)"
    results.findings[0].message = f"{failed.message}\nnative  tomorrow\nmanual  to morrow\nLook at the cache."
    page = show(results, address("en_2", "manual"), viewport=PHONE)
    case = page.get_by_role("dialog")
    expect(case.locator(".advice")).to_have_text("Look at the cache.")
    assert case.locator(".diff:not(.own-errors) :is(del, ins)").all_text_contents() == ["tomorrow", "to morrow"]
    assert case.locator(".own-errors :is(del, ins)").all_text_contents() == ["phone", "call"]
    assert "2 in 5 (native: 1 in 5)" in case.inner_text()
    assert re.findall(r"tolerance\s([\d.e-]+)", case.inner_text()) == ["0.000754"] * 3
    assert cut_off(page, "dialog .plot :is(text, span)") == []

    page.click("#next-case")
    expect(page.locator("#case-title")).to_contain_text("zh_1")
    expect(case.locator(".advice")).to_have_text("Look at the cache.")


def test_the_filters_outlast_back_a_reload_and_a_copied_link(show):
    page = show(broken_step())
    page.select_option("[name=language]", "en")
    page.fill("[name=search]", "e o")
    page.check("[name=failing]")

    def is_filtered():
        expect(page.locator(".matrix tbody th")).to_have_text(["en_2"])
        assert page.input_value("[name=search]") == "e o" and page.is_checked("[name=failing]")
        assert "the filters hide 4 more" in page.text_content("#cases")

    page.get_by_role("link", name="Open en_2").last.click()
    link = copied(page, page.get_by_role("dialog").get_by_role("button", name="Copy link"))
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()
    is_filtered()
    page.goto(page.url.partition("#")[0] + "?elsewhere")
    page.go_back()
    is_filtered()
    page.reload()
    is_filtered()
    assert "case=" not in copied(page, page.get_by_role("button", name="Copy link"))

    page.goto(link.partition("#")[0] + "#filter.language=gone")
    expect(page.locator(".matrix tbody th")).to_have_count(5)
    page.goto(link)
    expect(page.locator(".tabs [aria-current=true]")).to_contain_text("onnx")
    page.keyboard.press("Escape")
    expect(page).not_to_have_url(re.compile("case="))
    is_filtered()


def test_a_link_to_what_the_report_lacks_says_so(show):
    page = show(broken_step(), address("en_9"))
    case, file = page.get_by_role("dialog"), page.url.partition("#")[0]
    expect(case).to_contain_text(f"no case “en_9” in a suite “{SUITE}”")
    page.goto(file + address("en_2", "gone"))
    expect(case.get_by_role("alert")).to_have_text("This suite has no pipeline “gone”.")
    expect(show(unchecked(), address("en_2")).get_by_role("dialog")).to_contain_text("no case “en_2”")


def test_next_keeps_its_place_to_the_last_case(show):
    ids = ["a", "a_name_long_enough_to_wrap_" * 3, "c"]
    page = show(passing(dict.fromkeys(ids, ("en", "Hello."))), address("a"), viewport=PHONE)
    place = page.locator("#next-case").bounding_box()
    for case in [*ids[1:], "probe:silence", "probe:silence"]:
        page.mouse.click(place["x"] + 5, place["y"] + 5)
        expect(page.locator("#case-title")).to_contain_text(f"{case} ")
        assert page.locator("#next-case").bounding_box() == place
    expect(page.locator("#next-case")).to_be_disabled()
    assert cut_off(page, "dialog header :is(a, button)") == []


def test_neither_a_selection_nor_another_pipeline_disturbs_a_case(show):
    results = broken_step()
    results.suites[SUITE].cases["en_2"].preview = make_preview(tone(20), 16_000)
    page = show(results, address("en_2", "manual"))
    page.locator("audio").evaluate("audio => audio.play()")
    page.locator(".tabs a", has_text="merged").click()
    expect(page.locator(".tabs [aria-current=true]")).to_contain_text("merged")
    assert not page.locator("audio").evaluate("audio => audio.paused")

    page.locator(".line p").first.hover()
    page.mouse.down()
    page.mouse.move(20, 300)
    page.mouse.up()
    expect(page.get_by_role("dialog")).to_be_visible()
    page.mouse.click(20, 300)
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_a_phone_shows_every_failure_and_plot_whole(show):
    page = show(diagnosed(), viewport=PHONE)
    assert cut_off(page, ".outcome, .site dd, .plot :is(text, span), .keep-in-float td") == []
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    label = page.locator(".outcome.fail a").nth(1).evaluate("node => getComputedStyle(node, '::before').content")
    assert label == '"onnx"'
    assert min(text.bounding_box()["height"] for text in page.locator(".marker text").all()) >= 12


def test_search_ignores_accents_and_typography(show):
    texts = {"es": "Buenos días", "fr": "L’été, c'est", "de": "Straße — Łódź", "ar": "مَرْحَبًا", "hi": "कुल", "hi_2": "कल"}
    page = show(passing({case: (case, text) for case, text in texts.items()}))
    found = {"DIAS": "es", "di\u0301as": "es", "l'ete": "fr", "c’est": "fr", "strasse - lodz": "de", "مرحبا": "ar"}
    for words, case in (found | {"कल": "hi_2"}).items():
        page.fill("[name=search]", words)
        assert listed(page) == [case], words


def test_a_printed_copy_has_every_section_and_then_the_page_is_as_it_was(show):
    results = diagnosed()
    suite = results.suites[SUITE]
    suite.cases |= {f"more_{index}": CaseInfo() for index in range(20)}
    suite.pipelines["native"].cases |= dict.fromkeys(list(suite.cases)[-20:], CaseResult())
    suite.clip_files = {f"{index}.wav": f"{index:064}" for index in range(203)}
    page = show(results, viewport={"width": 720, "height": 1000})
    assert "2.13.0" not in page.inner_text("main")
    # This runs after the page's own listener, and sees what is sent to the printer.
    page.evaluate("addEventListener('beforeprint', () => (window.printed = document.body.innerText))")
    page.pdf(page_ranges="1")
    printed = page.evaluate("printed")
    for text in ("2.13.0", "ab12" * 16, "num_beams", "more_19", f"{199:064}", "results.json has the other 3"):
        assert text in printed
    assert page.locator("#run details[open]").count() == 0
    page.emulate_media(media="print")
    assert cut_off(page, "main :is(td, .plot text)") == []


def test_a_site_is_named_and_plotted_in_the_finding_and_in_each_of_its_cases(show):
    results = diagnosed()
    page = show(results)
    exact, ranged = page.locator(".site").all()
    first, second = results.findings[0].site, results.findings[0].site.second
    assert exact.locator("dd").all_text_contents() == [first.module, first.node, first.file, second.module]
    assert first.cause not in page.text_content("main")
    assert (exact.locator(".bar").count(), exact.locator(".bar.over").count()) == (858, 515)
    assert "threshold 30" in exact.text_content() and "142 of 1000 modules" in exact.text_content()

    def box(holder, selector, **filters):
        return holder.locator(selector, **filters).first.evaluate("node => node.getBoundingClientRect().toJSON()")

    for label, place in (("first to differ", first), ("second fault", second)):
        bar, mark = box(exact, ".bar", has_text=place.module), box(exact, f".marker:has-text('{label}') circle")
        assert (mark["x"] + 3.5, mark["y"] + 3.5) == pytest.approx((bar["x"] + bar["width"] / 2, bar["y"]), abs=1.5)

    assert ranged.locator("dd").all_text_contents() == list(results.findings[1].site.between)
    zero, last_to_agree, first_to_differ = (box(ranged, f".bar >> nth={index}") for index in (0, 5, 6))
    span, limit = box(ranged, ".span"), box(ranged, "line.limit")
    assert ranged.locator(".bar").first.text_content().endswith(": 0") and 0 < zero["height"] < 4
    assert last_to_agree["right"] < span["left"] < first_to_differ["right"] < span["right"]
    assert first_to_differ["top"] < limit["top"] < last_to_agree["top"]

    assert [row.locator("td").all_text_contents() for row in page.locator(".keep-in-float tbody tr").all()] == [
        ["model.encoder.layers.3.fc2", "/layers.3/fc2/MatMul_quant", "encoder_model_int8.onnx", "0.021", "1.8 MB"],
        ["model.encoder.layers.0.fc2", "-", "encoder_model_int8.onnx", "4.2e-4", "3.5 MB"],
    ]

    page.locator("#finding-0").get_by_role("link", name="zh_1").click()
    expect(page.locator("dialog .site")).to_have_text(exact.text_content())
    page.locator(".tabs a", has_text="merged").click()
    expect(page.locator("dialog .site")).to_have_count(0)


def test_a_range_may_be_open_and_an_error_infinite():
    errors = site(10, first=7).errors
    spans = {
        (None, None): (0, 9),
        (errors[2].module, None): (3, 9),
        (None, errors[4].module): (0, 4),
        ("x", None): None,
    }
    assert {ends: site_plot(Site(between=ends, errors=errors)).get("span") for ends in spans} == spans
    odd = [ModuleError(module="m", over_noise=value) for value in (math.inf, math.nan, None, 0)]
    assert site_plot(Site(errors=odd))["values"] == ["Infinity", "Infinity", None, 0]


def test_several_suites_with_an_error_a_partial_run_a_golden_and_a_probe(show):
    results = Results.model_validate_json(RELEASED.read_bytes())
    text, speech = results.suites["text"], results.suites["speech"]
    results.suites["other"] = unchecked().suites[SUITE]
    speech.complete, text.pipelines["native"].chrf = False, 61.84
    text.cases["es_2"].golden_text = "Where is the bus station?"
    changed = text.pipelines["native"].cases["es_2"]
    changed.status, changed.stage = "fail", "golden"
    speech.cases["probe:noise"] = CaseInfo(probe=True, description="white noise", saved_input="probe-inputs/noise.wav")
    speech.pipelines["manual"].cases["probe:noise"] = CaseResult(status="fail", stage="encoder")
    page = show(results)

    banner = page.inner_text(".banner")
    for said in ("partial run", "Could not be checked: other: there is no golden", "text: echo against native"):
        assert said in banner
    assert [title.split()[0] for title in page.locator(".suite h2").all_text_contents()] == ["text", "speech"]
    assert listed(page) == ["probe:noise", "en_6", "es_1", "es_2"]

    of_speech, of_text = (page.locator(f"#wer h3:text('{name}') + .scroll") for name in ("speech", "text"))
    assert "chrF" not in of_speech.text_content()
    assert of_text.locator("th").all_text_contents()[1:3] == ["WER", "chrF"]
    assert of_text.locator("td:nth-child(3)").all_text_contents() == ["61.8", "-", "-"]
    summary = render_markdown(results)
    assert summary.count("| WER | chrF | time |") == 1 and "| 0.00% | 61.8 |" in summary

    case = page.get_by_role("dialog")
    page.locator(".matrix").get_by_role("link", name="es_2").click()
    expect(case.locator(".diff h4")).to_have_text(["Against the golden"])
    assert case.locator("del, ins").all_text_contents() == ["bus", "train"]
    page.keyboard.press("Escape")
    page.get_by_role("link", name="probe:noise").click()
    expect(case).to_contain_text(re.compile("white noise.*probe-inputs/noise.wav"))


def test_the_copied_command_reruns_one_case_and_leaves_the_report_alone(show, tmp_path):
    project = tmp_path / "my project"
    manifest = write_clips(project, "en_2", "en_6")
    extra = {"app": {"command": ["sh", "-c", "echo ten of cups", "{audio}"]}}
    write_suite(project, model=MODELS / "wav2vec2-mini", clips="clips.jsonl", pipelines=["app"], extra=extra)
    (project / "elsewhere").mkdir()
    assert equiv(project / "elsewhere", "check", "--no-audio", "--no-probes").status == 1
    report = project / "reports" / "index.html"
    before = report.read_bytes()
    page = show(report)

    files = [manifest, *(Path(row["audio_filepath"]) for row in our_rows("en_2", "en_6"))]
    digests = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    assert page.locator(".clip-files td code").all_text_contents() == digests

    page.locator(".matrix").get_by_role("link", name="en_6").click()
    command = copied(page, page.locator(".command button"))
    assert page.locator(".advice").count() == 0, "its finding has nothing but another case's transcripts"
    folder = Path(page.inner_text(".rerun-folder code")).expanduser()
    path = {"PATH": f"{EQUIV.parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, shell=True, cwd=folder, env=os.environ | path, capture_output=True, text=True)
    assert (done.returncode, "FAILED suite / app / en_6" in done.stdout) == (1, True), done.stdout + done.stderr
    assert report.read_bytes() == before

    whole = results_in(project).suites["suite"]
    again = Results.model_validate_json((report.parent / "rerun" / "results.json").read_bytes()).suites["suite"]
    assert (list(again.cases), again.cases["en_6"].preview) == (["en_6"], None)
    assert "--report=reports/rerun/rerun" in again.cases["en_6"].rerun
    assert again.cases_digest != whole.cases_digest
