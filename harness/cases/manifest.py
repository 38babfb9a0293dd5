"""Reads a suite's `clips`, whatever their layout. Unless a row is bad it decodes no audio, so collecting is fast."""

from pathlib import Path
from typing import NamedTuple

from harness.cases import limits
from harness.cases.case import Case
from harness.cases.discovery import find_manifests, is_common_voice
from harness.cases.files import exists, is_clip, refuse_too_many, walk
from harness.cases.ids import assign_ids
from harness.cases.kaldi import is_kaldi_file, read_kaldi
from harness.cases.librispeech import is_transcript, read_librispeech
from harness.cases.loose_files import read_loose_files, transcript_names
from harness.cases.problems import Problems
from harness.cases.rows import read_rows
from harness.errors import CannotCheckError
from harness.wording import count, names


class Clips(NamedTuple):
    cases: list[Case]
    not_checked: list[str]
    """A sentence that names the files of a folder that were left out, if any were."""


def read_cases(path: Path) -> list[Case]:
    return read_clips(path).cases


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
    _check_cases(cases, problems)
    if problems.origins:
        _check_audio(cases, problems)
    problems.raise_any(path)
    if not cases:
        remedy = "Point `clips` at a manifest with rows, or a folder of audio files."
        raise CannotCheckError(" ".join([f"{path} holds no clips.", remedy, *not_checked]))
    return Clips(cases, not_checked)


def _read_folder(folder: Path, problems: Problems) -> Clips:
    if not (manifests := find_manifests(folder)):
        return _read_bare_folder(folder, problems)
    cases: list[Case] = []
    for manifest in manifests:
        cases += _read_file(manifest, problems)
        refuse_too_many(len(cases), folder)
    # A Common Voice split is by design a small part of a folder that can hold a million files.
    if is_common_voice(manifests[0]):
        return Clips(cases, [])
    unlisted = {path.absolute() for path in walk(folder) if is_clip(path)} - {case.path for case in cases}
    # Manifests can reach a file through a link or `..`. Resolving is slow, so it is done only when needed.
    listed = {case.path.resolve() for case in cases if case.path and exists(case.path)} if unlisted else set()
    left_out = sorted(path for path in unlisted if path.resolve() not in listed)
    return Clips(cases, _name_left_out(left_out, folder.absolute(), "not in the manifest"))


def _read_bare_folder(folder: Path, problems: Problems) -> Clips:
    clips: list[Path] = []
    others: list[Path] = []
    for path in walk(folder):
        (clips if is_clip(path) else others).append(path)
        refuse_too_many(len(clips), folder)
    transcripts = {name.casefold() for clip in clips for name in transcript_names(clip)}
    left_out = [path for path in others if str(path).casefold() not in transcripts]
    not_checked = _name_left_out(left_out, folder, "not known as audio or video; a manifest can name any file")
    return Clips(read_loose_files(clips, folder, problems), not_checked)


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
        return read_loose_files([path], path.parent, problems)
    if is_transcript(path):
        return read_librispeech(path, problems)
    if is_kaldi_file(path):
        return read_kaldi(path.parent, problems)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".zip", ".tar"):
        raise CannotCheckError(f"{path}: {path.suffix} files are not read. Save it as UTF-8 CSV or JSON Lines.")
    return read_rows(path, problems)


def _check_cases(cases: list[Case], problems: Problems) -> None:
    for case in cases:
        if case.path and not exists(case.path):
            problems.add(case.origin, f"{case.path} does not exist. Correct the path or remove the row.")
        if case.duration is not None and case.duration <= 0:
            problems.add(case.origin, "the clip does not end after it starts. Correct its times.")
        if case.duration is not None and case.duration > limits.MAX_CLIP_SECONDS:
            problems.add(
                case.origin,
                f"a duration of {case.duration:g} s is over the limit of {limits.MAX_CLIP_SECONDS} s. "
                "Give it in seconds, or split the clip.",
            )
        if case.kind != cases[0].kind:
            problems.add(
                case.origin,
                f"this is {case.kind} input, but {cases[0].origin} is {cases[0].kind}. Give each kind its own suite.",
            )


def _check_audio(cases: list[Case], problems: Problems) -> None:
    """The manifest is refused anyway, so the same message tells what a run would find wrong next."""
    from harness.cases.audio import inspect_audio

    refused = problems.origins
    for case in cases[: limits.MAX_DECODED_IN_A_REFUSAL]:
        if case.kind == "audio" and case.origin not in refused:
            try:
                inspect_audio(case)
            except CannotCheckError as error:
                problems.add(case.origin, str(error).removeprefix(f"{case.origin}: "))
