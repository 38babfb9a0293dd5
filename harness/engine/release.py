"""`equiv export`: makes the artefacts, checks those very files, and only then puts them in place."""

import json
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.config import Config, Suite
from harness.engine.builds import BuildError, Builds
from harness.engine.cache import open_cache
from harness.engine.gate import Checked, check_suite
from harness.engine.options import Options
from harness.engine.outline import outline
from harness.engine.plan import Planner
from harness.engine.sources import config_files
from harness.engine.workshop import Workshop
from harness.errors import CannotCheckError
from harness.files import read_json
from harness.progress import Progress
from harness.specs import EXPORT_SETTINGS


def export_suite(config: Config, name: str, out: Path, options: Options, progress: Progress) -> Checked:
    suite = config.suites[name]
    if suite.onnx or suite.merged:
        raise CannotCheckError("export makes its own `merged` and `onnx`. To check yours, use `equiv check`.")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise CannotCheckError(f"--out: {out} is not empty. Remove it, or name another folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{out.name}-", dir=out.parent) as scratch:
        staged = Path(scratch) / "export"
        wanted = suite.model_copy(update={"pipelines": ["onnx"], "extra": {}})
        _stage(replace(config, suites={name: wanted}), name, staged, options, progress)
        places = {role: str((staged / role).absolute()) for role in ("merged", "onnx")}
        shipped = suite.model_copy(update={"pipelines": None, "extra": {}, **places})
        checked = check_suite(replace(config, suites={name: shipped}), name, options, progress)
        for role in places:
            checked.result.settings[role] = str(out / role)
            if role in checked.result.pipelines:
                checked.result.pipelines[role].description = str(out / role)
        if checked.result.verdict == "pass":
            staged.replace(out)
    return checked


def _stage(config: Config, name: str, staged: Path, options: Options, progress: Progress) -> None:
    with open_cache(options.cache) as cache, cache.in_use():
        plan = Planner(config, name, cache).plan(outline(config, name))
        builds = Builds(Workshop(plan, [], cache, options.workers, progress))
        try:
            merged, graphs = builds.merged(), builds.exported(plan.candidates[0])
        except BuildError as error:
            raise CannotCheckError(error.crash.message) from None
        copy = partial(shutil.copytree, copy_function=shutil.copyfile)
        copy(merged, staged / "merged")
        copy(graphs, staged / "onnx")
    for folder in (staged / "merged", staged / "onnx"):
        folder.chmod(staged.stat().st_mode)
        _add_configs(folder, plan.reference.model, staged / "merged", config.suites[name])


def _add_configs(folder: Path, model: Path, merged: Path, suite: Suite) -> None:
    """The merged model's own configs, and the reference's tokenizer and preprocessor."""
    sources = {file.name: file for file in (*config_files(model), *config_files(merged))}
    for name, file in sources.items():
        if not (name.startswith("adapter_") or name.endswith(".index.json") or (folder / name).exists()):
            shutil.copyfile(file, folder / name)
    generation = folder / "generation_config.json"
    if suite.generate and generation.exists():
        # The folder should decode as it was checked.
        settings = {key: value for key, value in suite.generate.items() if key != "do_sample"}
        cleared = {"max_new_tokens": None} if "max_length" in settings else {}
        generation.write_text(json.dumps(read_json(generation) | cleared | settings, indent=2), encoding="utf-8")
    told = suite.model_dump(include={"language", "system", "prompt"}, exclude_none=True)
    (folder / EXPORT_SETTINGS).write_text(json.dumps(told, ensure_ascii=False, indent=2), encoding="utf-8")
