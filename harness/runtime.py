"""Runs a folder that `equiv export` wrote, with the loop that the gate checked."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.arrays import Array, Source, Tensors
from harness.clips.audio import load_audio
from harness.clips.case import Case
from harness.clips.probes import windows
from harness.decoding.long_form import Keeper
from harness.decoding.strategies import detector
from harness.errors import CannotCheckError
from harness.families.kinds.family import Family
from harness.families.kinds.long_form import LongFormFamily
from harness.files import read_json
from harness.graphs.discovery import find_graphs
from harness.graphs.onnx_files import read_signature
from harness.results import Segment
from harness.runtimes.graphs.runtime import Graphs
from harness.runtimes.offers import Host, Session
from harness.specs import CPU, EXPORT_SETTINGS, STOCK_CONFIGS, CaseNeeds, GraphsSpec, ReferenceSpec, Settings
from harness.trace import ReferenceProfile, Transcript, Window


class ExportedModel:
    def __init__(self, folder: str | Path, providers: tuple[str, ...] = (CPU,)) -> None:
        if not Path(folder).is_dir():
            raise CannotCheckError(f"{folder}: no such folder. Give the one that `equiv export` wrote.")
        files = find_graphs(Path(folder), None)
        home = files[0].parent
        home = home / STOCK_CONFIGS if (home / STOCK_CONFIGS).is_dir() else home
        told = read_json(home / EXPORT_SETTINGS) if (home / EXPORT_SETTINGS).exists() else {}
        spec = GraphsSpec(name="", graph_files=tuple(map(read_signature, files)), providers=providers)
        reference = ReferenceSpec(home, None, Settings(**told), CaseNeeds("", "", {}))
        host = Host(spec, reference, ReferenceProfile(), threads=0)
        self._family, self._graphs = host.family, Graphs(spec, host)

    def transcribe(self, audio: str | Path | Array, language: str | None = None) -> str:
        """`audio` is a file, or mono float samples at the model's rate."""
        samples, family = self._samples(audio), self._in_language(language)
        if isinstance(family, LongFormFamily):
            return self._long_form(family, samples).text
        return " ".join(filter(None, (self._decode(family, part).text for part in windows(samples, family.window))))

    def segments(self, audio: str | Path | Array, language: str | None = None) -> list[Segment]:
        """Whisper's segments, or a transducer's words: each has `start` and `end` in seconds, and `text`."""
        samples, family = self._samples(audio), self._in_language(language)
        if isinstance(family, LongFormFamily):
            return self._long_form(family.with_generate(return_timestamps=True), samples).segments
        generate = family.settings.generate | {"return_timestamps": True}
        if not (family := family.with_settings(replace(family.settings, generate=generate))).gives_timestamps:
            raise CannotCheckError("this model gives no timestamps: use transcribe()")
        return self._decode(family, samples).segments

    def translate(self, text: str) -> str:
        if self._family.takes != "text":
            raise CannotCheckError("this is a speech model: use transcribe()")
        return self._decode(self._family, text).text

    def _in_language(self, language: str | None) -> Family:
        return self._family.for_case(Case("", self._family.takes, "", language=language))

    def _samples(self, audio: str | Path | Array) -> Array:
        if self._family.takes != "audio":
            raise CannotCheckError("this is a text model: use translate()")
        if isinstance(audio, str | Path):
            audio = load_audio(Case("", "audio", "transcribe()", Path(audio)), self._family.sample_rate)
        if audio.ndim != 1 or audio.dtype.kind != "f":
            raise CannotCheckError(
                f"transcribe() takes one channel of floats, not {audio.dtype} of shape {audio.shape}"
            )
        return audio.astype(np.float32, copy=False)

    def _long_form(self, family: LongFormFamily, samples: Array) -> Transcript:
        clip, audible_frames = family.clip_features(samples)

        def open_window(seek: int) -> tuple[Tensors, Session]:
            features = family.window_at(clip, seek)
            return features, self._graphs.start(family, features, None)[0]

        return family.decode_long((clip.shape[-1], audible_frames), open_window, Keeper(lambda _: None))

    def _decode(self, family: Family, source: Source) -> Window:
        features = family.features([source])
        session = self._graphs.start(family, features, None)[0]
        prompt = family.prompt(detector(session))
        family.transcribe(window := Window(), family.decoding.decode(session, features, prompt).path)
        return window
