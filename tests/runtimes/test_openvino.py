"""IR from optimum-intel and from ONNX, by its numbers and through openvino-genai."""

import shutil
import subprocess
import sys

import pytest

from benchmarks.faults import edits
from devkit.converters import change_constant, to_openvino
from devkit.projects import MODELS
from tests.artefacts.optimum import optimum_whisper
from tests.artefacts.suites import WHISPER, gate, message, verdicts


@pytest.mark.slow
def test_a_stateful_whisper_under_beam_search(tmp_path):
    def wipe(table):
        table[40000] = 0
        return table

    right = optimum_whisper(runtime="openvino")
    change_constant(
        shutil.copytree(right, tmp_path / "wrong") / "openvino_decoder_model.xml", "embed_tokens.weight", wipe
    )
    vocabulary = tmp_path / "wrong" / "openvino_detokenizer.bin"
    vocabulary.write_bytes(vocabulary.read_bytes().replace(b"kitchen", b"chicken"))
    extra = {
        "right": {"openvino": right, "client": "openvino-genai"},
        "wrong": {"openvino": "wrong"},
        "int8": {"openvino": right, "precision": "int8", "max_wer_increase": 1.0},
        "rounded": {"openvino": right, "runtime_options": {"KV_CACHE_PRECISION": "u8"}},
    }
    outcome = gate(tmp_path, WHISPER, ["en_2"], extra, generate={"num_beams": 2})
    expected = {"right": "pass", "wrong": "embed", "int8": "pass", "rounded": "step", "right+openvino-genai": "pass"}
    assert verdicts(outcome) == expected, outcome.output
    assert "is 'chicken', not 'kitchen'" in message(outcome, "wrong")
    pipelines = outcome.suite.pipelines
    assert pipelines["right"].runtime_options == {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    assert "default on this processor is lower" in pipelines["right"].not_checked[0]
    assert pipelines["right+openvino-genai"].cases["en_2"].text == pipelines["native"].cases["en_2"].text


def test_ir_converted_from_onnx(tmp_path, exported):
    ours = exported("marian-mini") / "onnx"
    edits.ignore_mask(shutil.copytree(ours, tmp_path / "onnx") / "encoder.onnx", "attention_mask")
    right, half = to_openvino(ours, tmp_path / "right"), to_openvino(ours, tmp_path / "half", as_fp16=True)
    (shutil.copytree(right, tmp_path / "cut") / "decoder.bin").write_bytes(b"0")
    extra = {
        "right": {"openvino": right},
        "undeclared": {"openvino": half},
        "half": {"openvino": half, "precision": "fp16"},
        "unmasked": {"openvino": to_openvino(tmp_path / "onnx", tmp_path / "unmasked")},
        "cut": {"openvino": "cut"},
        "option": {"openvino": right, "runtime_options": {"FASTER": "YES"}},
    }
    outcome = gate(tmp_path, MODELS / "marian-mini", ["es_1"], extra, probes=True)
    assert verdicts(outcome) == {
        **{"right": "pass", "undeclared": "encoder", "half": "pass"},
        **{"unmasked": "encoder", "cut": "error", "option": "error"},
    }, outcome.output
    assert "--compress_to_fp16=False" in message(outcome, "undeclared")
    assert "cut short" in message(outcome, "cut") and "OpenVINO refuses" in message(outcome, "option")


def test_opening_openvino_loads_no_telemetry():
    script = "import sys, harness.runtimes.openvino; print(sys.modules['openvino.tools.ovc'].telemetry.__module__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip().endswith("telemetry_stub")
