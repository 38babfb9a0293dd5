"""The whole gate with its jobs run in the test's own process, which for a tiny model is many times quicker."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from devkit.projects import write_suite
from harness.crashes import Crash
from harness.errors import CannotCheckError
from harness.gate import check_suite
from harness.phases import tasks
from harness.phases.context import Context
from harness.suite.config import load_config
from harness.suite.options import Options


def _run(jobs, timeout=None):
    for name, job in jobs.items():
        try:
            with torch.no_grad():
                result = job()
        except CannotCheckError:
            raise
        except Exception as error:
            result = Crash.of(error)
        yield name, result


@contextmanager
def _workers(context, loads_models=True):
    try:
        yield SimpleNamespace(run=_run)
    finally:
        tasks._opened.clear()


def check_here(folder, probes=False, **table):
    write_suite(folder, **table)
    config = load_config(folder / "equivalence.toml")
    # Without the file, the suite needs no golden.
    config = type(config)(config.root, config.suites)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Context, "workers", _workers)
        patch.setattr("harness.suite.inventory.start_importing", lambda **_: None)
        # It would change torch's kernels for every later test.
        patch.setattr(tasks.Tasks, "_set_up_torch", lambda *_: None)
        return check_suite(config, "suite", Options(folder / "reports", probes=probes, audio=False), lambda *_: None)
