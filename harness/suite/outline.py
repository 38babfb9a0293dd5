"""Which cases and pipelines a suite has. Quick enough for pytest's collection: no weights, no audio."""

from dataclasses import dataclass, replace

from harness.clips.case import Case
from harness.clips.manifest import Clips, read_clips
from harness.errors import CannotCheckError
from harness.families import has_graphs, supported
from harness.files import read_json
from harness.results import NATIVE
from harness.suite.config import Config, Suite
from harness.suite.sources import Named, adapter_folder, local, model_folder, reference_names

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
