"""wav2vec2 and its relatives: one pass gives a label for every frame."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from harness.arrays import Array, Source, Tensors
from harness.decoding.strategies import Ctc, near_paths
from harness.errors import LanguageError
from harness.families import has_language_weights
from harness.families.kinds.family import Model, Split, to_array, to_torch
from harness.families.kinds.languages import model_code
from harness.files import read_json
from harness.graphs.protocol import WAVEFORM, without_waveform
from harness.graphs.torch_graph import Example, TorchGraph
from harness.recording import Call
from harness.specs import GraphRole
from harness.trace import DecodingRules


class CtcFamily(Split):
    auto_class: ClassVar[str] = "AutoModelForCTC"

    @cached_property
    def _target_language(self) -> str | None:
        """MMS's code for the language, whose weights and alphabet replace the default ones."""
        if not (self.settings.language and has_language_weights(self.folder, self.adapter)):
            return None
        return model_code(self.settings.language, self.load("AutoTokenizer", self.trained.tokenizer).vocab)

    def _language_weights(self, folder: Path) -> bool:
        return any((folder / f"adapter.{self._target_language}.{kind}").exists() for kind in ("safetensors", "bin"))

    def check_language(self) -> None:
        if not (code := self._target_language) or self._language_weights(self.folder):
            return
        saved = read_json((self.trained.tokenizer or self.folder) / "tokenizer_config.json").get("target_lang")
        if saved != code and len(self.tokenizer.vocab) > 1:
            raise LanguageError(f"the model has no weights for the language {code!r} (adapter.{code}.safetensors).")

    def after_load(self, model: Model, folder: Path) -> None:
        if self._target_language and self._language_weights(folder):
            model.load_adapter(self._target_language)

    @property
    def tokenizer(self) -> Any:
        tokenizer, code = super().tokenizer, self._target_language
        if code and isinstance(tokenizer.vocab.get(code), dict) and tokenizer.target_lang != code:
            tokenizer.set_target_lang(code)
        return tokenizer

    def _head_name(self, model: Model) -> str:
        return "lm_head" if hasattr(model, "lm_head") else "ctc_head"

    def token_rows(self, model: Model) -> int:
        return len(model.get_submodule(self._head_name(model)).weight)

    def resize(self, model: Model, rows: int) -> None:
        head = model.get_submodule(self._head_name(model))
        for name, old in list(head.named_parameters()):
            new = old.new_zeros(rows, *old.shape[1:])
            new[: len(old)] = old[:rows]
            setattr(head, name, torch.nn.Parameter(new, requires_grad=False))
        head.out_features = model.config.vocab_size = rows
        model.config.pad_token_id = self.tokenizer.pad_token_id

    def boundaries(self) -> dict[str, list[int]]:
        strides, kernels = (getattr(self.config, name, ()) for name in ("conv_stride", "conv_kernel"))
        if not strides:
            return {}
        first_frame = 1 + sum((kernel - 1) * math.prod(strides[:i]) for i, kernel in enumerate(kernels))
        edge = first_frame + 49 * math.prod(strides)
        return {"hop": [edge - 1, edge, edge + 1]}

    def decoding_rules(self) -> DecodingRules:
        return DecodingRules(rules={"blank id": self.tokenizer.pad_token_id})

    def text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, group_tokens=False)).strip()

    @cached_property
    def decoding(self) -> Ctc:
        return Ctc(self.tokenizer.pad_token_id)

    def features(self, sources: Sequence[Source]) -> Tensors:
        features = super().features(sources)
        if "input_values" not in features:
            return features
        length = features["input_values"].shape[1]
        return features | {WAVEFORM: np.stack([np.pad(row, (0, length - len(row))) for row in sources])}

    def generate(self, model: Model, features: Tensors) -> Call:
        call = self.force(model, features, [], [])
        call.path = self.decoding.implied_path(call, call.logits)
        call.rivals = near_paths(call.path, call.logits[0])
        return call

    def force(
        self, model: Model, features: Tensors, prompt: list[int], path: list[int], encoded: Array | None = None
    ) -> Call:
        return Call(features, {}, to_array(model(**to_torch(without_waveform(features), model)).logits))

    def graphs(self, model: Model) -> dict[GraphRole, TorchGraph]:
        second = torch.zeros(self.sample_rate).numpy()
        inputs = {
            name: Example(("batch", 2), ("length", array.shape[1]), *array.shape[2:], dtype=_dtype(array))
            for name, array in without_waveform(self.features([second, second])).items()
        }
        return {"encoder": TorchGraph(model, lambda **given: [model(**given).logits], inputs, ["logits"])}


def _dtype(array: Array) -> torch.dtype:
    return torch.float32 if array.dtype.kind == "f" else torch.int64


FAMILY = CtcFamily
