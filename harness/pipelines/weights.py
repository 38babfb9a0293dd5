"""Whether a checkpoint's tensors are base plus adapter, and if not, what happened to them."""

import numpy as np
import torch

from harness.arrays import Array, Tensors, fingerprint, rounded_to, scale_between
from harness.families.kinds.family import Model, to_array
from harness.pipelines.sketches import ROUNDING, differing_rows, sketch_of
from harness.specs import Precision
from harness.wording import names

FINGERPRINTS = "fingerprints"


def _floats(model: Model) -> dict[str, torch.Tensor]:
    return {name: t for name, t in model.state_dict().items() if t.is_floating_point() and t.numel()}


def sketch_weights(model: Model, prefix: str = "", leave_out: list[str] | None = None) -> Tensors:
    return {
        prefix + name: sketch_of(tensor) for name, tensor in _floats(model).items() if name not in (leave_out or ())
    }


def fingerprints(model: Model) -> Array:
    tensors = [*_floats(model).values(), *(buffer for buffer in model.buffers() if buffer.is_floating_point())]
    return np.array([fingerprint(to_array(tensor)) for tensor in tensors])


def weights_difference(model: Model, missing: list[str], reference: Tensors, precision: Precision) -> str | None:
    """Which tensors are not base plus adapter. `reference` holds the sketches `base/NAME` and `merged/NAME`."""
    expected = {key.removeprefix("merged/"): value for key, value in reference.items() if key.startswith("merged/")}
    if absent := [name for name in missing if name in expected]:
        return (
            f"the checkpoint lacks {len(absent)} of the model's {len(expected)} tensors\n{names(absent)}\n"
            "Its keys were probably renamed when it was saved, as happens to a model that was loaded with an adapter: "
            "save it with save_original_format=False."
        )
    tensors = _floats(model)
    sketches = {name: sketch_of(tensor) for name, tensor in tensors.items() if name in expected}
    wrong = {
        name: sketch
        for name, sketch in sketches.items()
        if sketch.shape != expected[name].shape or len(differing_rows(sketch, expected[name], precision))
    }
    if not wrong or precision not in ROUNDING:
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
