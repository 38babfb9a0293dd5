"""What runs inside a worker. Importing this module imports no torch; opening a pipeline does."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import numpy as np
import safetensors.numpy

from harness.arrays import Tensors
from harness.clips.case import Case
from harness.clips.probes import Item
from harness.errors import CannotCheckError
from harness.execution.cache import Cache
from harness.recording import Call, Keep, Recording
from harness.specs import CandidateSpec, ClientSpec, GraphRole, GraphsSpec, ReferenceSpec
from harness.trace import (
    CandidateProfile,
    Diagnosis,
    Lint,
    Location,
    Measure,
    Record,
    ReferenceProfile,
    SiteSearch,
    Trace,
    Window,
)

if TYPE_CHECKING:
    from harness.compare.comparison import Comparison
    from harness.reference.lone_graph import LoneGraph
    from harness.reference.native import Native

T = TypeVar("T")
_opened: dict[str, Any] = {}
"""This worker's pipeline. A worker lives for one phase, so it never holds two."""


def _once(name: str, make: Callable[[], T]) -> T:
    if name not in _opened:
        _opened[name] = make()
    opened: T = _opened[name]
    return opened


def validate(reference: ReferenceSpec) -> None:
    from harness.reference.soundness import validated_family

    validated_family(reference)


class Stored(NamedTuple):
    """A recording in the cache, with an entry for each call."""

    name: str
    calls: int

    def call(self, number: int) -> str:
        return f"{self.name}-{number}"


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

    def _keep_in(self, name: str) -> Keep:
        numbers = count()
        return lambda call: self._store(Stored(name, 0).call(next(numbers)), call.packed())

    def _recording(self, stored: Stored) -> Recording:
        return Recording(stored.calls, lambda number: Call.unpacked(self._load(stored.call(number))))

    def _set_up_torch(self, runs_user_code: bool = False) -> None:
        from harness.execution import kernels

        kernels.configure(runs_user_code or self.reference.settings.trust_remote_code)

    def _native(self) -> "Native | LoneGraph":
        from harness.reference.lone_graph import LoneGraph
        from harness.reference.native import Native

        spec = self.reference
        self._set_up_torch()
        return _once("native", lambda: LoneGraph(spec, self.threads) if spec.graph else Native(spec))

    def reference_profile(self, seed: Case, tensors_name: str) -> ReferenceProfile:
        profile, tensors = self._native().profile(seed)
        self._store(tensors_name, tensors)
        return profile

    def reference_trace(self, item: Item, recording_name: str) -> Trace:
        return _timed(lambda: self._native().record(item, self._keep_in(recording_name)))

    def noise(self, item: Item, stored: Stored) -> Measure:
        return Measure(value=self._native().noise(item, self._recording(stored)))

    def beam_gap(self, item: Item, stored: Stored, paths: list[list[int]]) -> Measure:
        return Measure(value=cast("Native", self._native()).beam_gap(item, self._recording(stored), paths))

    def stages(self, plain: Stored, with_stages: Stored) -> Record:
        for number, call in enumerate(self._recording(plain)):
            self._store(with_stages.call(number), self._native().with_stages(call).packed())
        return Record()

    def merge(self, weights_name: str, save_to: Path | None) -> Record:
        from harness.weights.merging import merged_weights

        self._set_up_torch()
        self._store(weights_name, merged_weights(self.reference, save_to))
        return Record()

    def export(self, checkpoint: Path, role: GraphRole, folder: Path) -> Record:
        from harness.weights.merging import exportable_graphs, graph_file_name

        self._set_up_torch()
        graphs = _once("export", lambda: exportable_graphs(self.reference, checkpoint))
        if role in graphs:
            graphs[role].export(folder / (graphs[role].file_name or graph_file_name(role, len(graphs))))
        return Record()

    def _comparison(self, spec: CandidateSpec, profile: ReferenceProfile) -> "Comparison":
        from harness.compare.comparison import comparison_for
        from harness.runtimes.offers import Host

        if spec.gives_logits:
            self._set_up_torch(spec.runs_user_code)
        return _once("candidate", lambda: comparison_for(Host(spec, self.reference, profile, self.threads)))

    def profile(
        self, spec: CandidateSpec, profile: ReferenceProfile, seed: Case, sketches: list[str]
    ) -> CandidateProfile:
        tensors = {key: tensor for name in sketches for key, tensor in self._load(name).items()}
        return self._comparison(spec, profile).profile(seed, tensors)

    def trace(self, spec: CandidateSpec, profile: ReferenceProfile, item: Item, stored: Stored) -> Trace:
        return _timed(lambda: self._comparison(spec, profile).trace(item, self._recording(stored)))

    def locate(self, spec: CandidateSpec, profile: ReferenceProfile, item: Item, stored: Stored) -> Location:
        from harness.diagnose.replay import locate

        return locate(self._comparison(spec, profile), item, self._recording(stored))

    def site(
        self, spec: CandidateSpec, profile: ReferenceProfile, item: Item, stored: Stored, search: SiteSearch
    ) -> Diagnosis:
        from harness.diagnose.replay import find_site

        return find_site(self._comparison(spec, profile), item, self._recording(stored), search)

    def ranking(self, spec: CandidateSpec, profile: ReferenceProfile, cases: list[tuple[Item, Stored]]) -> Diagnosis:
        from harness.diagnose.replay import rank_quantised

        return rank_quantised(self._comparison(spec, profile), [(item, self._recording(at)) for item, at in cases])

    def native_on_features_of(self, spec: CandidateSpec, item: Item) -> Window:
        from harness.runtimes.clients import CLIENTS

        assert isinstance(spec, ClientSpec)
        client = CLIENTS[spec.client]
        return Window(text=cast("Native", self._native()).text_from(item, client.features, client.settings))

    def lint(self, spec: CandidateSpec, weights_name: str | None) -> Lint:
        from harness.diagnose.lint import Fingerprints, lint
        from harness.weights.merging import BASE, FINGERPRINTS, MERGED

        assert isinstance(spec, GraphsSpec)
        known = None
        if weights_name:
            sketches = self._load(weights_name)
            base = sketches[FINGERPRINTS + BASE] if self.reference.adapter else None
            known = Fingerprints(sketches[FINGERPRINTS + MERGED], base)
        return Lint(lines=lint(spec.graph_files, known, spec.limits.is_reduced))


def _timed(run: Callable[[], Trace]) -> Trace:
    start = time.perf_counter()
    trace = run()
    trace.seconds = time.perf_counter() - start
    return trace
