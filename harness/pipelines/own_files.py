"""Reads the configs, prompt ids and vocabularies that a candidate ships."""

from pathlib import Path
from typing import Any

from harness.families.kinds.own_files import OwnFiles
from harness.files import read_json
from harness.graphs.layouts.stated import stated_by
from harness.specs import EXPORT_SETTINGS, CandidateSpec

_VOCABULARIES = ("vocab.json", "vocab.txt", "spiece.model", "source.spm", "tokenizer.model", "sentencepiece.bpe.model")


def read_own_files(spec: CandidateSpec) -> OwnFiles:
    files = {file.name: file for folder in reversed(spec.config_folders) for file in folder.iterdir()}

    def folder_with(*names: str) -> Path | None:
        return next((files[name].parent for name in names if name in files), None)

    def table(name: str) -> dict[str, Any]:
        return read_json(files[name]) if name in files else {}

    has_tokenizer = folder_with("tokenizer.json") or (
        folder_with(*_VOCABULARIES) and folder_with("tokenizer_config.json")
    )
    template = files["chat_template.jinja"].read_text(encoding="utf-8") if "chat_template.jinja" in files else None
    template = template or (table("tokenizer_config.json") | table("chat_template.json")).get("chat_template")
    return OwnFiles(
        tokenizer=has_tokenizer or None,
        extractor=folder_with("preprocessor_config.json", "processor_config.json"),
        generation=folder_with("generation_config.json"),
        chat_template=template if isinstance(template, str) else None,
        turns={key: text for key, text in table(EXPORT_SETTINGS).items() if key in ("system", "prompt")},
        stated=stated_by(spec.graph_files, files),
    )
