"""The oracle: the stock model with its adapter attached, run by stock `generate()`."""

from bisect import bisect_left
from functools import cached_property

import numpy as np
import torch

from harness.arrays import Array, Source, Tensors
from harness.cases.case import Case
from harness.cases.item import Item
from harness.cases.probes import audio_probes, render, text_probes
from harness.errors import CannotCheckError, describe
from harness.families import has_graphs
from harness.families.kinds.family import Model, Output
from harness.graphs.protocol import HIDDEN
from harness.pipelines import soundness
from harness.pipelines.comparison import near_ties, transcribe
from harness.pipelines.embedding import sketch_tables
from harness.pipelines.loading import attach, load_base
from harness.pipelines.noise import measure_noise
from harness.pipelines.passes import Pass
from harness.pipelines.shared_encoder import encoder_digest
from harness.pipelines.vetting import vetted_family
from harness.specs import ReferenceSpec
from harness.trace import Crash, Probe, ReferenceProfile, Signal, Trace, Window


class Native:
    def __init__(self, spec: ReferenceSpec) -> None:
        self.spec = spec
        self.family = vetted_family(spec.model, spec.settings, spec.demands)
        self._missing: list[str] = []

    @cached_property
    def model(self) -> Model:
        model, self._missing = load_base(self.family)
        if self.spec.adapter:
            attach(model, self.spec.adapter)
        return model

    def _passes(self, item: Item) -> list[list[Source]]:
        return item.passes(self.family.sample_rate, self.family.window)

    def _forced(
        self, sources: list[Source], language: str | None, steps: int | None, prompt: list[int] | None = None
    ) -> Pass:
        features = self.family.features(sources)
        prompt = prompt or self.family.prompt(language)
        path = self.family.forced_path(features, prompt, steps)
        output = self.family.force(self.model, features, prompt, path)
        output.prompt, output.path = prompt, path
        return _pass(features, output)

    def run(self, item: Item) -> tuple[Trace, list[Pass]]:
        batches, model = self._passes(item), self.model
        trace = Trace()
        passes: list[Pass] = []
        try:
            for sources in batches:
                if item.probe:
                    prompt = self.family.detection_prompt() if item.probe.detects_language else None
                    # The repeat probe needs no second opinion of its first input from a model found repeatable.
                    again = passes and len(sources) == 1 and np.array_equal(sources[0], batches[0][0])
                    passes.append(
                        passes[0] if again else self._forced(sources, item.case.language, item.probe.steps, prompt)
                    )
                    trace.windows.append(Window(prompt=passes[-1].prompt))
                    continue
                features = self.family.features(sources)
                output = self.family.generate(model, features, item.case.language)
                passes.append(_pass(features, output))
                trace.windows.append(self._window(features, output))
            if not all(np.isfinite(one.logits).all() for one in passes):
                raise FloatingPointError("the logits hold NaN or infinity")
        except Exception as error:
            if item.probe and not _is_out_of_memory(error):
                return Trace(not_applicable=f"native rejects this input: {describe(error)}"), []
            if isinstance(error, CannotCheckError):
                raise CannotCheckError(f"{item.case.origin}: {error}") from None
            return Trace(crash=Crash(message=describe(error))), []
        return trace, passes

    def _window(self, features: Tensors, output: Output) -> Window:
        window = Window(prompt=output.prompt, audio_tokens=self.family.audio_tokens(features))
        transcribe(window, self.family, output.path)
        if output.scores is not None:
            window.ties = near_ties(self.family, output.path, output.scores)
        return window

    def noise(self, passes: list[Pass]) -> float:
        return max(measure_noise(self.family, self.model, one) for one in passes)

    def add_stages(self, passes: list[Pass]) -> None:
        for one in passes:
            if HIDDEN in one.encoded:
                one.encoded |= self.family.encoder_outputs(self.model, one.encoded[HIDDEN])

    def profile(self, seed: Case) -> tuple[ReferenceProfile, Tensors]:
        family = self.family
        source = self._passes(Item(seed))[0][0]
        profile = ReferenceProfile(
            conduct=family.conduct(),
            notes=family.notes(),
            takes_text=family.takes == "text",
            sample_rate=family.sample_rate,
            window=family.window,
            is_single_pass=family.is_single_pass,
        )
        profile.problems = self._problems(source, seed.language)
        profile.probes = self._probes(source, seed.language)
        profile.encoder_digest = encoder_digest(family, self.model)
        return profile, sketch_tables(family, self.model) if has_graphs(family.folder) else {}

    def _problems(self, seed: Source, language: str | None) -> list[str]:
        model, adapter = self.model, self.spec.adapter
        length = 8 if isinstance(seed, str) else 2 * self.family.sample_rate

        def logits(signal: Signal = Signal(kind="speech", length=length)) -> Array:  # noqa: B008
            return self._forced([render(signal, seed)], language, steps=4).logits

        first = logits()
        problems = [soundness.unloaded_weights(model, self._missing, logits)]
        if adapter:
            problems.append(soundness.unloaded_adapter(model, adapter) or soundness.idle_adapter(model, logits, first))
        elif self.family.expects_adapter():
            problems.append(
                "the model's config says that it has an adapter, and there is none\n"
                "Put the adapter beside the weights or give `adapter`. If it is merged, correct config.json."
            )
        if soundness.change(logits(Signal(kind="noise", length=length)), first) < soundness.NO_CHANGE:
            problems.append("the model's output does not depend on its input\nIts encoder or projector is dead.")
        if (moved := soundness.change(logits(), first)) > 1e-4:
            problems.append(f"the model is not repeatable: a second run moves its logits by {moved:.2g}")
        return [problem for problem in problems if problem]

    def _probes(self, seed: Source, language: str | None) -> list[Probe]:
        family = self.family

        def accepts(length: int, run_model: bool = True) -> bool:
            source = render(Signal(kind="speech", length=length), seed)
            try:
                if run_model:
                    return bool(np.isfinite(self._forced([source], language, steps=1).logits).all())
                return bool(family.features([source]))
            except Exception:
                return False

        if isinstance(seed, str):
            longest = bisect_left(range(1, 401), True, key=lambda words: not accepts(words, run_model=False))
            return text_probes(family.boundaries(), longest)
        shortest = 1 if accepts(1) else bisect_left(range(family.sample_rate), True, lo=2, key=accepts)
        detects = family.detection_prompt() is not None
        return audio_probes(family.sample_rate, shortest, family.window, family.boundaries(), detects)


def _is_out_of_memory(error: Exception) -> bool:
    """That says nothing of the input. On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def _pass(features: Tensors, output: Output) -> Pass:
    encoded = {} if output.encoded is None else {HIDDEN: output.encoded}
    return Pass(features, encoded, output.logits, output.prompt, output.path)
