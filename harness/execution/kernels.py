"""Faster kernels for torch on a CPU, which give the stock ones' results up to rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

_stock_linear, _stock_isin = torch.nn.functional.linear, torch.isin
# Below this, calling oneDNN costs more than it saves.
_SMALLEST_WEIGHT = 1 << 16


def linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """torch multiplies fp32 matrices with MKL, which runs at half of oneDNN's speed on AMD processors."""
    is_plain = weight.is_cpu and weight.dtype == input.dtype == torch.float32 and weight.ndim == 2 and input.ndim > 1
    # oneDNN reads a bias as one run of floats, whatever its strides and shape.
    has_plain_bias = bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous())
    is_large = weight.numel() >= _SMALLEST_WEIGHT and input.numel()
    if torch.compiler.is_compiling() or not (is_plain and has_plain_bias and is_large):
        return _stock_linear(input, weight, bias)
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
    return output


def isin(elements: Any, members: Any, **options: Any) -> torch.Tensor:
    """Suppressing tokens calls this over the whole vocabulary at every step, and torch's takes a millisecond."""
    if (
        options
        or not all(isinstance(x, torch.Tensor) and x.is_cpu and x.dtype == torch.int64 for x in (elements, members))
        or torch.compiler.is_compiling()
    ):
        return _stock_isin(elements, members, **options)
    return torch.from_numpy(np.asarray(np.isin(elements.numpy(), members.numpy())))


def configure(runs_user_code: bool) -> None:
    """For a worker that runs a torch model of ours. Code of the user's must find torch as it is."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    if runs_user_code:
        return
    torch.set_grad_enabled(False)
    torch.isin = isin  # type: ignore[assignment]
    if torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        torch.nn.functional.linear = linear


@contextmanager
def stock() -> Iterator[None]:
    in_use = torch.nn.functional.linear, torch.isin
    torch.nn.functional.linear, torch.isin = _stock_linear, _stock_isin
    try:
        yield
    finally:
        torch.nn.functional.linear, torch.isin = in_use
