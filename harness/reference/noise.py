"""How far the reference's logits move under changes that are only rounding."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.arrays import Array, Source, Tensors, jitter, largest_error
from harness.families.kinds.family import Family, Model, to_array
from harness.recording import Call
from harness.tolerances import NOISE_SEEDS

_SILENT = 1e-3
_UNEVEN = 2
_MOST_DRAWS = 10
# About what a sum of a thousand fp32 products loses.
_SUM_ROUNDING = 1e-6
_LANES = 8
# That draw is a close estimate of a runtime's error, not one sample of a spread, so it needs less margin.
_PLAIN_SUM_WEIGHT = 0.5


def _plain_mean(rows: Array) -> Array:
    """Running fp32 sums in a few vector lanes, where torch sums pairwise."""
    length = rows.shape[-1]
    lanes = np.pad(rows, ((0, 0), (0, -length % _LANES))).reshape(len(rows), -1, _LANES).sum(axis=1)
    mean: Array = lanes.sum(axis=1, keepdims=True) / np.float32(length)
    return mean


def _with_plain_sums(norm: torch.nn.GroupNorm, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    groups = to_array(inputs[0]).reshape(len(output) * norm.num_groups, -1)
    centred = groups - _plain_mean(groups)
    normalised = output.new_tensor(centred / np.sqrt(_plain_mean(centred**2) + np.float32(norm.eps))).view(output.shape)
    return (normalised.movedim(1, -1) * norm.weight + norm.bias).movedim(-1, 1) if norm.affine else normalised


@contextmanager
def plain_sums(model: Model) -> Iterator[bool]:
    """A norm over a whole clip sums so many values that their order matters, and no jitter shows that.

    Gives whether the model has such a norm.
    """
    norms = [module for module in model.modules() if isinstance(module, torch.nn.GroupNorm)]
    with ExitStack() as hooks:
        for norm in norms:
            hooks.enter_context(norm.register_forward_hook(_with_plain_sums))
        yield bool(norms)


def _with_jittered_channels(seed: int, _layer: object, _inputs: object, output: torch.Tensor) -> torch.Tensor:
    return output * output.new_tensor(jitter(np.ones(output.shape[-1]), seed, _SUM_ROUNDING))


def is_silence(source: Source) -> bool:
    return not isinstance(source, str) and bool(np.ptp(source) < _SILENT)


def measure_noise(family: Family, model: Model, call: Call, is_silent: bool) -> float:
    def moved(
        features: Tensors, modules: Iterable[torch.nn.Module] = (), hook: Callable[..., Any] | None = None
    ) -> float:
        hooks = [module.register_forward_hook(hook) for module in modules if hook]
        try:
            return largest_error(family.force(model, features, call.prompt, call.path).logits, call.logits)
        finally:
            for handle in hooks:
                handle.remove()

    def jittered(seed: int) -> float:
        name, main = next(iter(call.features.items()))
        if main.dtype.kind == "f":
            return moved(call.features | {name: jitter(main, seed)})
        table = model.get_encoder().get_input_embeddings()
        return moved(call.features, [table], lambda _, _ids, embeds: embeds.new_tensor(jitter(to_array(embeds), seed)))

    draws = [jittered(seed) for seed in NOISE_SEEDS]
    if max(draws) > _UNEVEN * min(draws):
        # A few frames magnify some draws far more than others, and three then say little of the largest.
        draws += [jittered(seed) for seed in range(len(draws), _MOST_DRAWS)]
    with plain_sums(model) as has_such_norms:
        if has_such_norms:
            draws.append(_PLAIN_SUM_WEIGHT * moved(call.features))
    if is_silent:
        # Jitter does not move zeros, and all frames of silence round alike, so their errors do not average out.
        layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
        draws += [moved(call.features, layers, partial(_with_jittered_channels, seed)) for seed in NOISE_SEEDS]
    return max(draws)
