"""A suite as the pipelines to run and the files to run them on, settled before any model is loaded."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path

from harness.clips.case import Case
from harness.clips.probes import OUR_SPEECH
from harness.errors import CannotCheckError
from harness.execution.cache import Cache, FileWatch
from harness.families import has_language_weights
from harness.specs import CandidateSpec, CaseNeeds, Limits, ReferenceSpec, Settings
from harness.suite import sources
from harness.suite.candidates import Candidates, limits_of
from harness.suite.config import Config, Suite
from harness.suite.inventory import Inventory, read_graph, with_sidecars
from harness.suite.outline import Outline
from harness.wording import names

_SAMPLED_CASES = 4


@dataclass(frozen=True)
class Plan:
    reference: ReferenceSpec
    limits: Limits
    cases: list[Case]
    candidates: list[CandidateSpec]
    inputs: dict[str, str]
    """A digest of each case's input."""
    seconds: dict[str, float]
    artefacts: dict[str, dict[str, str]]
    """The SHA-256 of the files of `model`, `adapter` and each of the user's candidates."""
    weights_size: int
    """In fp32."""
    watch: FileWatch
    seed: Case
    """What probes are made from."""
    sampled: frozenset[str]
    """The cases that get the slower checks."""
    timeout: float | None
    not_checked: list[str]
    stand_ins: list[str]
    """The plain graphs that run where a variant has none."""


def settings_of(suite: Suite) -> Settings:
    return Settings(**{setting.name: getattr(suite, setting.name) for setting in fields(Settings)})


def reference_spec(suite: Suite, cases: list[Case], model: Path, adapter: Path | None) -> ReferenceSpec:
    origins: dict[tuple[str | None, str | None], list[str]] = {}
    for case in cases:
        origins.setdefault((case.language, case.source_language), []).append(case.origin)
    needs = CaseNeeds(cases[0].kind, cases[0].origin, {pair: names(rows, 20) for pair, rows in origins.items()})
    spec = ReferenceSpec(model, adapter, settings_of(suite), needs)
    if model.is_file() or not has_language_weights(model, adapter):
        return spec
    if len(languages := sorted({case.language for case in cases if case.language})) > 1:
        raise CannotCheckError(
            f"clips: they are in several languages ({names(languages, 8)}). This model has other weights for each "
            "language, and a merge or an export holds those of one. Make a suite for each language."
        )
    settings = replace(spec.settings, language=next(iter(languages), None))
    return replace(spec, settings=settings, language_in_weights=True)


def _weights_size(reference: ReferenceSpec) -> int:
    if reference.graph:
        return reference.model.stat().st_size
    stored = sum(file.stat().st_size for file in sources.weight_files(reference.model))
    return stored if sources.stored_precision(reference.model) == "fp32" else 2 * stored


class Planner:
    def __init__(self, config: Config, name: str, cache: Cache) -> None:
        self._root, self._suite, self._cache = config.root, config.suites[name], cache
        self._files = Inventory(config.root, cache)

    def plan(self, outline: Outline) -> Plan:
        seconds, inputs = self._files.inspect(outline.cases)
        reference = self._reference(outline)
        finder = Candidates(self._suite, reference, self._root, self._files, self._cache)
        candidates = [finder.spec(name) for name in outline.pipelines[1:]]
        sampled = self._sample(outline.cases, inputs)
        seed = next((case for case in sampled if self._files.holds_speech(case, inputs[case.id])), OUR_SPEECH)
        inputs.setdefault(seed.id, seed.id)
        return Plan(
            reference=reference,
            limits=limits_of(self._suite, self._suite, "fp32"),
            cases=outline.cases,
            candidates=candidates,
            inputs=inputs,
            seconds=seconds,
            artefacts=self._files.artefacts,
            weights_size=_weights_size(reference),
            watch=self._files.watch,
            seed=seed,
            sampled=frozenset(case.id for case in sampled),
            timeout=self._suite.timeout,
            not_checked=finder.not_checked(),
            stand_ins=list(dict.fromkeys(finder.stand_ins)),
        )

    def _sample(self, cases: list[Case], inputs: dict[str, str]) -> list[Case]:
        """The first case of each language that holds speech, then the first of the others."""

        def spoken(among: list[Case]) -> Iterator[Case]:
            return (case for case in among if self._files.holds_speech(case, inputs[case.id]))

        by_language: dict[object, list[Case]] = {}
        for case in cases:
            by_language.setdefault((case.language, case.source_language), []).append(case)
        sample = [next(spoken(group), group[0]) for group in by_language.values()]
        others = (case for case in spoken(cases) if case not in sample)
        return sample + list(islice(others, max(_SAMPLED_CASES - len(sample), 0)))

    def _reference(self, outline: Outline) -> ReferenceSpec:
        if (file := sources.local(outline.model.name, self._root)).is_file():
            graph = read_graph(file, self._cache)
            self._files.record("model", file.parent, with_sidecars([graph]))
            return replace(reference_spec(self._suite, outline.cases, file, None), graph=graph)
        model = adapter = self._files.weights("model", outline.model)
        if outline.adapter not in (None, outline.model):
            assert outline.adapter
            adapter = self._files.weights("adapter", outline.adapter, is_adapter=True)
        return reference_spec(self._suite, outline.cases, model, adapter if outline.adapter else None)
