"""Merges the reference's adapter into it."""

from pathlib import Path

from harness.arrays import Tensors
from harness.families import open_family
from harness.families.kinds.family import Family
from harness.model_files import ADAPTER_CONFIG
from harness.pipelines import weights
from harness.pipelines.adapters import Adapter
from harness.pipelines.loading import Loaded, load_base, load_weights, save
from harness.specs import ReferenceSpec


def merged_weights(spec: ReferenceSpec, save_to: Path | None) -> Tensors:
    """Sketches of the weights before and after merging. The merged model is saved if a folder is given."""
    family = open_family(spec.model, spec.settings, spec.adapter)
    loaded = load_base(family)
    sketches = weights.sketch_weights(loaded, weights.BASE)
    if spec.adapter:
        Adapter(loaded.model, family, spec.adapter).merge()
        family.after_merge(loaded.model)
    if save_to:
        family.before_save(loaded.model)
        save(loaded.model, save_to)
    return sketches | weights.sketch_weights(loaded, weights.MERGED)


def load_merged(family: Family, folder: Path) -> Loaded:
    """A checkpoint as plain fp32 layers. An adapter in its folder is attached on loading, so it counts as weights."""
    loaded = load_weights(family, folder)
    if (folder / ADAPTER_CONFIG).exists():
        Adapter(loaded.model, family, folder).merge()
    return loaded
