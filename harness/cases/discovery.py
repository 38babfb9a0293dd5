"""Decides which files of a folder describe its clips."""

import re
from pathlib import Path

from harness.cases import columns
from harness.cases.files import is_clip, is_video, list_folder
from harness.cases.kaldi import is_kaldi_file
from harness.cases.librispeech import is_transcript
from harness.errors import CannotCheckError
from harness.wording import names

_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
# In order of preference: the first two are held out from training.
_COMMON_VOICE_SPLITS = ("test.tsv", "dev.tsv", "validated.tsv")


def find_manifests(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """The folder's own manifest, or else those of its subfolders. Empty for a bare folder."""
    real = folder.resolve()
    if real in ancestors:
        return []
    entries = list_folder(folder)
    manifests = _own_manifests(folder, entries)
    if not manifests:
        below = (find_manifests(entry, ancestors | {real}) for entry in entries if entry.is_dir())
        manifests = _likeliest([manifest for found in below for manifest in found])
    one_corpus = all(map(is_transcript, manifests)) or all(map(is_common_voice, manifests))
    if len(manifests) > 1 and not one_corpus:
        listed = names([str(manifest.relative_to(folder)) for manifest in manifests], 10)
        raise CannotCheckError(f"{folder} holds several manifests: {listed}. Name the one to use.")
    return manifests


def _own_manifests(folder: Path, entries: list[Path]) -> list[Path]:
    if recordings := [entry for entry in entries if entry.name.lower() == "wav.scp"]:
        return recordings[:1]
    for split in _COMMON_VOICE_SPLITS:
        if (folder / split).is_file() and is_common_voice(folder / split):
            return [folder / split]
    clip_stems = {entry.stem for entry in entries if is_clip(entry) and not is_video(entry)}
    return _likeliest([entry for entry in entries if _may_be_manifest(entry, clip_stems)])


def _may_be_manifest(path: Path, clip_stems: set[str]) -> bool:
    suffix = path.suffix.lower()
    if path.stem in clip_stems:  # a clip's own annotations
        return False
    if suffix == ".json":  # more often settings than rows
        return _names_input(path)
    return suffix in (*_TABLE_SUFFIXES, ".xlsx", ".parquet") or is_transcript(path)


def _likeliest(paths: list[Path]) -> list[Path]:
    """Passes over a list of speakers beside a manifest, but not a lone table with a wrong header."""
    return [path for path in paths if _names_input(path)] or paths


def is_common_voice(path: Path) -> bool:
    return path.name in _COMMON_VOICE_SPLITS and (path.parent / "clips").is_dir()


def _names_input(path: Path) -> bool:
    if is_transcript(path) or is_kaldi_file(path):
        return True
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        cells = re.split(r'[\t\n,;|"]', file.read(16_384))
    return any(columns.column_name(cell) in columns.INPUT for cell in cells)
