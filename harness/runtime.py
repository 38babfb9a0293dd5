"""Runs a folder that `equiv export` wrote, with the loop that the gate checked."""

from pathlib import Path

import numpy as np

from harness.arrays import Array, Source
from harness.cases.audio import load_audio
from harness.cases.case import Case
from harness.cases.item import windows
from harness.errors import CannotCheckError
from harness.families import open_family
from harness.files import read_json
from harness.graphs.discovery import find_graphs
from harness.graphs.layouts.choice import drivers_for, frames_for
from harness.graphs.signature import read_signature
from harness.pipelines.assembly import open_ports
from harness.pipelines.session import Session
from harness.specs import CPU, EXPORT_SETTINGS, CandidateSpec, Settings


class ExportedModel:
    def __init__(self, folder: str | Path, providers: tuple[str, ...] = (CPU,)) -> None:
        if not Path(folder).is_dir():
            raise CannotCheckError(f"{folder}: no such folder. Give the one that `equiv export` wrote.")
        files = find_graphs(Path(folder), None)
        home = files[0].parent
        told = read_json(home / EXPORT_SETTINGS) if (home / EXPORT_SETTINGS).exists() else {}
        self._family = open_family(home, Settings(**told))
        spec = CandidateSpec("", "graphs", "", home, graph_files=tuple(map(read_signature, files)), providers=providers)
        self._ports = open_ports(spec, threads=0, torch_graphs={})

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
        if family.is_single_pass:
            path = frames_for(self._ports).scores(features)[0].argmax(-1).tolist()
        else:
            driver = drivers_for(self._ports, family.anatomy())[0]
            session = Session(driver, family, features, driver.encode(features))
            path = session.decode(family.prompt(session.after)).path
        return family.text(family.tokens(path))
