"""Compares weights through small linear sketches, because two large models do not fit in memory together."""

import zlib
from collections.abc import Callable

import numpy as np
import torch

from harness.arrays import Array, Tensors, absolute_error, fingerprint, rounded_to, scale_between
from harness.families.kinds.family import Model, to_array
from harness.pipelines.config_changes import settings_of
from harness.pipelines.loading import has_adapter
from harness.specs import Precision
from harness.trace import CandidateProfile
from harness.wording import names

EMBED = "embed"
FINGERPRINTS = "fingerprints"
# How far rounding moves a row's sketch, as a share of its size. For fp32, well below the rounding of fp16.
_ROUNDING: dict[Precision, float] = {"fp32": 2e-5, "fp16": 2**-9, "bf16": 2**-6}
_QUANTISING = 0.5


def _sketch(tensor: torch.Tensor) -> Array:
    """For each row, a fixed projection and the root mean square."""
    rows = tensor.reshape(len(tensor) if tensor.ndim else 1, -1)
    width = rows.shape[1]
    signs = torch.tensor(np.random.default_rng(width).choice([-1.0, 1.0], width), dtype=rows.dtype, device=rows.device)
    return to_array(torch.stack([rows @ signs, torch.linalg.vector_norm(rows, dim=1)]) / width**0.5)


def _floats(model: Model) -> dict[str, torch.Tensor]:
    return {name: t for name, t in model.state_dict().items() if t.is_floating_point() and t.numel()}


def sketch_weights(model: Model, prefix: str = "", leave_out: list[str] | None = None) -> Tensors:
    return {prefix + name: _sketch(tensor) for name, tensor in _floats(model).items() if name not in (leave_out or ())}


def sketch_embedding(look_up: Callable[[Array], Array], vocabulary: int) -> Array:
    chunks = np.array_split(np.arange(vocabulary), vocabulary // 4096 + 1)
    return np.concatenate([_sketch(torch.tensor(look_up(ids[None])[0])) for ids in chunks], axis=1)


def _differing_rows(actual: Array, expected: Array, precision: Precision) -> Array:
    size = np.maximum(expected[1], np.median(expected[1]))
    # The smallest values lose more than their share in fp16.
    allowed = _ROUNDING.get(precision, _QUANTISING) * size + (1e-9 if precision == "fp32" else 1e-7)
    return np.flatnonzero((absolute_error(actual, expected) > allowed).any(axis=0))


def compare_embedding(profile: CandidateProfile, actual: Array, expected: Array, precision: Precision) -> None:
    rows = _differing_rows(actual, expected, precision)
    if len(rows) >= expected.shape[1] // 2:
        # A scale may only have moved between graphs, so the logits decide whether this is a fault.
        profile.embed_differs = True
        if ratio := scale_between(actual[0], expected[0]):
            profile.hints["embed"] = [f"Its embeddings are {ratio:.4g} times native's."]
    elif len(rows) and precision in _ROUNDING:
        profile.embed_differs = True
        ids = names(list(map(str, rows)), 8)
        profile.differences["embed"] = f"some rows of the embedding table differ from native's\nids {ids}"


def fingerprints(model: Model) -> Array:
    tensors = [*_floats(model).values(), *(buffer for buffer in model.buffers() if buffer.is_floating_point())]
    return np.array([fingerprint(to_array(tensor)) for tensor in tensors])


def encoder_digest(model: Model, modules: list[torch.nn.Module]) -> str | None:
    if not modules or any(map(has_adapter, modules)):
        return None
    config = settings_of(model.config.to_dict())
    sums = [zlib.crc32(to_array(t.contiguous()).data) for module in modules for t in module.state_dict().values()]
    return f"{sums}{sorted(config.items())}"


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
    sketches = {name: _sketch(tensor) for name, tensor in tensors.items() if name in expected}
    wrong = {
        name: sketch
        for name, sketch in sketches.items()
        if sketch.shape != expected[name].shape or len(_differing_rows(sketch, expected[name], precision))
    }
    if not wrong or precision not in _ROUNDING:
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
