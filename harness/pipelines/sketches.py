"""Small linear sketches of weights, because two large models do not fit in memory together."""

import numpy as np
import torch

from harness.arrays import Array, absolute_error
from harness.families.kinds.family import to_array
from harness.specs import Precision

# How far rounding moves a row's sketch, as a share of its size. For fp32, well below the rounding of fp16.
ROUNDING: dict[Precision, float] = {"fp32": 2e-5, "fp16": 2**-9, "bf16": 2**-6}
_QUANTISING = 0.5


def sketch_of(tensor: torch.Tensor) -> Array:
    """For each row, a fixed projection and the root mean square."""
    rows = tensor.reshape(len(tensor) if tensor.ndim else 1, -1)
    width = rows.shape[1]
    signs = torch.tensor(np.random.default_rng(width).choice([-1.0, 1.0], width), dtype=rows.dtype, device=rows.device)
    return to_array(torch.stack([rows @ signs, torch.linalg.vector_norm(rows, dim=1)]) / width**0.5)


def differing_rows(actual: Array, expected: Array, precision: Precision) -> Array:
    size = np.maximum(expected[1], np.median(expected[1]))
    # The smallest values lose more than their share in fp16.
    allowed = ROUNDING.get(precision, _QUANTISING) * size + (1e-9 if precision == "fp32" else 1e-7)
    return np.flatnonzero((absolute_error(actual, expected) > allowed).any(axis=0))
