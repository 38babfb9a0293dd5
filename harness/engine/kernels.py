"""Sets torch up in a worker: full fp32 everywhere, on the fastest kernels that give it."""

from typing import Any

import numpy as np
import torch

_stock_linear, _stock_isin = torch.nn.functional.linear, torch.isin
# Below this, calling oneDNN costs more than it saves.
_SMALLEST_WEIGHT = 1 << 16


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    is_plain = weight.is_cpu and weight.dtype == input.dtype == torch.float32 and weight.ndim == 2 and input.ndim > 1
    if torch.compiler.is_compiling() or not (is_plain and weight.numel() >= _SMALLEST_WEIGHT and input.numel()):
        return _stock_linear(input, weight, bias)
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
    return output


def isin(elements: Any, members: Any, **options: Any) -> torch.Tensor:
    if (
        options
        or not all(isinstance(x, torch.Tensor) and x.is_cpu and x.dtype == torch.int64 for x in (elements, members))
        or torch.compiler.is_compiling()
    ):
        return _stock_isin(elements, members, **options)
    return torch.from_numpy(np.asarray(np.isin(elements.numpy(), members.numpy())))


def configure(threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    # Suppressing tokens calls this over the whole vocabulary at every step; torch's takes a millisecond.
    torch.isin = isin  # type: ignore[assignment]
    # torch multiplies fp32 matrices with MKL, which runs at half of oneDNN's speed on AMD processors.
    if torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        torch.nn.functional.linear = linear
