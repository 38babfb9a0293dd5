"""Merges the reference's adapter into it."""

from pathlib import Path

from harness.arrays import Tensors
from harness.families import open_family
from harness.pipelines import weights
from harness.pipelines.loading import attach, load_base, merge, save
from harness.specs import ReferenceSpec


def merged_weights(spec: ReferenceSpec, save_to: Path | None) -> Tensors:
    """Sketches of the weights before and after merging. The merged model is saved if a folder is given."""
    family = open_family(spec.model, spec.settings)
    model, missing = load_base(family)
    sketches = weights.sketch_weights(model, "base/", missing)
    if spec.adapter:
        attach(model, spec.adapter)
        merge(model)
        family.after_merge(model)
    if save_to:
        save(model, save_to)
    sketches |= weights.sketch_weights(model, "merged/", missing)
    return sketches | {weights.FINGERPRINTS: weights.fingerprints(model)}
