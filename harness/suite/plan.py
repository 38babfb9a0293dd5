"""Lists a suite's cases and pipelines, then resolves and hashes all the files that they name."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path

from harness.clips.case import Case
from harness.clips.manifest import Clips, read_clips
from harness.clips.probes import OUR_SPEECH
from harness.errors import CannotCheckError
from harness.execution.cache import Cache, FileWatch
from harness.families import has_graphs, has_language_weights, supported
from harness.files import read_json
from harness.results import NATIVE
from harness.specs import CandidateSpec, CaseNeeds, Limits, ReferenceSpec, Settings
from harness.suite import sources
from harness.suite.candidates import Candidates, limits_of
from harness.suite.config import Config, Suite
from harness.suite.inventory import Inventory, read_graph, with_sidecars
from harness.suite.sources import Named, adapter_folder, local, model_folder, reference_names
from harness.wording import names

_GRAPHS = {"manual", "onnx"}


@dataclass(frozen=True)
class Outline:
    cases: list[Case]
    pipelines: list[str]
    not_checked: list[str]
    model: Named
    adapter: Named | None


def cases_of(config: Config, name: str) -> list[Case]:
    return _clips_of(config, name).cases


def _clips_of(config: Config, name: str) -> Clips:
    suite = config.suites[name]
    cases, not_checked = read_clips(local(suite.clips, config.root))
    if local(suite.model, config.root).is_file():
        # A lone graph gives labels, not words.
        cases = [replace(case, reference_text=None) for case in cases]
    cases = [
        replace(
            case,
            language=case.language or suite.language,
            source_language=case.source_language or suite.source_language,
        )
        for case in cases
    ]
    return Clips(cases, not_checked)


def outline(config: Config, name: str) -> Outline:
    suite, (cases, not_checked) = config.suites[name], _clips_of(config, name)
    model_name, adapter_name = reference_names(suite, config.root)
    model = model_folder(model_name, config.root)
    adapter = adapter_folder(adapter_name, config.root) if adapter_name else None
    if model.is_file():
        applicable = _for_a_graph(suite)
    else:
        applicable = ["merged"] if adapter or suite.merged else []
        asks_for_graphs = _GRAPHS & set(suite.pipelines or ()) or any(
            table.onnx or "openvino" in table.folders or getattr(table, "graphs", None)
            for table in (suite, *suite.extra.values())
        )
        if has_graphs(model, adapter):
            # Beside another runtime's folder, an export of our own would check nothing that ships.
            applicable += (
                ["manual", "onnx"] if suite.onnx or not suite.folders or _GRAPHS & set(suite.pipelines or ()) else []
            )
        elif asks_for_graphs:
            raise CannotCheckError(
                f"model: the architecture {read_json(model / 'config.json').get('model_type')!r} cannot be run as "
                f"graphs; those that can are {', '.join(supported())}. Leave out `onnx`, `openvino` and `manual`."
            )
        elif not suite.folders:
            not_checked.append("No graphs were made or run: this architecture cannot be split into them.")
        if has_language_weights(model, adapter):
            model_name = replace(model_name, language=next((case.language for case in cases if case.language), None))
    applicable += [*suite.folders, *suite.extra, *suite.clients]
    if unfit := [wanted for wanted in suite.pipelines or () if wanted not in (NATIVE, *applicable)]:
        why = "there is no adapter to merge" if unfit[0] == "merged" else "it does not apply to this model"
        raise CannotCheckError(f"pipelines: {unfit[0]!r} cannot run, because {why}.")
    asked = set(suite.pipelines or applicable)
    chosen = [pipeline for pipeline in applicable if {pipeline, suite.clients.get(pipeline)} & asked]
    if left_out := [pipeline for pipeline in applicable if pipeline not in chosen]:
        not_checked.append(f"Left out by `pipelines`: {', '.join(left_out)}.")
    return Outline(cases, [NATIVE, *chosen], not_checked, model_name, adapter_name)


def _for_a_graph(suite: Suite) -> list[str]:
    if (
        suite.adapter
        or suite.merged
        or suite.folders
        or suite.clients
        or not all(extra.onnx and not extra.graphs for extra in suite.extra.values())
    ):
        raise CannotCheckError("model: an .onnx model can only be compared with other .onnx files, given as `onnx`.")
    if not (suite.onnx or suite.extra):
        raise CannotCheckError("model: an .onnx model needs its rewrite to be compared with. Give it as `onnx`.")
    return ["onnx"] if suite.onnx else []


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
    files = sources.loaded_weights(reference.model, list(reference.model.iterdir()))
    stored = sum(file.stat().st_size for file in files)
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
        if outline.adapter and outline.adapter != replace(outline.model, language=None):
            adapter = self._files.weights("adapter", outline.adapter, is_adapter=True)
        return reference_spec(self._suite, outline.cases, model, adapter if outline.adapter else None)
