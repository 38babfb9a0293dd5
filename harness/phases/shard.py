"""Runs some cases of a suite through its pipelines: `native`, each candidate, then what explains a failure."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from pydantic import BaseModel

from harness.clips.case import Case
from harness.clips.probes import Item
from harness.crashes import Crash
from harness.errors import CannotCheckError
from harness.execution.cache import Cache
from harness.execution.memo import Job, finished
from harness.judge.candidate import criterion_for
from harness.judge.criterion import Criterion
from harness.phases.context import PROFILE, Builds, Context, checkpoint_of
from harness.phases.tasks import Stored
from harness.progress import Progress
from harness.results import NATIVE
from harness.specs import CandidateSpec, CheckpointSpec, GraphsSpec
from harness.suite.plan import Plan
from harness.trace import (
    CandidateProfile,
    Diagnosis,
    Lint,
    Location,
    Measure,
    Observations,
    PipelineTraces,
    ReferenceProfile,
    SiteSearch,
    Trace,
    Window,
)


@dataclass(frozen=True)
class Shard:
    plan: Plan
    cases: list[Case]
    probes: frozenset[str] | None
    """None for all."""
    diagnoses: bool = True

    def has_probe(self, name: str) -> bool:
        return self.probes is None or name in self.probes


def run_shard(shard: Shard, cache: Cache, workers: int | None, progress: Progress) -> Observations:
    with cache.in_use():
        context = Context(shard.plan, shard.cases, cache, workers, progress)
        native = ReferencePhase(context)
        reference = native.run(
            [Item(case, is_sampled=case.id in shard.plan.sampled) for case in shard.cases], shard.has_probe
        )
        observations = Observations(reference=reference, pipelines={NATIVE: native.traces})

        candidates = [CandidatePhase(context, spec, native, reference) for spec in shard.plan.candidates]
        for candidate in candidates:
            candidate.run()
            observations.pipelines[candidate.spec.name] = candidate.traces

        # What each criterion needs to know, now that it has seen the traces.
        criteria = [criterion_for(observations, spec) for spec in shard.plan.candidates]
        observations.noise = native.noise(sorted({case for criterion in criteria for case in criterion.needs_noise()}))
        for candidate, criterion in zip(candidates, criteria, strict=True):
            candidate.traces.beam_gaps = native.beam_gaps(criterion.beams_to_score())
            candidate.explain(criterion.cases_to_locate())
            # A fault that it has from the pipeline that it was made from has been looked for there.
            if shard.diagnoses and not any(
                observations.pipelines[name].diagnosis
                for name in candidate.spec.derived_from
                if name in observations.pipelines
            ):
                candidate.diagnose(criterion)
            candidate.explain_texts(criterion.texts_to_explain())
        return observations


class ReferencePhase:
    def __init__(self, context: Context) -> None:
        self._context, self._tasks, self._memo = context, context.tasks, context.memo
        self._seed = Item(context.plan.seed)
        self._tensors = context.keys.reference("tensors", self._seed)
        self._profile_job = Job(
            context.keys.reference("profile", self._seed),
            partial(self._tasks.reference_profile, self._seed.case, self._tensors),
            context.time_limit(),
        )
        self._on_disk: set[str] = set()
        self.items: dict[str, Item] = {}
        self.traces = PipelineTraces()

    def run(self, items: list[Item], wants_probe: Callable[[str], bool]) -> ReferenceProfile:
        profile: BaseModel | None = self._memo.known(ReferenceProfile, self._profile_job.key)
        jobs = ({} if profile else {PROFILE: self._profile_job}) | self._jobs_for(items)
        # The profile tells which probes there are. They go to the same workers, which have the model loaded.
        with self._context.workers() as workers:
            results = self._required(self._memo.compute(workers, self._context.label(NATIVE, jobs), jobs))
            profile = results.pop(PROFILE, profile)
            assert isinstance(profile, ReferenceProfile)
            probes = [Item(self._seed.case, probe) for probe in profile.probes if wants_probe(probe.id)]
            jobs = self._jobs_for(probes)
            results |= self._required(self._memo.compute(workers, self._context.label(NATIVE, jobs), jobs))
        self.traces.add_computed(results)
        self._on_disk |= set(results)
        return profile

    def _required(self, results: dict[str, BaseModel]) -> dict[str, BaseModel]:
        """Without the reference there is no verdict on any candidate."""
        for name, result in results.items():
            if isinstance(result, Crash):
                if name == PROFILE:
                    raise CannotCheckError(f"model: the reference cannot be run: {result.message}")
                raise self.items[name].cannot_run(result.message)
        return results

    def _compute(self, label: str, jobs: dict[str, Job]) -> dict[str, BaseModel]:
        return self._required(self._context.compute(self._context.label(label, jobs), jobs))

    def _job(self, name: str, key: str | None, run: Callable[[], BaseModel]) -> Job:
        return Job(key, run, self._context.time_limit(self._context.plan.seconds.get(name, 0.0)))

    def _jobs_for(self, items: list[Item]) -> dict[str, Job]:
        """Gives the jobs for those whose traces are not in the cache."""
        self.items |= {item.id: item for item in items}
        known, missing = self._memo.recall(Trace, {item.id: self._key("trace", item.id) for item in items})
        self.traces.add_reused(known)
        return {name: self._trace_job(name) for name in missing}

    def _key(self, what: str, name: str) -> str:
        return self._context.keys.reference(what, self.items[name])

    def _trace_job(self, name: str) -> Job:
        run = partial(self._tasks.reference_trace, self.items[name], self._key("recording", name))
        return self._job(name, self._key("trace", name), run)

    # Tensors are large and evicted first, so each of the next three makes them again if it must.
    # They give the names under which the cache has them.

    def sketches(self) -> str:
        if self._memo.lacks(self._tensors):
            self._compute(NATIVE, {PROFILE: self._profile_job})
        return self._tensors

    def _stored(self, what: str, name: str) -> Stored:
        return Stored(self._key(what, name), len(self.traces.traces[name].windows))

    def _is_evicted(self, stored: Stored) -> bool:
        return any(self._memo.lacks(stored.call(number)) for number in range(stored.calls))

    def recordings(self, names: Iterable[str]) -> dict[str, Stored]:
        stored = {name: self._stored("recording", name) for name in names}
        evicted = [name for name, one in stored.items() if name not in self._on_disk and self._is_evicted(one)]
        self._compute(NATIVE, {name: self._trace_job(name) for name in evicted})
        self._on_disk.update(stored)
        return stored

    def with_stages(self, names: Iterable[str]) -> dict[str, Stored]:
        stored = {name: self._stored("stages", name) for name in names}
        plain = self.recordings(name for name, one in stored.items() if self._is_evicted(one))
        jobs = {name: self._job(name, None, partial(self._tasks.stages, plain[name], stored[name])) for name in plain}
        self._compute("preparing to locate a fault", jobs)
        return stored

    def noise(self, names: Iterable[str]) -> dict[str, float]:
        keys = {name: self._key("noise", name) for name in names}
        return self._measure("measuring noise", keys, lambda name, at: partial(self._tasks.noise, self.items[name], at))

    def beam_gaps(self, results: Mapping[str, list[list[int]]]) -> dict[str, float]:
        keys = {name: self._key(f"gap to {paths}", name) for name, paths in results.items()}
        return self._measure(
            "scoring beams", keys, lambda name, at: partial(self._tasks.beam_gap, self.items[name], at, results[name])
        )

    def _measure(
        self, label: str, keys: dict[str, str], task: Callable[[str, Stored], Callable[[], BaseModel]]
    ) -> dict[str, float]:
        known, missing = self._memo.recall(Measure, keys)
        jobs = {name: self._job(name, keys[name], task(name, at)) for name, at in self.recordings(missing).items()}
        known |= finished(Measure, self._compute(label, jobs))
        return {name: measure.value for name, measure in known.items()}


class CandidatePhase:
    def __init__(
        self, context: Context, spec: CandidateSpec, native: ReferencePhase, reference: ReferenceProfile
    ) -> None:
        self._context, self._tasks, self._memo, self._builds = context, context.tasks, context.memo, Builds(context)
        self._native, self._reference = native, reference
        self._profile_key = context.keys.candidate("profile", spec, Item(context.plan.seed))
        self.spec = spec
        self.traces = PipelineTraces(profile=CandidateProfile(gives_logits=spec.gives_logits))

    @cached_property
    def _ready(self) -> CandidateSpec:
        """Merging and exporting are slow, so they wait until a job needs them."""
        return self._builds.ready(self.spec)

    def _key(self, what: str, name: str | None = None) -> str | None:
        return self._context.keys.candidate(what, self.spec, None if name is None else self._native.items[name])

    def _timeout(self, name: str) -> float:
        """Generous, as a worker's first job also loads the model."""
        native, gigabytes = self._native.traces.traces.get(name), self._context.plan.weights_size / 1e9
        return self.spec.timeout or 60 + 120 * gigabytes + 50 * (native.seconds if native else 0)

    def run(self) -> None:
        try:
            self._run()
        except CannotCheckError as error:
            self.traces.error = str(error)

    def _run(self) -> None:
        known, missing = self._memo.recall(Trace, {name: self._key("trace", name) for name in self._comparable()})
        self.traces.add_reused(known)
        profile: BaseModel | None = self._memo.known(CandidateProfile, self._profile_key)
        if jobs := ({} if profile else {PROFILE: self._profile_job()}) | self._trace_jobs(missing):
            results = self._context.compute(
                self._context.label(self.spec.name, jobs), jobs, loads_models=bool(checkpoint_of(self._ready))
            )
            profile = results.pop(PROFILE, profile)
            self.traces.add_computed(results)
        profile = (
            CandidateProfile(crash=profile, gives_logits=self.spec.gives_logits)
            if isinstance(profile, Crash)
            else profile
        )
        assert isinstance(profile, CandidateProfile)
        self.traces.profile = profile

    def _comparable(self) -> list[str]:
        """What `native` could run. The probe that runs to the length limit goes first, as it takes longest."""
        items = [
            item
            for name, item in self._native.items.items()
            if self._native.traces.traces[name].windows and (self.spec.gives_logits or not item.probe)
        ]
        return [item.id for item in sorted(items, key=lambda item: not (item.probe and item.probe.steps is None))]

    def _profile_job(self) -> Job:
        # A merge leaves the sketches behind, so it goes before asking for them.
        ready = self._ready
        sketches = [self._builds.weights()] if self.spec.shows_weights else []
        sketches += [] if isinstance(self.spec, CheckpointSpec) else [self._native.sketches()]
        run = partial(self._tasks.profile, ready, self._reference, self._context.plan.seed, sketches)
        return Job(self._profile_key, run, self._timeout(PROFILE))

    def _trace_jobs(self, names: list[str]) -> dict[str, Job]:
        recordings = self._native.recordings(names if self.spec.gives_logits else ())
        jobs = {}
        for name in names:
            run = partial(
                self._tasks.trace,
                self._ready,
                self._reference,
                self._native.items[name],
                recordings.get(name, Stored("", 0)),
            )
            jobs[name] = Job(self._key("trace", name), run, self._timeout(name))
        return jobs

    def explain(self, cases: list[str]) -> None:
        # The failure stands without its explanation.
        with suppress(CannotCheckError):
            self._locate(cases)
        if cases and isinstance(self.spec, GraphsSpec) and (self.spec.graph_files or self.spec.builds_export):
            with suppress(CannotCheckError):
                self._lint()

    def diagnose(self, criterion: Criterion) -> None:
        """Ranks quantised nodes, or finds the first module that differs. The failure stands without either."""
        if self.traces.error:
            return
        found = Diagnosis()
        try:
            if cases := criterion.cases_to_rank():
                found = self.traces.diagnosis = self._diagnosis("ranking the quantised nodes of", cases, None)
            if search := criterion.site_search():
                ranking, found = found, self._diagnosis("finding the faulty module of", [search.case], search)
                self.traces.diagnosis = ranking.model_copy(update={"site": found.site}) if ranking.kl else found
        except CannotCheckError as error:
            self.traces.profile.not_checked.append(f"The search for the faulty module did not finish: {error}")

    def _diagnosis(self, label: str, cases: list[str], search: SiteSearch | None) -> Diagnosis:
        key = self._key(f"diagnosis {search!r} {[self._key('', name) for name in cases]}")
        if known := self._memo.known(Diagnosis, key):
            return known.model_copy(update={"case": cases[0]})
        stored = [(self._native.items[name], at) for name, at in self._native.recordings(cases).items()]
        run = (
            partial(self._tasks.site, self._ready, self._reference, *stored[0], search)
            if search
            else partial(self._tasks.ranking, self._ready, self._reference, stored)
        )
        results = self._context.compute(
            f"{label} {self.spec.name}", {PROFILE: Job(key, run, 5 * self._timeout(cases[0]))}
        )
        if isinstance(found := results[PROFILE], Crash):
            raise CannotCheckError(found.message)
        assert isinstance(found, Diagnosis)
        return found.model_copy(update={"case": cases[0]})

    def explain_texts(self, cases: list[str]) -> None:
        keys = {name: self._key("on its features", name) for name in cases}
        known, missing = self._memo.recall(Window, keys)
        run = partial(self._tasks.native_on_features_of, self.spec)
        jobs = {name: Job(keys[name], partial(run, self._native.items[name]), self._timeout(name)) for name in missing}
        # Without an answer, the difference is reported as unexplained.
        with suppress(CannotCheckError):
            known |= finished(Window, self._context.compute(f"giving native the features of {self.spec.name}", jobs))
        self.traces.native_on_its_features = {name: window.text for name, window in known.items()}

    def _locate(self, cases: list[str]) -> None:
        known, missing = self._memo.recall(Location, {name: self._key("location", name) for name in cases})
        jobs = {}
        for name, stages in self._native.with_stages(missing).items():
            run = partial(self._tasks.locate, self._ready, self._reference, self._native.items[name], stages)
            jobs[name] = Job(self._key("location", name), run, 3 * self._timeout(name))
        results = self._context.compute(f"locating the fault in {self.spec.name}", jobs)
        self.traces.locations = known | finished(Location, results)

    def _lint(self) -> None:
        lint: BaseModel | None = self._memo.known(Lint, self._key("lint"))
        if not lint:
            weights = None if self._context.plan.reference.graph else self._builds.weights()
            job = Job(self._key("lint"), partial(self._tasks.lint, self._ready, weights), self._context.time_limit())
            lint = self._context.compute(f"linting {self.spec.name}", {PROFILE: job})[PROFILE]
        if isinstance(lint, Lint):
            self.traces.lint = lint.lines
