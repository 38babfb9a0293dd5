"""Checks of the reference itself: agreeing with a broken reference proves nothing."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from harness.arrays import Array, absolute_error
from harness.families.kinds.family import Model
from harness.pipelines.loading import adapter_layers, adapter_tensors
from harness.wording import names

Logits = Callable[[], Array]
"""Runs the model, as it is at that moment, on the first case."""

NO_CHANGE = 1e-5


def change(one: Array, other: Array) -> float:
    return float(absolute_error(one, other).max())


def reads_any(model: Model, missing: list[str], logits: Logits) -> bool:
    """Some weights are only for training. Filling them with NaN shows whether inference reads any."""
    state = {name.replace(".base_layer", ""): tensor for name, tensor in model.state_dict().items()}
    tensors = [state[name] for name in missing if name in state and state[name].is_floating_point()]
    if not tensors:
        return False
    saved = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(float("nan"))
    is_read = not np.isfinite(logits()).all()
    for tensor, values in zip(tensors, saved, strict=True):
        tensor.copy_(values)
    return is_read


def unloaded_weights(model: Model, missing: list[str], logits: Logits) -> str | None:
    if not reads_any(model, missing, logits):
        return None
    return (
        f"the model's files lack {len(missing)} of its weights, which loading filled in at random\n"
        f"{names(missing)}\nThe checkpoint is incomplete, or its keys are named for another class."
    )


def _fingerprint(tensor: torch.Tensor) -> tuple[int, bytes]:
    return tensor.numel(), tensor.flatten()[:256].float().cpu().numpy().tobytes()


def unloaded_adapter(model: Model, adapter: Path) -> str | None:
    """By value, since transformers renames keys while it loads them."""
    stored = adapter_tensors(adapter)
    state = model.state_dict()
    in_model, in_file = ({_fingerprint(tensor) for tensor in tensors.values()} for tensors in (state, stored))
    if unused := [name for name, tensor in stored.items() if _fingerprint(tensor) not in in_model]:
        return (
            f"{len(unused)} of the adapter's {len(stored)} tensors were not loaded into the model\n{names(unused)}\n"
            "Its keys or its target modules do not match this model."
        )
    if absent := [name for name, tensor in state.items() if ".lora_" in name and _fingerprint(tensor) not in in_file]:
        return f"the adapter's file lacks {len(absent)} of the tensors that its config asks for\n{names(absent)}"
    return None


def idle_adapter(model: Model, logits: Logits, with_adapter: Array) -> str | None:
    # The model's own enable_adapters() would leave `modules_to_save` off.
    for layer in adapter_layers(model):
        layer.enable_adapters(False)
    difference = change(logits(), with_adapter)
    for layer in adapter_layers(model):
        layer.enable_adapters(True)
    model.requires_grad_(False)
    if difference > NO_CHANGE:
        return None
    return (
        "the adapter does not change the logits\nIt is untrained (its B matrices are zero), or sits on unused layers."
    )
