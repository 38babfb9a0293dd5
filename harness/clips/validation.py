"""Gives each case its id, and lists all that is wrong with a manifest in one error."""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import regex

from harness.clips.case import CHECK_PREFIX, PROBE_PREFIX, Case
from harness.clips.files import MAX_CLIP_SECONDS, MAX_NAME_CHARACTERS, MAX_TEXT_CHARACTERS, exists
from harness.errors import CannotCheckError
from harness.wording import count

_MAX_LISTED = 1000
_MAX_CLIPS_DECODED = 2000
# The vowels of many scripts are marks, not letters.
_WORD = regex.compile(r"[\p{L}\p{N}][\p{L}\p{M}\p{N}]*")
_RESERVED_PREFIXES = (PROBE_PREFIX, CHECK_PREFIX)


class Problems:
    """Collects errors by manifest line, so that one run shows every bad row."""

    def __init__(self) -> None:
        self._found: list[tuple[str, str]] = []

    def add(self, origin: str, message: str) -> None:
        self._found.append((origin, message))

    @property
    def origins(self) -> set[str]:
        return {origin for origin, _ in self._found}

    def raise_any(self, source: Path) -> None:
        if not self._found:
            return
        found = sorted(self._found, key=lambda problem: _natural_order(problem[0]))
        lines = [f"{source} has {count(len(found), 'problem')}:"]
        lines += [f"  {origin}: {message}" for origin, message in found[:_MAX_LISTED]]
        if len(found) > _MAX_LISTED:
            lines.append(f"  and {len(found) - _MAX_LISTED} more")
        raise CannotCheckError("\n".join(lines))


def _natural_order(origin: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), origin)


def too_long(what: str, text: str, limit: int) -> str:
    return f"{what} has {len(text):,} characters, over the limit of {limit:,}. Shorten it, or split the case."


def check_cases(cases: list[Case], problems: Problems) -> None:
    for case in cases:
        if len(case.reference_text or "") > MAX_TEXT_CHARACTERS:
            problems.add(case.origin, too_long("the reference text", case.reference_text or "", MAX_TEXT_CHARACTERS))
        if len(case.id) > MAX_NAME_CHARACTERS:
            problems.add(case.origin, too_long("the id", case.id, MAX_NAME_CHARACTERS))
        if case.path and not exists(case.path):
            problems.add(case.origin, f"{case.path} does not exist. Correct the path or remove the row.")
        if case.duration is not None and case.duration <= 0:
            problems.add(case.origin, "the clip does not end after it starts. Correct its times.")
        if case.duration is not None and case.duration > MAX_CLIP_SECONDS:
            problems.add(
                case.origin,
                f"a duration of {case.duration:g} s is over the limit of {MAX_CLIP_SECONDS} s. "
                "Give it in seconds, or split the clip.",
            )
        if case.kind != cases[0].kind:
            problems.add(
                case.origin,
                f"this is {case.kind} input, but {cases[0].origin} is {cases[0].kind}. Give each kind its own suite.",
            )


def check_audio(cases: list[Case], problems: Problems) -> None:
    """For a manifest that is refused anyway: lists bad audio too, which saves the user a second run."""
    from harness.clips.audio import inspect_audio

    refused = problems.origins
    for case in cases[:_MAX_CLIPS_DECODED]:
        if case.kind == "audio" and case.origin not in refused:
            try:
                inspect_audio(case)
            except CannotCheckError as error:
                problems.add(case.origin, str(error).removeprefix(f"{case.origin}: "))


def assign_ids(cases: list[Case], root: Path, problems: Problems) -> list[Case]:
    """Fills in empty ids, in a way that does not depend on the order of rows, and reports unusable ones."""
    ids = [nfc(case.id or _default_id(case)) for case in cases]
    uses = Counter(ids)
    colliding = defaultdict(list)
    for index, case in enumerate(cases):
        if not case.id and uses[ids[index]] > 1:
            colliding[ids[index]].append(index)
    for indices in colliding.values():
        distinct = _distinct_ids([cases[index] for index in indices], root.absolute())
        for index, name in zip(indices, distinct, strict=True):
            ids[index] = nfc(name)
    named = [replace(case, id=name) for case, name in zip(cases, ids, strict=True)]
    _check_ids(named, problems)
    return named


