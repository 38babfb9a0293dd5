"""Finds the files of a suite and reads their text, within limits far above real use."""

import gzip
import io
import os
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from harness.clips.case import CaseKind
from harness.errors import CannotCheckError
from harness.files import is_lfs_pointer, typed_path

MAX_MANIFEST_BYTES = 100_000_000
MAX_CASES = 200_000
MAX_CLIP_SECONDS = 3600
MAX_COLUMNS = 1000
MAX_LINE_CHARACTERS = 5_000_000
MAX_TEXT_CHARACTERS = 125_000
"""Of a transcript or a source text. An hour of fast speech has 85,000."""
MAX_NAME_CHARACTERS = 4096
_MAX_LINES = 5_000_000
_AUDIO_SUFFIXES = {
    ".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".aifc", ".au", ".snd", ".caf",
    ".sph", ".nist", ".w64", ".rf64", ".bwf", ".voc", ".m4a", ".m4b", ".aac", ".wma", ".webm", ".weba", ".mka",
    ".amr", ".awb", ".gsm", ".spx", ".mp2", ".mpa", ".mpga", ".ac3", ".eac3", ".dts", ".ape", ".wv", ".tta", ".tak",
    ".shn", ".mpc", ".ra", ".dss",
}  # fmt: skip
_VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3gpp", ".3g2", ".mkv", ".avi", ".wmv", ".asf", ".flv", ".f4v", ".ogv",
    ".mpg", ".mpeg", ".vob", ".ts", ".mts", ".m2ts", ".mxf", ".dv", ".rm", ".nut",
}  # fmt: skip


class BadAudioError(Exception):
    """The cause and the remedy, worded to follow the file's name."""


def is_clip(path: Path) -> bool:
    return path.suffix.lower() in _AUDIO_SUFFIXES or is_video(path) or kind_of(path) == "feed"


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _VIDEO_SUFFIXES


def kind_of(path: Path) -> CaseKind:
    return "feed" if path.suffix.lower() == ".npz" else "audio"


def format_suffix(path: Path) -> str:
    """`.jsonl` for `cuts.jsonl.gz` too."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_start(path: Path, size: int) -> bytes:
    """Unpacked, if the file is gzipped."""
    with path.open("rb") as file:
        try:
            return (gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file).read(size)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise CannotCheckError(f"{path} is a truncated or damaged gzip file. Copy it again.") from None


def read_text(path: Path) -> str:
    """The file's text, with every line ending as a newline."""
    refuse_too_large(path.stat().st_size, path)
    refuse_lfs_pointer(path)
    content = read_start(path, MAX_MANIFEST_BYTES + 1)
    refuse_too_large(len(content), path)
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise CannotCheckError(
            f'{path}:{line}: not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as "CSV UTF-8").'
        ) from None
    if "\0" in text:
        raise CannotCheckError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    if text.count("\n") > _MAX_LINES:
        raise CannotCheckError(f"{path} is over the limit of {_MAX_LINES:,} lines. Use a subset of its rows.")
    return text


def numbered_lines(text: str, path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank."""
    # `splitlines` would also break at U+2028, which a transcript may hold.
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    for number, line in lines:
        if len(line) > MAX_LINE_CHARACTERS:
            raise CannotCheckError(
                f"{path}:{number}: the line has {len(line):,} characters, over the limit of {MAX_LINE_CHARACTERS:,}. "
                "Give each case a line of its own, and name its audio by a path."
            )
    return lines


def refuse_too_large(size: int, source: Path) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise CannotCheckError(
            f"{source} is over the limit of {MAX_MANIFEST_BYTES / 1e6:g} MB. Use a subset of its rows."
        )


def refuse_lfs_pointer(path: Path) -> None:
    if is_lfs_pointer(path):
        raise CannotCheckError(f"{path} is a Git LFS pointer. Run `git lfs pull`.")


def refuse_too_many(cases: int, source: Path) -> None:
    if cases > MAX_CASES:
        raise CannotCheckError(f"{source} is over the limit of {MAX_CASES:,} cases. Use a subset.")


def list_folder(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in _entries(folder)]


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Every file below the folder. Links are followed, but not in a circle. A locked folder counts as a file."""
    real = folder.resolve()
    if real not in ancestors:
        for entry in _entries(folder):
            path = folder / entry.name
            # An entry knows whether it is a plain file without a system call.
            is_folder = not entry.is_file(follow_symlinks=False) and path.is_dir() and os.access(path, os.R_OK)
            yield from walk(path, ancestors | {real}) if is_folder else [path]


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Sorted, without hidden entries and the leftovers of macOS and Office."""
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "~$"))]
    return sorted(shown, key=lambda entry: entry.name)


def exists(path: Path) -> bool:
    # Unlike `Path.is_file`, this does not raise on a name too long to be one.
    return os.path.isfile(path)  # noqa: PTH113


class FileFinder:
    """Finds names as Windows and macOS would: whatever the slashes, case and Unicode form."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = [root.absolute() for root in roots]
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str) -> Path:
        """The file, or where it was first looked for."""
        relative = typed_path(name[:MAX_NAME_CHARACTERS])
        for ignore_case in (False, True):
            for root in self._roots:
                path = self._as_on_disk(root / relative) if ignore_case else root / relative
                if exists(path):
                    return path
        return self._roots[0] / relative

    def _as_on_disk(self, path: Path) -> Path:
        found = Path(path.anchor)
        for part in path.parts[1:]:
            spellings = self._listing(found).get(folded(part), [])
            found /= spellings[0] if len(spellings) == 1 else part
        return found

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            listing = self._listings[folder] = {}
            if os.path.isdir(folder) and os.access(folder, os.R_OK):  # noqa: PTH112
                for entry in folder.iterdir():
                    listing.setdefault(folded(entry.name), []).append(entry.name)
        return self._listings[folder]


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()
