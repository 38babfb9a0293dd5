"""A suite with every file found, vetted and hashed, before any model is loaded."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from harness.cases.case import Case
from harness.config import Artefact, Config, Extra, Suite
from harness.engine import sources
from harness.engine.cache import Cache, key
from harness.engine.machine import software_key
from harness.engine.outline import Outline
from harness.engine.watch import Watch
from harness.engine.workers import start_importing
from harness.errors import CannotCheckError
from harness.families import read_json
from harness.graphs.discovery import assign_roles, without_other_variants
from harness.specs import CandidateSpec, GraphFile, Limits, Precision, ReferenceSpec, Settings

_HALF: dict[object, Precision] = {"float16": "fp16", "bfloat16": "bf16"}
_GRAPH_FILE = TypeAdapter(GraphFile)


@dataclass
class Plan:
    reference: ReferenceSpec
    limits: Limits
    cases: list[Case]
    candidates: list[CandidateSpec] = field(default_factory=list)
    inputs: dict[str, str] = field(default_factory=dict)
    """A digest of each case's input."""
    seconds: dict[str, float] = field(default_factory=dict)
    artefacts: dict[str, dict[str, str]] = field(default_factory=dict)
    """The SHA-256 of the files of `model`, `adapter` and each of the user's candidates."""
    weights_size: int = 0
    """In fp32."""
    watch: Watch = field(default_factory=Watch)


def read_graph(file: Path, cache: Cache) -> GraphFile:
    sources.require_real(file)
    name = key("signature", software_key(), cache.digest(file))
    if stored := cache.get(name):
        graph = replace(_GRAPH_FILE.validate_json(stored), path=file)
    else:
        start_importing(loads_models=False)
        from harness.graphs.signature import read_signature

        graph = read_signature(file)
        cache.put(name, _GRAPH_FILE.dump_json(graph))
    if missing := [sidecar for sidecar in graph.sidecars if not (file.parent / sidecar).is_file()]:
        raise CannotCheckError(f"{file}: its external data file {missing[0]} is missing. Copy it beside the graph.")
    return graph


def input_digests(cases: list[Case], digest: Callable[[Path], str]) -> dict[str, str]:
    files = {path: digest(path) for path in {case.path for case in cases if case.path}}
    return {
        case.id: key(case.path and files[case.path], case.offset, case.duration, case.source_text) for case in cases
    }


def _stored_precision(folder: Path) -> Precision:
    config = read_json(folder / "config.json")
    return _HALF.get(config.get("dtype") or config.get("torch_dtype"), "fp32")