def _check_ids(cases: list[Case], problems: Problems) -> None:
    by_id: dict[str, Case] = {}
    for case in cases:
        if case.id.startswith(_RESERVED_PREFIXES):
            problems.add(case.origin, f"ids that start with {' or '.join(_RESERVED_PREFIXES)} are reserved. Rename it.")
        if re.search(r"[\x00-\x1f\ud800-\udfff]", case.id):
            problems.add(case.origin, f"the id {case.id!r} has a character that is not text. Rename it.")
        if (first := by_id.setdefault(case.id, case)) is not case:
            problems.add(
                case.origin,
                f'the id "{case.id}" is also on {first.origin}. Remove one, or give each its own "id".',
            )


def _default_id(case: Case) -> str:
    if case.embedded:
        return Path(case.embedded.name).stem or f"clip-{case.embedded.digest[:12]}"
    if case.path:
        return case.path.stem
    return f"{_first_words(case.source_text or '')}-{_digest(case.source_text, case.language)}"


def _first_words(text: str) -> str:
    return _joined(_WORD.findall(nfc(text.lower())))


def _joined(words: list[str]) -> str:
    return "-".join(words[:4])[:30] or "text"


def former_ids(cases: Iterable[Case]) -> dict[str, str]:
    """Each id that version 0.1.1 made from a text's ASCII letters alone, with the id that the case has now."""
    former, taken = {}, set()
    for case in cases:
        taken.add(case.id)
        if (text := case.source_text) is None or text.isascii():
            continue
        words = _first_words(text)
        if case.id.startswith(words) and re.fullmatch(r"(-[0-9a-f]{8}){1,2}", digests := case.id[len(words) :]):
            for form in (text, nfc(text), unicodedata.normalize("NFD", text)):
                former[_joined(re.findall(r"[a-z0-9]+", form.lower())) + digests] = case.id
    return {old: new for old, new in former.items() if old not in taken}


def _distinct_ids(cases: list[Case], root: Path) -> list[str]:
    """For cases whose default ids collide: adds the folder, offset or duration, as far as is needed."""
    if any(case.embedded for case in cases):
        return [_default_id(case) + (f"-{case.embedded.digest[:8]}" if case.embedded else "") for case in cases]
    paths = [case.path for case in cases if case.path]
    if len(paths) < len(cases):
        return [f"{_default_id(case)}-{_digest(case.reference_text)}" for case in cases]
    file_names = _file_names(set(paths), root)
    files = Counter(paths)
    starts = Counter((case.path, case.offset) for case in cases)
    ids = []
    for case, path in zip(cases, paths, strict=True):
        name = file_names[path]
        if files[path] > 1:
            name += f"@{case.offset:.10g}"
        if starts[path, case.offset] > 1 and case.duration:
            name += f"+{case.duration:.10g}"
        ids.append(name)
    return ids


def _file_names(paths: set[Path], root: Path) -> dict[Path, str]:
    if len(paths) == 1:
        return {path: path.stem for path in paths}
    if not all(path.is_relative_to(root) for path in paths):
        # Goldens hold no absolute paths.
        root = Path(os.path.commonpath(list(paths)))
    formats = Counter(path.parent for path in paths)
    return {
        path: (path if formats[path.parent] > 1 else path.parent / path.stem).relative_to(root).as_posix()
        for path in paths
    }


def _digest(*texts: str | None) -> str:
    joined = nfc("\n".join(text or "" for text in texts))
    return hashlib.sha256(joined.encode(errors="replace")).hexdigest()[:8]


def nfc(text: str) -> str:
    # macOS decomposes accents in file names, and a golden must fit every system.
    return unicodedata.normalize("NFC", text)
