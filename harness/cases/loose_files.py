"""Audio or `.npz` feeds with no manifest. A `.txt` beside a file is its reference text."""

from collections.abc import Sequence
from pathlib import Path

from harness.cases.case import Case
from harness.cases.files import FileFinder, exists, kind_of, read_text
from harness.cases.problems import Problems
from harness.errors import CannotCheckError


def read_loose_files(paths: Sequence[Path], root: Path, problems: Problems) -> list[Case]:
    finder = FileFinder([root])
    cases = []
    for path in paths:
        relative = path.relative_to(root)
        origin = relative.as_posix()
        beside = (finder.find(str(name)) for name in (relative.with_suffix(".txt"), f"{relative}.txt"))
        transcript = next(filter(exists, beside), None)
        try:
            text = " ".join(read_text(transcript).split()) if transcript else None
        except CannotCheckError as error:
            problems.add(origin, str(error))
            text = None
        cases.append(Case(id="", kind=kind_of(path), origin=origin, path=path.absolute(), reference_text=text))
    return cases
