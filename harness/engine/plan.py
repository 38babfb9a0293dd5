"""A suite as the pipelines to run and the files to run them on, settled before any model is loaded."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path

from harness.cases.case import Case
from harness.cases.probes import OUR_SPEECH
from harness.config import Artefact, Config, Extra, Suite
from harness.engine import sources
from harness.engine.cache import Cache
from harness.engine.inventory import Inventory, read_graph, with_sidecars
from harness.engine.outline import Outline
from harness.engine.watch import Watch
from harness.errors import CannotCheckError
from harness.families import has_language_weights
from harness.files import relative
from harness.graphs.discovery import graphs_in_use, is_merged_in_name_only, plain_stand_ins, without_other_variants
from harness.model_files import config_files
from harness.specs import CandidateSpec, Demands, Limits, Precision, ReferenceSpec, Settings
from harness.wording import names

_SAMPLED_CASES = 4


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
    seed: Case
    """What probes are made from."""
    sampled: frozenset[str]
    """The cases that get the slower checks."""
    timeout: float | None
    not_checked: list[str]


def settings_of(suite: Suite) -> Settings:
    return Settings(**{setting.name: getattr(suite, setting.name) for setting in fields(Settings)})


def reference_spec(suite: Suite, cases: list[Case], model: Path, adapter: Path | None) -> ReferenceSpec:
    origins: dict[tuple[str | None, str | None], list[str]] = {}
    for case in cases:
        origins.setdefault((case.language, case.source_language), []).append(case.origin)
    demands = Demands(cases[0].kind, cases[0].origin, {pair: names(rows, 20) for pair, rows in origins.items()})
    spec = ReferenceSpec(model, adapter, settings_of(suite), demands)
    if model.is_file() or not has_language_weights(model, adapter):
        return spec
    if len(languages := sorted({case.language for case in cases if case.language})) > 1:
        raise CannotCheckError(
            f"clips: they are in several languages ({names(languages, 8)}). This model has other weights for each "
            "language, and a merge or an export holds those of one. Make a suite for each language."
        )
    settings = replace(spec.settings, language=next(iter(languages), None))
    return replace(spec, settings=settings, language_in_weights=True)


def _weights_size(reference: ReferenceSpec) -> int:
    if reference.graph:
        return reference.model.stat().st_size
    stored = sum(file.stat().st_size for file in sources.weight_files(reference.model))
    return stored if sources.stored_precision(reference.model) == "fp32" else 2 * stored


class Planner:
    def __init__(self, config: Config, name: str, cache: Cache) -> None:
        self._root, self._suite, self._cache = config.root, config.suites[name], cache
        self._files = Inventory(config.root, cache)
        self._graphs_found: dict[str, tuple[Path, list[Path]]] = {}
        self._graphs_run: set[Path] = set()
        self._cacheless: list[str] = []

    def plan(self, outline: Outline) -> Plan:
        seconds, inputs = self._files.inspect(outline.cases)
        reference = self._reference(outline)
        candidates = [self._candidate(name, reference) for name in outline.pipelines[1:]]
        sampled = self._sample(outline.cases, inputs)
        seed = next((case for case in sampled if self._files.holds_speech(case, inputs[case.id])), OUR_SPEECH)
        inputs.setdefault(seed.id, seed.id)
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
            seed=seed,
            sampled=frozenset(case.id for case in sampled),
            timeout=self._suite.timeout,
            not_checked=self._graphs_not_run(),
        )

    def _sample(self, cases: list[Case], inputs: dict[str, str]) -> list[Case]:
        """The first case of each language that holds speech, then the first of the others."""

        def spoken(among: list[Case]) -> Iterator[Case]:
            return (case for case in among if self._files.holds_speech(case, inputs[case.id]))

        by_language: dict[object, list[Case]] = {}
        for case in cases:
            by_language.setdefault((case.language, case.source_language), []).append(case)
        sample = [next(spoken(group), group[0]) for group in by_language.values()]
        others = (case for case in spoken(cases) if case not in sample)
        return sample + list(islice(others, max(_SAMPLED_CASES - len(sample), 0)))

    def _graphs_not_run(self) -> list[str]:
        lines = []
        for name, (folder, graphs) in self._graphs_found.items():
            if left := [relative(graph, folder) for graph in graphs if graph not in self._graphs_run]:
                lines.append(f"These graphs of {name} were not run: {', '.join(left)}.")
        return lines + self._cacheless

    def _reference(self, outline: Outline) -> ReferenceSpec:
        if (file := sources.local(outline.model.name, self._root)).is_file():
            graph = read_graph(file, self._cache)
            self._files.record("model", file.parent, with_sidecars([graph]))
            self._graphs_run.add(file)
            return replace(reference_spec(self._suite, outline.cases, file, None), graph=graph)
        model = adapter = self._files.weights("model", outline.model)
        if outline.adapter not in (None, outline.model):
            assert outline.adapter
            adapter = self._files.weights("adapter", outline.adapter, is_adapter=True)
        return reference_spec(self._suite, outline.cases, model, adapter if outline.adapter else None)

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
                folder = self._files.weights(name, sources.Named("merged", table.merged))
                return replace(spec, kind="checkpoint", description=table.merged, folder=folder, checkpoint=folder)
            spec = replace(spec, user_graphs=table.graphs)
        if table.onnx and name not in ("merged", "manual"):
            return self._export(spec, table, reference)
        return self._from_checkpoint(spec, reference, table is suite)

    def _export(self, spec: CandidateSpec, table: Artefact, reference: ReferenceSpec) -> CandidateSpec:
        assert table.onnx
        folder, paths, found = sources.graph_paths(table.onnx, self._root, table.variant)
        graphs = without_other_variants([read_graph(path, self._cache) for path in paths], table.variant)
        label = table.onnx + (f" ({table.variant})" if table.variant else "")
        spec = replace(
            spec, description=label + (", with your graphs" if spec.user_graphs else ""), graph_files=tuple(graphs)
        )
        if reference.graph:
            if len(graphs) != 1:
                raise CannotCheckError(f"onnx: {folder} holds {len(graphs)} graphs. Name the rewritten file itself.")
            spec, run = replace(spec, kind="rewrite"), graphs
        else:
            run = graphs_in_use(graphs)
            stand_ins = [f"{file.path.name} for {table.variant}" for file in plain_stand_ins(run, table.variant)]
            spec = replace(spec, folder=folder, stand_ins=tuple(stand_ins))
        self._graphs_found[table.onnx] = folder, found
        self._graphs_run |= {file.path for file in run}
        self._cacheless += [
            f"{file.path.name} is named as a merged decoder, but takes no cache: each step runs all tokens again."
            for file in run
            if is_merged_in_name_only(file)
        ]
        parts = [part for parts in spec.user_graphs.values() for part in parts if part.endswith(".onnx")]
        graphs += [read_graph(self._root / part, self._cache) for part in parts]
        self._graphs_run |= {self._root / part for part in parts}
        configs = [file for place in spec.config_folders for file in config_files(place)]
        self._files.record(spec.name, folder, configs + with_sidecars(graphs))
        return spec

    def _from_checkpoint(self, spec: CandidateSpec, reference: ReferenceSpec, on_ladder: bool) -> CandidateSpec:
        """The rungs that we make ourselves, from the user's merged checkpoint or our own."""
        suite, is_merged = self._suite, spec.name == "merged"
        spec = replace(spec, checkpoint=reference.model, builds_merge=bool(reference.adapter))
        precision: Precision = "fp32"
        if suite.merged:
            folder = self._files.weights("merged", sources.Named("merged", suite.merged))
            spec = replace(spec, checkpoint=folder, builds_merge=False, folder=folder if is_merged else None)
            # Beside an `onnx` folder, `precision` is about that, and about the checkpoint only if it says the same.
            if not suite.onnx or sources.stored_precision(folder) == suite.precision:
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


def _limits(table: Artefact, suite: Suite, precision: Precision) -> Limits:
    """A further pipeline inherits what it does not set."""
    inherited = ("tolerance", "allow_ties", "max_wer_increase", "max_wer")
    return Limits(
        precision, **{name: getattr(table if name in table.model_fields_set else suite, name) for name in inherited}
    )
