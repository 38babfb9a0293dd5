"""Whether a checkpoint's tensors are base plus adapter, and if not, what happened to them."""

import numpy as np
import torch

from harness.arrays import Tensors, fingerprint, rounded_to, scale_between
from harness.families.kinds.family import Model, to_array
from harness.pipelines.loading import Loaded
from harness.pipelines.sketches import differing_rows, sketch_of
from harness.specs import Precision
from harness.wording import names

BASE, MERGED = "base/", "merged/"
FINGERPRINTS = "fingerprints"
_SHAPE = "shape of "


def _floats(model: Model) -> dict[str, torch.Tensor]:
    return {name: t for name, t in model.state_dict().items() if t.is_floating_point() and t.numel()}


def sketch_weights(loaded: Loaded, prefix: str) -> Tensors:
    """Without the weights that were filled in at random."""
    random = {tensor.data_ptr() for tensor in loaded.missing.values()}
    tensors = {name: tensor for name, tensor in _floats(loaded.model).items() if tensor.data_ptr() not in random}
    buffers = [buffer for buffer in loaded.model.buffers() if buffer.is_floating_point()]
    return (
        {prefix + name: sketch_of(tensor) for name, tensor in tensors.items()}
        | {_SHAPE + prefix + name: np.array(tensor.shape, np.int64) for name, tensor in tensors.items()}
        | {FINGERPRINTS + prefix: np.array([fingerprint(to_array(t)) for t in [*tensors.values(), *buffers]])}
    )


def weights_difference(loaded: Loaded, reads_missing: bool, reference: Tensors, precision: Precision) -> str | None:
    """Which tensors are not base plus adapter. `reference` holds the sketches of both."""
    expected = {key.removeprefix(MERGED): value for key, value in reference.items() if key.startswith(MERGED)}
    if reads_missing and (absent := [name for name in loaded.missing if name in expected]):
        return (
            f"the checkpoint lacks {len(absent)} of the model's {len(expected)} tensors\n{names(absent)}\n"
            "Its keys were probably renamed when it was saved, as happens to a model that was loaded with an adapter: "
            "save it with save_original_format=False."
        )
    tensors = {name: t for name, t in _floats(loaded.model).items() if name in expected and name not in loaded.missing}
    shapes = {name: reference[_SHAPE + MERGED + name].tolist() for name in tensors}
    if misshapen := [
        f"{name} is {list(t.shape)}, not {shapes[name]}" for name, t in tensors.items() if list(t.shape) != shapes[name]
    ]:
        return f"the checkpoint's tensors have other shapes than the trained model's\n{names(misshapen)}"
    sketches = {name: sketch_of(tensor.float()) for name, tensor in tensors.items()}
    wrong = {name: one for name, one in sketches.items() if len(differing_rows(one, expected[name], precision))}
    if not wrong:
        return None
    cause = (
        _shared_matrix(list(wrong), tensors, expected)
        or _scaled_delta(wrong, reference)
        or (_rounding([tensors[name] for name in wrong]) if precision == "fp32" else None)
        or "It comes from another base model or adapter, or was changed after the merge."
    )
    count = f"{len(wrong)} of the checkpoint's {len(sketches)} tensors {'is' if len(wrong) == 1 else 'are'}"
    return f"{count} not base plus adapter\n{names(list(wrong))}\n{cause}"


def _shared_matrix(wrong: list[str], tensors: dict[str, torch.Tensor], expected: Tensors) -> str | None:
    for name in wrong:
        for other in expected:
            is_shared = other in tensors and tensors[other].data_ptr() == tensors[name].data_ptr()
            if is_shared and not np.array_equal(expected[name], expected[other]):
                return (
                    f"{name} and {other} are one matrix in it, and must differ: "
                    "untie them before merging, and set tie_word_embeddings to false."
                )
    return None


def _scaled_delta(actual: Tensors, reference: Tensors) -> str | None:
    if any(reference.get(f"base/{name}", np.zeros(0)).shape != sketch.shape for name, sketch in actual.items()):
        return None
    base, merged = (np.concatenate([reference[f"{side}/{name}"][0] for name in actual]) for side in ("base", "merged"))
    ratio = scale_between(np.concatenate([sketch[0] for sketch in actual.values()]) - base, merged - base)
    if ratio is None:
        return None
    if abs(ratio) < 0.01:
        return "They equal the base model's: the adapter was not merged into them."
    return f"The adapter's delta is there, scaled by {ratio:.3g}: look at lora_alpha, r and use_rslora."


def _rounding(tensors: list[torch.Tensor]) -> str | None:
    roundings = {rounded_to(to_array(tensor)) for tensor in tensors}
    if None in roundings:
        return None
    precision = "fp16" if "fp16" in roundings else "bf16"
    return f'They were rounded to {precision}. Merge and save in fp32, or declare precision = "{precision}".'
