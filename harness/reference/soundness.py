"""Checks of the reference itself: agreeing with a broken reference proves nothing."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from harness.arrays import Array, Source, largest_error
from harness.clips.probes import render
from harness.errors import CannotCheckError, LanguageError
from harness.execution import kernels
from harness.families import open_family
from harness.families.kinds.family import Family, Model
from harness.recording import Call
from harness.reference.noise import measure_noise
from harness.specs import LONG_FORM_SETTINGS, ReferenceSpec
from harness.tolerances import measured_tolerance
from harness.trace import Problem, Signal
from harness.weights.adapters import Adapter
from harness.weights.loading import Loaded, reads_missing_weights
from harness.wording import names

_NO_CHANGE = 1e-5
_REPEATABLE = 1e-4
_FEW_TOKENS = 4


def validated_family(spec: ReferenceSpec) -> Family:
    family, needs = open_family(spec.model, spec.settings, spec.adapter), spec.needs
    if needs.kind != family.takes:
        wanted = "audio clips" if family.takes == "audio" else "rows of source_text"
        raise CannotCheckError(f"{needs.origin}: this model takes {wanted}, and the case is {needs.kind}.")
    unknown = []
    for (language, source_language), origins in needs.languages.items():
        try:
            settings = replace(spec.settings, language=language, source_language=source_language)
            family.with_settings(settings).check_language()
        except LanguageError as error:
            unknown.append(f"{origins}: {error}")
    if unknown:
        raise CannotCheckError("\n".join(unknown))
    family.check_tokenizer()
    family.check_settings()
    return family


def probe_call(family: Family, model: Model, sources: list[Source], steps: int | None, detects: bool = False) -> Call:
    features = family.features(sources)
    prompt = (family.detection_prompt() if detects else None) or family.prompt()
    return family.force(model, features, prompt, family.decoding.probe_path(features, prompt, steps))


def problems_of(family: Family, loaded: Loaded, adapter: Adapter | None, seed: Source) -> Iterator[Problem]:
    length = 8 if isinstance(seed, str) else 2 * family.sample_rate
    speech, noise = (render(Signal(kind=kind, length=length), seed) for kind in ("speech", "noise"))

    def logits(source: Source = speech) -> Array:
        return probe_call(family, loaded.model, [source], _FEW_TOKENS).logits

    first = logits()
    if not np.isfinite(first).all():
        raise CannotCheckError("model: the reference gives NaN or infinity. Look for such values in its weights.")
    if reads_missing_weights(loaded, logits):
        yield Problem(
            code="weights-missing",
            message=f"the model's files lack {len(loaded.missing)} of its weights, which loading filled in at random\n"
            f"{names(list(loaded.missing))}\nThe checkpoint is incomplete, or its keys are named for another class.",
        )
    if adapter and (unmatched := adapter.unmatched_keys()):
        yield Problem(code="adapter-not-loaded", message=unmatched)
    elif adapter and not adapter.trains_rows:
        with adapter.disabled():
            is_idle = largest_error(logits(), first) <= _NO_CHANGE
        if is_idle:
            why = "It is untrained (its B matrices are zero), or sits on unused layers."
            yield Problem(code="adapter-idle", message=f"the adapter does not change the logits\n{why}")
    elif not adapter and family.expects_adapter():
        yield Problem(
            code="adapter-not-loaded",
            message="the model's config says that it has an adapter, and there is none\n"
            "Put the adapter beside the weights or give `adapter`. If it is merged, correct config.json.",
        )
    if largest_error(logits(noise), first) < _NO_CHANGE:
        why = "Its encoder or projector is dead."
        yield Problem(code="input-ignored", message=f"the model's output does not depend on its input\n{why}")
    if how := _unrepeatable(family, loaded.model, speech):
        yield Problem(code="not-repeatable", message=f"the model is not repeatable: {how}")


def _unrepeatable(family: Family, model: Model, source: Source) -> str | None:
    """Runs `generate()` once more on torch's own kernels, which also checks ours."""
    settings = {
        name: value
        for name, value in family.settings.generate.items()
        if name not in ("max_length", *LONG_FORM_SETTINGS)
    }
    family = family.with_settings(replace(family.settings, generate=settings | {"max_new_tokens": _FEW_TOKENS}))

    def generated() -> Call:
        return family.generate(model, family.features([source]))

    first = generated()
    with kernels.stock():
        second = generated()
        if (moved := _change_while_alike(first, second)) <= _REPEATABLE:
            return None
        if (again := _change_while_alike(second, generated())) > _REPEATABLE:
            return f"a second run moves its logits by {again:.2g}"
        if moved > measured_tolerance(measure_noise(family, model, second, is_silent=False)):
            return f"on torch's stock kernels its logits move by {moved:.2g}"
    return None


def _change_while_alike(one: Call, other: Call) -> float:
    """Up to the first token that differs. After a near tie, the logits are of other sequences."""
    if one.prompt != other.prompt:
        return 0.0
    pairs = enumerate(zip(one.path, other.path, strict=False))
    steps = next((step + 1 for step, (a, b) in pairs if a != b), min(len(one.path), len(other.path)))
    return largest_error(one.logits[:, :steps], other.logits[:, :steps])
