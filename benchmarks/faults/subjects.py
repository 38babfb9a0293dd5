"""The models that faults are planted in, each with four short clean cases."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import soundfile
import soxr

from devkit.projects import MODELS, our_rows, write_long_clip, write_rows
from harness.export import export_suite
from harness.suite.config import Config, Suite
from harness.suite.options import Options


@dataclass(frozen=True)
class Subject:
    name: str
    cases: tuple[str, ...] = ("en_2", "en_6", "en_7", "pt_1")
    hub_id: str | None = None
    adapter: str | None = None
    stereo_rate: int | None = None
    """Set to store the clips as a recorder would."""
    is_one_clip: bool = False
    """Whether the cases are joined into one long clip."""
    generate: dict[str, Any] = field(default_factory=dict, hash=False)

    @property
    def folder(self) -> Path:
        return MODELS / self.name

    @property
    def model(self) -> str:
        return self.hub_id or str(self.folder)

    def write_clips(self, folder: Path) -> Path:
        rows = our_rows(*self.cases)
        if self.is_one_clip:
            return write_long_clip(folder, *self.cases)
        for row in rows:
            if "audio_filepath" in row:
                row["audio_filepath"] = str(self._recorded(Path(row["audio_filepath"]), folder))
        return write_rows(folder / "clips.jsonl", rows)

    def _recorded(self, clip: Path, folder: Path) -> Path:
        if not self.stereo_rate:
            return clip
        samples, rate = soundfile.read(clip, always_2d=True)
        file = folder / f"{clip.stem}.wav"
        soundfile.write(file, soxr.resample(samples, rate, self.stereo_rate).repeat(2, axis=1), self.stereo_rate)
        return file

    def export(self, exports: Path) -> Path:
        """What `equiv export` writes for it, made unless it is there already."""
        out = exports / self.name
        if not out.exists():
            exports.mkdir(parents=True, exist_ok=True)
            config = Config(
                exports,
                {self.name: Suite(model=self.model, clips=str(self.write_clips(exports)), generate=self.generate)},
            )
            checked = export_suite(config, self.name, out, Options(exports, probes=False, audio=False), silently)
            if not out.exists():
                raise RuntimeError(f"{self.name} does not export: {checked.result.error or checked.findings}")
        return out


def silently(label: str, done: int, total: int) -> None:
    """Progress that is not shown."""


WHISPER = Subject("whisper-tiny", hub_id="openai/whisper-tiny")
TUNED = Subject("tuned", hub_id="openai/whisper-tiny", adapter=str(MODELS / "whisper-tiny-lora"))
GRANITE = Subject("granite-mini")
QWEN = Subject("qwen2-audio-mini")
MOONSHINE = Subject("moonshine-mini")
MARIAN = Subject("marian-mini", ("es_1", "es_2", "es_3", "es_7"))
CTC = Subject("wav2vec2-mini")
TDT = Subject("parakeet-tdt-mini")
RECORDER = Subject("wav2vec2-mini", stereo_rate=44100)
CLASSIFIER = Subject("lone-graph")
SUBTITLES = Subject(
    "subtitles",
    ("en_1", "en_2", "en_3", "en_4", "en_5", "en_8", "en_7", "en_6"),
    hub_id="openai/whisper-tiny",
    is_one_clip=True,
    generate={"return_timestamps": True, "return_token_timestamps": True, "condition_on_prev_tokens": True},
)
