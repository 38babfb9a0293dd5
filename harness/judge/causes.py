"""Names the stage that holds a fault, and what usually causes one there."""

from harness.judge.budget import BUDGETS, mean_kl
from harness.judge.tolerance import first_bad_step, window_of
from harness.results import Stage
from harness.specs import Precision
from harness.trace import Location, Trace

HEADLINES: dict[Stage, str] = {
    "weights": "the weights",
    "features": "the model's input",
    "encoder": "the encoder's output",
    "embed": "the embedding graph's output",
    "prefill": "the decoder's first call",
    "step": "the decoder's cached step",
    "graph": "the graph's output",
}
USUAL_CAUSES: dict[Stage, str] = {
    "features": "Given native's input it agrees: look at its preprocessor config, or for text its tokenizer.",
    "encoder": "Look at the encoder's weights, its masks, and any padding or branch that depends on the length.",
    "embed": "Look for a scale that is applied twice or not at all, or a table from another checkpoint.",
    "prefill": "The encoder is not the cause: look at the weights, masks, output scale and bias of {decoder}.",
    "step": "Only later steps differ: look at position ids and the cache wiring of {decoder}.",
}
# As a share of the tensor's largest value. Rounding stays well below these.
_FEATURES_DIFFER = 1e-3
_ENCODER_DIFFERS = 5e-3


def stage_error(trace: Trace, stage: Stage) -> float:
    return max((window.stage_errors.get(stage, 0.0) for window in trace.windows), default=0.0)


def locate(trace: Trace, location: Location, tolerance: float, precision: Precision, embed_differs: bool) -> Stage:
    """The first stage whose replacement by the reference's tensor mends the case."""

    def agrees(other: Trace | None) -> bool:
        if other is None or other.crash or not other.windows:
            return False
        if precision == "fp32":
            return first_bad_step(other, tolerance) is None
        return other.error < float("inf") and mean_kl([other]) <= min(
            BUDGETS[precision].mean_kl, mean_kl([trace]) / 2 or 1e9
        )

    features = stage_error(trace, "features")
    if features > _FEATURES_DIFFER or (features and agrees(location.given_features)):
        return "features"
    if trace.crash and trace.crash.stage in ("features", "encoder", "weights"):
        return trace.crash.stage
    if agrees(location.given_encoder):
        return "encoder"
    decoder_alone = location.given_encoder or trace
    if embed_differs:
        return "embed"
    if (
        precision == "fp32"
        and starts_wrong(trace, tolerance)
        and stage_error(location.given_features or trace, "encoder") > _ENCODER_DIFFERS
    ):
        return "encoder"
    return "prefill" if precision != "fp32" or starts_wrong(decoder_alone, tolerance) else "step"


def starts_wrong(trace: Trace, tolerance: float) -> bool:
    if trace.crash:
        return not trace.crash.step
    step = first_bad_step(trace, tolerance)
    return step is not None and window_of(trace, step)[1] == 0
