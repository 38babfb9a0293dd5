"""Inputs that the user did not think of, made from a clip of speech and the model's own lengths."""

from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from harness.arrays import Array, Source
from harness.clips.audio import load_audio
from harness.clips.case import PROBE_PREFIX, REPEAT, Case
from harness.errors import CannotCheckError
from harness.trace import Probe, Signal

OUR_SPEECH = Case(f"{PROBE_PREFIX}speech", "audio", "the probes' speech", Path(__file__).with_name("speech.flac"))
"""What probes are made from when no clip of a suite holds speech."""

_FRAME_SECONDS = 0.02
_AUDIBLE = 0.003


def holds_speech(samples: Array, rate: int) -> bool:
    """Audible, and with the pauses that a hum, a tone or steady noise lacks."""
    frames = np.array_split(samples, max(int(len(samples) / rate / _FRAME_SECONDS), 1))
    quiet, loud = np.percentile([frame.std() for frame in frames], [10, 95])
    return bool(loud > max(_AUDIBLE, 3 * quiet))


def _probe(name: str, description: str, *passes: list[Signal], steps: int | None = 3) -> Probe:
    return Probe(id=PROBE_PREFIX + name, description=description, passes=list(passes), steps=steps)


def _speech(length: int) -> Signal:
    return Signal(kind="speech", length=length)


def _at_boundaries(boundaries: dict[str, list[int]], unit: str) -> list[Probe]:
    return [
        _probe(f"length-{length}", f"{length} {unit}, at the edge of the model's {name}", [_speech(length)])
        for name, lengths in boundaries.items()
        for length in lengths
    ]


def _of_state(length: int, shorter: int) -> list[Probe]:
    first, other = _speech(length), Signal(kind="reversed", length=shorter)
    return [
        Probe(id=REPEAT, description="one input, another, then the first again", passes=[[first], [other], [first]]),
        _probe("batch", "a padded batch of two inputs of unequal length", [first, other]),
    ]


def audio_probes(
    rate: int, shortest: int, window: int | None, boundaries: dict[str, list[int]], detects_language: bool
) -> list[Probe]:
    longest = min(window or 30 * rate, 30 * rate)
    probes = [
        _probe("silence", "digital silence", [Signal(kind="silence", length=2 * rate)]),
        _probe("noise", "white noise", [Signal(kind="noise", length=2 * rate)]),
        _probe("onset", "loud from the first sample to the last", [Signal(kind="onset", length=2 * rate)]),
        _probe("faint", "speech 50 dB down, near any floor or epsilon", [Signal(kind="faint", length=2 * rate)]),
        _probe("shortest", f"the fewest samples that the reference accepts ({shortest})", [_speech(shortest)]),
        *_at_boundaries(boundaries, "samples"),
        _probe("10s", "10 s of speech", [_speech(10 * rate)]),
        _probe("30s", f"{longest / rate:g} s of speech", [_speech(longest)]),
        _probe("late-positions", "tokens forced out to the length limit", [_speech(3 * rate)], steps=None),
        # Little padding: over seconds of zeros a whole-clip norm is noisy, and the tolerance with it.
        *_of_state(2 * rate, 7 * rate // 4),
    ]
    if not window:
        probes.append(_probe("35s", "35 s of speech", [_speech(35 * rate)]))
    if detects_language:
        probe = _probe("language", "the logits that detect the language", [_speech(3 * rate)], steps=1)
        probes.append(probe.model_copy(update={"detects_language": True}))
    return probes


def with_pauses(rate: int) -> list[Probe]:
    """For a model that normalises over the whole clip, and may pass over frames."""
    return [
        _probe("leading-silence", "2 s of silence, then 2 s of speech", [Signal(kind="late", length=4 * rate)]),
        _probe("trailing-silence", "2 s of speech, then 2 s of silence", [Signal(kind="early", length=4 * rate)]),
    ]


def text_probes(boundaries: dict[str, list[int]], longest: int) -> list[Probe]:
    return [
        _probe("shortest", "an empty text", [_speech(0)]),
        _probe("noise", "digits, punctuation and other scripts", [Signal(kind="noise", length=12)]),
        *_at_boundaries(boundaries, "words"),
        _probe("longest", f"{longest} words", [_speech(longest)]),
        _probe("late-positions", "tokens forced out to the length limit", [_speech(8)], steps=None),
        *_of_state(12, 3),
    ]


def feed_probes() -> list[Probe]:
    return [_probe("silence", "zeros for every float input", [Signal(kind="silence", length=0)]), _of_state(0, 0)[0]]


def render(signal: Signal, seed: Source) -> Source:
    return _text(signal, seed) if isinstance(seed, str) else _samples(signal, seed)


def _text(signal: Signal, seed: str) -> str:
    words = {"noise": ["0.5%", "¿qué?", "日本語", "«ї»", "aa", "—"], "reversed": seed.split()[::-1]}
    return " ".join(islice(cycle(words.get(signal.kind, seed.split())), signal.length))


def _samples(signal: Signal, seed: Array) -> Array:
    loudest = int(np.abs(seed).argmax())
    match signal.kind:
        case "silence":
            samples = np.zeros(signal.length)
        case "noise":
            samples = np.random.default_rng(0).normal(0, 0.1, signal.length)
        case "onset":
            samples = np.clip(np.roll(seed, -loudest) * 4 / (abs(seed[loudest]) or 1), -1, 1)
        case "reversed":
            samples = np.roll(seed, -loudest)[::-1]
        case "late" | "early":
            speech = _samples(_speech(signal.length // 2), seed)
            silence = signal.length - len(speech)
            samples = np.pad(speech, (silence, 0) if signal.kind == "late" else (0, silence))
        case "speech" | "faint":
            # A very short probe taken from the clip's start would be silence.
            samples = np.roll(seed, signal.length // 2 - loudest) * (1 if signal.kind == "speech" else 0.003)
    return np.resize(samples, signal.length).astype(np.float32)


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
