"""A user's project on the quickest miniature, and ways to edit it and to run it in a process of its own."""

import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from devkit.projects import MODELS, read_rows, write_clips, write_rows, write_suite
from tests.gate import equiv

MARIAN = MODELS / "marian-mini"
SENTENCES = ("es_1", "es_2", "es_3")
EQUIV = Path(sys.executable).with_name("equiv")


def write_project(folder, **table):
    """Only `native` runs, unless `pipelines` says otherwise."""
    if not (folder / "clips.jsonl").exists():
        write_clips(folder, *SENTENCES)
    write_suite(folder, **{"model": MARIAN, "clips": "clips.jsonl", "pipelines": ["native"], **table})


def run(folder, *switches):
    return equiv(folder, "check", "--no-probes", *switches)


def record(folder, **table):
    write_project(folder, **table)
    outcome = run(folder, "--update")
    assert outcome.status == 0, outcome.output
    return golden_file(folder)


def golden_file(folder):
    return folder / "golden" / "suite.json"


def own_model(folder):
    return shutil.copytree(MARIAN, folder / "model")


@contextmanager
def edited_rows(folder):
    file = folder / "clips.jsonl"
    rows = {row["id"]: row for row in read_rows(file)}
    yield rows
    write_rows(file, rows.values())


def start(folder, *switches, **options):
    command = [EQUIV, "check", "--no-probes", *switches]
    return psutil.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def finish(process):
    output, _ = process.communicate(timeout=300)
    return process.returncode, output


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True
