"""One case as a candidate ran it, with all that is needed to judge it."""

from dataclasses import dataclass

from harness.judge.causes import Locator
from harness.results import Divergence
from harness.specs import CandidateSpec
from harness.trace import Trace


@dataclass(frozen=True)
class CaseRun:
    id: str
    trace: Trace
    native: Trace
    noise: float
    """The reference's, if it was measured."""
    spec: CandidateSpec
    locator: Locator
    is_single_pass: bool
    beam_gap: float | None

    @property
    def tolerance(self) -> float:
        return self.locator.tolerance(self.id)

    def place(self, step: int, after: str, of: int | None = None) -> str:
        words = f"{'frame' if self.is_single_pass else 'step'} {step}" + (f" of {of}" if of else "")
        return f"{words}, after {after[-40:]!r}" if after else words

    def place_of(self, flip: Divergence) -> str:
        return self.place(flip.step, flip.after)
