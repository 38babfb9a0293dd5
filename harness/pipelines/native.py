"""The reference: the stock model with its adapter attached, run by stock `generate()`."""

from bisect import bisect_left
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from harness.arrays import Array, Source, Tensors
from harness.cases.case import Case
from harness.cases.item import Item
from harness.cases.probes import audio_probes, render, text_probes
from harness.criteria.tolerance import measured_tolerance
from harness.errors import CannotCheckError, TooLongError, describe
from harness.families import has_graphs
from harness.families.kinds.family import Family, Model, Output
from harness.graphs.protocol import HIDDEN
from harness.pipelines import kernels, soundness
from harness.pipelines.adapters import Adapter
from harness.pipelines.comparison import near_ties, transcribe
from harness.pipelines.embedding import sketch_tables
from harness.pipelines.loading import Loaded, load_base
from harness.pipelines.noise import measure_noise
from harness.pipelines.passes import Pass
from harness.pipelines.shared_encoder import encoder_digest
from harness.pipelines.vetting import vetted_family
from harness.specs import ReferenceSpec
from harness.trace import Probe, ReferenceProfile, Signal, Trace, Window

_REPEATABLE = 1e-4
_FEW_TOKENS = 4


class Native:
    def __init__(self, spec: ReferenceSpec) -> None:
        self.family = vetted_family(spec)

    @cached_property
    def _loaded(self) -> tuple[Loaded, Adapter | None]:
        loaded, folder = load_base(self.family), self.family.adapter
        return loaded, Adapter(loaded.model, self.family, folder) if folder else None

    @property
    def model(self) -> Model:
        return self._loaded[0].model

    def _passes(self, item: Item) -> list[list[Source]]:
        return item.passes(self.family.sample_rate, self.family.window)

    def _forced(self, family: Family, sources: list[Source], steps: int | None, detects: bool = False) -> Pass:
        features = family.features(sources)
        prompt = (family.detection_prompt() if detects else None) or family.prompt()
        path = family.forced_path(features, prompt, steps)
        output = family.force(self.model, features, prompt, path)
        output.prompt, output.path = prompt, path
        return _pass(features, output)

    def run(self, item: Item) -> tuple[Trace, list[Pass]]:
        family, batches = self.family.for_case(item.case), self._passes(item)
        _ = self.model
        try:
            results = self._probe(family, item.probe, batches) if item.probe else self._case(family, item, batches)
        except Exception as error:
            if item.probe and _rejects_by_design(error, item.probe, family):
                return Trace(not_applicable=f"the model does not take this input: {describe(error)}"), []
            cause = str(error) if isinstance(error, CannotCheckError) else describe(error)
            raise item.cannot_run(cause) from None
        if not all(np.isfinite(one.logits).all() for _, one in results):
            raise item.cannot_run("its logits hold NaN or infinity")
        return Trace(windows=[window for window, _ in results]), [one for _, one in results]

    def _probe(self, family: Family, probe: Probe, batches: list[list[Source]]) -> list[tuple[Window, Pass]]:
        passes: list[Pass] = []
        for sources in batches:
            # The profile has shown that the model is repeatable, so the same input need not run twice.
            is_repeat = passes and len(sources) == 1 and np.array_equal(sources[0], batches[0][0])
            passes.append(
                passes[0] if is_repeat else self._forced(family, sources, probe.steps, probe.detects_language)
            )
        return [(Window(prompt=one.prompt), one) for one in passes]

    def _case(self, family: Family, item: Item, batches: list[list[Source]]) -> list[tuple[Window, Pass]]:
        results = []
        for sources in batches:
            features = family.features(sources)
            output = family.generate(self.model, features)
            one = _pass(features, output)
            window = Window(prompt=output.prompt, audio_tokens=family.audio_tokens(features))
            transcribe(window, family, output.path)
            if family.detects_language and (start := family.detection_prompt()):
                one.detection_logits = family.force(self.model, features, start, [0], output.encoded).logits[0, 0]
            window.ties = near_ties(family, output, one.detection_logits)
            if item.is_sampled and self._loaded[1]:
                one.base_logits = self._base_logits(family, one)
            results.append((window, one))
        return results

    def _base_logits(self, family: Family, one: Pass) -> Array:
        adapter = self._loaded[1]
        assert adapter
        encoded = one.encoded.get(HIDDEN) if self._encoder_digest and adapter.leaves_base_alone else None
        with adapter.disabled():
            return family.force(self.model, one.features, one.prompt, one.path, encoded).logits

    @cached_property
    def _encoder_digest(self) -> str | None:
        return encoder_digest(self.family, self.model)

    def noise(self, item: Item, passes: list[Pass]) -> float:
        pairs = zip(passes, self._passes(item), strict=True)
        return max(measure_noise(self.family, self.model, one, sources) for one, sources in pairs)

    def beam_gap(self, item: Item, passes: list[Pass], paths: list[list[int]]) -> float:
        """How far from its own results the model scores these, as beam search ranks them."""
        family, gaps = self.family.for_case(item.case), [0.0]
        for one, path in zip(passes, paths, strict=True):
            if path != one.path:
                logits = family.force(self.model, one.features, one.prompt, path, one.encoded.get(HIDDEN)).logits
                search = family.search(one.features, one.prompt)
                gaps.append(search.beam_gap((one.path, one.logits[0]), (path, logits[0])))
        return max(gaps)

    def add_stages(self, passes: list[Pass]) -> None:
        for one in passes:
            if HIDDEN in one.encoded:
                one.encoded |= self.family.encoder_outputs(self.model, one.encoded[HIDDEN])

    def profile(self, seed: Case) -> tuple[ReferenceProfile, Tensors]:
        family = self.family.for_case(seed)
        source = self._passes(Item(seed))[0][0]
        profile = ReferenceProfile(
            conduct=self.family.for_configs(seed).conduct(),
            notes=family.notes(),
            takes_text=family.takes == "text",
            sample_rate=family.sample_rate,
            window=family.window,
            is_single_pass=family.is_single_pass,
            beams=family.beams,
        )
        profile.problems = self._problems(family, source)
        profile.probes = self._probes(family, source)
        profile.encoder_digest = self._encoder_digest
        return profile, sketch_tables(family, self.model) if has_graphs(family.folder, family.adapter) else {}

    def _problems(self, family: Family, seed: Source) -> list[str]:
        loaded, adapter = self._loaded
        length = 8 if isinstance(seed, str) else 2 * family.sample_rate
        speech, noise = (render(Signal(kind=kind, length=length), seed) for kind in ("speech", "noise"))

        def logits(source: Source = speech) -> Array:
            return self._forced(family, [source], _FEW_TOKENS).logits

        first = logits()
        if not np.isfinite(first).all():
            raise CannotCheckError("model: the reference gives NaN or infinity. Look for such values in its weights.")
        problems = [soundness.unloaded_weights(loaded, logits)]
        if adapter:
            with adapter.disabled():
                is_idle = soundness.change(logits(), first) <= soundness.NO_CHANGE
            idle = (
                "the adapter does not change the logits\n"
                "It is untrained (its B matrices are zero), or sits on unused layers."
            )
            problems.append(adapter.unmatched_keys() or (idle if is_idle and not adapter.trains_rows else None))
        elif family.expects_adapter():
            problems.append(
                "the model's config says that it has an adapter, and there is none\n"
                "Put the adapter beside the weights or give `adapter`. If it is merged, correct config.json."
            )
        if soundness.change(logits(noise), first) < soundness.NO_CHANGE:
            problems.append("the model's output does not depend on its input\nIts encoder or projector is dead.")
        problems.append(self._unrepeatable(family, speech))
        return [problem for problem in problems if problem]

    def _unrepeatable(self, family: Family, source: Source) -> str | None:
        """Runs `generate()` once more on torch's own kernels, which also checks ours."""
        limit = {name: value for name, value in family.settings.generate.items() if name != "max_length"}
        family = family.with_settings(replace(family.settings, generate=limit | {"max_new_tokens": _FEW_TOKENS}))

        def generated() -> Pass:
            features = family.features([source])
            return _pass(features, family.generate(self.model, features))

        first = generated()
        with kernels.stock():
            second = generated()
            if (moved := _change_while_alike(first, second)) <= _REPEATABLE:
                return None
            if (again := _change_while_alike(second, generated())) > _REPEATABLE:
                return f"the model is not repeatable: a second run moves its logits by {again:.2g}"
            if moved > measured_tolerance(measure_noise(family, self.model, second, [source])):
                return f"the model is not repeatable: on torch's stock kernels its logits move by {moved:.2g}"
        return None

    def _probes(self, family: Family, seed: Source) -> list[Probe]:
        def fits(words: int) -> bool:
            try:
                return bool(family.features([render(Signal(kind="speech", length=words), seed)]))
            except TooLongError:
                return False

        def accepts(length: int) -> bool:
            try:
                one = self._forced(family, [render(Signal(kind="speech", length=length), seed)], steps=1)
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                # Windows and convolutions have no one way to refuse too few samples.
                if isinstance(error, torch.OutOfMemoryError):
                    raise
                return False
            return bool(np.isfinite(one.logits).all())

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


def _change_while_alike(one: Pass, other: Pass) -> float:
    """Up to the first token that differs. After a near tie, the logits are of other sequences."""
    if one.prompt != other.prompt:
        return 0.0
    pairs = enumerate(zip(one.path, other.path, strict=False))
    steps = next((step + 1 for step, (a, b) in pairs if a != b), min(len(one.path), len(other.path)))
    return soundness.change(one.logits[:, :steps], other.logits[:, :steps])


def _pass(features: Tensors, output: Output) -> Pass:
    encoded = {} if output.encoded is None else {HIDDEN: output.encoded}
    return Pass(features, encoded, output.logits, output.prompt, output.path)
