"""How one case fails, before the cases that fail alike are gathered."""

from dataclasses import dataclass, field

from harness.results import Stage

ACCEPT_TIES = "`allow_ties = true` accepts such flips."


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
