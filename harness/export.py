"""`equiv export`: makes the artefacts, checks those very files, and only then puts them in place."""

import json
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.errors import CannotCheckError
from harness.execution.cache import open_cache
from harness.families.kinds.languages import model_code
from harness.files import read_json
from harness.gate import check_suite
from harness.judge.suite import Checked
from harness.model_files import files_to_ship
from harness.phases.context import Builds, Context
from harness.progress import Progress
from harness.specs import EXPORT_SETTINGS, LONG_FORM_SETTINGS, STOCK_CONFIGS, GraphsSpec, ReferenceSpec
from harness.suite.config import Config, Suite
from harness.suite.options import Options
from harness.suite.plan import Planner, outline


def export_suite(config: Config, name: str, out: Path, options: Options, progress: Progress) -> Checked:
    suite = config.suites[name]
    if suite.onnx or suite.merged or suite.folders:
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
        if checked.result.verdict == "pass":
            staged.replace(out)
    # The report names the files where they end up.
    result = checked.result
    pipelines = {
        name: one.model_copy(update={"description": str(out / name)}) if name in places else one
        for name, one in result.pipelines.items()
    }
    settings = result.settings | {role: str(out / role) for role in places}
    return Checked(
        result=result.model_copy(update={"settings": settings, "pipelines": pipelines}), findings=checked.findings
    )


def _stage(config: Config, name: str, staged: Path, options: Options, progress: Progress) -> None:
    with open_cache(options.cache) as cache, cache.in_use():
        plan = Planner(config, name, cache).plan(outline(config, name))
        builds = Builds(Context(plan, [], cache, options.workers, progress))
        (spec,) = plan.candidates
        assert isinstance(spec, GraphsSpec)
        merged, graphs = builds.merged(), builds.exported(spec)
        copy = partial(shutil.copytree, copy_function=shutil.copyfile)
        copy(merged, staged / "merged")
        copy(graphs, staged / "onnx")
    for folder in (staged / "merged", staged / "onnx"):
        folder.chmod(staged.stat().st_mode)
        if folder.name == "onnx" and (folder / "config.json").exists():
            (folder := folder / STOCK_CONFIGS).mkdir()
        _add_configs(folder, plan.reference, staged / "merged", config.suites[name])


def _add_configs(folder: Path, reference: ReferenceSpec, merged: Path, suite: Suite) -> None:
    """The merged model's own configs, and the tokenizer and preprocessor that it was trained with."""
    for file in (*files_to_ship(merged, None), *files_to_ship(reference.model, reference.adapter)):
        if not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)
    generation = folder / "generation_config.json"
    if suite.generate and generation.exists():
        # The folder should decode as it was checked.
        settings = {
            key: value for key, value in suite.generate.items() if key not in ("do_sample", *LONG_FORM_SETTINGS)
        }
        cleared = {"max_new_tokens": None} if "max_length" in settings else {}
        generation.write_text(json.dumps(read_json(generation) | cleared | settings, indent=2), encoding="utf-8")
    told = suite.model_dump(include={"language", "source_language", "system", "prompt"}, exclude_none=True)
    if arguments := {key: value for key, value in suite.generate.items() if key in LONG_FORM_SETTINGS}:
        told["generate"] = arguments
    if reference.language_in_weights and reference.settings.language:
        told["language"] = reference.settings.language
        # Loaded with no arguments, the tokenizer must have the alphabet of the weights beside it.
        code = model_code(told["language"], read_json(folder / "vocab.json"))
        tokenizer = read_json(folder / "tokenizer_config.json") | {"target_lang": code}
        (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer, indent=2), encoding="utf-8")
    (folder / EXPORT_SETTINGS).write_text(json.dumps(told, ensure_ascii=False, indent=2), encoding="utf-8")
