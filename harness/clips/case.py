"""One input of a suite, as its manifest describes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

CaseKind = Literal["audio", "text", "feed"]

PROBE_PREFIX = "probe:"
CHECK_PREFIX = "check:"
"""Of the tests that are about no single case."""


@dataclass(frozen=True)
class Embedded:
    """Where an audio file lies inside a Parquet file."""

    column: str
    group: int
    row: int
    """Within the row group."""
    digest: str
    """The SHA-256 that it would have as a file of its own."""
    name: str = ""


@dataclass(frozen=True)
class Case:
    id: str
    kind: CaseKind
    origin: str
    """Where the case was declared, for messages: `manifest.jsonl:3`."""
    path: Path | None = None
    """The audio file, or the `.npz` feed."""
    offset: float = 0.0
    duration: float | None = None
    source_text: str | None = None
    reference_text: str | None = None
    """None when there is none; the empty string says that nothing is spoken."""
    language: str | None = None
    """Of the speech, or of a translation's target."""
    source_language: str | None = None
    channels: tuple[int, ...] | None = None
    """Those of the file that are averaged. None for all."""
    embedded: Embedded | None = None
    """Set if `path` is the Parquet file that holds the audio."""


def is_probe(case: str) -> bool:
    return case.startswith(PROBE_PREFIX)


def probe_name(case: str) -> str:
    return case.removeprefix(PROBE_PREFIX)


REPEAT = f"{PROBE_PREFIX}repeat"
