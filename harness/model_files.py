"""Which of a model's folders holds its config, tokenizer and preprocessor. Imports no torch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from harness.errors import CannotCheckError
from harness.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
CONFIG_PATTERNS = ("*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*.tiktoken", "*.tokenizer", "*.py")

_VOCABULARIES = (
    "vocab.json", "vocab.txt", "spiece.model", "source.spm", "tokenizer.model", "sentencepiece.bpe.model",
    "spm_char.model", "prophetnet.tokenizer", "vocab-src.json",
)  # fmt: skip
_WHOLE_TOKENIZERS = ("tokenizer.json", "tekken.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "added_tokens.json", "special_tokens_map.json")
_FILES_OF = {
    "config": ("config.json",),
    "generation": ("generation_config.json",),
    "extractor": ("preprocessor_config.json", "processor_config.json"),
    "template": ("chat_template.jinja", "chat_template.json"),
    "tokenizer": (
        *("merges.txt", "normalizer.json", "target.spm", "target_vocab.json", "vocab-tgt.json"),
        *_WHOLE_TOKENIZERS,
        *_VOCABULARIES,
        *_TOKENIZER_SETTINGS,
    ),
}
_VOLATILE = {
    *("_name_or_path", "transformers_version", "dtype", "use_cache", "architectures"),
    # Some versions move these to the generation config, where they are compared.
    *("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids", "max_length"),
}


@dataclass(frozen=True)
class ModelFiles:
    """The folder of each part, or None. A part's files are never taken from two folders."""

    config: Path | None = None
    generation: Path | None = None
    extractor: Path | None = None
    template: Path | None = None
    tokenizer: Path | None = None

    @classmethod
    def found_in(cls, folders: Sequence[Path]) -> Self:
        """From the first folder that has the part."""
        return cls(**{part: next((one for one in folders if _has(one, part)), None) for part in _FILES_OF})

    def over(self, other: Self) -> Self:
        return type(self)(**{f.name: getattr(self, f.name) or getattr(other, f.name) for f in fields(self)})

    def chat_template(self) -> str | None:
        return _chat_template(self.template) if self.template else None


def _has(folder: Path, part: str) -> bool:
    def holds(*names: str) -> bool:
        return any((folder / name).is_file() for name in names)

    if part == "tokenizer":
        return holds(*_WHOLE_TOKENIZERS) or (holds(*_VOCABULARIES) and holds("tokenizer_config.json"))
    return bool(_chat_template(folder)) if part == "template" else holds(*_FILES_OF[part])


def _chat_template(folder: Path) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8")
    for name in ("chat_template.json", "tokenizer_config.json"):
        if (folder / name).is_file() and isinstance(template := read_json(folder / name).get("chat_template"), str):
            return template
    return None


def trained_files(model: Path, adapter: Path | None) -> ModelFiles:
    """What was saved beside an adapter is what it was trained with, and so comes before the base model's."""
    if adapter and not _has(adapter, "tokenizer"):
        parts = [name for name in (*_TOKENIZER_SETTINGS, *_VOCABULARIES) if (adapter / name).is_file()]
        if differing := [name for name in parts if not _is_same(adapter / name, model / name)]:
            raise CannotCheckError(
                f"{adapter}: holds only part of a tokenizer ({', '.join(differing)}). Save the tokenizer that the "
                "adapter was trained with into that folder, or remove these files if it is the base model's."
            )
    return ModelFiles.found_in([adapter, model] if adapter else [model])


def _is_same(file: Path, other: Path) -> bool:
    return other.is_file() and file.read_bytes() == other.read_bytes()


def config_files(folder: Path) -> list[Path]:
    return sorted({file for pattern in CONFIG_PATTERNS for file in folder.glob(pattern) if file.is_file()})


def files_to_ship(model: Path, adapter: Path | None) -> list[Path]:
    """All of the trained model but its weights."""
    trained = trained_files(model, adapter)
    replaced = {name for part, names in _FILES_OF.items() if getattr(trained, part) == adapter for name in names}
    files = [file for file in config_files(model) if not (adapter and file.name in replaced)]
    files += [file for file in config_files(adapter) if file.name in replaced] if adapter else []
    return [file for file in files if not (file.name.startswith("adapter_") or file.name.endswith(".index.json"))]


@dataclass(frozen=True)
class ExportConfig:
    rules: dict[str, Any] = field(default_factory=dict)
    """Generation settings, under transformers' names."""
    prompt_ids: tuple[list[int], list[int]] | None = None
    """The ids before and after the audio."""
    vocabularies: dict[str, dict[int, str]] = field(default_factory=dict)
    """Token tables that are read in place of the tokenizer, by file name."""
    normalises_waveform: bool = False
    is_complete: bool = False
    """Whether its runtime reads no generation config besides."""
    unread: tuple[str, ...] = ()
    """The keys that its runtime uses and we do not."""
    takes_raw_audio: bool = False
    """Whether its graph normalises the samples itself."""
    samples_per_frame: int | None = None
    """By which its runtime counts the frames that it keeps."""
    masks_frames: bool = False
    """Whether its runtime gives the decoder a mask of the encoder's output, and not of its input."""


@dataclass(frozen=True)
class OwnFiles:
    files: ModelFiles = field(default_factory=ModelFiles)
    """What it lacks of these is borrowed from the reference."""
    turns: dict[str, str] = field(default_factory=dict)
    """The `system` and `prompt` texts that the folder was exported with."""
    export_config: ExportConfig = field(default_factory=ExportConfig)


def flattened(table: dict[str, Any], ignored: Collection[str] = (), prefix: str = "") -> dict[str, object]:
    """Without what changes when a model is merely saved again."""
    flat: dict[str, object] = {}
    for key, value in table.items():
        if key not in _VOLATILE and key not in ignored:
            flat |= (
                flattened(value, ignored, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
            )
    return flat
