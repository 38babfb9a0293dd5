"""Compares weights through small linear sketches, because two large models do not fit in memory together."""

import zlib
from collections.abc import Callable

import numpy as np
import torch

from harness.arrays import Array, Tensors, absolute_error
from harness.families.kinds.family import Model, to_array
from harness.pipelines.loading import has_adapter
from harness.pipelines.soundness import names

EMBED = "embed"
FINGERPRINTS = "fingerprints"
# Well above the rounding of an fp32 merge, well below that of fp16.
_SAME = 2e-5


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


def differing_rows(actual: Array, expected: Array) -> Array:
    scale = np.maximum(expected[1], np.median(expected[1]))
    return np.flatnonzero((absolute_error(actual, expected) > _SAME * scale + 1e-9).any(axis=0))


def fingerprint(values: Array) -> tuple[float, float, float]:
    """Unchanged by transposing or reshaping, as exporters do."""
    flat = np.abs(values.reshape(-1))
    return flat.size, float(flat.sum(dtype=np.float64)), float(flat.max(initial=0))


def fingerprints(model: Model) -> Array:
    return np.array([fingerprint(to_array(tensor)) for tensor in _floats(model).values()])


def encoder_digest(model: Model, modules: list[torch.nn.Module]) -> str | None:
    if not modules or any(map(has_adapter, modules)):
        return None
    config = {k: v for k, v in model.config.to_dict().items() if k not in VOLATILE_CONFIG}
    sums = [zlib.crc32(to_array(t.contiguous()).data) for module in modules for t in module.state_dict().values()]
    return f"{sums}{sorted(config.items())}"


VOLATILE_CONFIG = {"_name_or_path", "transformers_version", "dtype", "has_lora_adapter", "use_cache", "architectures"}


def weights_difference(actual: Tensors, missing: list[str], reference: Tensors) -> str | None:
    """Which tensors are not base plus adapter. `reference` holds the sketches `base/NAME` and `merged/NAME`."""
    expected = {key.removeprefix("merged/"): value for key, value in reference.items() if key.startswith("merged/")}
    if absent := [name for name in expected if name in missing or name not in actual]:
        return (
            f"the checkpoint lacks {len(absent)} of the model's {len(expected)} tensors\n{names(absent)}\n"
            "Its keys were probably renamed when it was saved, as happens to a model that still has its adapter."
        )
    wrong = [
        name
        for name, sketch in expected.items()
        if actual[name].shape != sketch.shape or len(differing_rows(actual[name], sketch))
    ]
    if not wrong:
        return None
    lines = [f"{len(wrong)} of the checkpoint's {len(expected)} tensors are not base plus adapter", names(wrong)]
    ratio = _delta_ratio({name: actual[name] for name in wrong}, reference)
    if ratio is not None and abs(ratio) < 1e-3:
        lines.append("They equal the base model's: the adapter was not merged into them.")
    elif ratio is not None:
        lines.append(f"The adapter's delta is there, scaled by {ratio:.4g}: look at lora_alpha, r and use_rslora.")
    return "\n".join(lines)


def _delta_ratio(actual: Tensors, reference: Tensors) -> float | None:
    if any(reference.get(f"base/{name}", np.zeros(0)).shape != sketch.shape for name, sketch in actual.items()):
        return None
    base, merged = (np.concatenate([reference[f"{side}/{name}"][0] for name in actual]) for side in ("base", "merged"))
    found, wanted = np.concatenate([sketch[0] for sketch in actual.values()]) - base, merged - base
    if not wanted.any():
        return None
    ratio = float(found @ wanted / (wanted @ wanted))
    return ratio if np.linalg.norm(found - ratio * wanted) < 0.05 * np.linalg.norm(found - wanted) else None
