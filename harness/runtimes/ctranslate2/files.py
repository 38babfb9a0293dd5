"""Reads a converted folder without running it: its weights, vocabularies and config."""

import json
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from harness.arrays import Array
from harness.errors import CannotCheckError
from harness.families.kinds.family import Family
from harness.families.kinds.long_form import LongFormFamily
from harness.files import read_json
from harness.model_files import ExportConfig, ModelFiles, OwnFiles
from harness.runtimes.ctranslate2.names import place_of
from harness.runtimes.offers import Matrix, Reading, UnreadableError
from harness.weights.sketches import Kind, Table, TableSketch, chunks, projected

_DTYPES = (np.float32, np.int8, np.int16, np.int32, np.float16, ml_dtypes.bfloat16)
_OLDEST_VERSION = 4
_VARIABLES: dict[Kind, tuple[str, ...]] = {
    "embedding table": ("embeddings/weight", "embeddings_0/weight"),
    "position table": ("position_encodings/encodings",),
    "output head": ("projection/weight",),
}
# BART's position table starts with two rows that it never reads, and the converter leaves them out.
_UNUSED_POSITIONS = 2


class Weights:
    """`model.bin`, mapped. CTranslate2 has no call that gives a loaded model's weights."""

    def __init__(self, file: Path) -> None:
        self.variables: dict[str, Array] = {}
        self._place = 0
        try:
            self._bytes = np.memmap(file, mode="r")
            self._read()
        except (struct.error, ValueError, LookupError) as error:
            raise CannotCheckError(
                f"{file}: is no CTranslate2 model, or is cut short ({error}). Copy it again."
            ) from None

    def _number(self, kind: str) -> int:
        (number,) = struct.unpack_from(f"<{kind}", self._bytes.data, self._place)
        self._place += struct.calcsize(f"<{kind}")
        return int(number)

    def _block(self, length_kind: str) -> Array:
        length = self._number(length_kind)
        self._place += length
        return self._bytes[self._place - length : self._place]

    def _name(self) -> str:
        return self._block("H").tobytes().decode().rstrip("\0")

    def _read(self) -> None:
        if (version := self._number("I")) < _OLDEST_VERSION:
            raise ValueError(f"format {version}")
        self.kind = self._name()
        self._number("I")
        for _ in range(self._number("I")):
            name = self._name()
            shape = [self._number("I") for _ in range(self._number("B"))]
            dtype = _DTYPES[self._number("B")]
            self.variables[name] = self._block("I").view(dtype).reshape(shape)
        for _ in range(self._number("I")):
            alias = self._name()
            self.variables[alias] = self.variables[original := self._name()]
            if f"{original}_scale" in self.variables:
                self.variables.setdefault(f"{alias}_scale", self.variables[f"{original}_scale"])

    @property
    def dtype(self) -> str:
        """Of most of its matrices."""
        types = [x.dtype.name for name, x in self.variables.items() if x.ndim == 2 and name.endswith("/weight")]
        return max(sorted(set(types)), key=types.count)

    @property
    def starts_from_zeros(self) -> bool:
        """Marian does, in place of the embedding of `<pad>`, whose row the converter drops."""
        return bool(self.variables.get("decoder/start_from_zero_embedding", 0))

    def tables(self, expected: dict[Table, TableSketch]) -> Iterator[Reading]:
        for (side, kind), sketch in expected.items():
            name = next((f"{side}/{end}" for end in _VARIABLES[kind] if f"{side}/{end}" in self.variables), None)
            if not name or self.variables[name].shape[1] != sketch.width:
                yield Reading((side, kind), "model.bin", UnreadableError("it was not found there"))
                continue
            rows = self._projections(name)
            if kind == "embedding table" and (scale := self.variables.get(f"{side}/scale_embeddings")) is not None:
                # A flag, or the factor itself.
                rows *= (sketch.width**0.5 if scale else 1) if scale.dtype == np.int8 else float(scale)
            lacking = len(sketch) - len(rows)
            if kind == "position table" and lacking == _UNUSED_POSITIONS:
                rows = np.concatenate([sketch.projections[:lacking], rows])
            elif kind != "position table" and lacking == 1 and self.starts_from_zeros:
                rows = np.concatenate([rows, sketch.projections[-1:] * sketch.common_scale(rows)])
            yield Reading(
                (side, kind), "model.bin", rows[: len(sketch)], is_quantised=self.variables[name].dtype.kind == "i"
            )

    def matrix(self, name: str, rows: int) -> Matrix | None:
        variable, part = place_of(name) or ("", 0)
        if variable not in self.variables:
            # The converter leaves out a bias of zeros.
            return Matrix(np.zeros((rows, 1), np.float32), None) if variable.endswith("/bias") else None
        whole, scale = self.variables[variable], self.variables.get(f"{variable}_scale")
        chosen = slice(part * rows, (part + 1) * rows)
        values = whole.reshape(len(whole), -1)[chosen].astype(np.float32)
        if scale is None:
            return Matrix(values, None, lacks_last_row=name == "final_logits_bias" and self.starts_from_zeros)
        steps = np.broadcast_to(1 / scale.astype(np.float32), len(whole))[chosen]
        # In int8, a row of zeros is stored with steps of 1, which would excuse any error in it.
        return Matrix(values * steps[:, None], steps * values.any(axis=1) if whole.dtype == np.int8 else steps)

    def _projections(self, name: str) -> Array:
        table, scale = self.variables[name], self.variables.get(f"{name}_scale", np.float32(1))
        rows = np.concatenate([projected(table[ids].astype(np.float32)) for ids in chunks(len(table))])
        return np.asarray(rows / np.reshape(scale, (-1, 1)), np.float32)


