"""Attaches an adapter to its base model with peft, switches it off, and merges it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from harness.errors import CannotCheckError, describe
from harness.families.kinds.family import Family, Model
from harness.wording import names

# These subtract a part of each weight that depends on random numbers or on training data, and is not saved.
_NOT_REPRODUCIBLE = ("pissa_niter", "corda", "astra", "lora_ga")
_CHANGES_THE_BASE = ("pissa", "olora", "loftq")
_TOKEN_TABLES = ("embed_tokens", "shared", "lm_head", "proj_out", "ctc_head")
# By the end of a tensor's name: the axis that has an entry for each token.
_TOKEN_AXIS = {
    "weight": 0,
    "base_layer.weight": 0,
    "token_adapter.base_layer.weight": 0,
    "lora_B.weight": 0,
    "lora_embedding_A": 1,
}


def has_adapter(module: torch.nn.Module) -> bool:
    return any(hasattr(part, "adapter_layer_names") for part in module.modules())


class Adapter:
    """Changes the model in place, so that only one copy of the weights is ever in memory."""

    def __init__(self, model: Model, family: Family, folder: Path) -> None:
        self._model, self._folder = model, folder
        try:
            self._attach(family)
        except (CannotCheckError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise CannotCheckError(
                f"{folder}: the adapter does not fit the model. Is `model` its base model, and its config whole?\n"
                f"{describe(error)}"
            ) from None
        family.check_adapter(model)

    def _attach(self, family: Family) -> None:
        import peft

        model, folder = self._model, str(self._folder)
        config: Any = peft.PeftConfig.from_pretrained(folder)
        config.inference_mode = True
        initialisation = str(getattr(config, "init_lora_weights", "")).lower()
        self._refuse_unusable(config, initialisation)
        old_rows = family.token_rows(model)
        stored = {name: tensor.shape for name, tensor in peft.load_peft_weights(folder, "cpu").items()}
        rows = _trained_rows(stored, family, old_rows)
        if rows != old_rows:
            family.resize(model, rows)
            _fill_rows(model, old_rows, float("nan"))

        # Loading may overwrite biases, and some initialisations take the adapter's start out of the weights.
        may_change = [w for w in model.parameters() if w.ndim == 1 or initialisation.startswith(_CHANGES_THE_BASE)]
        before = [(weight, weight.detach().clone()) for weight in may_change]
        # As PeftModel.from_pretrained() does, which only warns of the keys that do not match.
        self._peft: Any = peft.PeftModel(model, config)
        renames = getattr(model, "_checkpoint_conversion_mapping", {})
        self._keys = self._peft.load_adapter(folder, "default", torch_device="cpu", key_mapping=renames)
        model.eval().requires_grad_(False)
        if rows > old_rows:
            self._require_new_rows(old_rows, rows)
        self._originals = [(weight, old.nan_to_num_()) for weight, old in before if not torch.equal(weight, old)]
        self.leaves_base_alone = not self._originals
        self.trains_rows = any("trainable_tokens" in name or "lora_embedding" in name for name in stored)
        """If so, it may act only on tokens that an input does not hold."""

    def _refuse_unusable(self, config: Any, initialisation: str) -> None:
        if initialisation.startswith(_NOT_REPRODUCIBLE):
            raise CannotCheckError(
                f"{self._folder}: init_lora_weights = {config.init_lora_weights!r} changed the base weights in a way "
                "that loading cannot repeat, so the trained model cannot be rebuilt from this adapter. Save it with "
                "`path_initial_model_for_weight_conversion`, or give the residual model of the training run as "
                "`model` and set init_lora_weights to true."
            )
        if config.is_prompt_learning or config.is_adaption_prompt or getattr(config, "alora_invocation_tokens", None):
            raise CannotCheckError(
                f"{self._folder}: this {config.peft_type.value} adapter acts on the prompt and not on the weights, "
                "so no merged or exported model can equal it."
            )

    def _require_new_rows(self, old_rows: int, rows: int) -> None:
        """They were filled with NaN, which stays wherever the adapter did not bring the trained values."""
        model = self._model
        outputs = [
            table(torch.arange(old_rows, rows, device=model.device))
            if isinstance(_plain(table), torch.nn.Embedding)
            else table(torch.ones(1, _plain(table).in_features, device=model.device))
            for name, table in model.named_modules()
            if name.rpartition(".")[2] in _TOKEN_TABLES and not name.endswith("shared")
            if len(_plain(table).weight) == rows
        ]
        if any(output.isnan().any() for output in outputs):
            raise CannotCheckError(
                f"{self._folder}: the adapter was trained with {rows} tokens and the base model has {old_rows}, but "
                "it does not hold the embeddings of the new ones. Is `model` its base model? If so, save the adapter "
                "with save_embedding_layers=True."
            )
        for weight in model.parameters():
            if len(weight) == rows:
                weight.data.nan_to_num_()

    def _is_a_second_copy(self, key: str) -> bool:
        """With save_embedding_layers, peft stores the tensors of a wrapped table under two names, and loads one."""
        found = re.search(r"(.*)\.(modules_to_save|token_adapter)\.", key)
        return bool(found and hasattr(dict(self._peft.named_modules()).get(found[1]), found[2]))

    def unmatched_keys(self) -> str | None:
        unused = [key for key in self._keys.unexpected_keys if not self._is_a_second_copy(key)]
        absent = self._keys.missing_keys
        if unused:
            return (
                f"{len(unused)} of the adapter's tensors were not loaded into the model\n{names(unused)}\n"
                "Its keys or its target modules do not match this model."
            )
        if absent:
            return f"the adapter's file lacks {len(absent)} of the tensors that its config asks for\n{names(absent)}"
        return None

    @contextmanager
    def disabled(self) -> Iterator[None]:
        trained = [weight.data for weight, _ in self._originals]
        for weight, original in self._originals:
            weight.data = original
        try:
            with self._peft.disable_adapter():
                yield
        finally:
            for (weight, _), values in zip(self._originals, trained, strict=True):
                weight.data = values
            self._model.requires_grad_(False)

    def merge(self) -> None:
        # peft would merge a delta into a tied matrix, and so change the layers that share it.
        if any(has_adapter(part) for name, part in self._model.named_modules() if name.endswith(_TOKEN_TABLES)):
            _untie(self._model)
        was_tied = getattr(self._model.config, "tie_word_embeddings", False)
        self._peft.merge_and_unload()
        model = self._model.requires_grad_(False)
        if was_tied and not model.config.tie_word_embeddings:
            # peft says so of a head that is tied only to the decoder's table, as T5Gemma's is. Saving would drop it.
            _untie(model)
        shared = getattr(model, "shared", None)
        if shared is not None and not torch.equal(shared.weight, model.get_decoder().embed_tokens.weight):
            # T5 reads its two stacks' tables, and ties both to `shared` when it is loaded again.
            shared.weight.data = model.get_decoder().embed_tokens.weight.data.clone()


def _trained_rows(shapes: dict[str, torch.Size], family: Family, base_rows: int) -> int:
    """The size of the vocabulary that the adapter was trained with."""
    sizes = {
        shape[axis]
        for name, shape in shapes.items()
        for end, axis in _TOKEN_AXIS.items()
        if name.endswith(tuple(f".{table}.{end}" for table in _TOKEN_TABLES)) and ".encoder." not in name
    }
    if len(sizes) == 1:
        return sizes.pop()
    if family.files.config != family.folder:
        return int(family.config.get_text_config(decoder=True).vocab_size or base_rows)
    # Some tokenizers have always had a few tokens that their model lacks.
    has_new_tokens = family.files.tokenizer != family.folder and len(family.tokenizer) > max(
        base_rows, family.base_tokens()
    )
    return len(family.tokenizer) if has_new_tokens else base_rows


def _plain(layer: Any) -> Any:
    """The layer that peft has wrapped."""
    layer = getattr(layer, "original_module", layer)
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def _fill_rows(model: Model, start: int, value: float) -> None:
    for name, table in model.named_modules(remove_duplicate=False):
        if name.rpartition(".")[2] in _TOKEN_TABLES and len(table.weight) > start:
            table.weight.data[start:] = value


def _untie(model: Model) -> None:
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
