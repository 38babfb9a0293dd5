"""Reads the configs, prompt ids and vocabularies that a candidate ships, also in other runtimes' formats."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from harness.errors import CannotCheckError
from harness.files import read_json
from harness.model_files import ExportConfig, ModelFiles, OwnFiles
from harness.specs import EXPORT_SETTINGS, CandidateSpec, CheckpointSpec, GraphFile, GraphsSpec


def read_own_files(spec: CandidateSpec) -> OwnFiles:
    by_name = {file.name: file for folder in reversed(spec.config_folders) for file in folder.iterdir()}
    files = ModelFiles.found_in(spec.config_folders)
    if isinstance(spec, CheckpointSpec):
        # Without generation_config.json, from_pretrained() takes the settings from config.json.
        files = replace(files, generation=spec.folder)
    exported_with = read_json(by_name[EXPORT_SETTINGS]) if EXPORT_SETTINGS in by_name else {}
    return OwnFiles(
        files=files,
        turns={key: text for key, text in exported_with.items() if key in ("system", "prompt")},
        export_config=read_export_config(spec.graph_files if isinstance(spec, GraphsSpec) else (), by_name),
    )


# Each runtime's names for generation settings, and transformers'.
_ONNX_ASR_RULES = {
    "eos_token_ids": "eos_token_id",
    "suppress_token_ids": "suppress_tokens",
    "max_sequence_length": "max_new_tokens",
}
_SHERPA_RULES = {"sot": "decoder_start_token_id", "eot": "eos_token_id", "no_timestamps": "no_timestamps_token_id"}


def read_export_config(graphs: Sequence[GraphFile], files: Mapping[str, Path]) -> ExportConfig:
    config = read_json(files["config.json"]) if "config.json" in files else {}
    stated = (
        _onnx_asr(config, files["config.json"]) if config.get("model_type") == "speech-llm" else _sherpa(graphs, files)
    )
    ids = read_json(files["vocab.json"]) if "vocab.json" in files else {}
    if ids and all(isinstance(number, int) for number in ids.values()):
        stated.vocabularies["vocab.json"] = {number: token for token, number in ids.items()}
    return stated


def _onnx_asr(config: dict[str, Any], file: Path) -> ExportConfig:
    if missing := [key for key in ("prompt_prefix_ids", "prompt_suffix_ids", "eos_token_ids") if key not in config]:
        raise CannotCheckError(f"{file}: a speech-llm config needs {', '.join(missing)}")
    return ExportConfig(
        rules={ours: config[theirs] for theirs, ours in _ONNX_ASR_RULES.items() if theirs in config},
        prompt_ids=(config["prompt_prefix_ids"], config["prompt_suffix_ids"]),
        normalises_waveform=bool(config.get("normalize_waveform")),
    )


def _sherpa(graphs: Sequence[GraphFile], files: Mapping[str, Path]) -> ExportConfig:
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
    return ExportConfig(rules=rules, vocabularies=tables)


def _sherpa_tokens(file: Path) -> dict[int, str]:
    letters = bytes_to_unicode()
    try:
        rows = (line.rpartition(" ") for line in file.read_text(encoding="utf-8").splitlines() if line.strip())
        return {int(i): "".join(letters[byte] for byte in base64.b64decode(token)) for token, _, i in rows}
    except ValueError as error:
        raise CannotCheckError(f"{file}: each line must be base64 bytes, a space and an id ({error})") from None
