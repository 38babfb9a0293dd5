"""`equiv compare`: its figures, its exit status and its page."""

import shutil

import pytest
from playwright.sync_api import expect

from devkit.projects import CLIPS, MODELS, edited_json, write_suite
from harness.report.releases import compare_releases
from harness.results import CaseInfo, CaseResult, Golden, GoldenCase, PipelineResult, Results, SuiteResult
from tests.gate import equiv
from tests.projects import run
from tests.sample_results import with_text_everywhere
from tests.test_released_formats import RELEASED

SPOKEN = {"a": ("en", "one two three four"), "b": ("en", "five six seven eight"), "c": ("es", "uno dos")}


def release(name="asr", spoken=SPOKEN, **said):
    """`native` makes no error, and `onnx` says what is given."""
    cases = {case: CaseInfo(language=code, reference_text=text, seconds=1) for case, (code, text) in spoken.items()}
    right = {case: text for case, (_, text) in spoken.items()}
    pipelines = {
        pipeline: PipelineResult(wer=0, cases={case: CaseResult(text=text) for case, text in texts.items()})
        for pipeline, texts in (("native", right), ("onnx", right | said))
    }
    inputs = {case: GoldenCase(text=text, input=text, stop="eos", tokens=[]) for case, text in right.items()}
    golden = Golden(model={}, settings={}, normaliser="basic-1", cases=inputs)
    suite = SuiteResult(model=name, cases=cases, pipelines=pipelines, golden=golden)
    return Results(verdict="pass", suites={name: suite})


def compare(folder, old, new, *switches):
    for name, results in (("old", old), ("new", new)):
        (folder / name).mkdir(exist_ok=True)
        (folder / name / "results.json").write_text(results.model_dump_json(), "utf-8")
    return equiv(folder, "compare", "old", "new/results.json", *switches)


def rows(output):
    return [line.split() for line in output.splitlines() if line.startswith("  onnx ")]


def test_a_language_that_got_worse_fails_though_the_whole_got_better(tmp_path):
    old, new = release(a="one"), release(c="uno tres")
    outcome = compare(tmp_path, old, new)
    assert [row[:6] + row[9:] for row in rows(outcome.output)] == [
        ["onnx", "all", "3", "30.00%", "10.00%", "-20.00", "66.6%"],
        ["onnx", "en", "2", "37.50%", "0.00%", "-37.50", "100%"],
        ["onnx", "es", "1", "0.00%", "50.00%", "+50.00", "0%", "WORSE"],
    ]
    assert rows(outcome.output)[1][6:9] == ["-75.00", "to", "0"]
    assert outcome.status == 1 and "WORSE: WER rose most in asr / onnx / es, from 0.00% to 50.00%" in outcome.output
    assert compare(tmp_path, old, new, "--max-wer-increase", "0.49").status == 1
    outcome = compare(tmp_path, old, new, "--max-wer-increase", "0.5")
    assert outcome.status == 0 and "WITHIN THE LIMIT" in outcome.output
    outcome = compare(tmp_path, old, release(b="Five, six, seven, eight!"))
    assert outcome.status == 0 and "NO WORSE" in outcome.output and "changed in 2 clips" in outcome.output


@pytest.mark.parametrize("limit", ["-1", "nan", "inf", "1%"])
def test_the_limit_is_a_share(tmp_path, limit):
    with pytest.raises(SystemExit, match="2"):
        compare(tmp_path, release(), release(), f"--max-wer-increase={limit}")


