"""LibriSpeech: `*.trans.txt` files of `ID TEXT` lines, beside `ID.flac`."""

from pathlib import Path

from harness.cases.case import Case
from harness.cases.files import is_clip, is_video, list_folder
from harness.cases.keyed_lines import read_keyed_lines
from harness.cases.problems import Problems


def is_transcript(path: Path) -> bool:
    return path.name.lower().endswith(".trans.txt")


def read_librispeech(transcript: Path, problems: Problems) -> list[Case]:
    folder = transcript.absolute().parent
    # Copies of the corpus are often converted to WAV.
    clips = {path.stem: path for path in sorted(list_folder(folder), key=is_video)[::-1] if is_clip(path)}
    return [
        Case(
            id=key,
            kind="audio",
            origin=line.origin,
            path=clips.get(key, folder / f"{key}.flac"),
            reference_text=line.value,
        )
        for key, line in read_keyed_lines(transcript, problems).items()
    ]
