"""What runs inside a worker. Importing this module imports no torch; opening a pipeline does."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy

from harness.arrays import Tensors
from harness.cases.case import Case
from harness.cases.item import Item
from harness.engine.cache import Cache
from harness.errors import CannotCheckError
from harness.pipelines.passes import pack, unpack
from harness.pipelines.protocols import Candidate, Reference
from harness.specs import CandidateSpec, Demands, GraphRole, ReferenceSpec, Settings
from harness.trace import CandidateProfile, Lint, Location, Noise, Record, ReferenceProfile, Trace

T = TypeVar("T")
_opened: dict[str, Any] = {}
"""This worker's pipeline. A worker lives for one phase, so it never holds two."""


def _once(name: str, make: Callable[[], T]) -> T:
    if name not in _opened:
        _opened[name] = make()
    opened: T = _opened[name]
    return opened


def vet(model: Path, settings: Settings, demands: Demands) -> None:
    from harness.pipelines.vetting import vetted_family

    vetted_family(model, settings, demands)


@dataclass(frozen=True)
class Tasks:
    reference: ReferenceSpec
    cache: Cache
    threads: int

    def _store(self, name: str, tensors: Tensors) -> None:
        self.cache.put(name, safetensors.numpy.save({key: np.asarray(x, order="C") for key, x in tensors.items()}))

    def _load(self, name: str) -> Tensors:
        if (stored := self.cache.get(name)) is None:
            raise CannotCheckError("a cache entry was deleted or damaged during the run. Run again.")
        return safetensors.numpy.load(stored)

    def _native(self) -> Reference:
        from harness.pipelines.lone_graph import LoneGraph
        from harness.pipelines.native import Native

        spec = self.reference
        return _once("native", lambda: LoneGraph(spec, self.threads) if spec.graph else Native(spec))

    def reference_profile(self, seed: Case, tensors_name: str) -> ReferenceProfile:
        profile, tensors = self._native().profile(seed)
        self._store(tensors_name, tensors)
        return profile

    def reference_trace(self, item: Item, passes_name: str) -> Trace:
        start = time.perf_counter()
        trace, passes = self._native().run(item)
        self._store(passes_name, pack(passes))
        trace.seconds = time.perf_counter() - start
        return trace

    def noise(self, passes_name: str) -> Noise:
        return Noise(value=self._native().noise(unpack(self._load(passes_name))))

    def stages(self, passes_name: str, stages_name: str) -> Record:
        passes = unpack(self._load(passes_name))
        self._native().add_stages(passes)
        self._store(stages_name, pack(passes))
        return Record()

    def merge(self, weights_name: str, save_to: Path | None) -> Record:
        from harness.pipelines.merging import merged_weights

        self._store(weights_name, merged_weights(self.reference, save_to))
        return Record()

    def export(self, checkpoint: Path, role: GraphRole, folder: Path) -> Record:
        from harness.pipelines.exporting import exportable_graphs, graph_file_name

        graphs = _once("export", lambda: exportable_graphs(self.reference, checkpoint))
        if role in graphs:
            graphs[role].export(folder / graph_file_name(role, len(graphs)))
        return Record()

    def _candidate(self, spec: CandidateSpec, profile: ReferenceProfile) -> Candidate:
        return _once("candidate", lambda: self._open_candidate(spec, profile))

    def _open_candidate(self, spec: CandidateSpec, profile: ReferenceProfile) -> Candidate:
        if spec.kind == "rewrite":
            from harness.pipelines.rewrite import Rewrite

            return Rewrite(spec, self.reference, self.threads)
        from harness.pipelines.checkpoint import Checkpoint
        from harness.pipelines.decoder_graphs import DecoderGraphs
        from harness.pipelines.frame_graph import FrameGraph
        from harness.pipelines.outside import Outside

        if spec.kind == "graphs":
            return (FrameGraph if profile.is_single_pass else DecoderGraphs)(
                spec, self.reference, profile, self.threads
            )
        return Outside(spec, profile) if spec.kind == "outside" else Checkpoint(spec, self.reference, profile)

    def profile(self, spec: CandidateSpec, profile: ReferenceProfile, tensors_name: str) -> CandidateProfile:
        return self._candidate(spec, profile).profile(self._load(tensors_name))

    def trace(self, spec: CandidateSpec, profile: ReferenceProfile, item: Item, passes_name: str | None) -> Trace:
        start = time.perf_counter()
        trace = self._candidate(spec, profile).run(item, unpack(self._load(passes_name)) if passes_name else [])
        trace.seconds = time.perf_counter() - start
        return trace

    def locate(self, spec: CandidateSpec, profile: ReferenceProfile, item: Item, stages_name: str) -> Location:
        return self._candidate(spec, profile).locate(item, unpack(self._load(stages_name)))

    def lint(self, spec: CandidateSpec, weights_name: str | None) -> Lint:
        from harness.graphs.lint import NO_TWIN, lint
        from harness.pipelines.weights import FINGERPRINTS

        known = self._load(weights_name)[FINGERPRINTS] if weights_name else None
        lines = lint(spec.graph_files, known, spec.limits.is_reduced)
        for said in lines.values():
            if not self.reference.adapter and any(NO_TWIN in line for line in said):
                said.append("If the export has an adapter merged into it, give it as `adapter`.")
        return Lint(lines=lines)
