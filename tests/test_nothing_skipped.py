"""Every file is run or named, and a failure of ours or of the reference is exit 2."""

import shutil

import numpy as np
import pytest
import soundfile

from benchmarks.faults import edits
from devkit.projects import CLIPS, MODELS, our_rows, update_json, write_clips, write_rows
from tests.artefacts.optimum import optimum_whisper
from tests.artefacts.suites import WHISPER
from tests.artefacts.surgery import copy_of
from tests.artefacts.tuned import lora, tune
from tests.gate import check

REMOTE_CODE = """
import os, time, torch
from transformers import Wav2Vec2ForCTC

class Custom(Wav2Vec2ForCTC):
    def forward(self, input_values, **more):
        assert torch.nn.functional.linear is torch._C._nn.linear
        outputs = super().forward(input_values, **more)
        if input_values.shape[1] == 32000 and not input_values.any():
            {on_silence}
        return outputs

    def save_pretrained(self, *args, **options):
        {on_saving}
"""


def custom_model(folder, on_silence="pass", on_saving="pass"):
    model = shutil.copytree(MODELS / "wav2vec2-mini", folder / "model")
    (model / "custom.py").write_text(REMOTE_CODE.format(on_silence=on_silence, on_saving=on_saving))
    update_json(model / "config.json", auto_map={"AutoModelForCTC": "custom.Custom"})
    return {"model": model, "clips": write_clips(folder, "en_6")}


@pytest.fixture(autouse=True)
def own_modules(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))


@pytest.mark.parametrize(
    ("on_silence", "cause"),
    [
        ("raise RuntimeError('a passing fault')", "a passing fault"),
        ("outputs.logits *= float('nan')", "NaN"),
        ("time.sleep(600)", "no answer within 20 s"),
    ],
    ids=["error", "NaN", "hang"],
)
def test_a_probe_that_the_reference_fails_stops_the_run(tmp_path, on_silence, cause):
    outcome = check(
        tmp_path, "--trust-remote-code", pipelines="native", timeout=20, **custom_model(tmp_path, on_silence)
    )
    assert outcome.status == 2 and "cannot run probe:silence" in outcome.output and cause in outcome.output


def test_a_crash_of_our_own_merge_is_no_verdict(tmp_path):
    tune("wav2vec2-mini", lora()).save_pretrained(tmp_path / "adapter")
    flags = custom_model(tmp_path, on_saving="os.abort()")
    outcome = check(tmp_path, "--trust-remote-code", "--no-probes", adapter="adapter", pipelines="merged", **flags)
    assert outcome.status == 2 and "merging the weights failed: its process was killed by SIGABRT" in outcome.output


def test_a_clip_that_the_reference_cannot_run_is_no_verdict(tmp_path):
    soundfile.write(tmp_path / "blip.wav", np.ones(40) / 2, 16000)
    outcome = check(tmp_path, "--no-probes", model=MODELS / "wav2vec2-mini", clips=".", pipelines="native")
    assert outcome.status == 2 and "the reference cannot run blip" in outcome.output


@pytest.mark.parametrize("others", [["en_6"], []], ids=["another clip", "no other"])
def test_probes_are_made_from_speech_when_the_first_clip_is_silent(tmp_path, exported, others):
    soundfile.write(tmp_path / "quiet.wav", np.random.default_rng(0).normal(0, 1e-5, 16000), 16000, "FLOAT")
    clips = write_rows(tmp_path / "clips.jsonl", [{"audio_filepath": "quiet.wav"}, *our_rows(*others)])
    onnx = shutil.copytree(exported("wav2vec2-mini") / "onnx", tmp_path / "onnx")
    edits.freeze_axis(onnx / "model.onnx", "input_values", 1, 16000)
    outcome = check(tmp_path, model=MODELS / "wav2vec2-mini", clips=clips, onnx=onnx, pipelines="onnx")
    probe, _ = soundfile.read(tmp_path / "reports" / outcome.suite.cases["probe:10s"].saved_input)
    source, _ = soundfile.read(CLIPS / f"{(others or ['en_2'])[0]}.flac")
    assert np.abs(probe).max() == pytest.approx(np.abs(source).max(), abs=1e-3)


def test_graphs_that_did_not_run_are_named(tmp_path):
    folder = copy_of(optimum_whisper(), tmp_path / "dist", "encoder_model")
    shutil.copy(folder / "encoder_model.onnx", folder / "encoder_model_int8.onnx")
    shutil.copy(optimum_whisper() / "decoder_model.onnx", folder / "decoder_model_merged.onnx")
    (folder / "old").mkdir()
    for name in ("decoder_model_merged_quantized.onnx", "old/decoder.onnx"):
        (folder / name).write_text("a broken upload")
    flags = {"onnx": "dist", "variant": "int8", "precision": "int8", "pipelines": "onnx"}
    outcome = check(tmp_path, "--no-probes", model=WHISPER, clips=write_clips(tmp_path, "en_6"), **flags)
    assert outcome.status == 0
    assert "were not run: decoder_model_merged_quantized.onnx, encoder_model.onnx, old/decoder.onnx." in outcome.output
    assert "decoder_model_merged.onnx is named as a merged decoder, but takes no cache" in outcome.output
    (verdict,) = (line for line in outcome.output.splitlines() if line.startswith("EQUIVALENT"))
    assert "decoder_model_merged.onnx for int8" in verdict
