"""Reads a suite's `clips`, whatever their layout. Unless a row is bad it decodes no audio, so collecting is fast."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness.clips import columns
from harness.clips.case import Case
from harness.clips.corpora import (
    is_kaldi_file,
    is_transcript,
    read_kaldi,
    read_librispeech,
    read_loose_files,
    transcripts_of,
)
from harness.clips.files import exists, format_suffix, is_clip, is_video, list_folder, read_start, refuse_too_many, walk
from harness.clips.lhotse import is_lhotse, read_cuts
from harness.clips.parquet import held_out, is_parquet, read_parquet, split_of
from harness.clips.rows import read_rows
from harness.clips.subtitles import is_subtitles, read_subtitles
from harness.clips.tables import read_table
from harness.clips.validation import Problems, assign_ids, check_audio, check_cases
from harness.clips.workbooks import WORKBOOK_SUFFIXES, read_workbook
from harness.errors import CannotCheckError
from harness.wording import count, names

_TABLE_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv")
_NOT_READ = {".arrow": "Write it with `to_parquet(...)`."} | dict.fromkeys((".zip", ".tar", ".tgz"), "Unpack it.")
# In order of preference: the first two are held out from training.
_COMMON_VOICE_SPLITS = ("test.tsv", "dev.tsv", "validated.tsv")


class Clips(NamedTuple):
    cases: list[Case]
    not_checked: list[str]
    """A sentence that names the files of a folder that were left out, if any were."""


def read_clips(path: Path) -> Clips:
    """The cases of a manifest or a folder. One CannotCheckError lists every bad row."""
    problems = Problems()
    try:
        if not path.exists():
            raise CannotCheckError(f"{path} does not exist. Point `clips` at a manifest or a folder.")
        cases, not_checked = _read_folder(path, problems) if path.is_dir() else (_read_file(path, problems), [])
    except OSError as error:
        raise CannotCheckError(
            f"{error.filename or path} cannot be read: {error.strerror}. Check the path and its permissions."
        ) from None
    refuse_too_many(len(cases), path)
    cases = assign_ids(cases, path if path.is_dir() else path.parent, problems)
    check_cases(cases, problems)
    if problems.origins:
        check_audio(cases, problems)
    problems.raise_any(path)
    if not cases:
        remedy = "Point `clips` at a manifest with rows, or a folder of audio files."
        raise CannotCheckError(" ".join([f"{path} holds no clips.", remedy, *not_checked]))
    return Clips(cases, not_checked)


def _read_folder(folder: Path, problems: Problems) -> Clips:
    if not (manifests := _find_manifests(folder)):
        return _read_bare_folder(folder, problems)
    chosen = held_out(manifests)
    other_splits = _name_left_out([path for path in manifests if path not in chosen], folder, "of another split")
    cases: list[Case] = []
    for manifest in chosen:
        cases += _read_file(manifest, problems)
        refuse_too_many(len(cases), folder)
    # A Common Voice split is by design a small part of a folder that can hold a million files.
    if _is_common_voice(manifests[0]):
        return Clips(cases, [])
    named = {str(case.path) for case in cases}
    unlisted = [path for path in walk(folder.absolute()) if str(path) not in named and is_clip(path)]
    # Manifests can reach a file through a link or `..`. Resolving is slow, so it is done only when needed.
    listed = {case.path.resolve() for case in cases if case.path and exists(case.path)} if unlisted else set()
    left_out = [path for path in unlisted if path.resolve() not in listed]
    return Clips(cases, other_splits + _name_left_out(left_out, folder.absolute(), "not in the manifest"))


def _read_bare_folder(folder: Path, problems: Problems) -> Clips:
    clips: list[Path] = []
    others: list[Path] = []
    for path in walk(folder):
        (clips if is_clip(path) else others).append(path)
        refuse_too_many(len(clips), folder)
    transcripts = transcripts_of(clips, others)
    used = set(transcripts.values())
    left_out = [path for path in others if path not in used]
    not_checked = _name_left_out(left_out, folder, "not known as audio or video; a manifest can name any file")
    return Clips(read_loose_files(clips, transcripts, folder, problems), not_checked)


def _name_left_out(paths: list[Path], folder: Path, reason: str) -> list[str]:
    if not paths:
        return []
    # One file of each suffix comes first, so that a thousand `.json` files cannot hide one `.pcm`.
    examples = list({path.suffix.lower(): path for path in reversed(paths)}.values())
    ordered = [path.relative_to(folder).as_posix() for path in dict.fromkeys([*sorted(examples), *paths])]
    listed = names(ordered, max(5, len(examples)))
    return [f"Left out {count(len(paths), 'file')} of the clips folder ({reason}): {listed}."]


def _read_file(path: Path, problems: Problems) -> list[Case]:
    if is_clip(path):
        return read_loose_files([path], transcripts_of([path], list_folder(path.parent)), path.parent, problems)
    if is_transcript(path):
        return read_librispeech(path, problems)
    if is_kaldi_file(path):
        return read_kaldi(path.parent, problems)
    if is_subtitles(path):
        return read_subtitles(path)
    if is_parquet(path):
        return read_rows(path, read_parquet(path), problems)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        return read_rows(path, read_workbook(path, problems), problems)
    if remedy := _NOT_READ.get(suffix := format_suffix(path)):
        raise CannotCheckError(f"{path}: {suffix} files are not read. {remedy}")
    table = read_table(path, problems)
    return read_cuts(path, table.rows, problems) if is_lhotse(table.rows) else read_rows(path, table, problems)


def _find_manifests(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """The folder's own manifest, or else those of its subfolders. Empty for a bare folder."""
    real = folder.resolve()
    if real in ancestors:
        return []
    entries = list_folder(folder)
    manifests = _own_manifests(folder, entries)
    if not manifests:
        below = (_find_manifests(entry, ancestors | {real}) for entry in entries if entry.is_dir())
        manifests = _prefer_with_input_column([manifest for found in below for manifest in found])
    one_corpus = any(all(map(is_part, manifests)) for is_part in (is_transcript, _is_common_voice, split_of))
    if len(manifests) > 1 and not one_corpus:
        listed = names([str(manifest.relative_to(folder)) for manifest in manifests], 10)
        raise CannotCheckError(f"{folder} holds several manifests: {listed}. Name the one to use.")
    return manifests


