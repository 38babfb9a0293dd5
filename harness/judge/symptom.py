"""How one case fails, before the cases that fail alike are gathered."""

from dataclasses import dataclass, field

from harness.results import Stage


@dataclass
class Symptom:
    stage: Stage
    headline: str
    details: list[str] = field(default_factory=list)
    step: int | None = None
    advice: str = ""
    tie: bool = False
    is_numeric: bool = False
    """Whether wrong weights would explain it."""
