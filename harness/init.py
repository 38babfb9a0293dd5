"""`equiv init`: validates a suite made from flags, and adds it to the suites' file."""

from functools import partial
from pathlib import Path
from typing import Any

import tomli_w

from harness.crashes import Crash
from harness.errors import CannotCheckError
from harness.execution.cache import open_cache
from harness.execution.workers import Workers
from harness.files import relative, typed_path, write_atomically
from harness.phases import tasks
from harness.suite import sources
from harness.suite.config import FOLDER_RUNTIMES, Config, config_from_flags, load_config
from harness.suite.inventory import Inventory
from harness.suite.plan import Outline, outline, reference_spec

_PATH_KEYS = ("model", "clips", "adapter", "merged", "onnx", *FOLDER_RUNTIMES)


def add_suite(file: Path, flags: dict[str, Any], name: str | None) -> tuple[str, Outline]:
    flags = {_key_of(key, value, flags): value for key, value in flags.items()}
    config = config_from_flags(flags, name)
    (name,) = config.suites
    if file.exists() and name in load_config(file).suites:
        raise CannotCheckError(f"{file}: already has the suite {name!r}. Edit it there, or name this one with --suite.")
    found = outline(config, name)
    _validate(config, name, found)

    table = dict(flags)
    for key in set(_PATH_KEYS) & set(flags):
        if not (typed_path(flags[key]).is_absolute() or sources.is_hub_id(key, flags[key], config.root)):
            table[key] = relative(typed_path(flags[key]), file.parent)
    table |= config.suites[name].model_dump(include={"pipelines", "providers"}, exclude_none=True)
    before = file.read_bytes() + b"\n" if file.exists() else b"# Paths are relative to this file.\n"
    write_atomically(file, before + tomli_w.dumps({"suites": {name: table}}).encode())
    return name, found


def _key_of(key: str, value: Any, flags: dict[str, Any]) -> str:
    """A converted folder goes under its runtime's key, whichever flag for an artefact gave it."""
    if key not in ("merged", "onnx", *FOLDER_RUNTIMES):
        return key
    folder = typed_path(value)
    is_as_said = (key == "onnx" and any(folder.rglob("*.onnx"))) or (key == "merged" and sources.weight_files(folder))
    runtime = sources.converted_for(folder)
    return key if is_as_said or not runtime or runtime in flags else runtime


def converted_nearby() -> dict[str, str]:
    """The converted folders here and up to two levels below, each with its key."""
    here = Path()
    folders = sources.visible(here, filter(Path.is_dir, [*here.glob("*"), *here.glob("*/*")]))
    # Many a folder holds some XML file. IR has its weights beside it.
    return {
        folder.as_posix(): key
        for folder in folders
        if any(folder.glob("*.bin")) and (key := sources.converted_for(folder))
    }


def _validate(config: Config, name: str, found: Outline) -> None:
    """The clips, and whether the model takes them. Its weights are not fetched, and need not be there yet."""
    suite = config.suites[name]
    with open_cache(reuse=True) as cache:
        Inventory(config.root, cache).inspect(found.cases)
    model = sources.config_folder(found.model, config.root)
    if model.is_file():
        return
    adapter = sources.config_folder(found.adapter, config.root) if found.adapter else None
    job = partial(tasks.validate, reference_spec(suite, found.cases, model, adapter))
    with Workers(count=1, threads=1, loads_models=False) as workers:
        ((_, outcome),) = workers.run({name: job})
    if isinstance(outcome, Crash):
        raise CannotCheckError(f"model: its configs cannot be read: {outcome.message}")
