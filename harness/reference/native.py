"""The reference: the stock model with its adapter attached, run by stock `generate()`."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import zip_longest

import numpy as np
import torch

from harness.arrays import Array, Source, Tensors
from harness.clips.case import Case
from harness.clips.probes import Item, audio_probes, render, text_probes
from harness.decoding.long_form import Keeper, note_attempt
from harness.decoding.strategies import Autoregressive
from harness.errors import CannotCheckError, TooLongError, describe
from harness.families.kinds.family import Family, Model, Split
from harness.families.kinds.long_form import LongFormFamily
from harness.recording import Call, Keep, Recording
from harness.reference.noise import is_silence, measure_noise
from harness.reference.soundness import probe_call, problems_of, validated_family
from harness.specs import ReferenceSpec
from harness.trace import TIE_BAND, Probe, ReferenceProfile, Signal, Tie, Trace, Transcript, Window
from harness.weights.adapters import Adapter
from harness.weights.loading import Loaded, encoder_digest, load_base
from harness.weights.sketches import sketch_tables

_SAMPLED_WINDOWS = 2


class Native:
    def __init__(self, spec: ReferenceSpec) -> None:
        self.family = validated_family(spec)

    @cached_property
    def _loaded(self) -> tuple[Loaded, Adapter | None]:
        loaded, folder = load_base(self.family), self.family.adapter
        return loaded, Adapter(loaded.model, self.family, folder) if folder else None

    @property
    def model(self) -> Model:
        return self._loaded[0].model

    @cached_property
    def _encoder_digest(self) -> str | None:
        return encoder_digest(self.family, self.model)

    def _batches(self, item: Item) -> list[list[Source]]:
        hears_all = isinstance(self.family, LongFormFamily) and not item.probe
        return item.passes(self.family.sample_rate, None if hears_all else self.family.window)

    def record(self, item: Item, keep: Keep) -> Trace:
        family, batches, trace = self.family.for_case(item.case), self._batches(item), Trace()
        _ = self.model

        def add(call: Call, window: Window) -> None:
            if not np.isfinite(call.logits).all():
                raise CannotCheckError("its logits hold NaN or infinity")
            keep(call)
            trace.windows.append(window)

        try:
            if item.probe:
                for call in self._probe_calls(family, item.probe, batches):
                    add(call, Window(prompt=call.prompt))
            else:
                trace.transcript = self._generate(
                    family, batches, lambda call: add(call, self._window(family, item, call, len(trace.windows)))
                )
        except Exception as error:
            if item.probe and _rejects_by_design(error, item.probe, family):
                return Trace(not_applicable=f"the model does not take this input: {describe(error)}")
            raise item.cannot_run(str(error) if isinstance(error, CannotCheckError) else describe(error)) from None
        return trace

    def _generate(self, family: Family, batches: list[list[Source]], keep: Keep) -> Transcript | None:
        if not isinstance(family, LongFormFamily):
            for sources in batches:
                keep(family.generate(self.model, family.features(sources)))
            return None
        ((samples,),) = batches
        assert not isinstance(samples, str)
        if not family.needs_long_form(samples):
            call = family.generate(self.model, family.features([samples]))
            if not family.has_segments(call.path):
                keep(call)
                return None
        return family.generate_long(self.model, *family.clip_features(samples), Keeper(keep))

    def _probe_calls(self, family: Family, probe: Probe, batches: list[list[Source]]) -> Iterator[Call]:
        first = probe_call(family, self.model, batches[0], probe.steps, probe.detects_language)
        yield first
        for sources in batches[1:]:
            # The profile has shown that the model is repeatable, so the same input need not run twice.
            is_repeat = len(sources) == 1 and np.array_equal(sources[0], batches[0][0])
            yield first if is_repeat else probe_call(family, self.model, sources, probe.steps)

    def _window(self, family: Family, item: Item, call: Call, number: int) -> Window:
        """Also adds the logits that `generate()` does not give: of language detection, and of the base model."""
        if family.detects_language and not (call.attempt and number) and (start := family.detection_prompt()):
            call.detection_logits = family.force(self.model, call.features, start, [0], call.hidden).logits[0, 0]
        if item.is_sampled and number < _SAMPLED_WINDOWS and (adapter := self._loaded[1]):
            hidden = call.hidden if self._encoder_digest and adapter.leaves_base_alone else None
            with adapter.disabled():
                call.base_logits = family.force(self.model, call.features, call.prompt, call.path, hidden).logits
        window = Window(prompt=call.prompt, audio_tokens=family.audio_tokens(call.features), ties=_ties(family, call))
        family.transcribe(window, call.path)
        note_attempt(window, call)
        return window

    def noise(self, item: Item, recording: Recording) -> float:
        is_silent = any(map(is_silence, (source for batch in self._batches(item) for source in batch)))
        return max(measure_noise(self.family, self.model, call, is_silent) for call in recording)

    def beam_gap(self, item: Item, recording: Recording, paths: list[list[int]]) -> float:
        """How far from its own results the model scores these, as beam search ranks them."""
        family, gaps = self.family.for_case(item.case), [0.0]
        for call, path in zip(recording, paths, strict=True):
            if path != call.path:
                logits = family.force(self.model, call.features, call.prompt, path, call.hidden).logits
                decoding = family.for_call(call).decoding
                assert isinstance(decoding, Autoregressive)
                search = decoding.search(call.features, call.prompt)
                gaps.append(search.beam_gap((call.path, call.logits[0]), (path, logits[0])))
        return max(gaps)

    def text_from(
        self,
        item: Item,
        front_end: Callable[[LongFormFamily, Array], Array],
        settings: Callable[[LongFormFamily, Array], dict[str, object]],
    ) -> str:
        """What the model says of a clip's features as another library makes them, with that library's settings."""
        family, ((samples,), *_) = self.family.for_case(item.case), self._batches(item)
        if not isinstance(family, LongFormFamily) or isinstance(samples, str):
            raise CannotCheckError("only Whisper's clients have a front end of their own")
        family = family.with_generate(**settings(family, samples))
        return family.text_from(self.model, front_end(family, samples))

    def with_stages(self, call: Call) -> Call:
        """With the tensors that only locating a fault needs."""
        if call.hidden is not None and isinstance(self.family, Split):
            call.encoded |= self.family.encoder_outputs(self.model, call.hidden)
        return call

    def profile(self, seed: Case) -> tuple[ReferenceProfile, Tensors]:
        family, source = self.family.for_case(seed), self._batches(Item(seed))[0][0]
        profile = ReferenceProfile(
            decoding_rules=self.family.for_configs(seed).decoding_rules(),
            problems=list(problems_of(family, *self._loaded, source)),
            probes=family.probes(self._probes(family, source)),
            notes=family.notes(),
            takes_text=family.takes == "text",
            sample_rate=family.sample_rate,
            window=family.window,
            decodes_long_clips=isinstance(family, LongFormFamily),
            gives_timestamps=family.gives_timestamps,
            steps=family.decoding.steps,
            beams=family.decoding.beams,
            encoder_digest=self._encoder_digest,
        )
        return profile, sketch_tables(family, self.model) if isinstance(family, Split) else {}

    def _probes(self, family: Family, seed: Source) -> list[Probe]:
        def fits(words: int) -> bool:
            try:
                return bool(family.features([render(Signal(kind="speech", length=words), seed)]))
            except TooLongError:
                return False

        def accepts(length: int) -> bool:
            try:
                call = probe_call(family, self.model, [render(Signal(kind="speech", length=length), seed)], steps=1)
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                # Windows and convolutions have no one way to refuse too few samples.
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                return False
            return bool(np.isfinite(call.logits).all())

        if isinstance(seed, str):
            longest = bisect_left(range(1, 401), True, key=lambda words: not fits(words))
            return text_probes(family.boundaries(), longest)
        shortest = 1 if accepts(1) else bisect_left(range(family.sample_rate), True, lo=2, key=accepts)
        detects = family.detection_prompt() is not None
        return audio_probes(family.sample_rate, shortest, family.window, family.boundaries(), detects)


def _rejects_by_design(error: Exception, probe: Probe, family: Family) -> bool:
    """transformers raises ValueError where it has checked an input: one too long, or a batch it cannot pad."""
    signals = probe.passes[0]
    is_long = family.takes == "audio" and signals[0].length >= 10 * family.sample_rate
    return isinstance(error, TooLongError) or (type(error) is ValueError and (is_long or len(signals) > 1))


def _ties(family: Family, call: Call) -> list[Tie]:
    tokens, ties = family.decoding.tokens(call.path), []
    for rival in call.rivals:
        pairs = enumerate(zip_longest(tokens, family.decoding.tokens(rival)))
        ties += [(place, new) for place, (old, new) in pairs if old != new][:1]
    if (logits := call.detection_logits) is not None:
        place = family.language_place(call.prompt)
        chosen = call.prompt[place]
        is_close = logits[chosen] - logits < TIE_BAND
        ties += [(place, token) for token in family.language_choices() if token != chosen and is_close[token]]
    return list(dict.fromkeys(ties))