def test_what_changed_and_what_one_side_lacks_is_named_across_models(tmp_path):
    old = release("tiny", SPOKEN | {"dropped": ("en", "nine")})
    new = release("base", {"renamed": SPOKEN["a"], "b": ("en", "other audio"), "c": SPOKEN["c"], "added": ("en", "x")})
    was, now = old.suites["tiny"], new.suites["base"]
    was.artefacts, now.artefacts = ({"onnx": {"same": "1", "encoder": one, one: "1"}} for one in ("gone", "fresh"))
    was.clip_files, now.clip_files = {"m.csv": "1", "dropped.wav": "1"}, {"m.csv": "2"}
    was.settings, now.settings = {"generate": {"num_beams": 1}}, {"generate": {"num_beams": 4}, "precision": "int8"}
    now.pipelines["openvino"] = PipelineResult()
    old.environment, new.environment = {"torch": "2.13"}, {"torch": "2.14"}
    new.verdict = "fail"
    outcome = compare(tmp_path, old, new)
    assert outcome.status == 0 and "onnx/same" not in outcome.output and "dropped.wav" not in outcome.output
    for line in [
        "tiny to base",
        "setting model: tiny -> base",
        "setting generate.num_beams: 1 -> 4",
        "setting precision: (not set) -> int8",
        "file onnx/encoder: changed",
        "file onnx/gone: removed",
        "file onnx/fresh: added",
        "file clips/m.csv: changed",
        "torch: 2.13 -> 2.14",
        "1 pipeline that only the new release has: openvino",
        "1 clip that only the old release has: dropped\n",
        "1 clip that only the new release has: added\n",
        "1 clip whose audio or source text has changed: b\n",
        "The new release failed its own check",
        "On the 2 clips compared",
    ]:
        assert line in outcome.output


def test_another_reference_text_or_normaliser_is_applied_to_both_sides():
    old, new = release(a="1 2 3 4"), release(a="1 2 3 4")
    new.suites["asr"].cases["b"].reference_text = "five six"
    new.suites["asr"].settings = {"normaliser": "whisper-english"}
    [suite] = compare_releases(old, new, 0).suites
    assert all(row.old == row.new for row in suite.wer) and suite.wer[0].new.errors
    assert [note.names for note in suite.notes] == [["b"]]


def test_a_crash_counts_against_the_new_release_and_hides_nothing_in_the_old():
    def crashed(results, *cases):
        pipeline = results.suites["asr"].pipelines["onnx"]
        pipeline.verdict = "fail"
        pipeline.cases = pipeline.cases | dict.fromkeys(cases, CaseResult(status="fail")) if cases else {}
        return results

    assert compare_releases(release(), crashed(release(), "a"), 0).verdict == "fail"
    assert compare_releases(release(), crashed(release()), 0).verdict == "fail"
    comparison = compare_releases(crashed(release(), "a"), release(b="five six seven"), 0)
    assert comparison.verdict == "fail" and comparison.suites[0].notes[0].names == ["a"]


def test_what_cannot_be_compared_is_no_pass(tmp_path):
    broken, unscored, several, half = release(), release(), release("x"), release()
    broken.suites["asr"].error = "onnx: the disk is full"
    for case in unscored.suites["asr"].cases.values():
        case.reference_text = None
    several.suites |= release("y").suites
    half.suites |= release("x", {"z": ("en", "other")}).suites
    both = release()
    both.suites |= release("x").suites
    for old, new, cause in [
        (release(), broken, "the new run could not be checked: onnx: the disk is full"),
        (broken, release(), "the old run could not be checked"),
        (unscored, unscored, "No clip with a reference text"),
        (release(), release(spoken={"z": ("en", "other")}), "No clip with a reference text"),
        (both, half, "x: no clip with a reference text"),
        (release(), several, "no suite in common"),
        (release(), Results(verdict="error", error="The run has not finished."), "checked nothing"),
    ]:
        outcome = compare(tmp_path, old, new)
        assert outcome.status == 2 and cause in outcome.output
    for content in (b"[" * 100_000, b"\xff", (RELEASED / "golden" / "text.json").read_bytes()):
        (tmp_path / "new" / "results.json").write_bytes(content)
        outcome = equiv(tmp_path, "compare", "old", "new")
        assert outcome.status == 2 and "is not a results.json" in outcome.output
    assert "absent: No such file" in equiv(tmp_path, "compare", "old", "absent").output


