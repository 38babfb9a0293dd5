"""One candidate's share of a shard: its traces, and the follow-ups that explain a failure."""

from contextlib import suppress
from functools import cached_property, partial

from pydantic import BaseModel

from harness.clips.probes import Item
from harness.crashes import Crash
from harness.errors import CannotCheckError
from harness.execution.memo import Job, finished
from harness.phases.context import PROFILE, Builds, Context, checkpoint_of
from harness.phases.reference_phase import ReferencePhase
from harness.phases.tasks import Stored
from harness.specs import CandidateSpec, CheckpointSpec, GraphsSpec
from harness.trace import CandidateProfile, Lint, Location, PipelineTraces, ReferenceProfile, Trace, Window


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
