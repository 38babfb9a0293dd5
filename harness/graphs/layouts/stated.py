"""Rules, prompts and vocabularies that runtimes keep in formats of their own."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from harness.errors import CannotCheckError
from harness.files import read_json
from harness.specs import GraphFile

# Each runtime's names for generation settings, and transformers'.
_ONNX_ASR_RULES = {
    "eos_token_ids": "eos_token_id",
    "suppress_token_ids": "suppress_tokens",
    "max_sequence_length": "max_new_tokens",
}
_SHERPA_RULES = {"sot": "decoder_start_token_id", "eot": "eos_token_id", "no_timestamps": "no_timestamps_token_id"}


@dataclass(frozen=True)
class Stated:
    rules: dict[str, Any] = field(default_factory=dict)
    """Generation settings, under transformers' names."""
    prompt_ids: tuple[list[int], list[int]] | None = None
    """The ids before and after the audio."""
    vocabularies: dict[str, dict[int, str]] = field(default_factory=dict)
    """Token tables that are read in place of the tokenizer, by file name."""
    normalises_waveform: bool = False


def stated_by(graphs: Sequence[GraphFile], files: Mapping[str, Path]) -> Stated:
    config = read_json(files["config.json"]) if "config.json" in files else {}
    stated = (
        _onnx_asr(config, files["config.json"]) if config.get("model_type") == "speech-llm" else _sherpa(graphs, files)
    )
    ids = read_json(files["vocab.json"]) if "vocab.json" in files else {}
    if ids and all(isinstance(number, int) for number in ids.values()):
        stated.vocabularies["vocab.json"] = {number: token for token, number in ids.items()}
    return stated


def _onnx_asr(config: dict[str, Any], file: Path) -> Stated:
    if missing := [key for key in ("prompt_prefix_ids", "prompt_suffix_ids", "eos_token_ids") if key not in config]:
        raise CannotCheckError(f"{file}: a speech-llm config needs {', '.join(missing)}")
    return Stated(
        rules={ours: config[theirs] for theirs, ours in _ONNX_ASR_RULES.items() if theirs in config},
        prompt_ids=(config["prompt_prefix_ids"], config["prompt_suffix_ids"]),
        normalises_waveform=bool(config.get("normalize_waveform")),
    )


def _sherpa(graphs: Sequence[GraphFile], files: Mapping[str, Path]) -> Stated:
    metadata = next((graph.metadata for graph in graphs if "sot" in graph.metadata), {})
    rules: dict[str, Any] = {
        ours: int(metadata[theirs]) for theirs, ours in _SHERPA_RULES.items() if theirs in metadata
    }
    if metadata.get("is_multilingual") == "1" and "all_language_codes" in metadata:
        codes, ids = (metadata[f"all_language_{key}"].split(",") for key in ("codes", "tokens"))
        rules["lang_to_id"] = {f"<|{code}|>": int(token) for code, token in zip(codes, ids, strict=True)}
        rules["task_to_id"] = {task: int(metadata[task]) for task in ("transcribe", "translate")}
    is_sherpa = any("mel" in graph.inputs for graph in graphs)
    tables = {name: _sherpa_tokens(file) for name, file in files.items() if is_sherpa and name.endswith("tokens.txt")}
    return Stated(rules=rules, vocabularies=tables)


def _sherpa_tokens(file: Path) -> dict[int, str]:
    letters = bytes_to_unicode()
    try:
        rows = (line.rpartition(" ") for line in file.read_text(encoding="utf-8").splitlines() if line.strip())
        return {int(i): "".join(letters[byte] for byte in base64.b64decode(token)) for token, _, i in rows}
    except ValueError as error:
        raise CannotCheckError(f"{file}: each line must be base64 bytes, a space and an id ({error})") from None