def test_the_page_lists_the_worst_clip_first_and_fits_a_phone(tmp_path, show):
    old, new = release(a="one"), release(b="five six seven late", c="tres cuatro")
    assert compare(tmp_path, old, new, "--report", "pages").status == 1
    page = show(tmp_path / "pages" / "compare.html", viewport={"width": 390, "height": 800})
    assert page.inner_text("h1") == "Worse"
    assert page.locator(".clip h3").all_inner_texts() == ["c es", "b en", "a en"]
    clip = page.locator(".clip").nth(1)
    assert clip.locator("h4").inner_text().strip() == "onnx: worse, 0 to 1 error in 4 words"
    assert clip.locator("del, ins").all_inner_texts() == ["eight", "late"]
    assert page.locator("tr.fail td:nth-child(2)").all_inner_texts() == ["es worse"]
    assert page.evaluate("[...document.querySelectorAll('td, dd')].every(e => e.getBoundingClientRect().right <= 390)")


def test_users_text_stays_text(tmp_path, show):
    text = '</title></td><b class="x">\x1b[2J &amp;'
    old, new = with_text_everywhere(text), with_text_everywhere(text)
    for results in (old, new):
        # Its logit is not finite, as no stored one is.
        results.suites[text].pipelines[text].cases[text].divergence = None
    suite = new.suites[text]
    suite.pipelines[text].cases[text].text += f" {text}"
    suite.settings[text] += text
    suite.cases[f"{text}2"] = CaseInfo()
    assert "\x1b" not in compare(tmp_path, old, new).output
    page = show(tmp_path / "new" / "compare.html")
    assert page.locator("b").count() == 0 and text in page.inner_text(".clip h3")


def test_a_run_beside_results_of_the_last_version_with_audio_that_plays(tmp_path, show):
    shutil.copy(CLIPS / "en_6.flac", tmp_path)
    shutil.copy(CLIPS / "en_2.flac", tmp_path)
    (tmp_path / "clips.csv").write_text("path,text,language\nen_6.flac,ten of clubs,en\nen_2.flac,he was,en")
    write_suite(tmp_path, "speech", model=MODELS / "wav2vec2-mini", clips="clips.csv", pipelines=["native"])
    assert run(tmp_path, "--update").status == 0
    old = shutil.copy(RELEASED / "results.json", tmp_path / "old.json")
    outcome = equiv(tmp_path, "compare", old, "reports")
    assert outcome.status == 0 and "changed in 0 clips" in outcome.output
    assert "1 suite that only the old release has: text" in outcome.output

    with edited_json(old) as results:
        results["suites"]["speech"]["pipelines"]["native"]["cases"]["en_6"]["text"] = "ten of cubs"
    # As in a suite whose audio is more than results have room for.
    with edited_json(tmp_path / "reports" / "results.json") as results:
        results["suites"]["speech"]["cases"]["en_6"]["preview"] = None
    assert "33.33%    0.00%" in equiv(tmp_path, "compare", old, "reports").output
    file = tmp_path / "reports" / "compare.html"
    audio = show(file).locator("audio")
    audio.evaluate("audio => { audio.muted = true; return audio.play(); }")
    expect(audio).to_have_js_property("ended", True)
    assert audio.evaluate("audio => audio.duration") == pytest.approx(1.1, abs=0.1)

    assert equiv(tmp_path, "compare", old, "reports", "--no-audio").status == 0
    assert "data:audio" not in file.read_text("utf-8")
    shutil.copy(CLIPS / "en_2.flac", tmp_path / "en_6.flac")
    assert equiv(tmp_path, "compare", old, "reports").status == 0
    assert "no audio on this page" in file.read_text("utf-8")
    run(tmp_path, "--suite", "absent")
    assert not file.exists()
