"""Finds the graphs of an export and tells their roles from their inputs. Imports no runtime."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from harness.errors import CannotCheckError
from harness.graphs.protocol import PAST, SIGNAL, unknown_layout
from harness.specs import GraphFile

Role = Literal["encoder", "embed", "decoder", "decoder_with_past", "decoder_merged", "joiner", "whole"]

HIDDEN_NAMES = ("last_hidden_state", "encoder_hidden_states", "encoder_outputs")
"""What exports call the encoder's output."""

_TAG = re.compile(
    r"(.+?)[._-]((?:optimized[._-])?(?:fp?16|bf16|fp32|quantized|quant|q?u?int[48]|q\d(?:f16)?|bnb4|optimized))",
    re.IGNORECASE,
)
_PLAIN = "fp32"
_PLACES = ("*.onnx", "onnx/*.onnx", "*/model.onnx")
_CACHE_INPUTS = (PAST, "in_n_layer_self_", "beam_idx")


def find_graphs(folder: Path, variant: str | None) -> list[Path]:
    return choose_graphs(folder, [file for place in _PLACES for file in folder.glob(place)], variant)


def choose_graphs(folder: Path, files: Sequence[Path], variant: str | None) -> list[Path]:
    """One file for each graph: the variant's where there is one, else the plain one."""
    versions_by_stem = _versions(folder, files, variant := (variant or "").lower().lstrip("._-"))
    tags = sorted({tag for versions in versions_by_stem.values() for tag in versions})
    if variant == "q8" and variant not in tags:
        # The name that transformers.js has for these files.
        variant = "quantized"
    if variant and variant not in tags:
        raise CannotCheckError(f"{folder}: has no variant {variant!r}; it has {', '.join(tags)}.")
    chosen = {stem: found.get(variant or _PLAIN) or found.get(_PLAIN) for stem, found in versions_by_stem.items()}
    has_decoder = any(file and re.search("decoder(?!_with_past)", stem.name) for stem, file in chosen.items())
    for stem, versions in versions_by_stem.items():
        # A spare decoder that comes only in other precisions is no part of this variant.
        if chosen[stem] or (has_decoder and "decoder" in stem.name and "with_past" not in stem.name):
            continue
        if len(versions) > 1:
            raise CannotCheckError(f"{stem}: comes as {', '.join(versions)}. Choose one with `variant`.")
        (chosen[stem],) = versions.values()
    return [file for file in chosen.values() if file]


def _versions(folder: Path, files: Sequence[Path], variant: str) -> dict[Path, dict[str, Path]]:
    """Each graph's files by their tags, from the first place that has any."""
    for place in _PLACES:
        found = [file for file in files if file.match(place) and file.parents[place.count("/")] == folder]
        if found := sorted(file for file in found if not file.name.startswith(".")):
            break
    else:
        raise CannotCheckError(f"{folder}: has no .onnx file, at its top or in onnx/. Point `onnx` at the export.")
    by_stem: dict[Path, dict[str, Path]] = {}
    for file in found:
        stem, tag = _stem_and_tag(file, variant)
        by_stem.setdefault(file.with_name(stem), {})[tag] = file
    return by_stem


def _stem_and_tag(file: Path, variant: str | None) -> tuple[str, str]:
    named = variant and re.fullmatch(rf"(.+)[._-]({re.escape(variant.lstrip('._-'))})", file.stem, re.IGNORECASE)
    match = named or _TAG.fullmatch(file.stem)
    return (match[1], match[2].lower()) if match else (file.stem, _PLAIN)


def without_other_variants(files: Sequence[GraphFile], variant: str | None) -> list[GraphFile]:
    """A tag of the user's own shows only by its effect: the same inputs as a graph with a shorter name."""

    def is_variant(file: GraphFile, of: GraphFile) -> bool:
        longer, shorter = (_stem_and_tag(graph.path, variant)[0] for graph in (file, of))
        return set(file.inputs) == set(of.inputs) and bool(re.match(rf"{re.escape(shorter)}[._-]", longer))

    return [file for file in files if not any(is_variant(file, other) for other in files)]


def without_spectrogram(files: Sequence[GraphFile]) -> list[GraphFile]:
    """Folders for onnx-asr often hold its preprocessor's graph. It runs its own copy, and never that one."""
    is_nemo = any(SIGNAL in file.inputs for file in files)
    return [file for file in files if not (is_nemo and set(file.inputs) == {"waveforms", "waveforms_lens"})]


def role_of(inputs: Collection[str], outputs: Collection[str], label: str) -> Role:
    if "use_cache_branch" in inputs:
        return "decoder_merged"
    if any(name.startswith(_CACHE_INPUTS) for name in inputs) or {"targets", "target_length"} <= set(inputs):
        return "decoder_with_past"
    if "decoder_outputs" in inputs or (len(inputs) == 2 and "joiner" in label.lower()):
        return "joiner"
    if {*HIDDEN_NAMES, "inputs_embeds"} & set(inputs):
        return "decoder"
    if "decoder_input_ids" in inputs:
        return "whole"
    if list(inputs) == ["input_ids"] and ("inputs_embeds" in outputs or "embed" in label.lower()):
        return "embed"
    return "encoder"


def assign_roles(files: Sequence[GraphFile]) -> dict[Role, GraphFile]:
    roles: dict[Role, GraphFile] = {}
    for file in files:
        role = role_of(file.inputs, file.outputs, file.path.name)
        reads_another = any(other.outputs[0] in file.inputs for other in files if other is not file)
        if role in ("encoder", "whole") and reads_another and "logits" in file.outputs:
            role = "decoder"
        if role in roles:
            raise unknown_layout(
                f"{roles[role].path.name} and {file.path.name} both look like the {role}",
                {str(graph.path): list(graph.inputs) for graph in files},
            )
        roles[role] = file
    return roles


def graphs_in_use(files: Sequence[GraphFile]) -> list[GraphFile]:
    roles = assign_roles(files)
    if "decoder_merged" in roles and "decoder" not in roles:
        # Half of a split pair is left over from merging, and cannot start a sequence.
        roles.pop("decoder_with_past", None)
    if not any("inputs_embeds" in file.inputs for file in roles.values()):
        roles.pop("embed", None)
    return list(roles.values())


def plain_stand_ins(files: Sequence[GraphFile], variant: str | None) -> list[GraphFile]:
    """The graphs that run in their plain form, as the variant has none of them."""
    is_plain = (variant or _PLAIN).lower().lstrip("._-") == _PLAIN
    return [] if is_plain else [file for file in files if _stem_and_tag(file.path, variant)[1] == _PLAIN]


def is_merged_in_name_only(file: GraphFile) -> bool:
    is_named_so = all(word in file.path.name.lower() for word in ("decoder", "merged"))
    return is_named_so and not any(name.startswith(_CACHE_INPUTS) for name in file.inputs)
