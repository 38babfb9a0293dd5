"""Validates and hashes a suite's files."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from harness.clips.audio import inspect_audio, load_audio
from harness.clips.case import Case
from harness.clips.probes import holds_speech
from harness.errors import CannotCheckError
from harness.execution.cache import Cache, FileWatch, key
from harness.execution.machine import software_key
from harness.execution.workers import start_importing
from harness.files import relative
from harness.model_files import config_files
from harness.specs import GraphFile
from harness.suite import sources

_SPEECH_RATE = 8000
_GRAPH_FILE = TypeAdapter(GraphFile)


def signature(file: Path, cache: Cache) -> GraphFile:
    sources.require_real(file)
    name = key("signature", software_key(), cache.digest(file))
    if stored := cache.get(name):
        graph = replace(_GRAPH_FILE.validate_json(stored), path=file)
    else:
        start_importing(loads_models=False)
        from harness.graphs.onnx_files import read_signature

        graph = read_signature(file)
        cache.put(name, _GRAPH_FILE.dump_json(graph))
    return graph


def read_graph(file: Path, cache: Cache) -> GraphFile:
    """Its signature, once its external data is found to be whole."""
    graph = signature(file, cache)
    for sidecar, size in graph.sidecars.items():
        if not (data := file.parent / sidecar).is_file():
            raise CannotCheckError(f"{file}: its external data file {sidecar} is missing. Copy it beside the graph.")
        sources.require_real(data)
        if data.stat().st_size < size:
            raise CannotCheckError(f"{data}: is cut short: {file.name} reads {size:,} bytes of it. Copy it again.")
    return graph


def input_digests(cases: list[Case], digest: Callable[[Path], str]) -> dict[str, str]:
    files = {path: digest(path) for path in {case.path for case in cases if case.path}}

    def of_case(case: Case) -> str:
        content = case.embedded.digest if case.embedded else case.path and files[case.path]
        return key(content, case.offset, case.duration, case.source_text, *case.channels or ())

    return {case.id: of_case(case) for case in cases}


def with_sidecars(graphs: list[GraphFile]) -> list[Path]:
    return [file for graph in graphs for file in (graph.path, *(graph.path.parent / name for name in graph.sidecars))]


class Inventory:
    def __init__(self, root: Path, cache: Cache) -> None:
        self._root, self._cache = root, cache
        self.artefacts: dict[str, dict[str, str]] = {}
        self.watch = FileWatch()
        self._digest = partial(self.watch.digest, cache=cache)

    def inspect(self, cases: list[Case]) -> tuple[dict[str, float], dict[str, str]]:
        """The seconds of each clip, and a digest of each case."""
        seconds, inputs, problems = {}, input_digests(cases, self._digest), []
        if cases[0].kind == "text" and self._cache.get(seen := key("seen", software_key(), inputs)) is None:
            start_importing(loads_models=True)
            self._cache.put(seen, b"")
        for case in cases:
            if case.kind != "audio":
                continue
            name = key("seconds", software_key(), inputs[case.id])
            if not (known := self._cache.get(name)):
                start_importing(loads_models=True)
                try:
                    known = str(inspect_audio(case)).encode()
                except CannotCheckError as error:
                    problems.append(str(error))
                    continue
                self._cache.put(name, known)
            seconds[case.id] = float(known)
        if problems:
            raise CannotCheckError("\n".join(problems))
        return seconds, inputs

    def record(self, role: str, folder: Path, files: list[Path]) -> None:
        for file in files:
            sources.require_real(file)
        self.artefacts[role] = {relative(file, folder): self._digest(file) for file in sorted(files)}

    def holds_speech(self, case: Case, digest: str) -> bool:
        if case.kind != "audio":
            return True
        name = key("speech", software_key(), digest)
        if (known := self._cache.get(name)) is None:
            self._cache.put(name, known := bytes([holds_speech(load_audio(case, _SPEECH_RATE), _SPEECH_RATE)]))
        return case.reference_text != "" and any(known)

    def weights(self, role: str, named: sources.Named, is_adapter: bool = False) -> Path:
        folder = sources.weights_folder(named, self._root, is_adapter)
        self.record(role, folder, config_files(folder) + sources.weight_files(folder))
        sources.require_whole_weights(folder)
        return folder

    def whole_folder(self, role: str, named: sources.Named) -> Path:
        """Of a runtime whose files only it understands, so that any of them may matter."""
        folder = sources.whole_folder(named, self._root)
        self.record(role, folder, sources.visible(folder, filter(Path.is_file, folder.rglob("*"))))
        return folder