def manifests_of(path: Path) -> list[Path]:
    return held_out(_find_manifests(path)) if path.is_dir() else [path]


def _own_manifests(folder: Path, entries: list[Path]) -> list[Path]:
    if recordings := [entry for entry in entries if entry.name.lower() == "wav.scp"]:
        return recordings[:1]
    for split in _COMMON_VOICE_SPLITS:
        if (folder / split).is_file() and _is_common_voice(folder / split):
            return [folder / split]
    clip_stems = {entry.stem for entry in entries if is_clip(entry) and not is_video(entry)}
    return _prefer_with_input_column([entry for entry in entries if _may_be_manifest(entry, clip_stems)])


def _may_be_manifest(path: Path, clip_stems: set[str]) -> bool:
    if path.stem in clip_stems:  # annotations of one clip, such as a.json beside a.wav
        return False
    if path.suffix.lower() in (*_TABLE_SUFFIXES, ".xlsx", ".parquet") or is_transcript(path):
        return True
    # Most of these are not manifests: settings, logs or somebody's notes.
    return format_suffix(path) in (".json", *_TABLE_SUFFIXES, *WORKBOOK_SUFFIXES) and _has_input_column(path)


def _prefer_with_input_column(paths: list[Path]) -> list[Path]:
    """Skips a list of speakers beside a manifest. A lone table is kept, so that its wrong header is reported."""
    return [path for path in paths if _has_input_column(path)] or paths


def _is_common_voice(path: Path) -> bool:
    return path.name in _COMMON_VOICE_SPLITS and (path.parent / "clips").is_dir()


def _has_input_column(path: Path) -> bool:
    if is_transcript(path) or is_kaldi_file(path) or is_parquet(path):
        return True
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        with suppress(CannotCheckError):
            return bool(read_workbook(path, Problems()).rows)
        return False
    start = read_start(path, 16_384).decode("utf-8-sig", errors="replace")
    if '"supervisions":' in start or ('"sources":' in start and '"channels":' in start):
        return '"supervisions":' in start  # lhotse's cuts, and not its recordings
    return any(columns.column_name(cell) in columns.INPUT for cell in re.split(r'[\t\r\n,;|"]', start))
