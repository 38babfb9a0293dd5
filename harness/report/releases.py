"""One release beside another: what two results say of the clips that both have. No model is run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache

from harness.judge.wer import count_errors, paired_interval, total
from harness.report import phrases
from harness.results import CaseInfo, Normaliser, PipelineResult, Preview, Results, SuiteResult, Verdict, WordErrors
from harness.wording import count

_SHOWN_DIGEST = 12


@dataclass(frozen=True)
class Outcome:
    """What one pipeline made of one clip in each release."""

    old_text: str
    new_text: str | None
    """None if it failed without a transcript, which counts as every word lost."""
    errors: tuple[WordErrors, WordErrors] | None
    """Old and new. None without a reference text."""

    @property
    def more_errors(self) -> int:
        return self.errors[1].errors - self.errors[0].errors if self.errors else 0


@dataclass
class Clip:
    id: str
    info: CaseInfo
    """The new release's, with what only the old one has filled in."""
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """By pipeline."""

    @property
    def changes(self) -> list[tuple[list[str], Outcome]]:
        """Worst first, each with the pipelines that it holds for: they mostly say the same."""
        alike: dict[tuple[str, str | None], list[str]] = {}
        for name, outcome in self.outcomes.items():
            if outcome.old_text != outcome.new_text:
                alike.setdefault((outcome.old_text, outcome.new_text), []).append(name)
        changes = [(pipelines, self.outcomes[pipelines[0]]) for pipelines in alike.values()]
        return sorted(changes, key=lambda change: -change[1].more_errors)


@dataclass(frozen=True)
class WerChange:
    pipeline: str
    language: str | None
    """None for all clips."""
    clips: int
    no_worse: int
    old: WordErrors
    new: WordErrors
    interval: tuple[float, float]
    is_over_limit: bool


@dataclass(frozen=True)
class Difference:
    kind: str
    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class Note:
    text: str
    names: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SuiteComparison:
    name: str
    """In the new release."""
    title: str
    wer: list[WerChange]
    changed: list[Clip]
    """Those whose transcript differs in some pipeline, worst first."""
    differences: list[Difference]
    notes: list[Note]
    """What was left out, and what else bears on the figures."""


@dataclass(frozen=True)
class Comparison:
    old: Results
    new: Results
    allowed: float
    suites: list[SuiteComparison]
    software: list[Difference]
    notes: list[Note]
    errors: list[str]
    """What should have been compared and could not be."""

    @property
    def verdict(self) -> Verdict:
        if any(row.is_over_limit for suite in self.suites for row in suite.wer):
            return "fail"
        return "error" if self.errors else "pass"

    def set_previews(self, previews: Mapping[tuple[str, str], Preview | None]) -> None:
        """By suite and clip."""
        for suite in self.suites:
            for clip in suite.changed:
                if (suite.name, clip.id) in previews:
                    clip.info = clip.info.model_copy(update={"preview": previews[suite.name, clip.id]})


def compare_releases(old: Results, new: Results, allowed: float) -> Comparison:
    pairs = {name: name for name in new.suites if name in old.suites}
    only_old, only_new = ([name for name in side.suites if name not in pairs] for side in (old, new))
    if len(only_old) == len(only_new) == 1 and (
        not pairs or _Clips(old.suites[only_old[0]], new.suites[only_new[0]]).pairs
    ):
        # A suite from flags is named after its model.
        pairs[only_new.pop()] = only_old.pop()
    suites = [
        _compare_suite(was, old.suites[was], name, new.suites[name], allowed)
        for name, was in pairs.items()
        if old.suites[was].pipelines and new.suites[name].pipelines
    ]
    notes = [*_one_sided("suite", only_old, only_new), *_about_the_runs(old, new)]
    errors = [
        f"{name}: the {label} run could not be checked: {suite.error}"
        for label, side, names in (("old", old, pairs.values()), ("new", new, new.suites))
        for name in names
        if (suite := side.suites[name]).error
    ]
    if not errors:
        errors = list(_nothing_compared(suites, old, new, pairs))
    software = list(_differences("software", old.environment, new.environment))
    return Comparison(old, new, allowed, suites, software, notes, errors)


