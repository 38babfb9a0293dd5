"""Makes what the user did not give: the merged checkpoint with sketches of its weights, and its graphs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from harness.arrays import Tensors, fingerprint
from harness.families import open_family
from harness.families.kinds.family import Model, Split, to_array
from harness.graphs.torch_graph import TorchGraph
from harness.specs import GraphRole, ReferenceSpec
from harness.weights.adapters import Adapter
from harness.weights.loading import Loaded, load_base, load_merged, save
from harness.weights.sketches import sketch_of

BASE, MERGED = "base/", "merged/"
FINGERPRINTS = "fingerprints"
SHAPE = "shape of "


def float_weights(model: Model) -> dict[str, torch.Tensor]:
    return {name: t for name, t in model.state_dict().items() if t.is_floating_point() and t.numel()}


def sketch_weights(loaded: Loaded, prefix: str) -> Tensors:
    """Without the weights that were filled in at random."""
    random = {tensor.data_ptr() for tensor in loaded.missing.values()}
    tensors = {name: tensor for name, tensor in float_weights(loaded.model).items() if tensor.data_ptr() not in random}
    buffers = [buffer for buffer in loaded.model.buffers() if buffer.is_floating_point()]
    return (
        {prefix + name: sketch_of(tensor) for name, tensor in tensors.items()}
        | {SHAPE + prefix + name: np.array(tensor.shape, np.int64) for name, tensor in tensors.items()}
        | {FINGERPRINTS + prefix: np.array([fingerprint(to_array(t)) for t in [*tensors.values(), *buffers]])}
    )


def merged_weights(spec: ReferenceSpec, save_to: Path | None) -> Tensors:
    """Sketches of the weights before and after merging. The merged model is saved if a folder is given."""
    family = open_family(spec.model, spec.settings, spec.adapter)
    loaded = load_base(family)
    sketches = sketch_weights(loaded, BASE)
    if spec.adapter:
        Adapter(loaded.model, family, spec.adapter).merge()
        family.after_merge(loaded.model)
    if save_to:
        family.before_save(loaded.model)
        save(loaded.model, save_to)
    return sketches | sketch_weights(loaded, MERGED)


def exportable_graphs(reference: ReferenceSpec, checkpoint: Path) -> dict[GraphRole, TorchGraph]:
    family = open_family(reference.model, replace(reference.settings, device="cpu"), reference.adapter)
    assert isinstance(family, Split)
    model = load_merged(family, checkpoint).model
    # The exported form of fused attention scales and copies the whole cache at every step.
    model.set_attn_implementation("eager")
    return family.graphs(model)


def graph_file_name(role: GraphRole, graphs: int) -> str:
    return "model.onnx" if graphs == 1 else "embed_tokens.onnx" if role == "embed" else f"{role}.onnx"
