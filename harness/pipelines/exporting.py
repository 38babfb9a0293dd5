"""Prepares a checkpoint's graphs for export."""

from dataclasses import replace
from pathlib import Path

from harness.families import open_family
from harness.graphs.torch_graph import TorchGraph
from harness.pipelines.merging import load_merged
from harness.specs import GraphRole, ReferenceSpec


def exportable_graphs(reference: ReferenceSpec, checkpoint: Path) -> dict[GraphRole, TorchGraph]:
    family = open_family(reference.model, replace(reference.settings, device="cpu"), reference.adapter)
    model = load_merged(family, checkpoint).model
    # The exported form of fused attention scales and copies the whole cache at every step.
    model.set_attn_implementation("eager")
    return family.graphs(model)


def graph_file_name(role: GraphRole, graphs: int) -> str:
    return "model.onnx" if graphs == 1 else "embed_tokens.onnx" if role == "embed" else f"{role}.onnx"
