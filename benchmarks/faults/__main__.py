"""`python -m benchmarks.faults`: exits 0 if the gate catches and locates the faults, with no false alarm."""

import argparse
import logging
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterable
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from benchmarks.faults.catalogue import TRIALS
from benchmarks.faults.running import Outcome, Planted, plant
from benchmarks.faults.table import Score
from harness.report.terminal import format_error, format_finding


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the trials whose name or kind holds one of these")
    parser.add_argument("--twice", action="store_true", help="run again on the warm cache, which must find the same")
    parser.add_argument("--messages", action="store_true", help="print every finding as a user would see it")
    parser.add_argument("--exports", type=Path, help="keep the correct exports in this folder, for the next run")
    return parser.parse_args()


def _tell(outcome: Outcome, messages: bool) -> None:
    lines = [f"{'ok   ' if outcome.is_right else 'WRONG'} {outcome.trial.name}"]
    if messages or not outcome.is_right:
        lines += map(format_finding, outcome.findings)
        lines += [format_error(outcome.error)] if outcome.error else []
    print(*lines, sep="\n", file=sys.stderr)


def _run(suites: Iterable[Planted], messages: bool) -> tuple[list[Planted], list[Outcome]]:
    planted, outcomes = [], []
    for suite in suites:
        planted.append(suite)
        for outcome in suite.check():
            _tell(outcome, messages)
            outcomes.append(outcome)
    return planted, sorted(outcomes, key=lambda outcome: TRIALS.index(outcome.trial))


def main() -> int:
    arguments, start = _arguments(), time.perf_counter()
    trials = [t for t in TRIALS if any(part in f"{t.name} {t.kind}" for part in arguments.names or [""])]
    if not trials:
        sys.exit("No trial has such a name or kind.")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["EQUIV_CACHE"] = str(scratch / "cache")
        exports = (arguments.exports or scratch / "exports").absolute()
        planted, outcomes = _run(plant(trials, scratch, lambda subject: subject.export(exports)), arguments.messages)
        score = Score(outcomes)
        print(score.tables(), f"{score.totals()} {time.perf_counter() - start:.0f} s.", sep="\n\n", flush=True)
        if not arguments.twice:
            return int(not score.holds)
        start = time.perf_counter()
        again = Score(_run(planted, messages=False)[1])
        is_same = again.tables() == score.tables()
        print(f"On the warm cache: {'the same' if is_same else again.totals()}, {time.perf_counter() - start:.0f} s.")
        return int(not (score.holds and is_same))


if __name__ == "__main__":
    sys.exit(main())