def _nothing_compared(
    suites: list[SuiteComparison], old: Results, new: Results, pairs: Mapping[str, str]
) -> Iterator[str]:
    if not suites:
        yield "The two results have no suite in common. Give the suites the same names, or run one with --suite."
    elif not any(suite.wer for suite in suites):
        yield "No clip with a reference text is in both results. Run both releases on the same clips."
    else:
        for suite in suites:
            sides = old.suites[pairs[suite.name]], new.suites[suite.name]
            if not suite.wer and any(one.wer is not None for side in sides for one in side.pipelines.values()):
                yield f"{suite.title}: no clip with a reference text is in both results. Run both on the same clips."


def _about_the_runs(old: Results, new: Results) -> Iterator[Note]:
    for label, side in (("old", old), ("new", new)):
        if phrases.is_partial(side):
            yield Note(f"The {label} results are of a partial run.")
        if side.verdict == "fail":
            yield Note(f"The {label} release failed its own check: {phrases.cause(side)}")


def _one_sided(noun: str, only_old: list[str], only_new: list[str]) -> Iterator[Note]:
    for label, names in (("old", only_old), ("new", only_new)):
        if names:
            yield Note(f"Not compared: {count(len(names), noun)} that only the {label} release has", names)


class _Clips:
    """Which of the new release's cases is which of the old one's."""

    def __init__(self, old: SuiteResult, new: SuiteResult) -> None:
        before, after = _inputs(old), _inputs(new)
        self.pairs = {case: case for case in after if case in before and _is_same_input(case, old, new)}
        # An id can change with the version of this package, or with the manifest's layout.
        left = [{case: given for case, given in side.items() if case not in self.pairs} for side in (before, after)]
        uses = [Counter(side.values()) for side in left]
        by_input = {given: case for case, given in left[0].items() if given}
        for case, given in left[1].items():
            if given in by_input and uses[0][given] == uses[1][given] == 1:
                self.pairs[case] = by_input[given]
        paired = set(self.pairs.values())
        only_old, only_new = [case for case in before if case not in paired], [c for c in after if c not in self.pairs]
        self.other_input = sorted(set(only_old) & set(only_new))
        self.only_old, self.only_new = (sorted(set(side) - set(self.other_input)) for side in (only_old, only_new))


def _inputs(suite: SuiteResult) -> dict[str, tuple[str, str | None] | None]:
    """Each clip's digest and language. A partial run has no digests."""
    recorded = suite.golden.cases if suite.golden else {}
    return {
        case: (recorded[case].input, info.language if info.source_text else None) if case in recorded else None
        for case, info in suite.cases.items()
        if not info.probe
    }


def _is_same_input(case: str, old: SuiteResult, new: SuiteResult) -> bool:
    if old.golden and new.golden and case in old.golden.cases and case in new.golden.cases:
        return old.golden.cases[case].input == new.golden.cases[case].input
    was, now = old.cases[case], new.cases[case]
    return (was.source_text, was.seconds) == (now.source_text, now.seconds)


def _compare_suite(old_name: str, old: SuiteResult, name: str, new: SuiteResult, allowed: float) -> SuiteComparison:
    matched = _Clips(old, new)
    pipelines = [pipeline for pipeline in new.pipelines if pipeline in old.pipelines]
    # Both sides are counted again, so that neither a corrected reference nor other rules can pass for a better model.
    normaliser: Normaliser = "whisper-english" if new.settings.get("normaliser") == "whisper-english" else "basic"
    errors = cache(lambda reference, text: count_errors(reference=reference, hypothesis=text, normaliser=normaliser))
    clips = [Clip(case, _merged(old.cases[was], new.cases[case])) for case, was in matched.pairs.items()]
    unheard: dict[str, list[str]] = {}
    for clip in clips:
        for pipeline in pipelines:
            old_text = _text(old.pipelines[pipeline], matched.pairs[clip.id])
            new_text = _text(new.pipelines[pipeline], clip.id)
            if old_text is None or (new_text is None and not _failed(new.pipelines[pipeline], clip.id)):
                unheard.setdefault(pipeline, []).append(clip.id)
                continue
            reference = clip.info.reference_text
            counts = None if reference is None else (errors(reference, old_text), errors(reference, new_text or ""))
            clip.outcomes[pipeline] = Outcome(old_text, new_text, counts)
    changed = sorted((clip for clip in clips if clip.changes), key=lambda one: (-one.changes[0][1].more_errors, one.id))
    return SuiteComparison(
        name=name,
        title=name if name == old_name else f"{old_name} to {name}",
        wer=[row for pipeline in pipelines for row in _wer_changes(pipeline, clips, allowed)],
        changed=changed,
        differences=list(_suite_differences(old, new, pipelines)),
        notes=[*_left_out(old, new, matched, unheard), *_about_references(old, clips, matched)],
    )


