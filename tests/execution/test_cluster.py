"""A real Dask scheduler with two worker processes, all on the loopback interface."""

import json
import subprocess
import sys
import textwrap

import pytest

from devkit.projects import write_clips
from harness.execution.machine import shared_software
from tests.projects import record, run, wait_until, write_project

LOCAL = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
# On one case, the first time, it kills the Dask worker that it is running under.
APP = """
    import json, os, signal
    from pathlib import Path
    import psutil

    def translate(text):
        here = Path(__file__).parent
        if "gato" in text and not (here / "killed").exists():
            (here / "killed").touch()
            workers = json.loads((here / "workers.json").read_text())
            os.kill(next(p.pid for p in psutil.Process().parents() if p.pid in workers), signal.SIGKILL)
        return "Good morning."
"""


@pytest.fixture
def scheduler(tmp_path):
    def dask(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, *LOCAL, "--scheduler-file", "scheduler.json"]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    file = tmp_path / "scheduler.json"
    workers = [dask("worker", "--no-nanny", "--nthreads", "1", "--local-directory", ".") for _ in range(2)]
    processes = [*workers, dask("scheduler", "--port", "0")]
    try:
        (tmp_path / "workers.json").write_text(json.dumps([worker.pid for worker in workers]))
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))
        yield json.loads(file.read_text())["address"], workers
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_losing_a_worker_changes_no_verdict_and_loses_no_case(tmp_path, scheduler):
    address, workers = scheduler
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))
    write_clips(tmp_path, *(f"es_{number}" for number in range(1, 9)))
    record(tmp_path)
    write_project(tmp_path, pipelines=["manual", "app"], extra={"app": {"python": "app:translate"}})
    remote = run(tmp_path, "--scheduler", address, "--no-cache")
    assert [worker.poll() is None for worker in workers].count(True) == 1, remote.output
    local = run(tmp_path)
    assert (remote.status, remote.causes) == (1, [("app", "text")])
    assert remote.findings == local.findings
    for name, pipeline in local.suite.pipelines.items():
        assert remote.suite.pipelines[name].cases == pipeline.cases
        assert len(pipeline.cases) == 8


def test_workers_with_other_software_or_none_at_all(tmp_path, scheduler, monkeypatch):
    address, workers = scheduler
    write_project(tmp_path)
    # This machine is the one with the other version.
    monkeypatch.setattr("harness.execution.cluster.shared_software", lambda: shared_software() | {"torch": "1.0"})
    outcome = run(tmp_path, "--scheduler", address)
    assert (outcome.status, "not 1.0. Install the same versions" in outcome.output) == (2, True), outcome.output

    for worker in workers:
        worker.kill()
        worker.wait()
    monkeypatch.setattr("harness.execution.cluster._NO_WORKER_SECONDS", 1)
    outcome = run(tmp_path, "--scheduler", address)
    assert (outcome.status, "has workers" in outcome.output) == (2, True), outcome.output


def test_an_address_that_is_none(tmp_path):
    write_project(tmp_path)
    outcome = run(tmp_path, "--scheduler", "nonsense://127.0.0.1:1")
    assert outcome.status == 2
    assert "--scheduler" in outcome.output
