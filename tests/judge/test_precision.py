"""Reduced precision is declared, stays within a budget, and hides no wiring fault."""

import onnx
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from transformers import WhisperForConditionalGeneration

from benchmarks.faults.edits import shift_cached_positions
from devkit.projects import MODELS
from tests.artefacts.optimum import optimum_whisper
from tests.artefacts.quantised import add_variant
from tests.artefacts.suites import SPLIT, WHISPER, gate, message, verdicts
from tests.artefacts.surgery import copy_of, edit_graph, late_by_one

REDUCED = ("fp16", "bf16", "int8", "int4")


@pytest.fixture(scope="module")
def variants(tmp_path_factory):
    folder = copy_of(optimum_whisper(), tmp_path_factory.mktemp("variants"), *SPLIT)
    for variant in ("fp16", "int8", "level4", "q4", "coarse", "quantized"):
        add_variant(folder, variant, *SPLIT)
    return folder


def declared(folder, variant, precision):
    return {"onnx": folder, "variant": variant, "precision": precision}


@pytest.mark.slow
def test_variants_of_one_folder(tmp_path, variants):
    right = {"fp16": "fp16", "int8": "int8", "level4": "int8", "q4": "int4"}
    wrong = {"coarse": "int4", "quantized": "int8"}
    extra = {variant: declared(variants, variant, precision) for variant, precision in (right | wrong).items()}
    extra["undeclared"] = declared(variants, "int8", "fp32")
    outcome = gate(tmp_path, WHISPER, ["en_2", "pt_1"], extra, max_wer_increase=1.0)
    assert {name for name, verdict in verdicts(outcome).items() if verdict == "pass"} == set(right), outcome.output
    assert "holds int8" in message(outcome, "undeclared")
    for variant, precision in wrong.items():
        assert f"over the budget for {precision}" in message(outcome, variant)


@pytest.mark.slow
def test_a_cached_position_off_by_one_fails_under_every_precision(tmp_path, variants):
    folder = copy_of(variants, tmp_path / "late")
    graphs = {"fp32": REDUCED, "int8": ["int8"], "level4": ["int8"], "q4": ["int4"]}
    for suffix in ("" if variant == "fp32" else f"_{variant}" for variant in graphs):
        encoder, first, later = (f"{graph}{suffix}.onnx" for graph in SPLIT)
        edit_graph(variants / later, late_by_one, to=folder / later)
        for name in (encoder, first):
            (folder / name).hardlink_to(variants / name)
    extra = {
        f"{variant} as {p}": declared(folder, variant, p) for variant, precisions in graphs.items() for p in precisions
    }
    outcome = gate(tmp_path, WHISPER, ["en_2"], extra)
    assert verdicts(outcome) == dict.fromkeys(extra, "step")
    assert {finding.step for finding in outcome.findings} == {1}


def test_activations_quantised_on_the_fly_are_not_taken_for_miswiring(tmp_path, exported):
    graphs = ("encoder", "embed_tokens", "decoder")
    folder = copy_of(exported("granite-mini") / "onnx", tmp_path / "dist", *graphs)
    variants = ("quantized", "level4")
    for variant in variants:
        add_variant(folder, variant, "decoder")
    extra = {variant: declared(folder, variant, "int8") for variant in variants}
    outcome = gate(tmp_path, MODELS / "granite-mini", ["en_2", "en_6", "pt_1"], extra, probes=True)
    assert outcome.status == 0, outcome.output


def test_a_checkpoint_saved_in_half_precision(tmp_path):
    for name, dtype in (("fp16", torch.float16), ("bf16", torch.bfloat16)):
        WhisperForConditionalGeneration.from_pretrained(WHISPER, dtype=dtype).save_pretrained(tmp_path / name)
    extra = {name: {"merged": name, "precision": name} for name in ("fp16", "bf16")} | {
        "undeclared": {"merged": "bf16"}
    }
    outcome = gate(tmp_path, WHISPER, ["en_2"], extra)
    assert verdicts(outcome) == {"fp16": "pass", "bf16": "pass", "undeclared": "weights"}
    assert 'precision = "bf16"' in message(outcome, "undeclared")


def test_a_decoder_with_only_its_head_quantised_is_not_taken_for_miswired(tmp_path, exported):
    export, extra = exported("granite-mini") / "onnx", {}
    head = [node.name for node in onnx.load(export / "decoder.onnx").graph.node if node.op_type == "MatMul"][-1]
    for name in ("right", "late"):
        decoder = copy_of(export, tmp_path / name, "encoder", "embed_tokens", "decoder") / "decoder.onnx"
        if name == "late":
            shift_cached_positions(decoder)
        quantize_dynamic(decoder, decoder, nodes_to_quantize=[head])
        extra[name] = {"onnx": name, "precision": "int8"}
    outcome = gate(tmp_path, MODELS / "granite-mini", ["en_2"], extra)
    assert verdicts(outcome) == {"right": "pass", "late": "step"}, outcome.output