class Planner:
    def __init__(self, config: Config, name: str, cache: Cache) -> None:
        self._root, self._suite, self._cache = config.root, config.suites[name], cache
        self._artefacts: dict[str, dict[str, str]] = {}
        self._watch = Watch()
        self._digest = partial(self._watch.digest, cache=cache)

    def plan(self, outline: Outline) -> Plan:
        seconds, inputs = self._inspect(outline.cases)
        reference = self._reference()
        plan = Plan(
            reference, _limits(self._suite, self._suite, "fp32"), outline.cases, [], inputs, seconds, self._artefacts
        )
        plan.candidates = [self._candidate(name, reference) for name in outline.pipelines[1:]]
        plan.watch = self._watch
        _require_references(plan)
        if reference.graph:
            plan.weights_size = reference.model.stat().st_size
        else:
            stored = sum(file.stat().st_size for file in sources.weight_files(reference.model))
            plan.weights_size = stored * (1 if _stored_precision(reference.model) == "fp32" else 2)
        return plan

    def _inspect(self, cases: list[Case]) -> tuple[dict[str, float], dict[str, str]]:
        seconds, inputs, problems = {}, input_digests(cases, self._digest), []
        for case in cases:
            if case.kind != "audio":
                continue
            name = key("seconds", software_key(), inputs[case.id])
            if not (known := self._cache.get(name)):
                start_importing(loads_models=True)
                from harness.cases.audio import inspect_audio

                try:
                    known = str(inspect_audio(case)).encode()
                except CannotCheckError as error:
                    problems.append(str(error))
                    continue
                self._cache.put(name, known)
            seconds[case.id] = float(known)
        if problems:
            raise CannotCheckError("\n".join(problems))
        return seconds, inputs

    def _record(self, role: str, folder: Path, files: list[Path]) -> None:
        for file in files:
            sources.require_real(file)
        self._artefacts[role] = {
            file.relative_to(folder).as_posix() if file.is_relative_to(folder) else f"../{file.name}": self._digest(
                file
            )
            for file in sorted(set(files))
        }

    def _weights(self, role: str, setting: str, name: str, revision: str | None = None) -> Path:
        folder = sources.weights_folder(setting, name, self._root, revision)
        self._record(role, folder, sources.config_files(folder) + sources.weight_files(folder))
        return folder

    def _reference(self) -> ReferenceSpec:
        suite = self._suite
        settings = Settings(**{setting.name: getattr(suite, setting.name) for setting in fields(Settings)})
        if (file := sources.local(suite.model, self._root)).is_file():
            graph = read_graph(file, self._cache)
            self._record("model", file.parent, _with_sidecars([graph]))
            return ReferenceSpec(file, None, settings, graph)
        model = self._weights("model", "model", suite.model, suite.revision)
        shipped = model if (model / "adapter_config.json").exists() else None
        return ReferenceSpec(
            model, self._weights("adapter", "adapter", suite.adapter) if suite.adapter else shipped, settings
        )

    def _candidate(self, name: str, reference: ReferenceSpec) -> CandidateSpec:
        suite = self._suite
        table: Artefact = suite.extra.get(name, suite)
        spec = CandidateSpec(
            name,
            "graphs",
            "",
            self._root,
            _limits(table, suite, table.precision),
            timeout=table.timeout or suite.timeout,
        )
        if providers := table.providers or suite.providers:
            spec = replace(spec, providers=tuple(providers))
        if isinstance(table, Extra):
            if table.python or table.command:
                label = table.python or Path((table.command or [""])[0]).name
                return replace(
                    spec, kind="outside", description=label, python=table.python, command=tuple(table.command or ())
                )
            if table.merged:
                folder = self._weights(name, "merged", table.merged)
                return replace(spec, kind="checkpoint", description=table.merged, folder=folder, checkpoint=folder)
            spec = replace(spec, user_graphs=table.graphs)
        if table.onnx and name not in ("merged", "manual"):
            return self._export(spec, table, reference)
        return self._from_checkpoint(spec, reference, table is suite)

    def _export(self, spec: CandidateSpec, table: Artefact, reference: ReferenceSpec) -> CandidateSpec:
        assert table.onnx
        folder, paths = sources.graph_paths(table.onnx, self._root, table.variant)
        graphs = without_other_variants([read_graph(path, self._cache) for path in paths], table.variant)
        label = table.onnx + (f" ({table.variant})" if table.variant else "")
        spec = replace(
            spec, description=label + (", with your graphs" if spec.user_graphs else ""), graph_files=tuple(graphs)
        )
        if reference.graph:
            if len(graphs) != 1:
                raise CannotCheckError(f"onnx: {folder} holds {len(graphs)} graphs. Name the rewritten file itself.")
            spec = replace(spec, kind="rewrite")
        else:
            assign_roles(graphs)
            spec = replace(spec, folder=folder)
        parts = [part for parts in spec.user_graphs.values() for part in parts if part.endswith(".onnx")]
        graphs += [read_graph(self._root / part, self._cache) for part in parts]
        configs = [file for place in spec.config_folders for file in sources.config_files(place)]
        self._record(spec.name, folder, configs + _with_sidecars(graphs))
        return spec

    def _from_checkpoint(self, spec: CandidateSpec, reference: ReferenceSpec, on_ladder: bool) -> CandidateSpec:
        """The rungs that we make ourselves, from the user's merged checkpoint or our own."""
        suite, is_merged = self._suite, spec.name == "merged"
        spec = replace(spec, checkpoint=reference.model, builds_merge=bool(reference.adapter))
        precision: Precision = "fp32"
        if suite.merged:
            folder = self._weights("merged", "merged", suite.merged)
            spec = replace(spec, checkpoint=folder, builds_merge=False, folder=folder if is_merged else None)
            # Beside an `onnx` folder, `precision` is about that, and about the checkpoint only if it says the same.
            if not suite.onnx or _stored_precision(folder) == suite.precision:
                precision = suite.precision
        if on_ladder:
            spec = replace(spec, limits=replace(spec.limits, precision=precision))
        if is_merged:
            return replace(spec, kind="checkpoint", description=suite.merged or "merged, saved and loaded again")
        if spec.name == "onnx":
            return replace(spec, description="our export", builds_export=True, derived_from=("merged", "manual"))
        return replace(
            spec,
            description="torch graphs" + (", with your graphs" if spec.user_graphs else ""),
            derived_from=("merged",),
        )


def _require_references(plan: Plan) -> None:
    for spec in plan.candidates:
        is_judged_by_wer = spec.kind == "outside" and spec.limits.precision != "fp32"
        if is_judged_by_wer and all(case.reference_text is None for case in plan.cases):
            raise CannotCheckError(
                f"{spec.name}: with `precision`, a whole runtime is judged by WER alone, and no clip has a "
                "reference text. Add the texts, or leave out `precision`."
            )


def _limits(table: Artefact, suite: Suite, precision: Precision) -> Limits:
    """A further pipeline inherits what it does not set."""
    inherited = ("tolerance", "allow_ties", "max_wer_increase", "max_wer")
    return Limits(
        precision, **{name: getattr(table if name in table.model_fields_set else suite, name) for name in inherited}
    )


def _with_sidecars(graphs: list[GraphFile]) -> list[Path]:
    return [file for graph in graphs for file in (graph.path, *(graph.path.parent / name for name in graph.sidecars))]
