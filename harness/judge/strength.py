"""How much of the adapter's effect a candidate has, and whether its other errors let us tell."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import sqrt
from statistics import median

from harness.trace import Trace

_SCALE = "Look at lora_alpha, r and use_rslora in the merge."
_STRENGTHS = {
    0.0: ("is missing", "It was made from the base model, or with another adapter. Merge this one first."),
    0.5: ("is halved", _SCALE),
    2.0: ("is doubled", f"It may have been merged twice. {_SCALE}"),
}

# Rounded weights err alike at every step, so this share of their error stays in the median however many there are.
_SYSTEMATIC = 0.15
# Three standard errors of a median, from the median absolute deviation.
_SAMPLING = 3 * 1.253 * 1.483
_LEAST_DEVIATION = 0.2
_HALF = 0.5


@dataclass(frozen=True)
class Strength:
    value: float
    """1 is all of the adapter, 0 none, 2 twice."""
    noise: float
    """The error that the adapter does not account for, as a multiple of its effect."""
    margin: float
    """How far that noise may have moved `value`."""

    @property
    def is_wrong(self) -> bool:
        return abs(self.value - 1) > max(self.margin, _LEAST_DEVIATION)

    @property
    def explains_the_error(self) -> bool:
        """Any fault that ruins a model also takes away what its adapter taught it."""
        return self.is_wrong and self.noise < abs(self.value - 1) / 2

    @property
    def is_too_noisy(self) -> bool:
        """Whether a halved adapter could go unseen."""
        return not self.is_wrong and self.margin >= min(_HALF, abs(self.value - _HALF))


def strength_of(traces: Iterable[Trace]) -> Strength | None:
    windows = [window for trace in traces for window in trace.windows]
    shares = [share for window in windows for share in window.strength]
    if not shares:
        return None
    value, noise = median(shares), median(noise for window in windows for noise in window.strength_noise)
    # A few steps may agree by chance, so their spread is taken to be no less than the noise implies.
    spread = max(median(abs(share - value) for share in shares), _SYSTEMATIC * noise / 2)
    return Strength(value, noise, _SYSTEMATIC * noise + _SAMPLING * spread / sqrt(len(shares)))


def adapter_fault(strength: Strength) -> str:
    nearest = min(_STRENGTHS, key=lambda usual: abs(usual - strength.value))
    is_usual = abs(nearest - strength.value) <= max(strength.margin, 0.15)
    what, advice = _STRENGTHS[nearest] if is_usual else ("has the wrong scale", _SCALE)
    return f"the adapter {what}: it has {strength.value:.2f} times the adapter's effect on the logits\n{advice}"
