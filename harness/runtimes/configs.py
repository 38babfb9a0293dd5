"""Reads the configs, prompt ids and vocabularies that a candidate ships, also in other runtimes' formats."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from harness.errors import CannotCheckError
from harness.families.kinds.family import Family
from harness.files import read_json
from harness.graphs.discovery import assign_roles
from harness.graphs.protocol import BLANK, SIGNAL
from harness.model_files import ExportConfig, ModelFiles, OwnFiles
from harness.specs import EXPORT_SETTINGS, CandidateSpec, CheckpointSpec, GraphFile, GraphsSpec


def read_own_files(spec: CandidateSpec, reference: Family) -> OwnFiles:
    by_name = {file.name: file for folder in reversed(spec.config_folders) for file in folder.iterdir()}
    files = ModelFiles.found_in(spec.config_folders)
    if isinstance(spec, CheckpointSpec):
        # Without generation_config.json, from_pretrained() takes the settings from config.json.
        files = replace(files, generation=spec.folder)
    exported_with = read_json(by_name[EXPORT_SETTINGS]) if EXPORT_SETTINGS in by_name else {}
    return OwnFiles(
        files=files,
        turns={key: text for key, text in exported_with.items() if key in ("system", "prompt")},
        export_config=read_export_config(spec.graph_files if isinstance(spec, GraphsSpec) else (), by_name, reference),
    )


# Each runtime's names for generation settings, and transformers'.
_ONNX_ASR_RULES = {
    "eos_token_ids": "eos_token_id",
    "suppress_token_ids": "suppress_tokens",
    "max_sequence_length": "max_new_tokens",
}
_UNREAD = ("language_prompt_ids", "language_suffix_ids", "text_start_token_id", "tokenizer_type", "preprocessor")
_NEMO = "nemo-conformer-"
_SHERPA_RULES = {"sot": "decoder_start_token_id", "eot": "eos_token_id", "no_timestamps": "no_timestamps_token_id"}


def read_export_config(graphs: Sequence[GraphFile], files: Mapping[str, Path], reference: Family) -> ExportConfig:
    config = read_json(files["config.json"]) if "config.json" in files else {}
    # onnx-asr is told the type either by the config or by its caller.
    is_fed_lengths = "vocab.txt" in files and any(
        {"input_values", "input_lengths"} == set(one.inputs) for one in graphs
    )
    if config.get("model_type") == "speech-llm":
        stated = _onnx_asr(config, files["config.json"])
    elif str(config.get("model_type")).startswith(_NEMO) or (
        reference.config.model_type.startswith("parakeet") and any(map(_is_nemo, graphs))
    ):
        stated = _nemo(config, graphs, files, reference)
    elif config.get("model_type") == "wav2vec2-ctc" or is_fed_lengths:
        stated = _onnx_asr_ctc(config, files, reference)
    else:
        stated = _sherpa(graphs, files, reference)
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
        is_complete=True,
        unread=tuple(key for key in _UNREAD if config.get(key)),
    )


def _token_table(file: Path) -> dict[int, str]:
    try:
        # Not splitlines(), which also breaks at characters that a token may hold.
        rows = [line.split(" ") for line in file.read_text(encoding="utf-8").removesuffix("\n").split("\n")]
        return {int(number): token for token, number in rows}
    except ValueError as error:
        raise CannotCheckError(f"{file}: each line must be a token, a space and an id ({error})") from None


def _is_nemo(graph: GraphFile) -> bool:
    return bool({SIGNAL, "targets"} & set(graph.inputs))


def _nemo(
    config: dict[str, Any], graphs: Sequence[GraphFile], files: Mapping[str, Path], reference: Family
) -> ExportConfig:
    """What onnx-asr or sherpa-onnx would take from the folder, with their defaults for what it does not say."""
    if not reference.config.model_type.startswith("parakeet"):
        raise CannotCheckError(
            f"onnx: these graphs are in NeMo's layout, and the model is no Parakeet ({reference.config.model_type})."
        )
    blank = getattr(reference.config, "blank_token_id", reference.tokenizer.pad_token_id)
    tables = {name: _token_table(files[name]) for name in ("vocab.txt", "tokens.txt") if name in files}
    rules: dict[str, Any] = {"decoder_start_token_id": blank}
    if "joiner" in (roles := assign_roles(graphs)):
        metadata = roles["encoder"].metadata if "encoder" in roles else {}
        is_tdt = metadata.get("is_tdt") == "1" or "tdt" in metadata.get("url", "")
        rules |= {"head": "tdt"} if is_tdt else {"head": "rnnt", "max_symbols_per_step": 10}
        # Without it, the number of bins is up to the caller.
        rules |= {"num_mel_bins": int(bins)} if (bins := metadata.get("feat_dim", "")).isdecimal() else {}
    elif "vocab.txt" in tables:
        rules |= {
            "num_mel_bins": config.get("features_size", 80),
            "subsampling_factor": config.get("subsampling_factor", 8),
            "max_symbols_per_step": config.get("max_tokens_per_step", 10),
        }
        rules |= {"head": kind.removeprefix(_NEMO)} if (kind := str(config.get("model_type"))).startswith(_NEMO) else {}
    truth, vocabularies = reference.vocabularies()["the tokenizer"], {}
    for name, table in tables.items():
        found = next((number for number, token in table.items() if token == BLANK), None)
        rules |= {"blank_token_id": found} if found != blank else {}
        rules |= {"vocab_size": len(table)} if len(table) != reference.config.vocab_size else {}
        # Unlike other runtimes' tables, these must list the added tokens too.
        spelt = {number: truth.get(blank, token) if token == BLANK else token for number, token in table.items()}
        vocabularies[name] = dict.fromkeys(truth, "") | spelt
    return ExportConfig(rules=rules, vocabularies=vocabularies, is_complete=True)


def _onnx_asr_ctc(config: dict[str, Any], files: Mapping[str, Path], reference: Family) -> ExportConfig:
    if not (file := files.get("vocab.txt")):
        raise CannotCheckError(f"{files['config.json']}: a wav2vec2-ctc folder needs its vocab.txt")
    table, tokenizer = _token_table(file), reference.tokenizer
    # onnx-asr knows the blank and the word break by these names only, and would print the tokenizer's.
    theirs = {tokenizer.pad_token: BLANK, getattr(tokenizer, "word_delimiter_token", "▁"): "▁"}
    ours = {name: f"{name} (onnx-asr needs {needed})" for name, needed in theirs.items()}
    ours |= {needed: name for name, needed in theirs.items()}
    spelt = {tokenizer.convert_tokens_to_ids(name): "" for name in theirs}
    spelt |= {number: ours.get(token, token) for number, token in table.items()}
    return ExportConfig(
        vocabularies={file.name: spelt},
        takes_raw_audio=True,
        samples_per_frame=int(config.get("subsampling_factor", 320)),
    )


def _sherpa(graphs: Sequence[GraphFile], files: Mapping[str, Path], reference: Family) -> ExportConfig:
    metadata = next((graph.metadata for graph in graphs if "sot" in graph.metadata), {})
    rules: dict[str, Any] = {
        ours: int(metadata[theirs]) for theirs, ours in _SHERPA_RULES.items() if theirs in metadata
    }
    if metadata.get("is_multilingual") == "1" and {"all_language_codes", "all_language_tokens"} <= set(metadata):
        codes, ids = (metadata[f"all_language_{key}"].split(",") for key in ("codes", "tokens"))
        rules["lang_to_id"] = {f"<|{code}|>": int(token) for code, token in zip(codes, ids, strict=True)}
        rules["task_to_id"] = {task: int(metadata[task]) for task in ("transcribe", "translate") if task in metadata}
    # Its prompt starts as this does, whatever `sot` and `transcribe` say.
    start = [int(token) for token in metadata.get("sot_sequence", "").split(",") if token.strip()]
    if start and start[0] != reference.prompt()[0]:
        rules["decoder_start_token_id"] = start[0]
    if start[2:] and "task_to_id" in rules:
        rules["task_to_id"]["transcribe"] = start[2]
    is_its_moonshine = reference.config.model_type == "moonshine" and "tokens.txt" in files
    is_sherpa = is_its_moonshine or any("mel" in graph.inputs for graph in graphs)
    tables = {
        name: _sherpa_tokens(file, reference)
        for name, file in files.items()
        if is_sherpa and name.endswith("tokens.txt")
    }
    return ExportConfig(rules=rules, vocabularies=tables, masks_frames=is_its_moonshine)


def _sherpa_tokens(file: Path, reference: Family) -> dict[int, str]:
    """It holds each token's bytes, which are spelt here as the reference's tokenizer spells them."""
    letters, known = bytes_to_unicode(), reference.tokenizer.get_vocab()

    def spelt(raw: bytes, number: int) -> str:
        if letters[ord(" ")] in known and "▁" not in known:
            return "".join(letters[byte] for byte in raw)
        as_byte = f"<0x{raw.hex().upper()}>"
        return as_byte if known.get(as_byte) == number else raw.decode(errors="replace").replace(" ", "▁")

    try:
        rows = (line.rpartition(" ") for line in file.read_text(encoding="utf-8").splitlines() if line.strip())
        return {int(i): spelt(base64.b64decode(token), int(i)) for token, _, i in rows}
    except ValueError as error:
        raise CannotCheckError(f"{file}: each line must be base64 bytes, a space and an id ({error})") from None
