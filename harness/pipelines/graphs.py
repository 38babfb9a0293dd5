"""A candidate made of graphs: torch modules, ONNX files, the user's own back ends, or a mix."""

from functools import cached_property

from harness import whereabouts
from harness.families.kinds.family import Model
from harness.graphs.feeding import UnknownInputError
from harness.graphs.layouts.choice import Ports, layout_error
from harness.pipelines.assembly import open_ports
from harness.pipelines.candidate import ModelCandidate
from harness.pipelines.merging import load_merged
from harness.specs import CandidateSpec, ReferenceSpec
from harness.trace import Crash, ReferenceProfile

NO_BATCH = "the graphs declare no batch axis, or cannot be told where the padding is"


class Graphs(ModelCandidate):
    def __init__(self, spec: CandidateSpec, reference: ReferenceSpec, profile: ReferenceProfile, threads: int) -> None:
        super().__init__(spec, reference, profile)
        self._threads = threads

    @cached_property
    def model(self) -> Model:
        """Whose modules are the torch graphs."""
        assert self.spec.checkpoint
        whereabouts.enter("weights")
        return load_merged(self.family, self.spec.checkpoint).model

    @cached_property
    def ports(self) -> Ports:
        torch_graphs = self.family.graphs(self.model) if self.spec.checkpoint else {}
        whereabouts.enter(self.spec.first_stage)
        return open_ports(self.spec, self._threads, torch_graphs)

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
