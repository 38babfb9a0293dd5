"""A saved checkpoint, loaded as its user would load it."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np

from harness import whereabouts
from harness.arrays import Array, Tensors, relative_error
from harness.cases.item import Item
from harness.criteria.tolerance import CEILING
from harness.decoding import loop
from harness.families.kinds.family import Model
from harness.graphs.protocol import HIDDEN
from harness.pipelines import weights
from harness.pipelines.candidate import ModelCandidate
from harness.pipelines.comparison import compare_logits, divergence, transcribe
from harness.pipelines.config_changes import config_changes
from harness.pipelines.loading import load_checkpoint
from harness.pipelines.passes import Pass
from harness.pipelines.shared_encoder import encoder_digest
from harness.pipelines.soundness import reads_any
from harness.trace import CandidateProfile, Window


class Checkpoint(ModelCandidate):
    @cached_property
    def _loaded(self) -> tuple[Model, list[str]]:
        assert self.spec.checkpoint
        whereabouts.enter("weights")
        return load_checkpoint(self.family, self.spec.checkpoint)

    @property
    def model(self) -> Model:
        return self._loaded[0]

    @cached_property
    def shares_encoder(self) -> bool:
        digest = self.reference_profile.encoder_digest
        return bool(digest) and digest == encoder_digest(self.family, self.model)

    def profile(self, tensors: Tensors) -> CandidateProfile:
        profile = super().profile(tensors)
        model, missing = self._loaded
        if not reads_any(model, missing, self._some_logits):
            tensors = {key: sketch for key, sketch in tensors.items() if key.partition("/")[2] not in missing}
        if difference := weights.weights_difference(model, missing, tensors, self.spec.limits.precision):
            profile.differences["weights"] = difference
        changes = config_changes(
            "config.json", model.config, self.reference_family.config, self.family.settings_of_the_adapter
        )
        profile.hints |= {"weights": changes, "encoder": changes, "prefill": changes}
        assert self.spec.checkpoint
        if (self.spec.checkpoint / "adapter_config.json").exists():
            profile.hints["weights"] = [*changes, "The folder still holds an adapter, which loading adds once more."]
        return profile

    def _some_logits(self) -> Array:
        family = self.reference_family
        features = family.features([np.ones(family.sample_rate, np.float32) if family.takes == "audio" else "a"])
        return family.force(self.model, features, family.prompt(None), [0]).logits

    def run_pass(self, window: Window, features: Tensors, reference: Pass, item: Item, free: bool) -> Window:
        model, family = self.model, self.family
        expected = reference.encoded.get(HIDDEN)
        shared = expected if self._given_encoder or (features is reference.features and self.shares_encoder) else None
        whereabouts.enter("encoder" if family.is_single_pass else "prefill")
        output = family.force(model, features, reference.prompt, reference.path, shared)
        if expected is not None and output.encoded is not None:
            window.stage_errors["encoder"] = relative_error(output.encoded, expected)
        compare_logits(window, output.logits, reference, self.is_reduced)
        if not free:
            return window
        # Only the weights differ from native, so where one forced pass agrees at every step, generate() would too.
        path = family.best_path(features, reference.prompt, reference.path, output.logits)

        def after(prompt: list[int], tokens: Sequence[int] = ()) -> Array:
            logits: Array = family.force(model, features, prompt, [*tokens, 0], output.encoded).logits[0, -1]
            return logits

        if path is None or family.prompt(item.case.language, after) != reference.prompt:
            generated = family.generate(model, family.with_own_prompt(features), item.case.language)
            window.prompt, path = generated.prompt, generated.path
        transcribe(window, family, path)
        margin = float("inf")
        is_in_doubt = path != reference.path and max(window.errors) <= CEILING and not self.is_reduced
        if is_in_doubt and family.beams > 1:
            # generate() does not tell how close its calls were, so our own search is asked.
            beams = _UncachedBeams(partial(after, window.prompt))
            margin = loop.decode(beams, beams.logits, family.search(features, window.prompt)).margin
        window.divergence = divergence(family, path, output.logits, reference, margin)
        return window


class _UncachedBeams:
    def __init__(self, after: Callable[[list[int]], Array]) -> None:
        self._after = after
        self._paths: list[list[int]] = [[]]

    def logits(self) -> Array:
        return np.stack([self._after(path) for path in self._paths])

    def step(self, tokens: Array) -> Array:
        self._paths = [[*path, int(token)] for path, token in zip(self._paths, tokens, strict=True)]
        return self.logits()

    def reorder(self, rows: Array) -> None:
        self._paths = [self._paths[row] for row in rows]
