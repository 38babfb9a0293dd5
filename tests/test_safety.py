"""What the gate must not run, write, reveal or need."""

import os
import socket
import sys
from pathlib import Path

import onnx
import onnx.parser
import pytest
import torch
from onnxscript import ir

from devkit.projects import MODELS, REPOSITORY, edited_json, write_clips
from harness.graphs import torch_graph
from tests.projects import edited_rows, finish, own_model, record, run, start, write_project

SECRET = 'hf_made"Up\\ForThisTest'


def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    model, marker = own_model(tmp_path), tmp_path / "ran"
    (model / "own.py").write_text(
        f"from transformers import MarianMTModel\nopen({str(marker)!r}, 'w')\nclass Own(MarianMTModel): pass"
    )
    with edited_json(model / "config.json") as config:
        config["auto_map"] = {"AutoModelForSeq2SeqLM": "own.Own"}
    record(tmp_path, model="model")
    assert not marker.exists()
    write_project(tmp_path, model="model", trust_remote_code=True)
    finish(start(tmp_path, env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}))
    assert marker.exists()


@pytest.mark.parametrize("name", ["../up", "/root", "a/b", "a\\b", "..", ""])
def test_a_name_cannot_be_a_path(tmp_path, name):
    write_project(tmp_path, name=name)
    assert "a name starts with a letter" in run(tmp_path, "--update").results.error
    write_project(tmp_path, extra={name: {"python": "app:run"}})
    assert "a name starts with a letter" in run(tmp_path, "--update").results.error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clips.jsonl", "equivalence.toml", "reports"]


def test_a_clip_id_is_never_a_path(tmp_path):
    project = tmp_path / "deep" / "project"
    project.mkdir(parents=True)
    write_project(project)
    with edited_rows(project) as rows:
        rows["es_1"]["id"], rows["es_2"]["id"] = "../../up", str(tmp_path / "absolute")
    run(project, "--update")
    written = {file.relative_to(tmp_path).parts[:3] for file in tmp_path.rglob("*") if file.is_file()}
    assert written <= {("deep", "project", name) for name in ("clips.jsonl", "equivalence.toml", "golden", "reports")}


def test_no_secret_reaches_a_report_or_a_junit_file(pytester, monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    monkeypatch.setenv("DATABASE_URL", "postgres://me:alsoForThisTest@127.0.0.1/db")
    # Ordinary words, which must spoil neither the results nor the golden.
    monkeypatch.setenv("DB_PASSWORD", "morning.")
    monkeypatch.setenv("OTHER_PASSWORD", "pipeline")
    golden = record(pytester.path)
    assert "Good morning." in golden.read_text("utf-8")
    scripts = {"says": "printenv SERVICE_TOKEN", "crashes": "printenv SERVICE_TOKEN DATABASE_URL >&2; exit 1"}
    extra = {name: {"command": ["sh", "-c", script, "{text}"]} for name, script in scripts.items()}
    write_project(pytester.path, extra=extra, pipelines=list(extra))
    outcome = pytester.runpytest_subprocess("-m", "equivalence", "--equiv-no-probes", "--junitxml=reports/junit.xml")
    texts = [str(outcome.stdout), *(file.read_text("utf-8") for file in (pytester.path / "reports").iterdir())]
    assert len(texts) == 5
    for text in texts:
        assert "ForThisTest" not in text
        assert "DATABASE" in text


def test_no_audio_leaves_it_out_of_every_report(tmp_path):
    def files_with_audio():
        return [file for file in (tmp_path / "reports").iterdir() if b"data:audio" in file.read_bytes()]

    write_clips(tmp_path, "en_6")
    record(tmp_path, model=MODELS / "wav2vec2-mini")
    assert files_with_audio()
    (tmp_path / "reports" / "probe-inputs").mkdir()
    assert run(tmp_path, "--no-audio").status == 0
    assert not files_with_audio()


@pytest.fixture
def closed_port():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        yield {"HF_ENDPOINT": f"http://127.0.0.1:{unheard.getsockname()[1]}", "NO_PROXY": "127.0.0.1"}


@pytest.mark.parametrize("offline", ["0", "1"])
def test_a_downloaded_model_needs_no_hub(tmp_path, closed_port, offline):
    write_clips(tmp_path, "en_6")
    record(tmp_path, model="openai/whisper-tiny")
    status, output = finish(start(tmp_path, env=os.environ | closed_port | {"HF_HUB_OFFLINE": offline}))
    assert status == 0, output


def test_a_model_that_cannot_be_reached_is_one_message(tmp_path, closed_port):
    write_project(tmp_path, model="nobody/nothing")
    status, output = finish(start(tmp_path, env=os.environ | closed_port))
    assert (status, output.count("ERROR"), "Traceback" in output) == (2, 1, False)
    assert "nobody/nothing" in output


@pytest.mark.parametrize("name", ["marian-mini", "wav2vec2-mini"])
def test_an_export_holds_no_path_of_this_machine(exported, name):
    folder = exported(name)
    paths = [REPOSITORY, folder.parent, sys.prefix, Path(torch.__file__).parents[1], "site-packages", '.py", line']
    files = {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}
    assert any(file.suffix == ".onnx" for file in files)
    assert not [(file.name, path) for file in files for path in paths if str(path).encode() in files[file]]


def test_metadata_is_stripped_from_branches_and_functions_too():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "own" : 1]>
        graph (bool flag, float[1] x) => (float[1] y) <float[1] weight = {1.0}> {
            y = If (flag) <
                then_branch = one () => (float[1] a) { a = own.Shift (x) },
                else_branch = other () => (float[1] b) { b = Add (x, weight) }>
        }
        <domain: "own", opset_import: ["" : 18]>
        Shift (x) => (y) { one = Constant <value = float {1.0}> ()  y = Add (x, one) }""")

    def mark(part):
        for field, value in part.ListFields():
            if field.message_type:
                for child in [value] if hasattr(value, "ListFields") else value:
                    mark(child)
        if hasattr(part, "doc_string"):
            part.doc_string = "/home/someone/model.py"
        if hasattr(part, "metadata_props"):
            part.metadata_props.add(key="trace", value="/home/someone/model.py")

    mark(model)
    stripped = ir.from_proto(model)
    torch_graph.strip_metadata(stripped)
    assert "someone" not in str(ir.to_proto(stripped))
