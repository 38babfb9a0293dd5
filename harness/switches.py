"""The options of a run, declared once for `equiv` and for pytest."""

from argparse import ArgumentTypeError
from typing import Any


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _switch(description: str) -> dict[str, Any]:
    return {"action": "store_true", "help": description}


SWITCHES: dict[str, dict[str, Any]] = {
    "config": {"metavar": "FILE", "help": "the suites' file (default: equivalence.toml)"},
    "report": {"metavar": "DIR", "help": "where the reports go (default: reports, beside the suites' file)"},
    "update": _switch("record the goldens"),
    "accept-regression": _switch("record even though WER has risen"),
    "workers": {"metavar": "N", "type": positive, "help": "worker processes (default: by cores and memory)"},
    "scheduler": {"metavar": "ADDRESS", "help": "run on the workers of this Dask scheduler"},
    "no-cache": _switch("reuse nothing and keep nothing"),
    "no-probes": _switch("run only your own cases"),
    "no-diagnosis": _switch("after a failure, do not look for the faulty module or for what to keep in float"),
    "no-audio": _switch("leave the audio out of the report"),
}
