"""Runs the gate again and again without its cache, varying all that must not matter.

python -m benchmarks.steadiness [--config FILE]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice, product
from pathlib import Path

from benchmarks.process import EQUIV
from devkit.projects import REPOSITORY
from harness.report.phrases import headroom
from harness.results import Results

INSTRUCTIONS = {
    "default": {},
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"},
}
WORKERS, THREADS = (1, 2, 3), (1, 2, 4)


def run(config: Path, threads: int, workers: int, instructions: str) -> Results:
    with tempfile.TemporaryDirectory() as report:
        switches = [f"--config={config}", f"--report={report}", f"--workers={workers}", "--no-cache", "--no-audio"]
        environment = os.environ | INSTRUCTIONS[instructions] | {"EQUIV_THREADS": str(threads)}
        command = [*EQUIV, *switches]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode not in (0, 1):
            sys.exit(done.stdout + done.stderr)
        return Results.model_validate_json((Path(report) / "results.json").read_bytes())


def essence(results: Results) -> object:
    """The verdict, its causes, and the transcripts that a golden would hold."""
    causes = [(finding.suite, finding.pipeline, finding.stage) for finding in results.findings]
    goldens = [suite.golden.cases for suite in results.suites.values() if suite.golden]
    transcripts = [(name, case.text, case.tokens, case.stop) for cases in goldens for name, case in cases.items()]
    return results.verdict, causes, transcripts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, default=REPOSITORY / "equivalence.toml")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=1, help="how many runs share the machine")
    arguments = parser.parse_args()
    seen = []
    print("workers threads instructions verdict headroom seconds")
    settings = list(islice(cycle(product(THREADS, WORKERS, INSTRUCTIONS)), arguments.runs))
    runs = ThreadPoolExecutor(arguments.at_once).map(lambda setting: run(arguments.config, *setting), settings)
    for (threads, workers, instructions), results in zip(settings, runs, strict=True):
        seen.append(essence(results))
        margins = [one.headroom for suite in results.suites.values() for one in suite.pipelines.values()]
        least = headroom(min((margin for margin in margins if margin is not None), default=None))
        row = f"{workers:7} {threads:7} {instructions:12} {results.verdict:7} {least:>8} {results.seconds:7.1f}"
        print(row + "  differs from the first run" * (seen[-1] != seen[0]), flush=True)
    print(f"{seen.count(seen[0])} of {len(seen)} runs gave the same verdict and transcripts")
    return seen.count(seen[0]) != len(seen)


if __name__ == "__main__":
    sys.exit(main())
