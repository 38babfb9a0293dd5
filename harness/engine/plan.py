"""A suite as the pipelines to run and the files to run them on, settled before any model is loaded."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from harness.cases.case import Case
from harness.config import Artefact, Config, Extra, Suite
from harness.engine import sources
from harness.engine.cache import Cache
from harness.engine.inventory import Inventory, read_graph, with_sidecars
from harness.engine.outline import Outline
from harness.engine.watch import Watch
from harness.errors import CannotCheckError
from harness.files import read_json
from harness.graphs.discovery import assign_roles, without_other_variants
from harness.specs import CandidateSpec, Demands, Limits, Precision, ReferenceSpec, Settings
from harness.wording import names

_HALF: dict[object, Precision] = {"float16": "fp16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Plan:
    reference: ReferenceSpec
    limits: Limits
    cases: list[Case]
    candidates: list[CandidateSpec]
    inputs: dict[str, str]
    """A digest of each case's input."""
    seconds: dict[str, float]
    artefacts: dict[str, dict[str, str]]
    """The SHA-256 of the files of `model`, `adapter` and each of the user's candidates."""
    weights_size: int
    """In fp32."""
    watch: Watch


def settings_of(suite: Suite) -> Settings:
    return Settings(**{setting.name: getattr(suite, setting.name) for setting in fields(Settings)})


def demands_of(cases: list[Case]) -> Demands:
    origins: dict[str, list[str]] = {}
    for case in cases:
        if case.language:
            origins.setdefault(case.language, []).append(case.origin)
    return Demands(cases[0].kind, cases[0].origin, {language: names(rows, 20) for language, rows in origins.items()})


def _stored_precision(folder: Path) -> Precision:
    config = read_json(folder / "config.json")
    return _HALF.get(config.get("dtype") or config.get("torch_dtype"), "fp32")


def _weights_size(reference: ReferenceSpec) -> int:
    if reference.graph:
        return reference.model.stat().st_size
    stored = sum(file.stat().st_size for file in sources.weight_files(reference.model))
    return stored if _stored_precision(reference.model) == "fp32" else 2 * stored


class Planner:
    def __init__(self, config: Config, name: str, cache: Cache) -> None:
        self._root, self._suite, self._cache = config.root, config.suites[name], cache
        self._files = Inventory(config.root, cache)

    def plan(self, outline: Outline) -> Plan:
        seconds, inputs = self._files.inspect(outline.cases)
        reference = self._reference(demands_of(outline.cases))
        candidates = [self._candidate(name, reference) for name in outline.pipelines[1:]]
        _require_references(candidates, outline.cases)
        return Plan(
            reference=reference,
            limits=_limits(self._suite, self._suite, "fp32"),
            cases=outline.cases,
            candidates=candidates,
            inputs=inputs,
            seconds=seconds,
            artefacts=self._files.artefacts,
            weights_size=_weights_size(reference),
            watch=self._files.watch,
        )

    def _reference(self, demands: Demands) -> ReferenceSpec:
        suite = self._suite
        settings = settings_of(suite)
        if (file := sources.local(suite.model, self._root)).is_file():
            graph = read_graph(file, self._cache)
            self._files.record("model", file.parent, with_sidecars([graph]))
            return ReferenceSpec(file, None, settings, demands, graph)
        model = self._files.weights("model", "model", suite.model, suite.revision)
        shipped = model if (model / "adapter_config.json").exists() else None
        adapter = self._files.weights("adapter", "adapter", suite.adapter) if suite.adapter else shipped
        return ReferenceSpec(model, adapter, settings, demands)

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
                folder = self._files.weights(name, "merged", table.merged)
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
        self._files.record(spec.name, folder, configs + with_sidecars(graphs))
        return spec

    def _from_checkpoint(self, spec: CandidateSpec, reference: ReferenceSpec, on_ladder: bool) -> CandidateSpec:
        """The rungs that we make ourselves, from the user's merged checkpoint or our own."""
        suite, is_merged = self._suite, spec.name == "merged"
        spec = replace(spec, checkpoint=reference.model, builds_merge=bool(reference.adapter))
        precision: Precision = "fp32"
        if suite.merged:
            folder = self._files.weights("merged", "merged", suite.merged)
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


def _require_references(candidates: list[CandidateSpec], cases: list[Case]) -> None:
    for spec in candidates:
        is_judged_by_wer = spec.kind == "outside" and spec.limits.is_reduced
        if is_judged_by_wer and all(case.reference_text is None for case in cases):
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
