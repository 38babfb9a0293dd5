"""Gathers what is wrong with a manifest, so that one run shows every bad row."""

import re
from pathlib import Path

from harness.errors import CannotCheckError

_MAX_LISTED = 1000


class Problems:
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
        count = len(self._found)
        found = sorted(self._found, key=lambda problem: _in_line_order(problem[0]))
        lines = [f"{source} has {count} problem{'s' if count > 1 else ''}:"]
        lines += [f"  {origin}: {message}" for origin, message in found[:_MAX_LISTED]]
        if count > _MAX_LISTED:
            lines.append(f"  and {count - _MAX_LISTED} more")
        raise CannotCheckError("\n".join(lines))


def _in_line_order(origin: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), origin)
