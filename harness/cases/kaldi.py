"""A Kaldi data folder: `wav.scp`, and optionally `text`, `segments` and `utt2lang`."""

import re
from dataclasses import replace
from pathlib import Path

from harness.cases.case import Case
from harness.cases.files import FileFinder
from harness.cases.keyed_lines import Line, read_keyed_lines
from harness.cases.problems import Problems
from harness.cases.seconds import parse_seconds, shows_decimal_comma

_FILES = ("wav.scp", "text", "segments")


def _file(folder: Path, name: str) -> Path:
    return FileFinder([folder]).find(name)


def is_kaldi_file(path: Path) -> bool:
    return path.name.lower() in _FILES and _file(path.parent, "wav.scp").is_file()


def read_kaldi(folder: Path, problems: Problems) -> list[Case]:
    def optional(name: str) -> dict[str, Line]:
        file = _file(folder, name)
        return read_keyed_lines(file, problems) if file.is_file() else {}

    cases = _recordings(folder, problems)
    listed_in = "wav.scp"
    if (segments := _file(folder, "segments")).is_file():
        cases, listed_in = _segments(read_keyed_lines(segments, problems), cases, problems), "segments"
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
    finder = FileFinder(_roots(folder))
    cases: dict[str, Case | None] = {}
    for key, line in read_keyed_lines(_file(folder, "wav.scp"), problems).items():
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


def _roots(folder: Path) -> list[Path]:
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
