"""Cases from layouts that have no table: Kaldi, LibriSpeech, and bare files with a transcript beside each."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness.clips.case import Case
from harness.clips.files import (
    MAX_TEXT_CHARACTERS,
    FileFinder,
    folded,
    is_clip,
    is_video,
    kind_of,
    list_folder,
    numbered_lines,
    read_text,
    refuse_too_many,
)
from harness.clips.rows import parse_seconds, shows_decimal_comma
from harness.clips.subtitles import is_subtitles, recording_names, whole_text
from harness.clips.validation import Problems
from harness.errors import CannotCheckError

_KALDI_FILES = ("wav.scp", "text", "segments")


class Line(NamedTuple):
    origin: str
    value: str


def _read_keyed_lines(path: Path, problems: Problems) -> dict[str, Line]:
    """A file of `KEY VALUE` lines."""
    lines = numbered_lines(read_text(path), path)
    refuse_too_many(len(lines), path)
    by_key: dict[str, Line] = {}
    for number, text in lines:
        key, *value = text.strip().split(maxsplit=1)
        key = unicodedata.normalize("NFC", key)
        line = Line(f"{path.name}:{number}", "".join(value))
        if (first := by_key.setdefault(key, line)) is not line:
            problems.add(line.origin, f'the id "{key}" is also on {first.origin}. Remove or rename one.')
    return by_key


def _kaldi_file(folder: Path, name: str) -> Path:
    return FileFinder([folder]).find(name)


def is_kaldi_file(path: Path) -> bool:
    return path.name.lower() in _KALDI_FILES and _kaldi_file(path.parent, "wav.scp").is_file()


def read_kaldi(folder: Path, problems: Problems) -> list[Case]:
    """From `wav.scp`, and optionally `text`, `segments` and `utt2lang`."""

    def optional(name: str) -> dict[str, Line]:
        file = _kaldi_file(folder, name)
        return _read_keyed_lines(file, problems) if file.is_file() else {}

    cases = _recordings(folder, problems)
    listed_in = "wav.scp"
    if (segments := _kaldi_file(folder, "segments")).is_file():
        cases, listed_in = _segments(_read_keyed_lines(segments, problems), cases, problems), "segments"
    texts, languages = optional("text"), optional("utt2lang")
    for key, line in texts.items():
        if key not in cases:
            problems.add(line.origin, f'"{key}" is not in {listed_in}. Add it there or remove this line.')
    return [
        replace(
            case,
            reference_text=texts[key].value if key in texts else None,
            language=(languages[key].value.lower() or None) if key in languages else None,
        )
        for key, case in cases.items()
        if case
    ]


def _recordings(folder: Path, problems: Problems) -> dict[str, Case | None]:
    """None stands for an entry that was refused, so that it is reported once."""
    finder = FileFinder(recipe_roots(folder))
    cases: dict[str, Case | None] = {}
    for key, line in _read_keyed_lines(_kaldi_file(folder, "wav.scp"), problems).items():
        cases[key] = None
        if line.value.endswith("|"):
            problems.add(line.origin, "a piped command, which is never run. Write its audio to a file.")
        elif re.search(r"\.ark:\d+$", line.value):
            problems.add(line.origin, "an offset into an archive. Extract the audio with `wav-copy`.")
        elif not line.value:
            problems.add(line.origin, "names no file. Write `RECORDING PATH`.")
        else:
            cases[key] = Case(id=key, kind="audio", origin=line.origin, path=finder.find(line.value.strip('"')))
    return cases


def recipe_roots(folder: Path) -> list[Path]:
    """Paths are relative to the recipe's root, which holds `data/`; failing that, to a nearby folder."""
    folder = folder.resolve()
    recipes = [path.parent for path in (folder, *folder.parents) if path.name == "data"]
    return [*recipes[:1], folder, folder.parent, folder.parent.parent]


def _segments(lines: dict[str, Line], recordings: dict[str, Case | None], problems: Problems) -> dict[str, Case | None]:
    decimal_comma = shows_decimal_comma(field for line in lines.values() for field in line.value.split()[1:])
    cases: dict[str, Case | None] = dict.fromkeys(lines)
    for key, line in lines.items():
        try:
            name, offset, duration = _segment(line.value.split(), decimal_comma)
        except ValueError as error:
            problems.add(line.origin, str(error))
            continue
        if name not in recordings:
            problems.add(line.origin, f'"{name}" is not in wav.scp. Add it there or remove this line.')
        elif recording := recordings[name]:
            cases[key] = replace(recording, id=key, origin=line.origin, offset=offset, duration=duration)
    return cases


def _segment(fields: list[str], decimal_comma: bool) -> tuple[str, float, float | None]:
    if len(fields) != 3:
        raise ValueError(f"{len(fields) + 1} fields. Write `UTTERANCE RECORDING START END`.")
    recording, start, end = fields
    offset = parse_seconds(start, decimal_comma=decimal_comma)
    if re.fullmatch(r"-1([.,]0*)?", end):  # Kaldi's "to the end"
        return recording, offset, None
    return recording, offset, round(parse_seconds(end, decimal_comma=decimal_comma) - offset, 9)


def is_transcript(path: Path) -> bool:
    return path.name.lower().endswith(".trans.txt")


def read_librispeech(transcript: Path, problems: Problems) -> list[Case]:
    """From a `*.trans.txt` file of `ID TEXT` lines, beside `ID.flac`."""
    folder = transcript.absolute().parent
    # Copies of the corpus are often converted to WAV. Audio is preferred to a video of the same name.
    clips = {path.stem: path for path in sorted(list_folder(folder), key=is_video)[::-1] if is_clip(path)}
    return [
        Case(
            id=key,
            kind="audio",
            origin=line.origin,
            path=clips.get(key, folder / f"{key}.flac"),
            reference_text=line.value,
        )
        for key, line in _read_keyed_lines(transcript, problems).items()
    ]


def transcripts_of(clips: Sequence[Path], others: Iterable[Path]) -> dict[Path, Path]:
    """The file beside each clip that holds its reference text: a `.txt`, or else subtitles."""
    named: dict[tuple[Path, str], list[Path]] = defaultdict(list)
    for path in others:
        if is_subtitles(path) or path.suffix.lower() == ".txt":
            for name in recording_names(path) if is_subtitles(path) else [folded(path.stem)]:
                named[path.parent, name].append(path)
    found = {}
    for clip in clips:
        names = folded(clip.stem), folded(clip.name)
        beside = [path for name in names for path in named.get((clip.parent, name), [])]
        exact = [path for path in beside if folded(path.stem) in names]
        # Of subtitles in several languages, nothing says which is the one that is spoken.
        if choices := exact or (beside if len({path.stem for path in beside}) == 1 else []):
            found[clip] = min(choices, key=lambda path: (is_subtitles(path), path.stem != clip.stem))
    return found


def read_loose_files(
    paths: Sequence[Path], transcripts: Mapping[Path, Path], root: Path, problems: Problems
) -> list[Case]:
    cases = []
    for path in paths:
        origin = path.relative_to(root).as_posix()
        try:
            text = _transcript_text(transcripts[path]) if path in transcripts else None
        except CannotCheckError as error:
            problems.add(origin, str(error))
            text = None
        cases.append(Case(id="", kind=kind_of(path), origin=origin, path=path.absolute(), reference_text=text))
    return cases


def _transcript_text(path: Path) -> str:
    if is_subtitles(path):
        return whole_text(path)
    text = read_text(path)
    # One that is too long is refused with the other cases' faults.
    return text if len(text) > 2 * MAX_TEXT_CHARACTERS else " ".join(text.split())
