"""One input of a suite, as its manifest describes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

CaseKind = Literal["audio", "text", "feed"]

PROBE_PREFIX = "probe:"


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
