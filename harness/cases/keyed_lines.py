"""Files whose lines are `KEY VALUE`, as in Kaldi and LibriSpeech."""

import unicodedata
from pathlib import Path
from typing import NamedTuple

from harness.cases.files import numbered_lines, read_text, refuse_too_many
from harness.cases.problems import Problems


class Line(NamedTuple):
    origin: str
    value: str


def read_keyed_lines(path: Path, problems: Problems) -> dict[str, Line]:
    lines = numbered_lines(read_text(path))
    refuse_too_many(len(lines), path)
    by_key: dict[str, Line] = {}
    for number, text in lines:
        key, *value = text.strip().split(maxsplit=1)
        key = unicodedata.normalize("NFC", key)
        line = Line(f"{path.name}:{number}", "".join(value))
        if (first := by_key.setdefault(key, line)) is not line:
            problems.add(line.origin, f'the id "{key}" is also on {first.origin}. Remove or rename one.')
    return by_key
