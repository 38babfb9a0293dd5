"""Checks one suite, from its config to its result. Both fronts call this."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import filterfalse

from pydantic import BaseModel

from harness.cases.case import is_probe
from harness.config import Config, Suite
from harness.engine import attachments, goldens
from harness.engine.cache import Cache, open_cache
from harness.engine.options import WHOLE, Options, Selection
from harness.engine.outline import Outline, outline
from harness.engine.plan import Plan, Planner
from harness.engine.shard import Shard, run_shard
from harness.errors import CannotCheckError, explain
from harness.files import relative
from harness.judge.recording import excuse
from harness.judge.suite import Brief, SuiteJudge
from harness.progress import Progress
from harness.results import Finding, SuiteResult
from harness.trace import Evidence
from harness.wording import nearest

_SHARD_CASES = 128
_SHARDS_ON_A_CLUSTER = 16


class Checked(BaseModel):
    result: SuiteResult
    findings: list[Finding] = []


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
    suite, golden_file = config.suites[name], config.golden_path(name)
    golden = goldens.read_golden(golden_file) if golden_file else None
    whole = outline(config, name)
    _require_known(filterfalse(is_probe, selection.cases), [case.id for case in whole.cases])
    plan = Planner(config, name, cache).plan(replace(whole, pipelines=list(filter(selection.runs, whole.pipelines))))
    previews = attachments.Previews(plan, cache, len(config.suites))
    if options.audio and selection.all_cases:
        previews.prepare()

    evidence = _gather(plan, options, progress, selection, cache)
    brief = Brief(
        cases=plan.cases,
        inputs=plan.inputs,
        limits=plan.limits,
        candidates=plan.candidates,
        normaliser=suite.normaliser,
        heading=goldens.heading(suite, plan.artefacts),
        has_golden_file=bool(golden_file),
        golden=golden,
    )
    result, findings = SuiteJudge(brief, evidence).judge()
    _require_known(selection.cases, result.cases)
    _describe(result, suite, plan, whole, selection, options)
    for finding in findings:
        finding.suite = name
    if options.update and result.complete:
        findings = excuse(result, findings, options.accept_regression)

    command = ["--config", relative(config.file), "--suite", name] if config.file else options.rerun
    attachments.add_rerun_commands(result, ["equiv", "check", *command])
    if options.audio:
        previews.add_to(result)
        attachments.save_failing_probes(result, name, plan.seed, evidence.reference, options.report)
        attachments.point_to_saved_inputs(result, findings)
    return Checked(result=result, findings=findings)


def _require_known(wanted: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(set(wanted) - set(known)):
        raise CannotCheckError(f"--case: the suite has no case {unknown[0]!r}{nearest(unknown[0], list(known))}")


def _shards(plan: Plan, options: Options, selection: Selection) -> Iterator[Shard]:
    cases = [case for case in plan.cases if selection.all_cases or case.id in selection.cases]
    chosen = None if selection.all_probes else frozenset(filter(is_probe, selection.cases))
    size = min(_SHARD_CASES, max(4, len(cases) // _SHARDS_ON_A_CLUSTER)) if options.scheduler else _SHARD_CASES
    for start in range(0, len(cases) or 1, size):
        yield Shard(plan, cases[start : start + size], chosen if options.probes and not start else frozenset())


def _gather(plan: Plan, options: Options, progress: Progress, selection: Selection, cache: Cache) -> Evidence:
    shards = list(_shards(plan, options, selection))

    def locally() -> Iterator[Evidence]:
        for number, shard in enumerate(shards, start=1):
            part = f"shard {number} of {len(shards)}, " if len(shards) > 1 else ""
            yield run_shard(shard, cache, options.workers, _prefixed(part, progress))
            if number < len(shards):
                cache.prune()

    if options.scheduler:
        from harness.engine.cluster import run_on_cluster

        parts = run_on_cluster(options.scheduler, shards, options.cache, options.workers, progress)
    else:
        parts = locally()
    evidence = next(parts)
    for part in parts:
        evidence.absorb(part)
    return evidence


def _describe(
    result: SuiteResult, suite: Suite, plan: Plan, whole: Outline, selection: Selection, options: Options
) -> None:
    result.model, result.artefacts = suite.model, plan.artefacts
    result.settings = suite.model_dump(exclude_defaults=True)
    result.not_checked += whole.not_checked + plan.not_checked
    result.not_checked += [] if options.probes else ["No edge cases were run (--no-probes)."]
    result.stand_ins = [stand_in for spec in plan.candidates for stand_in in spec.stand_ins]
    for name, info in result.cases.items():
        info.seconds = plan.seconds.get(name)
    result.complete = selection == WHOLE
    if not result.complete:
        result.golden = None


def _prefixed(prefix: str, progress: Progress) -> Progress:
    return lambda label, done, total: progress(prefix + label, done, total)
