"""The pytest plugin. Every pytest run imports this, so it imports the gate only when that is asked for."""

import re
from pathlib import Path

import pytest

from harness.switches import SWITCHES

_NAME = "equivalence"
_FILE = f"{_NAME}.toml"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup(_NAME, "the equivalence gate, run with -m equivalence")
    for name, declaration in SWITCHES.items():
        group.addoption(f"--equiv-{name}", **declaration)


def _asked_for_file(config: pytest.Config) -> Path | None:
    here = config.invocation_params.dir
    given: str | None = config.getoption("equiv_config")
    named = [
        path
        for argument in config.args
        if (path := here / argument.partition("::")[0]).name == Path(given or _FILE).name
    ]
    if named:
        return named[0]
    wanted = re.sub(r"\bnot\s*(\([^()]*\)|\s\w+)", "", config.getoption("markexpr"))
    if _NAME not in re.split(r"[\s()]+", wanted):
        if config.getoption("equiv_update"):
            raise pytest.UsageError("--equiv-update records only when the gate runs: add -m equivalence")
        return None
    if given:
        return here / given
    # Without an ini file, pytest's root is wherever it was started.
    folders = [config.rootpath, here, *([] if config.inipath else here.parents)]
    return next((folder / _FILE for folder in folders if (folder / _FILE).exists()), config.rootpath / _FILE)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_NAME}: a test of the equivalence gate")
    if not config.getoption("help") and (file := _asked_for_file(config)):
        from harness.pytest_gate.session import GateSession

        config.pluginmanager.register(GateSession(config, file.parent.resolve() / file.name), "equivalence-session")
