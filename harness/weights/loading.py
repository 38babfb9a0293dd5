"""Loads and saves a checkpoint with transformers."""

import copy
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from harness.arrays import Array
from harness.errors import CannotCheckError, ShapeError, describe
from harness.families.kinds.family import Family, Model, to_array
from harness.model_files import ADAPTER_CONFIG, flattened
from harness.weights.adapters import Adapter, has_adapter
from harness.wording import names

# A config saved beside an adapter gives these as they were after training, when the tables may have been resized.
_OF_THE_VOCABULARY = ("vocab_size", "decoder_vocab_size", "pad_token_id")


@dataclass
class Loaded:
    model: Model
    missing: dict[str, torch.Tensor]
    """The weights that its files lack, which loading filled in at random."""


def load_model(family: Family, folder: Path, dtype: torch.dtype | str = torch.float32, **options: Any) -> Loaded:
    device = family.settings.device
    if device != "cpu" and not torch.cuda.is_available():
        raise CannotCheckError(f"device {device!r}: torch sees no CUDA device. Use `cpu`.")
    torch.manual_seed(0)
    model, info = getattr(transformers, family.auto_class).from_pretrained(
        folder,
        dtype=dtype,
        output_loading_info=True,
        # Refused below, since transformers' own error does not name the tensors.
        ignore_mismatched_sizes=True,
        trust_remote_code=family.settings.trust_remote_code,
        **options,
    )
    if mismatched := sorted(info["mismatched_keys"]):
        shapes = [
            f"{name} is {list(stored)}, and the config asks for {list(asked)}" for name, stored, asked in mismatched
        ]
        raise ShapeError(f"its weights do not fit its config.json: {names(shapes)}")
    family.after_load(model, folder)
    state = model.to(device).eval().requires_grad_(False).state_dict()
    return Loaded(model, {name: state[name] for name in sorted(info["missing_keys"]) if name in state})


def load_weights(family: Family, folder: Path, **options: Any) -> Loaded:
    """In fp32, and without any adapter that lies in the folder."""
    # With an adapter beside the weights, transformers attaches it and stops reporting missing base weights.
    # So it is sent to look for one where there is none.
    return load_model(family, folder, adapter_kwargs={"subfolder": "config.json"}, **options)


def load_base(family: Family) -> Loaded:
    """The reference's base model, with the config that it was trained under."""
    options = {}
    base = family.load("AutoConfig", family.folder).get_text_config()
    if family.files.config != family.folder or not getattr(base, "vocab_size", True):
        options["config"] = copy.deepcopy(family.config)
        trained = options["config"].get_text_config()
        for name in _OF_THE_VOCABULARY:
            if hasattr(base, name):
                setattr(trained, name, getattr(base, name))
        # A model that was only pretrained may name no size for the head that it lacks.
        trained.vocab_size = trained.vocab_size or len(family.tokenizer)
    try:
        return load_weights(family, family.folder, **options)
    except CannotCheckError:
        raise
    except Exception as error:
        raise CannotCheckError(f"{family.folder}: transformers cannot load the model: {describe(error)}") from None


def save(model: Model, folder: Path) -> None:
    # Renaming keys back to the original format corrupts a model that was loaded with an adapter.
    model.save_pretrained(folder, save_original_format=False, max_shard_size="2GB")


def encoder_digest(family: Family, model: Model) -> str | None:
    modules = family.encoder_modules(model)
    if not modules or any(map(has_adapter, modules)):
        return None
    config = flattened(model.config.to_dict(), family.settings_of_the_adapter)
    sums = [zlib.crc32(to_array(t.contiguous()).data) for module in modules for t in module.state_dict().values()]
    return f"{model.dtype}{sums}{sorted(config.items())}"


def load_merged(family: Family, folder: Path) -> Loaded:
    """A checkpoint as plain fp32 layers. An adapter in its folder is attached on loading, so it counts as weights."""
    loaded = load_weights(family, folder)
    if (folder / ADAPTER_CONFIG).exists():
        Adapter(loaded.model, family, folder).merge()
    return loaded


def reads_missing_weights(loaded: Loaded, logits: Callable[[], Array]) -> bool:
    """Some weights are only for training. Filling them with NaN shows whether inference reads any."""
    tensors = [tensor for tensor in loaded.missing.values() if tensor.is_floating_point()]
    if not tensors:
        return False
    saved = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.fill_(float("nan"))
    is_read = not np.isfinite(logits()).all()
    for tensor, values in zip(tensors, saved, strict=True):
        tensor.copy_(values)
    return is_read
