"""A candidate made of graphs: torch modules, ONNX files, the user's own back ends, or a mix."""

from functools import cached_property

from harness import whereabouts
from harness.graphs.feeding import UnknownInputError
from harness.graphs.layouts.choice import Ports, layout_error
from harness.pipelines.assembly import open_ports
from harness.pipelines.candidate import ModelCandidate
from harness.pipelines.checkpoint import Checkpoint
from harness.specs import CandidateSpec, ReferenceSpec
from harness.trace import Crash, ReferenceProfile

NO_BATCH = "the graphs declare no batch axis, or no mask for the padding"


class Graphs(ModelCandidate):
    def __init__(self, spec: CandidateSpec, reference: ReferenceSpec, profile: ReferenceProfile, threads: int) -> None:
        super().__init__(spec, reference, profile)
        self._threads = threads
        self._torch = Checkpoint(spec, reference, profile) if spec.checkpoint else None

    @cached_property
    def ports(self) -> Ports:
        whereabouts.enter("weights" if self._torch else self.spec.first_stage)
        return open_ports(self.spec, self._threads, self.family.graphs(self._torch.model) if self._torch else {})

    def crash(self, error: Exception) -> Crash:
        if isinstance(error, UnknownInputError):
            raise layout_error(str(error), self.ports) from None
        crash = super().crash(error)
        if label := getattr(error, "__notes__", [None])[-1]:
            crash.message = f"{label}: {crash.message}"
            if crash.stage in ("prefill", "step") and "embed" in self.ports and self.ports["embed"].label == label:
                crash.stage = "embed"
        return crash

    @property
    def has_separate_encoder(self) -> bool:
        return "whole" not in self.ports
