"""Text-to-text models, with the language codes of the multilingual ones."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch

from harness.arrays import Source, Tensors
from harness.clips.case import CaseKind
from harness.errors import TooLongError
from harness.families.kinds.encoder_decoder import EncoderDecoderFamily, EncoderDecoderSplit
from harness.families.kinds.generative import first_of
from harness.families.kinds.languages import model_code
from harness.graphs.torch_graph import Example
from harness.trace import Probe, Signal

_LANGUAGE_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2}")


class TextFamily(EncoderDecoderFamily):
    takes: ClassVar[CaseKind] = "text"
    auto_class: ClassVar[str] = "AutoModelForSeq2SeqLM"

    @cached_property
    def language_ids(self) -> dict[str, int]:
        """Of NLLB, M2M100 and mBART, by language code."""
        if not hasattr(self.tokenizer, "src_lang"):
            return {}
        added = self.tokenizer.get_added_vocab()
        listed = getattr(self.tokenizer, "lang_code_to_id", {})
        return {code.strip("_"): number for code, number in listed.items()} | {
            token: number for token, number in added.items() if _LANGUAGE_CODE.fullmatch(token)
        }

    def language_settings(self) -> dict[str, Any]:
        # The first mBART starts its decoder with the language. The others force it after the start token.
        starts = type(self.tokenizer).__name__ in ("MBartTokenizer", "PLBartTokenizer")
        setting = "decoder_start_token_id" if starts else "forced_bos_token_id"
        return self.with_language(setting, self.language_ids) if self.language_ids else {}

    def check_language(self) -> None:
        super().check_language()
        self.encode(["a"])

    def _with_target_code(self, text: str) -> str:
        """A Marian model with several target languages reads `>>fr<<` before the text."""
        codes = [code.strip("<>") for code in getattr(self.tokenizer, "supported_language_codes", ())]
        if not (codes and self.settings.language) or text.startswith(">>"):
            return text
        return f">>{model_code(self.settings.language, codes)}<< {text}"

    def encode(self, texts: Sequence[str]) -> Any:
        if self.language_ids:
            # All languages share one tokenizer, so its saved language is kept for the cases that give none.
            saved = vars(self.tokenizer).setdefault("saved_src_lang", self.tokenizer.src_lang)
            source = self.settings.source_language
            self.tokenizer.src_lang = model_code(source, self.language_ids) if source else saved
        return self.tokenizer(list(map(self._with_target_code, texts)), padding=True, return_tensors="np")

    def probes(self, usual: list[Probe]) -> list[Probe]:
        """A tokenizer that adds no end token makes nothing of an empty text, and no model takes that."""
        if self.features([""])["input_ids"].size:
            return usual
        word = {"description": "one word", "passes": [[Signal(kind="speech", length=1)]]}
        return [probe if probe.passes[0][0].length else probe.model_copy(update=word) for probe in usual]

    def vocabularies(self) -> dict[str, dict[int, str]]:
        tables = super().vocabularies()
        if not getattr(self.tokenizer, "separate_vocabs", False):
            return tables
        return {"the target vocabulary": {i: token for token, i in self.tokenizer.target_encoder.items()}} | tables

    def features(self, sources: Sequence[Source]) -> Tensors:
        prefix = self.turn("prompt") or ""
        batch = self.encode([f"{prefix}{text}" for text in sources])
        encoder = getattr(self.config, "encoder", self.config).get_text_config(encoder=True)
        positions = first_of(encoder, "max_encoder_position_embeddings", "max_position_embeddings")
        if positions and (length := batch["input_ids"].shape[1]) > positions:
            raise TooLongError(f"the text has {length} tokens and the model takes {positions}: shorten it")
        return {name: np.asarray(batch[name], np.int64) for name in ("input_ids", "attention_mask")}


class TextSplit(TextFamily, EncoderDecoderSplit):
    def encoder_examples(self) -> dict[str, Example]:
        ids = Example(("batch", 2), ("source", 7), dtype=torch.int64)
        return {"input_ids": ids, "attention_mask": ids}
