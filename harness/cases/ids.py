"""Gives each case an id that does not depend on the order of the rows."""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from harness.cases.case import CHECK_PREFIX, PROBE_PREFIX, Case
from harness.cases.problems import Problems

_RESERVED_PREFIXES = (PROBE_PREFIX, CHECK_PREFIX)


def assign_ids(cases: list[Case], root: Path, problems: Problems) -> list[Case]:
    """Names the cases whose id is empty, and reports ids that cannot be used."""
    ids = [_composed(case.id or _plain_id(case)) for case in cases]
    uses = Counter(ids)
    colliding = defaultdict(list)
    for index, case in enumerate(cases):
        if not case.id and uses[ids[index]] > 1:
            colliding[ids[index]].append(index)
    for indices in colliding.values():
        distinct = _distinct_ids([cases[index] for index in indices], root.absolute())
        for index, name in zip(indices, distinct, strict=True):
            ids[index] = _composed(name)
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


def _plain_id(case: Case) -> str:
    if case.path:
        return case.path.stem
    words = re.findall(r"[a-z0-9]+", (case.source_text or "").lower())
    return f"{'-'.join(words[:4])[:30] or 'text'}-{_digest(case.source_text, case.language)}"


def _distinct_ids(cases: list[Case], root: Path) -> list[str]:
    """For cases with one plain id: adds as little as tells them apart."""
    paths = [case.path for case in cases if case.path]
    if len(paths) < len(cases):
        return [f"{_plain_id(case)}-{_digest(case.reference_text)}" for case in cases]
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
    joined = _composed("\n".join(text or "" for text in texts))
    return hashlib.sha256(joined.encode(errors="replace")).hexdigest()[:8]


def _composed(text: str) -> str:
    # macOS decomposes accents in file names, and a golden must fit every system.
    return unicodedata.normalize("NFC", text)
