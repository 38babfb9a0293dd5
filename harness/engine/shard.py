"""Runs some cases of a suite through its pipelines: `native`, each candidate, then the follow-ups."""

from dataclasses import dataclass

from harness.cases.case import Case
from harness.cases.item import Item
from harness.engine.cache import Cache
from harness.engine.candidate_run import CandidateRun
from harness.engine.plan import Plan
from harness.engine.reference_run import ReferenceRun
from harness.engine.workshop import Workshop
from harness.judge.follow_up import cases_to_locate, cases_to_measure, other_beam_results
from harness.progress import Progress
from harness.results import NATIVE
from harness.trace import Evidence


@dataclass(frozen=True)
class Shard:
    plan: Plan
    cases: list[Case]
    probes: frozenset[str] | None
    """None for all."""

    def has_probe(self, name: str) -> bool:
        return self.probes is None or name in self.probes


def run_shard(shard: Shard, cache: Cache, workers: int | None, progress: Progress) -> Evidence:
    with cache.in_use():
        shop = Workshop(shard.plan, shard.cases, cache, workers, progress)
        native = ReferenceRun(shop)
        reference = native.run(
            [Item(case, is_sampled=case.id in shard.plan.sampled) for case in shard.cases], shard.has_probe
        )
        evidence = Evidence(reference=reference, pipelines={NATIVE: native.traces})

        candidates = [CandidateRun(shop, spec, native, reference) for spec in shard.plan.candidates]
        for candidate in candidates:
            candidate.run()
            evidence.pipelines[candidate.spec.name] = candidate.traces

        evidence.noise = native.noise(cases_to_measure(evidence, shard.plan.candidates))
        for candidate in candidates:
            candidate.traces.beam_gaps = native.beam_gaps(other_beam_results(evidence, candidate.spec))
            candidate.explain(cases_to_locate(evidence, candidate.spec))
        return evidence
