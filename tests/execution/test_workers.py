"""Faults of a candidate become findings, and faults of the gate leave nothing harmful behind."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import textwrap

import pytest

from benchmarks.faults.edits import scale
from devkit.projects import edited_json, hear_ctrl_c, results_in, update_json, write_clips
from tests.projects import EQUIV, finish, has_ended, own_model, record, run, start, wait_until, write_project

APP = """
    import ctypes, os, signal, subprocess, sys
    from pathlib import Path

    def _start_child():
        child = subprocess.Popen(["sleep", "600"])
        (Path(__file__).parent / "pids" / str(child.pid)).touch()

    def raises(text):
        raise RuntimeError("out of order")

    def exits(text):
        os._exit(3)

    def segfaults(text):
        _start_child()
        ctypes.string_at(0)

    def is_killed(text):
        os.kill(os.getpid(), signal.SIGKILL)

    def hangs(text):
        _start_child()
        ctypes.PyDLL(None).sleep(600)  # with the interpreter's lock held

    def works(text):
        return "Good morning."
"""


@pytest.fixture
def pids(tmp_path):
    """Gives the processes that the app has started."""
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))
    (tmp_path / "pids").mkdir()
    return lambda: [int(file.name) for file in (tmp_path / "pids").iterdir()]


def verdict(folder):
    return results_in(folder).verdict


def test_each_fault_is_a_finding_and_the_rest_still_runs(tmp_path, pids):
    write_clips(tmp_path, "es_1")
    record(tmp_path)
    expected = {
        "raises": "RuntimeError: out of order (app.py:10)",
        "exits": "status 3",
        "segfaults": "SIGSEGV",
        "is_killed": "memory",
        "hangs": "it hung\nno answer within 2 s",
        "command": "no answer within 2 s",
    }
    extra = {name: {"python": f"app:{name}"} for name in [*expected, "works"]}
    extra["command"] = {"command": ["sh", "-c", "sleep 600 & touch pids/$!", "{text}"]}
    for name in ("hangs", "command"):
        extra[name]["timeout"] = 2
    write_project(tmp_path, extra=extra, pipelines=list(extra))
    outcome = run(tmp_path)
    assert outcome.status == 1
    assert {found.pipeline: expected[found.pipeline] in found.message for found in outcome.findings} == dict.fromkeys(
        expected, True
    )
    assert outcome.suite.pipelines["works"].verdict == "pass"
    assert len(pids()) == 3
    wait_until(lambda: all(map(has_ended, pids())))


def test_a_candidate_that_always_dies_is_one_finding_and_is_given_up(tmp_path, pids):
    write_clips(tmp_path, *(f"es_{number}" for number in range(1, 9)))
    record(tmp_path)
    write_project(tmp_path, extra={"app": {"python": "app:segfaults"}}, pipelines=["app"])
    outcome = run(tmp_path, "--workers", "1")
    assert [len(finding.cases) for finding in outcome.findings] == [8]
    assert len(pids()) < 8


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=lambda how: how.name)
def test_a_run_that_is_cut_short_leaves_no_harm_and_resumes(tmp_path, pids, monkeypatch, how):
    golden = record(tmp_path)
    before = golden.read_bytes()
    monkeypatch.setenv("EQUIV_CACHE", str(tmp_path / "cache"))
    write_project(tmp_path, extra={"app": {"python": "app:hangs"}}, pipelines=["app"])
    gate = start(tmp_path, "--update", start_new_session=True, preexec_fn=hear_ctrl_c)
    wait_until(pids)
    started = [child.pid for child in gate.children(recursive=True)]
    # A terminal sends Ctrl-C to the whole group.
    (os.killpg if how == signal.SIGINT else os.kill)(gate.pid, how)
    status, output = finish(gate)
    wait_until(lambda: all(map(has_ended, started)))
    assert status == (130 if how == signal.SIGINT else -how)
    assert "Traceback" not in output
    assert (verdict(tmp_path), golden.read_bytes()) == ("error", before)
    write_project(tmp_path)
    resumed = run(tmp_path)
    assert (resumed.status, resumed.suite.pipelines["native"].computed) == (0, 0)


def test_a_disk_that_takes_no_more_leaves_the_old_golden_and_no_passing_report(tmp_path):
    golden = record(tmp_path)
    with edited_json(golden) as table:
        del table["cases"]["es_1"]
    before = golden.read_bytes()
    gate = start(tmp_path, "--update", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)))
    status, output = finish(gate)
    assert (status, "cannot be written" in output, "Traceback" in output) == (2, True, False)
    assert [file.read_bytes() for file in golden.parent.iterdir()] == [before]
    assert all("Could not be checked" in file.read_text("utf-8") for file in (tmp_path / "reports").iterdir())
    assert run(tmp_path, "--update").status == 0


def test_the_users_files_are_not_taken_for_libraries(tmp_path):
    for name in ("harness", "torch", "onnx", "tokenize", "sentencepiece", "multiprocessing"):
        (tmp_path / f"{name}.py").write_text("open('imported', 'w'); raise RuntimeError")
    # The user's own commands still find the modules beside them.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "words.py").write_text("GREETING = 'Good morning.'")
    (tmp_path / "bin" / "app.py").write_text("import words; print(words.GREETING)")
    write_clips(tmp_path, "es_1")
    write_project(tmp_path, extra={"app": {"command": [sys.executable, "bin/app.py", "{text}"]}}, pipelines=["app"])
    status, output = finish(start(tmp_path, "--update", "--no-cache"))
    assert status == 0, output
    assert not (tmp_path / "imported").exists()


OUT_OF_MEMORY = """
from transformers import MarianMTModel

class Own(MarianMTModel):
    def __call__(self, *arguments, **named):
        is_long = named.get("input_ids") is not None and named["input_ids"].shape[1] > 100
        is_jittered = self.get_encoder().get_input_embeddings()._forward_hooks
        if is_long or is_jittered:
            raise MemoryError
        return super().__call__(*arguments, **named)
"""


def test_a_reference_that_runs_out_of_memory_skips_no_probe_and_blames_no_candidate(tmp_path, exported):
    model = own_model(tmp_path)
    (model / "own.py").write_text(OUT_OF_MEMORY)
    update_json(model / "config.json", auto_map={"AutoModelForSeq2SeqLM": "own.Own"})
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    write_project(tmp_path, model="model", trust_remote_code=True)
    probed = subprocess.run([EQUIV, "check", "--update"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (probed.returncode, "the reference cannot run probe:longest" in probed.stdout) == (2, True), probed.stdout

    scale(shutil.copytree(exported("marian-mini") / "onnx", tmp_path / "onnx") / "decoder.onnx", "logits", 1.001)
    write_project(tmp_path, model="model", trust_remote_code=True, onnx="onnx", pipelines=["onnx"])
    status, output = finish(start(tmp_path, "--update", env=environment))
    assert (status, "ran out of memory" in output) == (2, True), output