def _merged(old: CaseInfo, new: CaseInfo) -> CaseInfo:
    missing = [name for name in ("language", "reference_text", "preview") if getattr(new, name) is None]
    return new.model_copy(update={name: getattr(old, name) for name in missing})


def _text(pipeline: PipelineResult, case: str) -> str | None:
    return pipeline.cases[case].text if case in pipeline.cases else None


def _failed(pipeline: PipelineResult, case: str) -> bool:
    """One that cannot be opened fails without any case."""
    return pipeline.cases[case].status == "fail" if case in pipeline.cases else pipeline.verdict == "fail"


def _wer_changes(pipeline: str, clips: list[Clip], allowed: float) -> Iterator[WerChange]:
    groups: dict[str | None, list[tuple[WordErrors, WordErrors]]] = {}
    for clip in sorted(clips, key=lambda clip: clip.info.language or ""):
        if (outcome := clip.outcomes.get(pipeline)) and outcome.errors:
            for language in dict.fromkeys([None, clip.info.language]):
                groups.setdefault(language, []).append(outcome.errors)
    for language, counts in groups.items():
        before, after = zip(*counts, strict=True)
        old, new = total(before), total(after)
        yield WerChange(
            pipeline=pipeline,
            language=language,
            clips=len(counts),
            no_worse=sum(now.errors <= was.errors for was, now in counts),
            old=old,
            new=new,
            interval=paired_interval(before, after),
            is_over_limit=new.errors - old.errors > allowed * max(old.words, 1) + 1e-9,
        )


def _left_out(old: SuiteResult, new: SuiteResult, clips: _Clips, unheard: Mapping[str, list[str]]) -> Iterator[Note]:
    only_old = [pipeline for pipeline in old.pipelines if pipeline not in new.pipelines]
    yield from _one_sided("pipeline", only_old, [name for name in new.pipelines if name not in old.pipelines])
    yield from _one_sided("clip", clips.only_old, clips.only_new)
    if other := clips.other_input:
        yield Note(f"Not compared: {count(len(other), 'clip')} whose audio or source text has changed", other)
    for pipeline, cases in unheard.items():
        yield Note(f"Not compared in {pipeline}: {count(len(cases), 'clip')} with no transcript on one side", cases)


def _about_references(old: SuiteResult, clips: list[Clip], matched: _Clips) -> Iterator[Note]:
    if unscored := [clip.id for clip in clips if clip.info.reference_text is None]:
        yield Note(f"No WER for {count(len(unscored), 'clip')} without a reference text", unscored)
    edited = [one.id for one in clips if one.info.reference_text != old.cases[matched.pairs[one.id]].reference_text]
    if edited:
        yield Note(f"Both releases are held to the new reference text of {count(len(edited), 'clip')}", edited)


def _suite_differences(old: SuiteResult, new: SuiteResult, pipelines: list[str]) -> Iterator[Difference]:
    def settings(suite: SuiteResult) -> dict[str, str]:
        options = {name: suite.pipelines[name].runtime_options for name in pipelines}
        return dict(_flat({"model": suite.model} | suite.settings | {"runtime options": options}))

    def files(suite: SuiteResult) -> dict[str, str]:
        # Clips that one side lacks are named as clips.
        clips = {name: digest for name, digest in suite.clip_files.items() if name in shared}
        return dict(_flat(suite.artefacts, "/")) | dict(_flat({"clips": clips}, "/"))

    shared = old.clip_files.keys() & new.clip_files.keys()
    yield from _differences("setting", settings(old), settings(new))
    for file in _differences("file", files(old), files(new)):
        yield Difference(file.kind, file.name, *(digest and digest[:_SHOWN_DIGEST] for digest in (file.old, file.new)))


def _flat(table: Mapping[str, object], separator: str = ".") -> Iterator[tuple[str, str]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{name}{separator}{inner}", text) for inner, text in _flat(value, separator))
        else:
            yield name, phrases.setting(value)


def _differences(kind: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[Difference]:
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            yield Difference(kind, name, old.get(name), new.get(name))
