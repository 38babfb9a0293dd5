"""Runs a command as a user would, and measures its time and the peak memory of all its processes."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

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
