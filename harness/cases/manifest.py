"""Reads a suite's `clips`, whatever their layout. Unless a row is bad it decodes no audio, so collecting is fast."""

from itertools import islice
from pathlib import Path

from harness.cases import limits
from harness.cases.case import Case
from harness.cases.discovery import find_manifests
from harness.cases.files import exists, is_clip, refuse_too_many, walk
from harness.cases.ids import assign_ids
from harness.cases.kaldi import is_kaldi_file, read_kaldi
from harness.cases.librispeech import is_transcript, read_librispeech
from harness.cases.loose_files import read_loose_files
from harness.cases.problems import Problems
from harness.cases.rows import read_rows
from harness.errors import CannotCheckError


def read_cases(path: Path) -> list[Case]:
    """The cases of a manifest or a folder. One CannotCheckError lists every bad row."""
    problems = Problems()
    try:
        if not path.exists():
            raise CannotCheckError(f"{path} does not exist. Point `clips` at a manifest or a folder.")
        cases = _read_folder(path, problems) if path.is_dir() else _read_file(path, problems)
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
        raise CannotCheckError(
            f"{path} holds no clips. Point `clips` at a manifest with rows, or a folder of audio files."
        )
    return cases


def _read_folder(folder: Path, problems: Problems) -> list[Case]:
    cases: list[Case] = []
    manifests = find_manifests(folder)
    for manifest in manifests:
        cases += _read_file(manifest, problems)
        refuse_too_many(len(cases), folder)
    if manifests:
        return cases
    clips = list(islice(filter(is_clip, walk(folder)), limits.MAX_CASES + 1))
    refuse_too_many(len(clips), folder)
    return read_loose_files(clips, folder, problems)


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
