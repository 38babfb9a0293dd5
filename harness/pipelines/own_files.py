"""Reads the configs, prompt ids and vocabularies that a candidate ships."""

import base64
from pathlib import Path
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from harness.errors import CannotCheckError
from harness.families.kinds.own_files import OwnFiles
from harness.files import read_json
from harness.specs import EXPORT_SETTINGS, CandidateSpec

_VOCABULARIES = ("vocab.json", "vocab.txt", "spiece.model", "source.spm", "tokenizer.model", "sentencepiece.bpe.model")
_RUNTIME_RULES = {
    "eos_token_ids": "eos_token_id",
    "suppress_token_ids": "suppress_tokens",
    "max_sequence_length": "max_new_tokens",
}


def read_own_files(spec: CandidateSpec) -> OwnFiles:
    if not spec.folder:
        return OwnFiles()
    files = {file.name: file for folder in reversed(spec.config_folders) for file in folder.iterdir()}

    def folder_with(*names: str) -> Path | None:
        return next((files[name].parent for name in names if name in files), None)

    def table(name: str) -> dict[str, Any]:
        return read_json(files[name]) if name in files else {}

    config = table("config.json")
    runtime = config if config.get("model_type") == "speech-llm" else {}
    has_tokenizer = folder_with("tokenizer.json") or (
        folder_with(*_VOCABULARIES) and folder_with("tokenizer_config.json")
    )
    template = files["chat_template.jinja"].read_text(encoding="utf-8") if "chat_template.jinja" in files else None
    template = template or (table("tokenizer_config.json") | table("chat_template.json")).get("chat_template")
    rules = {ours: runtime[theirs] for theirs, ours in _RUNTIME_RULES.items() if theirs in runtime}
    return OwnFiles(
        tokenizer=has_tokenizer or None,
        extractor=folder_with("preprocessor_config.json", "processor_config.json"),
        generation=folder_with("generation_config.json"),
        chat_template=template if isinstance(template, str) else None,
        rules=rules | _sherpa_rules(spec),
        prompt_ids=_prompt_ids(runtime, spec.folder),
        turns={key: text for key, text in table(EXPORT_SETTINGS).items() if key in ("system", "prompt")},
        vocabularies=_vocabularies(files, is_sherpa=any("mel" in file.inputs for file in spec.graph_files)),
        normalises_waveform=bool(runtime.get("normalize_waveform")),
    )


def _prompt_ids(runtime: dict[str, Any], folder: Path) -> tuple[list[int], list[int]] | None:
    if not runtime:
        return None
    if missing := [key for key in ("prompt_prefix_ids", "prompt_suffix_ids", "eos_token_ids") if key not in runtime]:
        raise CannotCheckError(f"{folder / 'config.json'}: a speech-llm config needs {', '.join(missing)}")
    return runtime["prompt_prefix_ids"], runtime["prompt_suffix_ids"]


def _sherpa_rules(spec: CandidateSpec) -> dict[str, Any]:
    metadata = next((file.metadata for file in spec.graph_files if "sot" in file.metadata), {})
    names = {"sot": "decoder_start_token_id", "eot": "eos_token_id", "no_timestamps": "no_timestamps_token_id"}
    rules: dict[str, Any] = {ours: int(metadata[theirs]) for theirs, ours in names.items() if theirs in metadata}
    if metadata.get("is_multilingual") == "1" and "all_language_codes" in metadata:
        codes, ids = (metadata[f"all_language_{key}"].split(",") for key in ("codes", "tokens"))
        rules["lang_to_id"] = {f"<|{code}|>": int(token) for code, token in zip(codes, ids, strict=True)}
        rules["task_to_id"] = {task: int(metadata[task]) for task in ("transcribe", "translate")}
    return rules


def _vocabularies(files: dict[str, Path], is_sherpa: bool) -> dict[str, dict[int, str]]:
    tables = {}
    ids = read_json(files["vocab.json"]) if "vocab.json" in files else {}
    if ids and all(isinstance(number, int) for number in ids.values()):
        tables["vocab.json"] = {number: token for token, number in ids.items()}
    if is_sherpa:
        tables |= {name: _sherpa_tokens(file) for name, file in files.items() if name.endswith("tokens.txt")}
    return tables


def _sherpa_tokens(file: Path) -> dict[int, str]:
    letters = bytes_to_unicode()
    try:
        rows = (line.rpartition(" ") for line in file.read_text(encoding="utf-8").splitlines() if line.strip())
        return {int(i): "".join(letters[byte] for byte in base64.b64decode(token)) for token, _, i in rows}
    except ValueError as error:
        raise CannotCheckError(f"{file}: each line must be base64 bytes, a space and an id ({error})") from None
