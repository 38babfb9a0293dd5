"""A saved checkpoint, run as `from_pretrained()` runs it: in its own dtype, with its own configs."""

from functools import cached_property

import numpy as np
import torch

from harness import whereabouts
from harness.arrays import Array, Tensors, relative_error
from harness.cases.case import Case
from harness.cases.item import Item
from harness.families.kinds.family import Family, Model
from harness.graphs.protocol import HIDDEN
from harness.model_files import ADAPTER_CONFIG
from harness.pipelines import weights
from harness.pipelines.candidate import ModelCandidate
from harness.pipelines.comparison import compare_logits, compare_prompt, divergence, step_errors, transcribe
from harness.pipelines.config_changes import config_changes
from harness.pipelines.loading import Loaded, load_model
from harness.pipelines.merging import load_merged
from harness.pipelines.passes import Pass
from harness.pipelines.shared_encoder import encoder_digest
from harness.pipelines.sketches import ROUNDING
from harness.pipelines.soundness import reads_missing_weights
from harness.trace import CandidateProfile, Window

_HALF = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class Checkpoint(ModelCandidate):
    @cached_property
    def _loaded(self) -> Loaded:
        assert self.spec.checkpoint
        whereabouts.enter("weights")
        return load_model(self.family, self.spec.checkpoint, dtype="auto")

    @property
    def model(self) -> Model:
        return self._loaded.model

    @cached_property
    def _shares_encoder(self) -> bool:
        digest = self.reference_profile.encoder_digest
        return bool(digest) and digest == encoder_digest(self.family, self.model)

    def profile(self, seed: Case, tensors: Tensors) -> CandidateProfile:
        assert self.spec.checkpoint
        profile = super().profile(seed, tensors)
        whereabouts.enter("weights")
        holds_adapter = (self.spec.checkpoint / ADAPTER_CONFIG).exists()
        plain = load_merged(self.family, self.spec.checkpoint) if holds_adapter else self._loaded
        is_incomplete = reads_missing_weights(plain, lambda: self._some_logits(plain.model))
        difference = weights.weights_difference(plain, is_incomplete, tensors, self.spec.limits.precision)
        if difference := "\n".join(filter(None, [self._undeclared_dtype(), difference])):
            profile.differences["weights"] = difference
        if self.spec.limits.precision not in ROUNDING:
            profile.not_checked.append("Its weights are declared quantised, so only the size of each row was compared.")
        changes = config_changes(
            "config.json", self.model.config, self.reference_family.config, self.family.settings_of_the_adapter
        )
        profile.hints |= {"weights": changes, "encoder": changes, "prefill": changes}
        if holds_adapter:
            profile.hints["weights"] = [*changes, "The folder still holds an adapter, which loading adds once more."]
        return profile

    def _undeclared_dtype(self) -> str | None:
        if self.is_reduced or not (half := _HALF.get(self.model.dtype)):
            return None
        return (
            f"from_pretrained() loads the checkpoint as {half}, and the suite declares fp32\n"
            f'Save it in fp32, with "dtype": "float32" in its config.json, or declare precision = "{half}".'
        )

    def _some_logits(self, model: Model) -> Array:
        family = self.reference_family
        features = family.features([np.ones(family.sample_rate, np.float32) if family.takes == "audio" else "a"])
        return family.force(model, features, family.prompt(), [0]).logits

    def run_pass(self, window: Window, features: Tensors, reference: Pass, item: Item, free: bool) -> Window:
        model, family = self.model, self.family.for_case(item.case)
        expected = reference.encoded.get(HIDDEN)
        shared = expected if self._given_encoder or (features is reference.features and self._shares_encoder) else None
        whereabouts.enter("encoder" if family.is_single_pass else "prefill")
        output = family.force(model, features, reference.prompt, reference.path, shared)
        if expected is not None and output.encoded is not None:
            window.stage_errors["encoder"] = relative_error(output.encoded, expected)
        compare_logits(window, output.logits, reference, self.is_reduced)
        if not free or np.isinf(window.errors).any():
            return window

        def detect(prompt: list[int]) -> Array:
            logits: Array = family.force(model, features, prompt, [0], output.encoded).logits[0, -1]
            return logits

        # Where one forced pass agrees at every step, generate() would too. The sampled cases show that it runs.
        compare_prompt(window, family, detect, reference)
        path = family.best_path(features, reference.prompt, reference.path, output.logits)
        if path is None or window.prompt != reference.prompt or (item.is_sampled and not family.is_single_pass):
            path = self._generate(window, family, features, reference)
        transcribe(window, family, path)
        window.divergence = divergence(self.reference_family.for_case(item.case), path, output.logits, reference)
        return window

    def _generate(self, window: Window, family: Family, features: Tensors, reference: Pass) -> list[int]:
        # The same weights have just run, so a crash now comes from the generation settings.
        whereabouts.enter("rules")
        generated = family.generate(self.model, family.with_own_prompt(features))
        window.prompt = generated.prompt
        if (generated.prompt, generated.path) == (reference.prompt, reference.path):
            window.errors = np.maximum(window.errors, step_errors(generated.logits, reference.logits)).tolist()
        return generated.path
