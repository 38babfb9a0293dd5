"""What the engine asks of a reference and of a candidate."""

from typing import Protocol

from harness.arrays import Tensors
from harness.cases.case import Case
from harness.cases.item import Item
from harness.pipelines.passes import Pass
from harness.trace import CandidateProfile, Location, ReferenceProfile, Trace


class Reference(Protocol):
    def profile(self, seed: Case) -> tuple[ReferenceProfile, Tensors]: ...

    def run(self, item: Item) -> tuple[Trace, list[Pass]]: ...

    def noise(self, item: Item, passes: list[Pass]) -> float: ...

    def add_stages(self, passes: list[Pass]) -> None:
        """Adds the tensors that only locating a fault needs."""


class Candidate(Protocol):
    def profile(self, seed: Case, tensors: Tensors) -> CandidateProfile:
        """`tensors` are the sketches of the reference's weights."""

    def run(self, item: Item, passes: list[Pass]) -> Trace: ...

    def locate(self, item: Item, passes: list[Pass]) -> Location: ...
