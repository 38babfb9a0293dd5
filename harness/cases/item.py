"""A case or a probe, as the inputs of its passes through a model."""

from dataclasses import dataclass

import numpy as np

from harness.arrays import Array, Source
from harness.cases.audio import load_audio
from harness.cases.case import Case
from harness.cases.probes import render
from harness.errors import CannotCheckError
from harness.trace import Probe


@dataclass(frozen=True)
class Item:
    case: Case
    """For a probe, the case that it is made from."""
    probe: Probe | None = None
    is_sampled: bool = False
    """Whether it gets the slower checks: a checkpoint's own `generate()`, and the adapter's strength."""

    @property
    def id(self) -> str:
        return (self.probe or self.case).id

    def cannot_run(self, cause: str) -> CannotCheckError:
        """A failure of the reference says nothing of any candidate, so it stops the run."""
        if self.probe:
            return CannotCheckError(
                f"the reference cannot run {self.id} ({self.probe.description}): {cause}\n"
                "If your model never gets such input, leave the probes out with --no-probes."
            )
        return CannotCheckError(f"{self.case.origin}: the reference cannot run {self.id}: {cause}")

    def batches(self, rate: int) -> list[list[Source]]:
        source = load_audio(self.case, rate) if self.case.source_text is None else self.case.source_text
        return [[render(s, source) for s in signals] for signals in self.probe.passes] if self.probe else [[source]]

    def passes(self, rate: int, window: int | None) -> list[list[Source]]:
        """The batches, with audio that is longer than the window cut into several."""
        passes: list[list[Source]] = []
        for batch in self.batches(rate):
            if len(batch) == 1 and not isinstance(batch[0], str):
                passes += [[part] for part in windows(batch[0], window)]
            else:
                passes.append(batch)
        return passes


def windows(samples: Array, window: int | None) -> list[Array]:
    """Of equal length, so that none is a stub of a few samples."""
    return np.array_split(samples, -(-len(samples) // window) or 1) if window else [samples]
