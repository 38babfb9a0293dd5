"""Runs a folder that `equiv export` wrote, with the loop that the gate checked."""

from pathlib import Path

import numpy as np

from harness.arrays import Array, Source
from harness.clips.audio import load_audio
from harness.clips.case import Case
from harness.clips.probes import windows
from harness.errors import CannotCheckError
from harness.files import read_json
from harness.graphs.discovery import find_graphs
from harness.graphs.onnx_files import read_signature
from harness.runtimes.graphs.runtime import Graphs
from harness.runtimes.offers import Host
from harness.specs import CPU, EXPORT_SETTINGS, CaseNeeds, GraphsSpec, ReferenceSpec, Settings
from harness.trace import ReferenceProfile


class ExportedModel:
    def __init__(self, folder: str | Path, providers: tuple[str, ...] = (CPU,)) -> None:
        if not Path(folder).is_dir():
            raise CannotCheckError(f"{folder}: no such folder. Give the one that `equiv export` wrote.")
        files = find_graphs(Path(folder), None)
        home = files[0].parent
        told = read_json(home / EXPORT_SETTINGS) if (home / EXPORT_SETTINGS).exists() else {}
        spec = GraphsSpec(name="", graph_files=tuple(map(read_signature, files)), providers=providers)
        reference = ReferenceSpec(home, None, Settings(**told), CaseNeeds("", "", {}))
        host = Host(spec, reference, ReferenceProfile(), threads=0)
        self._family, self._graphs = host.family, Graphs(spec, host)

    def transcribe(self, audio: str | Path | Array, language: str | None = None) -> str:
        """`audio` is a file, or mono float samples at the model's rate."""
        if self._family.takes != "audio":
            raise CannotCheckError("this is a text model: use translate()")
        if isinstance(audio, str | Path):
            audio = load_audio(Case("", "audio", "transcribe()", Path(audio)), self._family.sample_rate)
        if audio.ndim != 1 or audio.dtype.kind != "f":
            raise CannotCheckError(
                f"transcribe() takes one channel of floats, not {audio.dtype} of shape {audio.shape}"
            )
        parts = windows(audio.astype(np.float32), self._family.window)
        return " ".join(filter(None, (self._decode(part, language) for part in parts)))

    def translate(self, text: str) -> str:
        if self._family.takes != "text":
            raise CannotCheckError("this is a speech model: use transcribe()")
        return self._decode(text, None)

    def _decode(self, source: Source, language: str | None) -> str:
        family = self._family.for_case(Case("", self._family.takes, "", language=language))
        features = family.features([source])
        session = self._graphs.start(family, features, None)[0]
        prompt = family.prompt(lambda ids: session.logits(ids, [0])[0, -1])
        return family.text(family.decoding.tokens(family.decoding.decode(session, features, prompt).path))
