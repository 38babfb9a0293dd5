"""Runs a command as a user would, and measures its time and the peak memory of all its processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import tomli_w

from harness.results import Results

EQUIV = [sys.executable, "-m", "harness", "check"]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "equivalence"]


@dataclass(frozen=True)
class Measured:
    status: int
    seconds: float
    peak_bytes: int
    output: str


def _memory(root: psutil.Process) -> int:
    """Proportional set size, so that pages which processes share count once."""
    total = 0
    with suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def measure(command: Sequence[object], folder: Path, cache: Path, watch_memory: bool = False) -> Measured:
    """Watching memory takes time from the command, so it is left out where only time matters."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak = time.perf_counter(), 0
        environment = os.environ | {"EQUIV_CACHE": str(cache)}
        process = psutil.Popen(
            list(map(str, command)), cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT
        )
        while watch_memory and process.poll() is None:
            peak = max(peak, _memory(process))
            time.sleep(0.3)
        status, seconds = process.wait(), time.perf_counter() - start
        output.seek(0)
        return Measured(status, seconds, peak, output.read())


def expect(status: int, run: Measured) -> Measured:
    if run.status != status:
        sys.exit(f"expected exit status {status}, got {run.status}:\n{run.output}")
    return run


def write_suite(folder: Path, **table: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    plain = json.loads(json.dumps({"suites": {"suite": table}}, default=str))
    (folder / "equivalence.toml").write_text(tomli_w.dumps(plain), encoding="utf-8")


def read_rows(manifest: Path) -> list[dict[str, object]]:
    """With absolute paths, so that they can be written elsewhere."""
    rows = [json.loads(line) for line in manifest.read_text(encoding="utf-8").splitlines()]
    home = manifest.absolute().parent
    return [
        row | ({"audio_filepath": str(home / row["audio_filepath"])} if "audio_filepath" in row else {}) for row in rows
    ]


def write_rows(file: Path, rows: Iterable[Mapping[str, object]]) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def results_in(folder: Path) -> Results:
    return Results.model_validate_json((folder / "reports" / "results.json").read_bytes())


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print_row(*["---"] * len(cells))
