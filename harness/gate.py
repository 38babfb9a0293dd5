"""Checks one suite, from its config to its result. `equiv` and the pytest plugin both call this."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import filterfalse

from harness.clips.case import is_probe
from harness.clips.validation import former_ids, nfc
from harness.errors import CannotCheckError, explain
from harness.execution.cache import Cache, open_cache
from harness.goldens import golden_header, read_golden, with_current_ids
from harness.judge.suite import Checked, SuiteFacts, SuiteJudge
from harness.phases.attachments import Attachments
from harness.phases.shard import Shard, run_shard
from harness.progress import Progress
from harness.results import SuiteResult
from harness.suite.config import Config
from harness.suite.options import WHOLE, Options, Selection
from harness.suite.plan import Plan, Planner, outline
from harness.trace import Observations
from harness.wording import nearest

_SHARD_CASES = 128
_SHARDS_ON_A_CLUSTER = 16


def check_suite(
    config: Config, name: str, options: Options, progress: Progress, selection: Selection = WHOLE
) -> Checked:
    try:
        with open_cache(options.cache) as cache:
            return _check(config, name, options, _prefixed(f"{name}: ", progress), selection, cache)
    except Exception as error:
        return Checked(result=SuiteResult(verdict="error", error=explain(error), model=config.suites[name].model))


def _check(
    config: Config, name: str, options: Options, progress: Progress, selection: Selection, cache: Cache
) -> Checked:
    # Suite and cases: which files, pipelines and clips there are. No model is loaded in this process.
    suite, golden_file = config.suites[name], config.golden_path(name)
    golden = read_golden(golden_file) if golden_file else None
    whole = outline(config, name)
    former = former_ids(whole.cases)
    selection = replace(selection, cases=frozenset(former.get(case, nfc(case)) for case in selection.cases))
    _require_known(filterfalse(is_probe, selection.cases), [case.id for case in whole.cases])
    plan = Planner(config, name, cache).plan(replace(whole, pipelines=list(filter(selection.runs, whole.pipelines))))
    attachments = Attachments(config, name, plan, options, cache)
    if selection.all_cases:
        attachments.prepare()

    # Recordings and traces: the reference, then each candidate, in workers.
    observations = _observe(plan, options, progress, selection, cache)

    # Findings.
    no_probes = [] if options.probes else ["No edge cases were run (--no-probes)."]
    header = SuiteResult(
        complete=selection == WHOLE,
        model=suite.model,
        settings=suite.model_dump(exclude_defaults=True),
        not_checked=whole.not_checked + plan.not_checked + no_probes,
        stand_ins=plan.stand_ins,
        artefacts=plan.artefacts,
        golden=golden_header(suite, plan.artefacts),
    )
    facts = SuiteFacts(
        name=name,
        cases=plan.cases,
        inputs=plan.inputs,
        limits=plan.limits,
        candidates=plan.candidates,
        normaliser=suite.normaliser,
        header=header,
        has_golden_file=bool(golden_file),
        golden=golden and with_current_ids(golden, plan.cases),
        updates_golden=options.update and header.complete,
        accept_regression=options.accept_regression,
    )
    _require_known(filter(is_probe, selection.cases), [probe.id for probe in observations.reference.probes])
    return attachments.added_to(SuiteJudge(facts, observations).judge(), observations.reference)


def _require_known(wanted: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(set(wanted) - set(known)):
        raise CannotCheckError(f"--case: the suite has no case {unknown[0]!r}{nearest(unknown[0], list(known))}")


def _shards(plan: Plan, options: Options, selection: Selection) -> Iterator[Shard]:
    cases = [case for case in plan.cases if selection.all_cases or case.id in selection.cases]
    chosen = None if selection.all_probes else frozenset(filter(is_probe, selection.cases))
    size = min(_SHARD_CASES, max(4, len(cases) // _SHARDS_ON_A_CLUSTER)) if options.scheduler else _SHARD_CASES
    for start in range(0, len(cases) or 1, size):
        probes = chosen if options.probes and not start else frozenset()
        yield Shard(plan, cases[start : start + size], probes, options.diagnosis)


def _observe(plan: Plan, options: Options, progress: Progress, selection: Selection, cache: Cache) -> Observations:
    shards = list(_shards(plan, options, selection))

    def locally() -> Iterator[Observations]:
        for number, shard in enumerate(shards, start=1):
            part = f"shard {number} of {len(shards)}, " if len(shards) > 1 else ""
            yield run_shard(shard, cache, options.workers, _prefixed(part, progress))
            if number < len(shards):
                cache.prune()

    if options.scheduler:
        from harness.execution.cluster import run_on_cluster

        parts = run_on_cluster(
            options.scheduler, [partial(run_shard, shard) for shard in shards], options.cache, options.workers, progress
        )
    else:
        parts = locally()
    observations = next(parts)
    for part in parts:
        observations.absorb(part)
    return observations


def _prefixed(prefix: str, progress: Progress) -> Progress:
    return lambda label, done, total: progress(prefix + label, done, total)
