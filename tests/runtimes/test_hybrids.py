"""Some graphs on the user's own back end, and the rest on ours."""

import shutil

from devkit.projects import MODELS
from tests.artefacts import board
from tests.artefacts.optimum import optimum_whisper
from tests.artefacts.suites import WHISPER, gate, message, verdicts
from tests.artefacts.surgery import copy_of, cut_off_head

CHAIN = ["board:body", "head.onnx"]


def put_on_board(folder, encoder, decoder):
    shutil.copy(board.__file__, folder)
    shutil.copy(encoder, folder / "encoder.onnx")
    cut_off_head(decoder, folder)


def test_over_an_optimum_folder_and_over_none(tmp_path):
    source = optimum_whisper()
    put_on_board(tmp_path, source / "encoder_model.onnx", source / "decoder_with_past_model.onnx")
    merged = copy_of(source, tmp_path / "merged", "encoder_model", "decoder_model_merged")
    extra = {
        "both": {"onnx": merged, "graphs": {"encoder": "board:encoder", "decoder": CHAIN}},
        "drifting": {"onnx": source, "graphs": {"decoder": ["board:drifting_body", "head.onnx"]}},
        # This encoder gives no cross-attention cache, which our torch decoder wants.
        "alone": {"graphs": {"encoder": "board:encoder"}},
    }
    outcome = gate(tmp_path, WHISPER, ["en_6"], extra)
    assert verdicts(outcome) == {"both": "pass", "drifting": "step", "alone": "pass"}


def test_over_our_export_and_over_none(tmp_path, exported):
    ours = exported("granite-mini") / "onnx"
    put_on_board(tmp_path, ours / "encoder.onnx", ours / "decoder.onnx")
    extra = {
        "both": {"onnx": ours, "graphs": {"encoder": "board:encoder", "decoder": CHAIN}},
        "alone": {"graphs": {"decoder": CHAIN}},
        "encoder": {"onnx": ours, "graphs": {"encoder": "board:drifting_encoder"}},
        "prefill": {"onnx": ours, "graphs": {"decoder": ["board:drifting_body", "head.onnx"]}},
    }
    outcome = gate(tmp_path, MODELS / "granite-mini", ["en_6"], extra, probes=True)
    assert verdicts(outcome) == {"both": "pass", "alone": "pass", "encoder": "encoder", "prefill": "prefill"}


def test_a_back_end_that_cannot_run_is_an_error(tmp_path, exported):
    ours = exported("granite-mini") / "onnx"
    put_on_board(tmp_path, ours / "encoder.onnx", ours / "decoder.onnx")
    setups = {
        "has no NoSuchExecutionProvider": {"providers": ["NoSuchExecutionProvider"]},
        "would run on the CPU unnoticed": {"providers": ["AzureExecutionProvider", "CPUExecutionProvider"]},
        "has no function": {"graphs": {"encoder": "board:absent"}},
        "must return an object": {"graphs": {"encoder": "board:not_a_graph"}},
        "nothing is known to feed": {"graphs": {"decoder": CHAIN[::-1]}},
    }
    extra = {said: {"onnx": ours} | setup for said, setup in setups.items()}
    outcome = gate(tmp_path, MODELS / "granite-mini", ["en_6"], extra)
    assert outcome.status == 2, outcome.output
    for said in setups:
        assert said in message(outcome, said)


def test_a_back_end_that_dies_or_hangs_is_located(tmp_path, exported):
    ours = exported("marian-mini") / "onnx"
    shutil.copy(board.__file__, tmp_path)
    shutil.copy(ours / "decoder.onnx", tmp_path)
    extra = {
        "SIGSEGV": {"onnx": ours, "graphs": {"decoder": "board:segfaulting_decoder"}},
        "no answer": {"onnx": ours, "graphs": {"decoder": "board:hanging_decoder"}, "timeout": 10},
    }
    outcome = gate(tmp_path, MODELS / "marian-mini", ["es_1", "es_2"], extra)
    found = [(one.pipeline, one.stage, one.step, len(one.cases)) for one in outcome.findings]
    assert found == [("SIGSEGV", "step", 2, 2), ("no answer", "step", 2, 2)]
    for said in extra:
        assert said in message(outcome, said)
