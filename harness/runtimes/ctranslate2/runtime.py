"""Loads a converted folder at the declared precision, and says under which options it ran."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, get_args

import ctranslate2

from harness.arrays import Tensors
from harness.crashes import enter_stage
from harness.decoding.strategies import Autoregressive
from harness.errors import CannotCheckError
from harness.families.kinds.family import Family
from harness.model_files import OwnFiles
from harness.results import Stage
from harness.runtimes.ctranslate2.files import Folder
from harness.runtimes.ctranslate2.sessions import TextSession, WhisperSession, searches_otherwise
from harness.runtimes.offers import Host, Matrix, Reading, Session
from harness.specs import CandidateSpec, Precision
from harness.trace import CandidateProfile, Problem
from harness.weights.sketches import Table, TableSketch
from harness.wording import names

_COMPUTE_TYPES: dict[Precision, str] = {
    "fp32": "float32",
    "fp16": "float16",
    "bf16": "bfloat16",
    "int8": "int8",
    "int4": "default",
}
_DECLARED_AS: dict[str, Precision] = {"float16": "fp16", "bfloat16": "bf16", "int16": "int8", "int8": "int8"}
_COARSEST_FIRST = ("int8", "int16", "bfloat16", "float16", "float32")
_USUAL_MEL_BINS = 80
_NEARLY_ZERO = 1e-6


def options_of(spec: CandidateSpec) -> dict[str, Any]:
    """A type that the device lacks gives way to float32, as it does by default."""
    device, wanted = spec.runtime_options.get("device", "cpu"), _COMPUTE_TYPES[spec.limits.precision]
    try:
        usable = ["default", *ctranslate2.get_supported_compute_types(device)]
    except (ValueError, RuntimeError, TypeError) as error:
        raise CannotCheckError(f"runtime_options: CTranslate2 cannot use the device {device!r}: {error}") from None
    return {"compute_type": wanted if wanted in usable else "float32"} | spec.runtime_options


class CTranslate2:
    def __init__(self, spec: CandidateSpec, host: Host) -> None:
        assert spec.folder
        self._spec, self._host, self._lost_its_start = spec, host, False
        self._folder = Folder(spec.folder, host.reference_family)

    @staticmethod
    def own_files(spec: CandidateSpec, reference: Family) -> OwnFiles:
        assert spec.folder
        return Folder(spec.folder, reference).own_files()

    @cached_property
    def _model(self) -> Any:
        enter_stage("weights")
        kind = ctranslate2.models.Whisper if self._folder.is_whisper else ctranslate2.Translator
        try:
            return kind(str(self._folder.path), **{"intra_threads": self._host.threads} | options_of(self._spec))
        except (TypeError, ValueError) as error:
            if not self._spec.runtime_options:
                raise
            why = "it has no such option, or not of that type" if isinstance(error, TypeError) else error
            raise CannotCheckError(
                f"runtime_options: CTranslate2 refuses {self._spec.runtime_options}: {why}"
            ) from None

    def start(self, family: Family, features: Tensors, encoded: Tensors | None) -> list[Session]:
        if self._folder.is_whisper:
            return [WhisperSession(self._model, self._folder, features, encoded)]
        return [TextSession(self._model, self._folder, family, features)]

    def tables(self, expected: dict[Table, TableSketch]) -> Iterator[Reading]:
        if self._folder.weights.starts_from_zeros and (table := expected.get(("decoder", "embedding table"))):
            self._lost_its_start = bool(table.peaks[-1] > _NEARLY_ZERO)
        return self._folder.weights.tables(expected)

    def matrix(self, name: str, rows: int) -> Matrix | None:
        return self._folder.weights.matrix(name, rows)

    def describe(self, profile: CandidateProfile) -> None:
        family, folder = self._host.family, self._folder
        assert isinstance(family.decoding, Autoregressive)
        profile.options = {key: str(value) for key, value in options_of(self._spec).items()}
        profile.options["compute_type"] = self._model.compute_type
        profile.has_other_search = searches_otherwise(family.decoding.rules, folder.is_whisper)
        self._explain_rounding(profile)
        if self._model.compute_type != "float32" and not self._spec.limits.is_reduced:
            hint = f"It computes in {self._model.compute_type}. If that is meant, declare it with `precision`."
            profile.hints |= {"encoder": [hint], "prefill": [hint]}
        if self._lost_its_start:
            profile.embed_differs = True
            profile.hints["embed"] = [
                "CTranslate2 starts Marian's decoder from zeros, and training has moved the embedding of <pad>, which "
                "transformers starts it from. Keep that row at zero while you train."
            ]
        if folder.is_whisper:
            self._describe_whisper(profile)

    def _explain_rounding(self, profile: CandidateProfile) -> None:
        """Weights that are coarser than declared all differ for that one cause."""
        stored, declared = self._folder.weights.dtype, self._spec.limits.precision
        rounded = [
            stage for stage, one in profile.differences.items() if one.code in ("weights-differ", "table-differs")
        ]
        needed = _DECLARED_AS.get(stored, declared)
        if rounded and get_args(Precision).index(needed) > get_args(Precision).index(declared):
            message = (
                f"model.bin holds {stored} weights, and the suite declares {declared}\n"
                f'Set precision = "{needed}", or convert it again with --quantization {_COMPUTE_TYPES[declared]}.'
            )
            profile.differences = {stage: one for stage, one in profile.differences.items() if stage not in rounded}
            profile.differences[min(rounded, key=get_args(Stage).index)] = Problem(
                code="weights-differ", message=message
            )
        else:
            profile.not_checked += self._other_precisions()

    def _other_precisions(self) -> Iterator[str]:
        used, stored = self._model.compute_type, self._folder.weights.dtype
        usable = ctranslate2.get_supported_compute_types(self._model.device)
        if stored in usable and _COARSEST_FIRST.index(stored) < _COARSEST_FIRST.index(used.partition("_")[0]):
            yield f"CTranslate2's default for it on this device is lower ({stored}). Ship it with the options above."
        declared = _COMPUTE_TYPES[self._spec.limits.precision]
        if "float16" in declared and declared not in usable:
            yield f"This device has no {declared}: the weights were checked, and not that type's arithmetic or range."

    def _describe_whisper(self, profile: CandidateProfile) -> None:
        reference, folder = self._host.reference_family, self._folder
        profile.hints["rules"] = [
            "CTranslate2 has them in config.json: suppress_ids, suppress_ids_begin, alignment_heads."
        ]
        expected, own = set(reference.language_choices()), set(folder.config.get("lang_ids") or ())
        changes = {"lacks": expected - own, "adds": own - expected}
        if expected and own != expected:
            said = [
                f"{verb} {names([f'{i} ({reference.tokenizer.convert_ids_to_tokens(i)})' for i in sorted(ids)], 8)}"
                for verb, ids in changes.items()
                if ids
            ]
            message = f"it detects other languages than native: lang_ids {' and '.join(said)}\nConvert it again."
            profile.differences["prompt"] = Problem(code="prompt-differs", message=message)
            profile.hints["prompt"] = []
        if reference.config.num_mel_bins != _USUAL_MEL_BINS and not (folder.path / "preprocessor_config.json").exists():
            profile.not_checked.append("Without preprocessor_config.json, faster-whisper would give it 80 mel bins.")
