"""Files that a released version wrote still open, whole. Never write those in `released/` again."""

import json
import shutil
from pathlib import Path
from typing import get_args

import pytest

from devkit.projects import MODELS, REPOSITORY, write_clips, write_suite
from harness.goldens import golden_text, read_golden
from harness.judge.golden import is_recordable
from harness.report.html import render_html
from harness.results import Code, Finding, Results
from tests.projects import run

RELEASED = Path(__file__).parent / "released" / "format-1"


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
