"""Audio or `.npz` feeds with no manifest. A `.txt` beside a file is its reference text."""

from collections.abc import Sequence
from pathlib import Path

from harness.cases.case import Case
from harness.cases.files import FileFinder, exists, kind_of, read_text
from harness.cases.problems import Problems
from harness.errors import CannotCheckError


def transcript_names(clip: Path) -> tuple[str, str]:
    return str(clip.with_suffix(".txt")), f"{clip}.txt"


def read_loose_files(paths: Sequence[Path], root: Path, problems: Problems) -> list[Case]:
    finder = FileFinder([root])
    cases = []
    for path in paths:
        origin = path.relative_to(root).as_posix()
        beside = map(finder.find, transcript_names(path.relative_to(root)))
        transcript = next(filter(exists, beside), None)
        try:
            text = " ".join(read_text(transcript).split()) if transcript else None
        except CannotCheckError as error:
            problems.add(origin, str(error))
            text = None
        cases.append(Case(id="", kind=kind_of(path), origin=origin, path=path.absolute(), reference_text=text))
    return cases
