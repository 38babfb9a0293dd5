"""Names the stage that holds a fault, and what usually causes one there. It reads traces and runs nothing."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from harness.clips.case import REPEAT
from harness.results import Stage
from harness.specs import CandidateSpec, CheckpointSpec
from harness.tolerances import budget_of, first_bad_step, mean_kl, tolerance_of, window_of
from harness.trace import Location, Observations, Trace

HEADLINES: dict[Stage, str] = {
    "weights": "the checkpoint",
    "features": "the model's input",
    "encoder": "the encoder's output",
    "embed": "the embedding graph's output",
    "prefill": "the decoder's first call",
    "step": "the decoder's cached step",
    "graph": "the graph's output",
}
_USUAL_CAUSES: dict[Stage, str] = {
    "encoder": "Look at the encoder's weights, its masks, and any padding or branch that depends on the length.",
    "embed": "Look for a scale that is applied twice or not at all, or a table from another checkpoint.",
    "prefill": "The encoder is not the cause: look at the weights, masks, output scale and bias of {first}.",
    "step": "Only later steps differ: look at position ids and the cache wiring of {later}.",
}
STRAY_WEIGHTS = "has weights that match none in the checkpoint"
KEEPS_STATE = "The same input gave other numbers when run again: look for state that is not cleared between inputs."
# As a share of the tensor's largest value. Rounding stays well below these two.
_FEATURES_DIFFER = 1e-3
_ENCODER_DIFFERS = 5e-3
# And usually below this, which therefore counts only with other evidence.
_ENCODER_IS_SUSPECT = 1e-4


def stage_error(trace: Trace, stage: Stage) -> float:
    return max((window.stage_errors.get(stage, 0.0) for window in trace.windows), default=0.0)


def shift(errors: Sequence[float], others: Sequence[float]) -> float:
    """Two runs along the same tokens are at least this far from each other."""
    return max((abs(one - other) for one, other in zip(errors, others, strict=False) if one != other), default=0.0)


def repeat_shift(trace: Trace) -> float:
    """Between the first and the last pass of the probe that gives the same input in both."""
    return shift(trace.windows[0].errors, trace.windows[-1].errors) if trace.windows else 0.0


class Pattern(NamedTuple):
    """How a case's numbers fail. Cases that fail alike are replayed once."""

    is_probe: bool
    crashed: bool
    at_once: bool


class Locator(ABC):
    def __init__(self, observations: Observations, spec: CandidateSpec, patterns: Mapping[str, Pattern | None]) -> None:
        self._reference, self._spec, self._patterns = observations.reference, spec, patterns
        self._run = observations.pipelines[spec.name]

    def located(self, case: str) -> tuple[str, Location]:
        """The case that stands for this one: itself, or one that fails alike."""
        locations = self._run.locations
        alike = [other for other in sorted(locations) if self._patterns[other] == self._patterns[case]]
        other = case if case in locations or not alike else alike[0]
        return other, locations.get(other, Location())

    def stage(self, case: str) -> Stage:
        """The first that differs when it is given the reference's input."""
        case, location = self.located(case)
        trace = self._run.traces[case]
        features = stage_error(trace, "features")
        if features > _FEATURES_DIFFER or (features and self._is_cured(case, location.given_features)):
            return "features"
        if trace.crash and trace.crash.stage and trace.crash.stage not in ("prefill", "step"):
            return trace.crash.stage
        if not self._reference.steps.has_decoder:
            return self._reference.steps.first
        if self._encoder_differs(case, location):
            return "encoder"
        if self._run.profile.embed_differs:
            return "embed"
        # A checkpoint is forced in one pass, and so has no cached step to be wrong.
        return "prefill" if isinstance(self._spec, CheckpointSpec) or self._starts_wrong(case) else "step"

    def _is_cured(self, case: str, replay: Trace | None) -> bool:
        return bool(replay and replay.windows and not replay.crash and self._passes(case, replay))

    def _encoder_differs(self, case: str, location: Location) -> bool:
        return self._is_cured(case, location.given_encoder)

    @abstractmethod
    def _passes(self, case: str, replay: Trace) -> bool: ...

    @abstractmethod
    def _starts_wrong(self, case: str) -> bool: ...

    @property
    def keeps_state(self) -> bool:
        return False

    def advice(self, stage: Stage, trace: Trace) -> str:
        if stage == "features":
            is_text = self._reference.takes_text
            return f"Look at its {'tokenizer, and the prefix it is given' if is_text else 'preprocessor config'}."
        if self.keeps_state:
            return KEEPS_STATE
        if isinstance(self._spec, CheckpointSpec):
            return "Its weights are right: look at its config.json."
        if stage == "prefill" and trace.windows and "encoder" not in trace.windows[0].stage_errors:
            return "It does not show its encoder's output, so look at the weights of both the encoder and the decoder."
        graphs = (trace.windows and trace.windows[-1].graphs) or ["the decoder"]
        return _USUAL_CAUSES.get(stage, "").format(first=graphs[0], later=graphs[-1])


class BudgetLocator(Locator):
    def _passes(self, case: str, replay: Trace) -> bool:
        budget, before = budget_of(self._spec.limits).mean_kl, mean_kl([self._run.traces[case]])
        return replay.error < float("inf") and mean_kl([replay]) <= min(budget, before / 2 or budget)

    def _starts_wrong(self, case: str) -> bool:
        crash = self._run.traces[case].crash
        return not (crash and crash.step)


class ExactLocator(Locator):
    def __init__(self, observations: Observations, spec: CandidateSpec, patterns: Mapping[str, Pattern | None]) -> None:
        super().__init__(observations, spec, patterns)
        self._tolerances = {
            case: tolerance_of(observations, spec.limits, case, trace) for case, trace in self._run.traces.items()
        }

    def _passes(self, case: str, replay: Trace) -> bool:
        return first_bad_step(replay, self._tolerances[case]) is None

    def _starts_wrong(self, case: str) -> bool:
        trace, tolerance = self._run.traces[case], self._tolerances[case]
        if trace.crash:
            return not trace.crash.step
        if (step := first_bad_step(trace, tolerance)) is None:
            return False
        errors = trace.windows[window_of(trace, step)[0]].errors
        # A small fault in every call may cross the tolerance only at a later one.
        return errors[0] > min(tolerance, max(errors) / 10)

    def _encoder_differs(self, case: str, location: Location) -> bool:
        trace, tolerance = self._run.traces[case], self._tolerances[case]
        error = stage_error(trace, "encoder")
        if self.keeps_state:
            # A replay runs in a new process, so it passes whichever stage it replaces.
            return error > _ENCODER_IS_SUSPECT
        if super()._encoder_differs(case, location):
            return True
        if not self._starts_wrong(case):
            return False
        # The decoder is wrong as well. One that is far off would magnify even the encoder's rounding.
        effect = shift(trace.errors, location.given_encoder.errors) if location.given_encoder else 0.0
        return error > (_ENCODER_IS_SUSPECT if effect > max(tolerance, trace.error / 100) else _ENCODER_DIFFERS)

    @cached_property
    def keeps_state(self) -> bool:
        traces = self._run.traces
        return (REPEAT in traces and repeat_shift(traces[REPEAT]) > self._tolerances[REPEAT]) or any(
            shift(traces[case].errors, location.given_features.errors) > self._tolerances[case]
            for case, location in self._run.locations.items()
            if location.given_features and not stage_error(traces[case], "features")
        )
