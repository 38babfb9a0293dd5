"""Reads the configs, prompt ids and vocabularies that a candidate ships."""

from dataclasses import replace

from harness.families.kinds.own_files import OwnFiles
from harness.files import read_json
from harness.graphs.layouts.stated import stated_by
from harness.model_files import ModelFiles
from harness.specs import EXPORT_SETTINGS, CandidateSpec


def read_own_files(spec: CandidateSpec) -> OwnFiles:
    by_name = {file.name: file for folder in reversed(spec.config_folders) for file in folder.iterdir()}
    files = ModelFiles.found_in(spec.config_folders)
    if spec.kind == "checkpoint":
        # Without generation_config.json, from_pretrained() takes the settings from config.json.
        files = replace(files, generation=spec.folder)
    exported_with = read_json(by_name[EXPORT_SETTINGS]) if EXPORT_SETTINGS in by_name else {}
    return OwnFiles(
        files=files,
        turns={key: text for key, text in exported_with.items() if key in ("system", "prompt")},
        stated=stated_by(spec.graph_files, by_name),
    )
