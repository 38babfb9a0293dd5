"""Runs some cases of a suite through its pipelines: `native`, each candidate, then the follow-ups."""

from dataclasses import dataclass

from harness.clips.case import Case
from harness.clips.probes import Item
from harness.execution.cache import Cache
from harness.judge.candidate import criterion_for
from harness.phases.candidate_phase import CandidatePhase
from harness.phases.context import Context
from harness.phases.reference_phase import ReferencePhase
from harness.progress import Progress
from harness.results import NATIVE
from harness.suite.plan import Plan
from harness.trace import Observations


@dataclass(frozen=True)
class Shard:
    plan: Plan
    cases: list[Case]
    probes: frozenset[str] | None
    """None for all."""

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
            candidate.explain_texts(criterion.texts_to_explain())
        return observations
