"""What a golden holds, when it fails a run, and when it may be recorded."""

import json

import pytest
import safetensors.numpy

from devkit.projects import edited_json, write_clips
from harness.goldens import read_golden
from harness.judge.golden import golden_findings
from tests.projects import MARIAN, SENTENCES, edited_rows, golden_file, own_model, record, run, write_project


@pytest.fixture
def golden(tmp_path):
    return record(tmp_path)


def test_the_text_does_not_depend_on_the_folder_or_the_order_of_the_clips(tmp_path, golden):
    other = tmp_path / "elsewhere"
    other.mkdir()
    write_clips(other, *reversed(SENTENCES))
    assert record(other).read_bytes() == golden.read_bytes()
    assert str(MARIAN.parent) not in golden.read_text("utf-8")
    assert '"text": "Good morning."' in golden.read_text("utf-8")


def test_other_library_versions_neither_fail_nor_cause_a_rewrite(tmp_path, golden):
    with edited_json(golden) as table:
        table["environment"]["torch"] = "1.0"
    before = golden.read_bytes()
    assert run(tmp_path).status == 0
    assert "up to date" in run(tmp_path, "--update").output
    assert golden.read_bytes() == before


@pytest.mark.parametrize(
    ("field", "value"),
    [("text", "Hello."), ("tokens", [1]), ("stop", "length"), ("prompt", [1]), ("word_errors", {"insertions": 9})],
)
def test_any_edit_of_an_entry_fails(tmp_path, golden, field, value):
    with edited_json(golden) as table:
        table["cases"]["es_2"][field] = value
    outcome = run(tmp_path)
    assert outcome.status == 1
    assert [(finding.stage, finding.cases) for finding in outcome.findings] == [("golden", ["es_2"])]


def test_moved_weights_give_one_finding_that_names_them(tmp_path):
    file = own_model(tmp_path) / "model.safetensors"
    record(tmp_path, model="model")
    weights = safetensors.numpy.load_file(file)
    weights["final_logits_bias"][0, 0] += 100
    safetensors.numpy.save_file(weights, file, {"format": "pt"})
    (finding,) = [finding for finding in run(tmp_path).findings if finding.stage == "golden"]
    assert finding.cases == list(SENTENCES)
    assert "model files" in finding.message
    assert "--update" in finding.message


def test_a_flip_of_a_recorded_tie_is_named_and_can_be_allowed(tmp_path):
    file = own_model(tmp_path) / "model.safetensors"
    greedy = {"model": "model", "generate": {"num_beams": 1}}
    tokens = read_golden(record(tmp_path, **greedy)).cases["es_1"].tokens
    last, twin = tokens[-2], 3
    weights = safetensors.numpy.load_file(file)
    weights["model.shared.weight"][twin] = weights["model.shared.weight"][last]

    def favour_twin(margin):
        weights["final_logits_bias"][0, twin] = weights["final_logits_bias"][0, last] + margin
        safetensors.numpy.save_file(weights, file, {"format": "pt"})

    favour_twin(-1e-3)
    assert read_golden(record(tmp_path, **greedy)).cases["es_1"].ties == [(len(tokens) - 2, twin)]
    favour_twin(1e-3)
    assert [finding.tie for finding in run(tmp_path).findings if finding.stage == "golden"] == [True]
    write_project(tmp_path, **greedy, allow_ties=True)
    assert run(tmp_path).status == 0


def test_allow_ties_excuses_no_flip_that_was_not_recorded(golden):
    old, new = read_golden(golden), read_golden(golden)
    new.cases["es_1"].ties = [(0, old.cases["es_1"].tokens[0])]
    new.cases["es_1"].tokens[0] += 1
    findings, _ = golden_findings(old, new, set(SENTENCES), allow_ties=True)
    assert [finding.tie for finding in findings] == [False]


@pytest.fixture
def two_languages(tmp_path):
    """`native` makes one word error in `es`, and none in `gl`."""
    write_clips(tmp_path, "es_1", "es_2")
    with edited_rows(tmp_path) as rows:
        rows["es_1"] |= {"language": "es", "target_text": "Good evening."}
        rows["es_2"] |= {"language": "gl"}
    return record(tmp_path)


def test_a_regression_in_one_language_is_not_offset_by_another(tmp_path, two_languages):
    with edited_json(two_languages) as table:
        table["cases"]["es_1"]["text"] = "Good evening."
        table["cases"]["es_2"] |= {"text": "Where?", "word_errors": {"deletions": 4, "words": 5}}
    outcome = run(tmp_path, "--update")
    assert outcome.status == 1
    (regression,) = [finding for finding in outcome.findings if finding.stage == "wer"]
    assert "es: 0.0% to 50.0%" in regression.message
    assert "overall" not in regression.message


@pytest.mark.parametrize(("limit", "causes"), [(0.5, []), (0.2, [("native", "wer")])])
def test_max_wer_holds_in_each_language_and_cannot_be_recorded_away(tmp_path, two_languages, limit, causes):
    write_project(tmp_path, max_wer=limit)
    outcome = run(tmp_path, "--update", "--accept-regression")
    assert outcome.causes == causes
    assert ("golden not updated" in outcome.output) == bool(causes)


def test_max_wer_without_reference_texts_fails(tmp_path):
    write_project(tmp_path, max_wer=0.5)
    with edited_rows(tmp_path) as rows:
        for row in rows.values():
            del row["target_text"]
    assert "no clip has a human transcript" in run(tmp_path).output


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"target_text": "Quite another text."}, "human transcript has changed"),
        ({"source_text": "Buenos días."}, "input"),
    ],
)
def test_a_changed_clip_differs_from_the_golden_but_is_no_regression(tmp_path, golden, change, named):
    with edited_rows(tmp_path) as rows:
        rows["es_2"] |= change
    outcome = run(tmp_path)
    assert outcome.causes == [("native", "golden")]
    assert named in outcome.findings[0].message
    assert run(tmp_path, "--update").status == 0


def test_another_normaliser_is_no_regression(tmp_path, two_languages):
    write_project(tmp_path, normaliser="whisper-english")
    assert run(tmp_path).status == 0
    assert "changed: normaliser" in run(tmp_path, "--update").output


def test_recording_prints_what_changes(tmp_path, golden):
    with edited_json(golden) as table:
        table["cases"]["es_1"]["text"] = "Hello."
        table["cases"]["old"] = table["cases"].pop("es_3")
    output = run(tmp_path, "--update").output
    assert "es_1: 'Hello.' -> 'Good morning.'" in output
    assert "removed old" in output
    assert "added es_3" in output
    assert list(json.loads(golden.read_text("utf-8"))["cases"]) == list(SENTENCES)


def test_nothing_is_recorded_while_a_candidate_fails(tmp_path):
    write_project(tmp_path, pipelines=["app"], extra={"app": {"command": ["echo", "{text}"]}})
    outcome = run(tmp_path, "--update")
    assert (outcome.status, outcome.causes) == (1, [("app", "text")])
    assert not golden_file(tmp_path).exists()
