"""Makes the artefacts that the user did not give: a merged checkpoint and an ONNX export."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.engine.inventory import read_graph
from harness.engine.memo import Job
from harness.engine.workshop import Workshop
from harness.errors import CannotCheckError
from harness.specs import CandidateSpec, GraphRole
from harness.trace import Crash, Record

_ROLES: tuple[GraphRole, ...] = ("decoder", "encoder", "embed")


class Builds:
    def __init__(self, shop: Workshop) -> None:
        self._shop, self._tasks, self._keys, self._memo = shop, shop.tasks, shop.keys, shop.memo

    def _make(self, label: str, jobs: Mapping[str, Callable[[], Record]]) -> None:
        """The user did not give these files, so a crash here is no verdict on their model."""
        results = self._shop.compute(
            label, {name: Job(None, job, self._shop.time_limit()) for name, job in jobs.items()}
        )
        for name in jobs:
            if isinstance(crash := results[name], Crash):
                raise CannotCheckError(f"{label} the {name} failed: {crash.message}")

    def weights(self) -> str:
        """The name of the sketches of base plus adapter."""
        if self._memo.lacks(self._keys.weights):
            self._make("reading", {"weights": partial(self._tasks.merge, self._keys.weights, None)})
        return self._keys.weights

    def merged(self) -> Path:
        cache, name = self._memo.cache, self._keys.merged_folder()
        if not (folder := cache.folder(name)):
            with cache.filling(name) as folder:
                self._make("merging", {"weights": partial(self._tasks.merge, self._keys.weights, folder)})
        return folder

    def checkpoint(self, spec: CandidateSpec) -> Path:
        assert spec.checkpoint
        return self.merged() if spec.builds_merge else spec.checkpoint

    def exported(self, spec: CandidateSpec) -> Path:
        cache, name = self._memo.cache, self._keys.exported_folder()
        if not (folder := cache.folder(name)):
            export = partial(self._tasks.export, self.checkpoint(spec))
            with cache.filling(name) as folder:
                self._make("exporting", {role: partial(export, role, folder) for role in _ROLES})
        return folder

    def ready(self, spec: CandidateSpec) -> CandidateSpec:
        """The candidate with the paths of what had to be made for it."""
        if spec.builds_export:
            files = sorted(self.exported(spec).glob("*.onnx"))
            return replace(spec, checkpoint=None, graph_files=tuple(read_graph(f, self._memo.cache) for f in files))
        return replace(spec, checkpoint=self.checkpoint(spec)) if spec.checkpoint else spec
