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
from harness.specs import CandidateSpec, GraphRole, ReferenceSpec
from harness.trace import CandidateProfile, Lint, Location, Measure, Record, ReferenceProfile, Trace

T = TypeVar("T")
_opened: dict[str, Any] = {}
"""This worker's pipeline. A worker lives for one phase, so it never holds two."""


def _once(name: str, make: Callable[[], T]) -> T:
    if name not in _opened:
        _opened[name] = make()
    opened: T = _opened[name]
    return opened


def vet(reference: ReferenceSpec) -> None:
    from harness.pipelines.vetting import vetted_family

    vetted_family(reference)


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

    def _set_up_torch(self, runs_user_code: bool = False) -> None:
        from harness.pipelines import kernels

        kernels.configure(runs_user_code or self.reference.settings.trust_remote_code)

    def _native(self) -> Reference:
        from harness.pipelines.lone_graph import LoneGraph
        from harness.pipelines.native import Native

        spec = self.reference
        self._set_up_torch()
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

    def noise(self, item: Item, passes_name: str) -> Measure:
        return Measure(value=self._native().noise(item, unpack(self._load(passes_name))))

    def beam_gap(self, item: Item, passes_name: str, paths: list[list[int]]) -> Measure:
        from harness.pipelines.native import Native

        native = self._native()
        assert isinstance(native, Native)
        return Measure(value=native.beam_gap(item, unpack(self._load(passes_name)), paths))

    def stages(self, passes_name: str, stages_name: str) -> Record:
        passes = unpack(self._load(passes_name))
        self._native().add_stages(passes)
        self._store(stages_name, pack(passes))
        return Record()

    def merge(self, weights_name: str, save_to: Path | None) -> Record:
        from harness.pipelines.merging import merged_weights

        self._set_up_torch()
        self._store(weights_name, merged_weights(self.reference, save_to))
        return Record()

    def export(self, checkpoint: Path, role: GraphRole, folder: Path) -> Record:
        from harness.pipelines.exporting import exportable_graphs, graph_file_name

        self._set_up_torch()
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

        if spec.kind != "outside":
            self._set_up_torch(spec.runs_user_code)
        if spec.kind == "graphs":
            return (FrameGraph if profile.is_single_pass else DecoderGraphs)(
                spec, self.reference, profile, self.threads
            )
        return Outside(spec, profile) if spec.kind == "outside" else Checkpoint(spec, self.reference, profile)

    def profile(
        self, spec: CandidateSpec, profile: ReferenceProfile, seed: Case, tensors_name: str
    ) -> CandidateProfile:
        return self._candidate(spec, profile).profile(seed, self._load(tensors_name))

    def trace(self, spec: CandidateSpec, profile: ReferenceProfile, item: Item, passes_name: str | None) -> Trace:
        start = time.perf_counter()
        trace = self._candidate(spec, profile).run(item, unpack(self._load(passes_name)) if passes_name else [])
        trace.seconds = time.perf_counter() - start
        return trace

    def locate(self, spec: CandidateSpec, profile: ReferenceProfile, item: Item, stages_name: str) -> Location:
        return self._candidate(spec, profile).locate(item, unpack(self._load(stages_name)))

    def lint(self, spec: CandidateSpec, weights_name: str | None) -> Lint:
        from harness.graphs.lint import Fingerprints, lint
        from harness.pipelines.weights import BASE, FINGERPRINTS, MERGED

        known = None
        if weights_name:
            sketches = self._load(weights_name)
            base = sketches[FINGERPRINTS + BASE] if self.reference.adapter else None
            known = Fingerprints(sketches[FINGERPRINTS + MERGED], base)
        return Lint(lines=lint(spec.graph_files, known, spec.limits.is_reduced))
