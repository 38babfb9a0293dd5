"""Loads a checkpoint in fp32, attaches an adapter, and merges it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from harness.errors import CannotCheckError, describe
from harness.families.kinds.family import Family, Model


def load_model(family: Family, folder: Path) -> tuple[Model, list[str]]:
    """The model, and the weights that its files lack."""
    device = family.settings.device
    if device != "cpu" and not torch.cuda.is_available():
        raise CannotCheckError(f"device {device!r}: torch sees no CUDA device. Use `cpu`.")
    torch.manual_seed(0)
    model, info = getattr(transformers, family.auto_class).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=family.settings.trust_remote_code
    )
    return model.to(device).eval().requires_grad_(False), sorted(info["missing_keys"])


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    # With an adapter beside the weights, transformers attaches it and stops reporting missing base weights.
    if not (folder / "adapter_config.json").exists():
        yield folder
        return
    with tempfile.TemporaryDirectory() as view:
        for file in folder.iterdir():
            if not file.name.startswith("adapter_"):
                (Path(view) / file.name).symlink_to(file)
        yield Path(view)


def load_base(family: Family) -> tuple[Model, list[str]]:
    try:
        with _without_adapter(family.folder) as folder:
            return load_model(family, folder)
    except CannotCheckError:
        raise
    except Exception as error:
        raise CannotCheckError(f"{family.folder}: transformers cannot load the model: {describe(error)}") from None


def adapter_tensors(adapter: Path) -> dict[str, torch.Tensor]:
    file = adapter / "adapter_model.safetensors"
    return load_file(file) if file.exists() else torch.load(file.with_suffix(".bin"), "cpu", weights_only=True)


def attach(model: Model, adapter: Path) -> None:
    from transformers.integrations.peft import PeftAdapterMixin

    try:
        # Left to itself, transformers finds no .bin file, and silently leaves out DoRA's magnitudes.
        tensors = {
            f"{name}.weight" if name.endswith("lora_magnitude_vector") else name: tensor
            for name, tensor in adapter_tensors(adapter).items()
        }
        # wav2vec2 has another method of this name, for its language adapters.
        PeftAdapterMixin.load_adapter(model, str(adapter), adapter_state_dict=tensors)
    except Exception as error:
        # transformers' own message for this points to a report that it has logged.
        why = "Its tensors have other shapes." if "ignore_mismatched_sizes" in str(error) else describe(error)
        raise CannotCheckError(
            f"{adapter}: the adapter does not fit the model. Is `model` its base model, and its config whole?\n{why}"
        ) from None
    model.eval().requires_grad_(False)


def adapter_layers(module: torch.nn.Module) -> list[Any]:
    return [part for part in module.modules() if hasattr(part, "adapter_layer_names")]


def has_adapter(module: torch.nn.Module) -> bool:
    return bool(adapter_layers(module))


def merge(model: Model) -> None:
    """In place, so that only one copy of the weights is ever in memory."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    head = model.get_output_embeddings()
    if head is not None and (has_adapter(head) or has_adapter(model.get_input_embeddings())):
        _untie(model)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if hasattr(module, "unload_and_optionally_merge_module"):
            plain = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        elif isinstance(module, BaseTunerLayer):
            if not module.merged:
                module.merge()
            plain = module.get_base_layer()
        else:
            continue
        model.set_submodule(name, plain)
    model._hf_peft_config_loaded = False


def load_checkpoint(family: Family, folder: Path) -> tuple[Model, list[str]]:
    """A folder that still holds an adapter gets it attached on loading, so it counts as part of the weights."""
    model, missing = load_model(family, folder)
    if has_adapter(model):
        merge(model)
    return model, missing


def _untie(model: Model) -> None:
    # A delta merged into a shared matrix would change its other users too, and saving would keep only one.
    seen: set[int] = set()
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if weight.data_ptr() in seen:
                setattr(module, name, torch.nn.Parameter(weight.clone(), requires_grad=False))
            seen.add(weight.data_ptr())
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    for module in model.modules():
        if hasattr(module, "all_tied_weights_keys"):
            module.all_tied_weights_keys = {}


def save(model: Model, folder: Path) -> None:
    # Renaming keys back to the original format corrupts a model that was loaded with an adapter.
    model.save_pretrained(folder, save_original_format=False, max_shard_size="2GB")
