"""What the phases of a shard share: cache keys, workers, and the merge and export that we make ourselves."""

import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from harness.clips.case import PROBE_PREFIX, Case, is_probe
from harness.clips.probes import Item
from harness.crashes import Crash
from harness.errors import CannotCheckError
from harness.execution import machine
from harness.execution.cache import Cache, key
from harness.execution.machine import machine_key
from harness.execution.memo import Job, Memo
from harness.execution.workers import Workers
from harness.phases.tasks import Tasks
from harness.progress import Progress
from harness.specs import CPU, CandidateSpec, GraphRole, GraphsSpec, TorchSpec
from harness.suite.inventory import read_graph
from harness.suite.plan import Plan
from harness.wording import count

PROFILE = f"{PROBE_PREFIX}profile"
"""The name of a pipeline's one job that is no case. No case can have it, as `probe:` is reserved."""
_ROLES: tuple[GraphRole, ...] = ("decoder", "encoder", "embed")


def checkpoint_of(spec: CandidateSpec) -> Path | None:
    return spec.checkpoint if isinstance(spec, TorchSpec) else None


class Keys:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        settings = plan.reference.settings
        uses_gpu = settings.device != "cpu" or any(
            isinstance(spec, GraphsSpec) and spec.providers[0] != CPU for spec in plan.candidates
        )
        files = [plan.artefacts.get(role) for role in ("model", "adapter")]
        language = plan.reference.language_in_weights and settings.language
        # A model's own code can import or read anything, so what it computed is never reused.
        remote_code = settings.trust_remote_code and uuid.uuid4().hex
        self.weights = key("weights", machine_key(uses_gpu), files, remote_code, settings.device, language)
        self._reference = key(self.weights, asdict(settings))

    def reference(self, what: str, item: Item) -> str:
        probe = item.probe and item.probe.model_dump()
        languages = item.case.language, item.case.source_language
        return key(what, self._reference, self._plan.inputs[item.case.id], languages, item.is_sampled, probe)

    def merged_folder(self) -> str:
        return key("merged", self.weights)

    def exported_folder(self) -> str:
        gives_attentions = bool(self._plan.reference.settings.generate.get("return_token_timestamps"))
        return key("exported", self.weights, self._plan.artefacts.get("merged"), gives_attentions)

    def candidate(self, what: str, spec: CandidateSpec, item: Item | None = None) -> str | None:
        """The user's own code has no key: we cannot know what it reads."""
        if spec.runs_user_code:
            return None
        artefacts = self._plan.artefacts
        files = artefacts.get(spec.name), artefacts.get("merged") if checkpoint_of(spec) else None
        return key(what, self._reference, files, spec.identity, item and self.reference("", item))


class Context:
    def __init__(self, plan: Plan, cases: list[Case], cache: Cache, workers: int | None, progress: Progress) -> None:
        self._threads = machine.threads_per_worker(plan.weights_size)
        self._count = workers or machine.default_workers(plan.weights_size, plan.reference.settings.device)
        # Probes are made from one case of the suite, whichever shard it is in.
        unread = {case.path for case in plan.cases} - {case.path for case in (plan.seed, *cases)}
        self.plan, self.keys = plan, Keys(plan)
        self.memo = Memo(cache, progress, plan.watch.without(unread))
        self.tasks = Tasks(plan.reference, cache, self._threads)

    def time_limit(self, seconds_of_audio: float = 0.0) -> float:
        """For the reference, a merge or an export. Far above what a slow machine needs: it is there to end a hang."""
        gigabytes = self.plan.weights_size / 1e9
        return self.plan.timeout or 600 + 1200 * gigabytes + seconds_of_audio * (5 + 20 * gigabytes)

    def label(self, phase: str, jobs: Collection[str]) -> str:
        """Counts what the user gave, and not the jobs that it takes."""
        probes = sum(is_probe(name) and name != PROFILE for name in jobs)
        cases = sum(not is_probe(name) for name in jobs)
        noun = {"audio": "clip", "text": "text", "feed": "input"}[self.plan.cases[0].kind]
        return ", ".join([phase, *(count(n, what) for n, what in ((cases, noun), (probes, "probe")) if n)])

    def workers(self, loads_models: bool = True) -> Workers:
        return Workers(self._count, self._threads, loads_models)

    def compute(self, label: str, jobs: Mapping[str, Job], loads_models: bool = True) -> dict[str, BaseModel]:
        """In workers that end with these jobs."""
        with self.workers(loads_models) as workers:
            return self.memo.compute(workers, label, jobs)


class Builds:
    def __init__(self, context: Context) -> None:
        self._context, self._tasks, self._keys, self._memo = context, context.tasks, context.keys, context.memo

    def _make(self, label: str, jobs: Mapping[str, Callable[[], BaseModel]]) -> None:
        """The user did not give these files, so a crash here is no verdict on their model."""
        results = self._context.compute(
            label, {name: Job(None, job, self._context.time_limit()) for name, job in jobs.items()}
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

    def checkpoint(self, spec: TorchSpec) -> Path:
        assert spec.checkpoint
        return self.merged() if spec.builds_merge else spec.checkpoint

    def exported(self, spec: TorchSpec) -> Path:
        cache, name = self._memo.cache, self._keys.exported_folder()
        if not (folder := cache.folder(name)):
            export = partial(self._tasks.export, self.checkpoint(spec))
            with cache.filling(name) as folder:
                self._make("exporting", {role: partial(export, role, folder) for role in _ROLES})
        return folder

    def ready(self, spec: CandidateSpec) -> CandidateSpec:
        """The candidate with the paths of what had to be made for it."""
        if isinstance(spec, GraphsSpec) and spec.builds_export:
            files = sorted(self.exported(spec).glob("*.onnx"))
            return replace(spec, checkpoint=None, graph_files=tuple(read_graph(f, self._memo.cache) for f in files))
        return (
            replace(spec, checkpoint=self.checkpoint(spec)) if isinstance(spec, TorchSpec) and spec.checkpoint else spec
        )
