"""Turns each pipeline of a suite into the spec of what to open."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from harness.errors import CannotCheckError, require_installed
from harness.execution.cache import Cache
from harness.files import relative
from harness.graphs.discovery import (
    graphs_in_use,
    is_merged_in_name_only,
    plain_stand_ins,
    without_other_variants,
    without_spectrogram,
)
from harness.model_files import config_files
from harness.specs import (
    CPU,
    CandidateSpec,
    CheckpointSpec,
    ClientSpec,
    ExternalSpec,
    GraphsSpec,
    Limits,
    Precision,
    ReferenceSpec,
    RewriteSpec,
)
from harness.suite import sources
from harness.suite.config import Artefact, Extra, Suite
from harness.suite.inventory import Inventory, read_graph, signature, with_sidecars


class _Common(TypedDict):
    name: str
    root: Path
    limits: Limits
    timeout: float | None


def limits_of(table: Artefact, suite: Suite, precision: Precision) -> Limits:
    """A further pipeline inherits what it does not set."""
    inherited = ("tolerance", "allow_ties", "max_wer_increase", "max_wer", "max_kl")
    return Limits(
        precision, **{name: getattr(table if name in table.model_fields_set else suite, name) for name in inherited}
    )


class Candidates:
    def __init__(self, suite: Suite, reference: ReferenceSpec, root: Path, files: Inventory, cache: Cache) -> None:
        self._suite, self._reference, self._root, self._files, self._cache = suite, reference, root, files, cache
        self._graphs_found: dict[str, tuple[Path, list[Path]]] = {}
        self._graphs_run = {reference.model}
        self._cacheless: list[str] = []
        self.stand_ins: list[str] = []
        # A client asks for its artefact's spec, whose files need not be found and hashed again.
        self.spec = functools.cache(self._spec)

    def not_checked(self) -> list[str]:
        lines = []
        for name, (folder, graphs) in self._graphs_found.items():
            if left := [relative(graph, folder) for graph in graphs if graph not in self._graphs_run]:
                lines.append(f"These graphs of {name} were not run: {', '.join(left)}.")
        return lines + list(dict.fromkeys(self._cacheless))

    def _spec(self, name: str) -> CandidateSpec:
        suite = self._suite
        if name in suite.clients:
            return self._client(name, self.spec(suite.clients[name]))
        table: Artefact = suite.extra.get(name, suite)
        limits = limits_of(table, suite, table.precision)
        common = _Common(name=name, root=self._root, limits=limits, timeout=table.timeout or suite.timeout)
        if name in suite.folders or (isinstance(table, Extra) and table.folders):
            runtime = name if table is suite else next(iter(table.folders))
            require_installed(runtime)
            common["limits"] = replace(limits, runtime=runtime)
            folder = self._files.whole_folder(name, sources.Named(runtime, label := table.folders[runtime]))
            return CandidateSpec(
                **common, runtime=runtime, description=label, folder=folder, runtime_options=table.runtime_options
            )
        graphs = GraphsSpec(**common, providers=tuple(table.providers or suite.providers or [CPU]))
        if not isinstance(table, Extra):
            return self._export(graphs, table) if name == "onnx" and suite.onnx else self._built_in(common, graphs)
        if table.python or table.command:
            label = table.python or Path((table.command or [""])[0]).name
            return ExternalSpec(**common, description=label, python=table.python, command=tuple(table.command or ()))
        if table.merged:
            folder = self._checkpoint(name, table.merged)
            return CheckpointSpec(**common, description=table.merged, folder=folder, checkpoint=folder)
        graphs = replace(graphs, user_graphs=table.graphs)
        return (
            self._export(graphs, table) if table.onnx else self._torch_graphs(graphs, "torch graphs, with your graphs")
        )

    def _client(self, name: str, artefact: CandidateSpec) -> ClientSpec:
        table: Artefact = self._suite.extra.get(artefact.name, self._suite)
        assert table.client
        require_installed(table.client)
        self._files.artefacts[name] = self._files.artefacts[artefact.name]
        return ClientSpec(
            name=name,
            description=f"{artefact.description}, from audio to text",
            limits=artefact.limits,
            timeout=artefact.timeout,
            derived_from=(artefact.name,),
            client=table.client,
            artefact=artefact,
            variant=table.variant,
        )

    def _merged_folder(self) -> Path | None:
        return self._checkpoint("merged", self._suite.merged) if self._suite.merged else None

    def _checkpoint(self, pipeline: str, name: str) -> Path:
        return self._files.weights(pipeline, sources.Named("merged", name, language=self._reference.settings.language))

    def _torch_graphs(self, spec: GraphsSpec, description: str) -> GraphsSpec:
        """Of the user's merged checkpoint, or of our own."""
        folder, reference = self._merged_folder(), self._reference
        return replace(
            spec,
            description=description,
            checkpoint=folder or reference.model,
            builds_merge=bool(reference.adapter and not folder),
            derived_from=("merged",),
        )

    def _built_in(self, common: _Common, graphs: GraphsSpec) -> CandidateSpec:
        suite, folder = self._suite, self._merged_folder()
        # Beside an export, `precision` is about that, and about the checkpoint only if it is stored so.
        is_declared = folder and (
            not (suite.onnx or suite.folders) or sources.stored_precision(folder) == suite.precision
        )
        common["limits"] = limits_of(suite, suite, suite.precision if is_declared else "fp32")
        manual = self._torch_graphs(replace(graphs, limits=common["limits"]), "torch graphs")
        if graphs.name == "merged":
            description = suite.merged or "merged, saved and loaded again"
            return CheckpointSpec(
                **common,
                description=description,
                folder=folder,
                checkpoint=manual.checkpoint,
                builds_merge=manual.builds_merge,
            )
        if graphs.name == "onnx":
            return replace(manual, description="our export", builds_export=True, derived_from=("merged", "manual"))
        return manual

    def _export(self, spec: GraphsSpec, table: Artefact) -> GraphsSpec:
        assert table.onnx
        folder, paths, found = sources.graph_paths(
            table.onnx, self._root, table.variant, lambda graph: signature(graph, self._cache).sidecars
        )
        files = without_other_variants([read_graph(path, self._cache) for path in paths], table.variant)
        files = without_spectrogram(files)
        label = table.onnx + (f" ({table.variant})" if table.variant else "")
        label += ", with your graphs" if spec.user_graphs else ""
        spec = replace(
            spec, description=label, graph_files=tuple(files), folder=folder, runtime_options=table.runtime_options
        )
        if self._reference.graph:
            if len(files) != 1:
                raise CannotCheckError(f"onnx: {folder} holds {len(files)} graphs. Name the rewritten file itself.")
            spec = RewriteSpec(
                name=spec.name,
                description=label,
                limits=spec.limits,
                timeout=spec.timeout,
                graph_files=spec.graph_files,
                providers=spec.providers,
                runtime_options=spec.runtime_options,
            )
        run = files if self._reference.graph else graphs_in_use(files)
        parts = [self._root / part for parts in spec.user_graphs.values() for part in parts if part.endswith(".onnx")]
        self._graphs_found[table.onnx] = folder, found
        self._graphs_run |= {*parts, *(file.path for file in run)}
        self.stand_ins += [f"{file.path.name} for {table.variant}" for file in plain_stand_ins(run, table.variant)]
        self._cacheless += [
            f"{file.path.name} is named as a merged decoder, but takes no cache: each step runs all tokens again."
            for file in filter(is_merged_in_name_only, run)
        ]
        configs = [file for place in spec.config_folders for file in config_files(place)]
        self._files.record(
            spec.name, folder, configs + with_sidecars(files + [read_graph(p, self._cache) for p in parts])
        )
        return spec
