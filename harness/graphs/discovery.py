"""Finds the graphs of an export and tells their roles from their inputs. Imports no runtime."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

from harness.errors import CannotCheckError
from harness.specs import GraphFile

Role = Literal["encoder", "embed", "decoder", "decoder_with_past", "decoder_merged", "whole"]

_TAG = re.compile(
    r"(.+?)[._-]((?:optimized[._-])?(?:fp16|bf16|fp32|quantized|quant|u?int[48]|q\d(?:f16)?|bnb4|optimized))",
    re.IGNORECASE,
)
_PAST = ("past_key_values.", "in_n_layer_self_")


def find_graphs(folder: Path, variant: str | None) -> list[Path]:
    """One file for each graph: the variant's where there is one, else the plain one."""
    files = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx")) or sorted(folder.glob("*/model.onnx"))
    if not files:
        raise CannotCheckError(f"{folder}: has no .onnx file, at its top or in onnx/. Point `onnx` at the export.")
    variant = variant and variant.lower().lstrip("._-")
    by_stem: dict[Path, dict[str, Path]] = {}
    for file in files:
        named = variant and re.fullmatch(rf"(.+)[._-]({re.escape(variant)})", file.stem, re.IGNORECASE)
        match = named or _TAG.fullmatch(file.stem)
        stem, tag = (match[1], match[2].lower()) if match else (file.stem, "fp32")
        by_stem.setdefault(file.with_name(stem), {})[tag] = file
    tags = sorted({tag for versions in by_stem.values() for tag in versions})
    if variant and variant not in tags:
        raise CannotCheckError(f"{folder}: has no variant {variant!r}; it has {', '.join(tags)}.")
    chosen = []
    for stem, versions in by_stem.items():
        file_of_choice = versions.get(variant or "fp32") or versions.get("fp32")
        if not file_of_choice and len(versions) > 1:
            raise CannotCheckError(f"{stem}: comes as {', '.join(versions)}. Choose one with `variant`.")
        chosen.append(file_of_choice or next(iter(versions.values())))
    return chosen


def role_of(inputs: Collection[str], outputs: Collection[str], label: str) -> Role:
    if "use_cache_branch" in inputs:
        return "decoder_merged"
    if any(name.startswith(_PAST) for name in inputs):
        return "decoder_with_past"
    if {"encoder_hidden_states", "last_hidden_state", "encoder_outputs", "inputs_embeds"} & set(inputs):
        return "decoder"
    if "decoder_input_ids" in inputs:
        return "whole"
    if list(inputs) == ["input_ids"] and ("inputs_embeds" in outputs or "embed" in label.lower()):
        return "embed"
    return "encoder"


def unknown_layout(why: str, inputs_by_graph: Mapping[str, Sequence[str]]) -> CannotCheckError:
    def listed(names: Sequence[str]) -> str:
        return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")

    found = "".join(f"\n  {label}: {listed(names)}" for label, names in inputs_by_graph.items())
    return CannotCheckError(
        f"unknown ONNX layout: {why}. Graphs and inputs found:{found}\n"
        "See the layouts in docs/models.md, or check the whole runtime with `python` or `command`."
    )


def assign_roles(files: Sequence[GraphFile]) -> dict[Role, GraphFile]:
    roles: dict[Role, GraphFile] = {}
    for file in files:
        role = role_of(file.inputs, file.outputs, file.path.name)
        if role in roles:
            raise unknown_layout(
                f"{roles[role].path.name} and {file.path.name} both look like the {role}",
                {str(graph.path): list(graph.inputs) for graph in files},
            )
        roles[role] = file
    return roles
