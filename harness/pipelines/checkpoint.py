"""A saved checkpoint, loaded as its user would load it."""

from functools import cached_property

from safetensors import safe_open

from harness.arrays import Array, Tensors, relative_error
from harness.cases.item import Item
from harness.families.kinds.family import Model
from harness.graphs.protocol import HIDDEN
from harness.pipelines import weights
from harness.pipelines.candidate import ModelCandidate
from harness.pipelines.comparison import compare_logits, divergence, transcribe
from harness.pipelines.loading import load_checkpoint
from harness.pipelines.protocols import Pass
from harness.pipelines.soundness import names
from harness.trace import CandidateProfile, Window


class Checkpoint(ModelCandidate):
    @cached_property
    def _loaded(self) -> tuple[Model, list[str]]:
        assert self.spec.checkpoint
        self.stage = "weights"
        return load_checkpoint(self.family, self.spec.checkpoint)

    @property
    def model(self) -> Model:
        return self._loaded[0]

    @cached_property
    def shares_encoder(self) -> bool:
        digest = self.reference_profile.encoder_digest
        return bool(digest) and digest == weights.encoder_digest(self.model, self.family.encoder_modules(self.model))

    def profile(self, tensors: Tensors) -> CandidateProfile:
        profile = super().profile(tensors)
        model, missing = self._loaded
        difference = weights.weights_difference(weights.sketch_weights(model), missing, tensors)
        # Rounded weights differ by declaration; the precision's budget judges them.
        if difference and (not self.is_reduced or "lacks" in difference):
            profile.differences["weights"] = difference
        profile.hints = self._hints()
        return profile

    def _hints(self) -> list[str]:
        assert self.spec.checkpoint
        hints, dtypes = [], set()
        for file in self.spec.checkpoint.glob("*.safetensors"):
            with safe_open(file, "pt") as stored:
                dtypes |= {stored.get_slice(name).get_dtype() for name in stored.keys()}  # noqa: SIM118
        for dtype, precision in (("F16", "fp16"), ("BF16", "bf16")):
            if dtype in dtypes and not self.is_reduced:
                hints.append(
                    f'The checkpoint holds {precision} weights. If that is meant, declare precision = "{precision}".'
                )
        if (self.spec.checkpoint / "adapter_config.json").exists():
            hints.append("The folder still holds an adapter, which loading adds to the weights once more.")
        ours, theirs = _flat(self.reference_family.config.to_dict()), _flat(self.model.config.to_dict())
        if changed := [
            f"{key} is {theirs[key]!r}, not {ours[key]!r}" for key in ours if theirs.get(key, ours[key]) != ours[key]
        ]:
            hints.append(f"Its config.json differs: {names(changed)}.")
        return hints

    def window(self, window: Window, features: Tensors, reference: Pass, item: Item, free: bool) -> Window:
        model, family = self.model, self.family
        expected = reference.encoded.get(HIDDEN)
        shared = expected if features is reference.features and self.shares_encoder else None
        self.stage = "encoder" if family.is_single_pass else "prefill"
        output = family.force(model, features, reference.prompt, reference.path, shared)
        if expected is not None and output.encoded is not None:
            window.stage_errors["encoder"] = relative_error(output.encoded, expected)
        compare_logits(window, output.logits, reference, self.is_reduced)
        if not free:
            return window
        # Only the weights differ from native, so where one forced pass agrees at every step, generate() would too.
        path = family.best_path(features, reference.prompt, reference.path, output.logits)
        if (
            path is None
            or family.prompt(item.case.language, lambda ids: self._after(ids, features, output.encoded))
            != reference.prompt
        ):
            generated = family.generate(model, features, item.case.language)
            window.prompt, path = generated.prompt, generated.path
        transcribe(window, family, path)
        window.divergence = divergence(family, path, output.logits, reference, float("inf"))
        return window

    def _after(self, ids: list[int], features: Tensors, encoded: Array | None) -> Array:
        logits: Array = self.family.force(self.model, features, ids, [0], encoded).logits[0, -1]
        return logits


def _flat(config: dict[str, object], prefix: str = "") -> dict[str, object]:
    flat: dict[str, object] = {}
    for key, value in config.items():
        if key not in weights.VOLATILE_CONFIG:
            flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
