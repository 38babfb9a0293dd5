"""Files that a released version wrote still open, whole. Never write those in `released/` again."""

import json
import shutil
from pathlib import Path
from typing import get_args

import pytest

from devkit.projects import MODELS, REPOSITORY, edited_json, our_rows, write_clips, write_rows, write_suite
from harness.goldens import golden_text, read_golden
from harness.judge.golden import is_recordable
from harness.report.html import render_html
from harness.results import Code, Finding, Results
from tests.gate import equiv
from tests.projects import run

RELEASED = Path(__file__).parent / "released" / "format-1"
FORMER_IDS = {
    "buenos-d-as-17dc9f14": "buenos-días-17dc9f14",
    "d-nde-est-la-b0311b6b": "dónde-está-la-estación-b0311b6b",
}


@pytest.mark.parametrize(
    ("suite", "model", "ids"), [("speech", "wav2vec2-mini", ["en_6"]), ("text", "marian-mini", ["es_1", "es_2"])]
)
def test_a_golden_loses_nothing_and_still_gates(tmp_path, suite, model, ids):
    file = RELEASED / "golden" / f"{suite}.json"
    assert golden_text(read_golden(file)) == file.read_text("utf-8")

    shutil.copytree(RELEASED / "golden", tmp_path / "golden")
    write_suite(tmp_path, suite, model=MODELS / model, clips=write_clips(tmp_path, *ids), pipelines=["native"])
    outcome = run(tmp_path)
    assert outcome.status == 0, outcome.output


def test_a_golden_with_ids_of_ascii_letters_still_gates_its_texts(tmp_path):
    shutil.copytree(RELEASED / "golden", tmp_path / "golden")
    rows = [{name: value for name, value in row.items() if name != "id"} for row in our_rows("es_1", "es_2")]
    clips = write_rows(tmp_path / "clips.jsonl", rows)
    write_suite(tmp_path, "text", model=MODELS / "marian-mini", clips=clips, pipelines=["native"])
    file = tmp_path / "golden" / "text.json"
    with edited_json(file) as golden:
        golden["cases"] = dict(zip(FORMER_IDS, golden["cases"].values(), strict=True))
    outcome = run(tmp_path)
    assert outcome.status == 0, outcome.output
    assert list(outcome.suite.cases) == list(FORMER_IDS.values())
    former, current = next(iter(FORMER_IDS.items()))
    assert list(run(tmp_path, "--case", former).suite.cases) == [current]

    with edited_json(file) as golden:
        golden["cases"][former] |= {"text": "Good night.", "word_errors": {"substitutions": 1, "words": 2}}
    outcome = run(tmp_path)
    assert [(finding.code, finding.case) for finding in outcome.findings] == [("golden-differs", current)]
    wer = "WER was 14.29% in the golden and is 0.00% now (1 to 0 errors in 2 cases)."
    assert wer in outcome.output

    # As if 0.1.1 had made the run too.
    with edited_json(tmp_path / "reports" / "results.json") as results:
        golden = results["suites"]["text"]["golden"]
        golden["cases"] = dict(zip(FORMER_IDS, golden["cases"].values(), strict=True))
    output = equiv(tmp_path, "accept").output
    assert wer in output and "renamed 2 cases" in output and "removed" not in output
    assert list(read_golden(file).cases) == list(FORMER_IDS.values())


def test_results_lose_nothing_and_can_be_drawn():
    stored = (RELEASED / "results.json").read_bytes()
    results = Results.model_validate_json(stored)
    assert results.model_dump(mode="json", exclude_unset=True) == json.loads(stored)
    assert "its text differs from native" in render_html(results)


def test_a_regression_stored_without_a_code_is_still_one():
    stored = {"pipeline": "native", "stage": "wer", "message": "WER has risen since the golden was recorded"}
    assert is_recordable(Finding.model_validate(stored), accept_regression=True)
    assert not is_recordable(Finding.model_validate(stored | {"message": "its WER is not within max_wer"}), True)


def test_the_manual_lists_every_code():
    page = (REPOSITORY / "docs" / "failures.md").read_text("utf-8")
    assert [code for code in get_args(Code) if f"`{code}`" not in page] == []
