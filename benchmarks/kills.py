"""Kills a recording at random moments, and checks each time that it has left no harm.

python -m benchmarks.kills
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from devkit.projects import CLIPS, MODELS, hear_ctrl_c

SECONDS_TO_END = 30
SECONDS_TO_RECORD = 0.03


class Recording:
    """A project whose golden lacks a case, so that recording has to replace it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._cache = folder, folder / "cache"
        self._golden, self._results = folder / "golden" / "marian-mini.json", folder / "reports" / "results.json"
        model, clips = MODELS / "marian-mini", CLIPS / "sentences.jsonl"
        self._start("init", f"--model={model}", f"--clips={clips}", "--pipelines=manual").communicate()
        self._seconds = {"cold": self._finish(), "warm": self._finish()}
        self._new, self._passing = self._golden.read_bytes(), self._results.read_bytes()
        table = json.loads(self._new)
        table["cases"].popitem()
        self._old = json.dumps(table).encode()

    def _start(self, *arguments: str) -> "subprocess.Popen[bytes]":
        return subprocess.Popen(
            [Path(sys.executable).with_name("equiv"), *(arguments or ("check", "--update"))],
            cwd=self._folder,
            env=os.environ | {"EQUIV_CACHE": str(self._cache)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=hear_ctrl_c,
        )

    def _finish(self) -> float:
        """Records, and gives the seconds that the run took once it had begun."""
        gate = self._start()
        output = gate.communicate()[0]
        if gate.returncode:
            sys.exit(f"A recording that was left alone failed:\n{output.decode()}")
        return float(json.loads(self._results.read_bytes())["seconds"]) + SECONDS_TO_RECORD

    def _left_running(self) -> list[psutil.Process]:
        """Orphans have a new parent, so they are told by the folder that they run in."""
        ours = [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == str(self._folder)]
        return psutil.wait_procs(ours, SECONDS_TO_END)[1]

    def kill(self, how: signal.Signals, cache: str, share: float) -> tuple[str, list[str]]:
        """How far the recording had come, and the harm that was found."""
        self._golden.write_bytes(self._old)
        self._results.write_bytes(self._passing)
        if cache == "cold":
            shutil.rmtree(self._cache)
        gate = self._start()
        # Until Python has started, the run has not begun.
        while gate.poll() is None and self._report() == self._passing:
            time.sleep(0.001)
        with suppress(subprocess.TimeoutExpired):
            gate.wait(share * self._seconds[cache])
        if gate.poll() is None:
            # A terminal sends Ctrl-C to the whole group.
            (os.killpg if how == signal.SIGINT else os.kill)(gate.pid, how)
        gate.wait(SECONDS_TO_END)
        golden = {self._old: "old", self._new: "new"}.get(self._golden.read_bytes(), "torn")
        passes = json.loads(self._report() or "{}").get("verdict") == "pass"
        harm = {
            "a torn golden": golden == "torn",
            "a passing report, and no new golden": passes and golden != "new",
            "a process left running": bool(self._left_running()),
        }
        self._finish()
        harm["another golden after resuming"] = self._golden.read_bytes() != self._new
        return f"golden {golden}" if gate.returncode else "", [name for name, found in harm.items() if found]

    def _report(self) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._results.read_bytes()
        return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--cold", type=float, default=0.3, help="the share of runs that start with an empty cache")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance, kills, harmed = random.Random(arguments.seed), Counter[str](), 0
    with tempfile.TemporaryDirectory() as folder:
        recording = Recording(Path(folder).resolve())
        while kills.total() < arguments.kills:
            how = chance.choice([signal.SIGKILL, signal.SIGINT])
            cache = "cold" if chance.random() < arguments.cold else "warm"
            state, harm = recording.kill(how, cache, chance.random())
            if state:
                kills[f"{how.name}, {cache} cache, {state}"] += 1
            harmed += bool(harm)
            print(f"{kills.total():3} {how.name} {cache}: {state or 'had finished'}", *harm, sep="; ", flush=True)
    print(*(f"{count:3} {kind}" for kind, count in sorted(kills.items())), sep="\n")
    print(f"{kills.total()} kills, {harmed} with harm")
    return bool(harmed)


if __name__ == "__main__":
    sys.exit(main())