class Folder:
    def __init__(self, path: Path, reference: Family) -> None:
        self.path, self._reference = path, reference
        self.weights = Weights(path / "model.bin")
        self.is_whisper = isinstance(reference, LongFormFamily)
        if not (self.is_whisper or reference.takes == "text"):
            raise CannotCheckError("ctranslate2: only Whisper and text-to-text models can be checked in it.")
        if self.weights.kind != ("WhisperSpec" if self.is_whisper else "TransformerSpec"):
            raise CannotCheckError(f"{path}: holds another kind of model ({self.weights.kind}) than `model`.")

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.path / "config.json")

    @cached_property
    def vocabularies(self) -> dict[str, list[str]]:
        """By file name, the one that the decoder uses last."""
        stems = ["vocabulary"] if self.is_whisper else ["shared_vocabulary"]
        if not (self.is_whisper or self._file(stems[0])):
            stems = ["source_vocabulary", "target_vocabulary"]
        vocabularies = {}
        for stem in stems:
            if not (file := self._file(stem)):
                raise CannotCheckError(f"{self.path}: has no {stem}.json. Copy all that the converter wrote.")
            try:
                text = file.read_text(encoding="utf-8")
                vocabularies[file.name] = list(
                    json.loads(text) if file.suffix == ".json" else text.removesuffix("\n").split("\n")
                )
            except (ValueError, TypeError) as error:
                raise CannotCheckError(f"{file}: cannot be read as a list of tokens: {error}") from None
        return vocabularies

    def _file(self, stem: str) -> Path | None:
        return next(filter(Path.exists, (self.path / f"{stem}.json", self.path / f"{stem}.txt")), None)

    @property
    def tokens(self) -> list[str]:
        return list(self.vocabularies.values())[-1]

    @cached_property
    def ids(self) -> dict[str, int]:
        """Of two equal tokens, CTranslate2 takes the first."""
        return {token: number for number, token in reversed(list(enumerate(self.tokens)))}

    def own_files(self) -> OwnFiles:
        """CTranslate2 reads no generation config. What its own config lacks is up to its caller."""
        files = replace(ModelFiles.found_in([self.path]), config=None, generation=None)
        tables = {name: dict(enumerate(tokens)) for name, tokens in self.vocabularies.items()}
        rules = self._whisper_rules() if self.is_whisper else self._text_rules()
        return OwnFiles(files, export_config=ExportConfig(rules=rules, vocabularies=tables, is_complete=True))

    def _whisper_rules(self) -> dict[str, Any]:
        assert isinstance(self._reference, LongFormFamily)
        trained = self._reference.file_config
        rules = {
            "suppress_tokens": self.config.get("suppress_ids") or [],
            "begin_suppress_tokens": self.config.get("suppress_ids_begin") or [],
        }
        languages = [number for number in self.config.get("lang_ids") or () if number in range(len(self.tokens))]
        # Where the trained model has none of these, the converter makes some up, which nothing is held against.
        if getattr(trained, "lang_to_id", None):
            rules["lang_to_id"] = {self.tokens[number]: number for number in languages}
        if getattr(trained, "alignment_heads", None):
            rules["alignment_heads"] = self.config.get("alignment_heads")
        return rules

    def _text_rules(self) -> dict[str, Any]:
        rules: dict[str, Any] = {"eos_token_id": self.ids.get(self.config.get("eos_token", "</s>"), [])}
        if (start := self.config.get("decoder_start_token")) in self.ids and not self.weights.starts_from_zeros:
            rules["decoder_start_token_id"] = self.ids[start]
        return rules
