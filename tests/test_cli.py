"""`equiv init`, `accept` and `export`, and the switches of `check`."""

import os
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from devkit.projects import edited_json, write_clips
from harness.cli import main
from harness.suite.config import load_config
from tests.gate import check, equiv
from tests.projects import MARIAN, SENTENCES, edited_rows, finish, golden_file, record, run, start, write_project

INIT = ("init", "--model", MARIAN, "--clips", "clips.jsonl", "--pipelines", "native")


def test_init_prints_a_command_that_records(tmp_path):
    write_clips(tmp_path, *SENTENCES)
    outcome = equiv(tmp_path, *INIT, "--config", "gate/my suites.toml")
    assert equiv(tmp_path, *shlex.split(outcome.output.splitlines()[-1])[1:], "--no-probes").status == 0
    assert (tmp_path / "gate" / "golden" / "marian-mini.json").exists()


def test_init_appends_a_second_suite_and_replaces_none(tmp_path):
    write_project(tmp_path)
    file = tmp_path / "equivalence.toml"
    file.write_text(before := file.read_text() + "# My note, with no line break after it")
    assert equiv(tmp_path, *INIT).status == 0
    assert "--suite" in equiv(tmp_path, *INIT).output
    assert equiv(tmp_path, *INIT, "--suite", "beams", "--generate", "num_beams = 2").status == 0
    assert file.read_text().startswith(before)
    suites = load_config(file).suites
    assert list(suites) == ["suite", "marian-mini", "beams"]
    assert suites["beams"].generate == {"num_beams": 2}


def test_init_rebases_the_path_of_an_export_that_is_yet_to_be_made(tmp_path):
    write_clips(tmp_path, *SENTENCES)
    (tmp_path / "dist").mkdir()
    assert equiv(tmp_path, *INIT, "--onnx", "dist/onnx", "--config", "gate/suites.toml").status == 0
    assert load_config(tmp_path / "gate" / "suites.toml").suites["marian-mini"].onnx == "../dist/onnx"


def test_init_writes_nothing_for_bad_input(tmp_path):
    outcome = equiv(tmp_path, *INIT)
    assert outcome.status == 2 and "clips.jsonl does not exist" in outcome.output
    assert not (tmp_path / "equivalence.toml").exists()


def test_accept_records_from_an_artefact_without_the_model(tmp_path):
    ci, laptop = tmp_path / "ci", tmp_path / "laptop"
    ci.mkdir()
    write_project(ci)
    assert [finding.code for finding in run(ci).findings] == ["golden-missing"]
    shutil.copytree(ci, laptop)
    write_project(laptop, model=tmp_path / "absent" / MARIAN.name)
    outcome = equiv(laptop, "accept", (laptop / "reports").rename(laptop / "artefact"))
    assert outcome.status == 0, outcome.output
    assert golden_file(laptop).read_bytes() == record(ci).read_bytes()


@pytest.mark.parametrize("killed_at", ["fsync", "replace"])
def test_a_killed_accept_leaves_nothing_among_the_goldens(tmp_path, killed_at):
    write_project(tmp_path)
    run(tmp_path)
    script = f"import os; os.{killed_at} = lambda *_: os.kill(os.getpid(), 9); from harness.cli import main; main()"
    assert subprocess.run([sys.executable, "-c", script, "accept"], cwd=tmp_path).returncode == -9
    folder = golden_file(tmp_path).parent
    if killed_at == "fsync" and sys.platform == "linux":
        assert not any(folder.iterdir())
    (folder / ".mine.partial").touch()
    assert equiv(tmp_path, "accept").status == 0
    assert sorted(file.name for file in folder.iterdir()) == [".mine.partial", "suite.json"]


def partial_run(folder):
    run(folder, "--case", "es_1")


def failing_run(folder):
    write_project(folder, pipelines=["app"], extra={"app": {"command": ["echo", "{text}"]}})
    run(folder)


def run_on_fewer_clips(folder):
    write_clips(folder, "es_1")
    run(folder)
    write_clips(folder, *SENTENCES)


def run_before_an_edit(folder):
    run(folder)
    with edited_rows(folder) as rows:
        rows["es_2"]["source_text"] = "Hola."


def run_with_other_settings(folder):
    run(folder)
    write_project(folder, generate={"num_beams": 2})


@pytest.mark.parametrize(
    ("make_results", "reason"),
    [
        (partial_run, "only part"),
        (failing_run, "app fails"),
        (run_on_fewer_clips, "other clips"),
        (run_before_an_edit, "other clips than the suite has now (es_2)"),
        (run_with_other_settings, "another generate"),
        (lambda folder: run(folder, "--suite", "absent"), "checked nothing"),
        (lambda folder: None, "finished run"),
    ],
)
def test_accept_refuses(tmp_path, make_results, reason):
    write_project(tmp_path)
    make_results(tmp_path)
    outcome = equiv(tmp_path, "accept")
    assert outcome.status != 0
    assert reason in outcome.output
    assert not golden_file(tmp_path).exists()


def test_accept_refuses_a_regression_that_the_run_could_not_see(tmp_path):
    golden = record(tmp_path)
    aside = golden.rename(tmp_path / "aside")
    write_project(tmp_path, generate={"max_new_tokens": 5})
    run(tmp_path)
    aside.rename(golden)
    assert "WER has risen" in equiv(tmp_path, "accept").output
    assert equiv(tmp_path, "accept", "--accept-regression").status == 0


def test_export_writes_nothing_when_the_check_fails(tmp_path, exported):
    exported("marian-mini")
    write_clips(tmp_path, "es_1")
    with edited_rows(tmp_path) as rows:
        rows["es_1"]["target_text"] = "Not what it says."
    flags = ("--model", MARIAN, "--clips", "clips.jsonl", "--max-wer", "0", "--no-probes")
    outcome = equiv(tmp_path, "export", *flags, "--out", "dist")
    assert outcome.status == 1 and [finding.code for finding in outcome.findings] == ["wer-limit"]
    assert "Nothing was written" in outcome.output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clips.jsonl", "reports"]


@pytest.mark.parametrize("out", ["dist", "dist/mine.txt"])
def test_export_never_overwrites(tmp_path, out):
    write_project(tmp_path)
    (tmp_path / "dist").mkdir()
    (tmp_path / "dist" / "mine.txt").write_text("mine")
    outcome = equiv(tmp_path, "export", "--out", out)
    assert outcome.status == 2 and "is not empty" in outcome.output
    assert [file.read_text() for file in (tmp_path / "dist").iterdir()] == ["mine"]


def test_a_transcript_that_the_output_cannot_encode_is_escaped(tmp_path):
    with edited_json(record(tmp_path)) as golden:
        golden["cases"]["es_1"]["text"] = "Доброго ранку."
    status, output = finish(start(tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}))
    assert (status, "\\u0414" in output) == (1, True)


def test_the_rerun_command_of_a_case_runs_only_that_case(tmp_path):
    outcome = check(tmp_path, "--no-probes", model=MARIAN, clips=write_clips(tmp_path, *SENTENCES), pipelines="native")
    again = equiv(tmp_path, *shlex.split(outcome.suite.cases["es_2"].rerun)[1:], "--report=reports")
    assert (again.status, list(again.suite.cases), again.results.complete) == (0, ["es_2"], False)


def test_version(capsys):
    with pytest.raises(SystemExit) as stop:
        main(["--version"])
    assert (stop.value.code, capsys.readouterr().out) == (0, f"equiv {version('equivalence-harness')}\n")
