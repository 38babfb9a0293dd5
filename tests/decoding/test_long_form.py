"""Whisper's long form: stock `generate()` as the reference, and our own strategy beside it."""

import json

import numpy as np
import pytest
import soundfile
import transformers

from benchmarks.faults.subjects import SUBTITLES
from devkit.graphs import rename_tensors
from devkit.projects import CLIPS, edited_json, write_long_clip, write_suite
from harness.clips.case import Case
from harness.families import open_family
from harness.families.kinds import long_form
from harness.judge.suite import SuiteFacts, SuiteJudge
from harness.results import Golden, SuiteResult
from harness.runtime import ExportedModel
from harness.specs import Limits, Settings
from harness.trace import Observations, PipelineTraces, ReferenceProfile, Trace, Transcript, Window
from tests.artefacts.optimum import optimum_whisper
from tests.artefacts.suites import WHISPER, gate, message, verdicts
from tests.artefacts.surgery import copy_of, edit_graph
from tests.gate import equiv

EVERYTHING = {
    "return_timestamps": True,
    "return_token_timestamps": True,
    "condition_on_prev_tokens": True,
    "prompt_ids": [50361, 2221, 13, 23453, 6092],
    "temperature": [0.0, 0.2],
    "logprob_threshold": -0.05,
    "no_speech_threshold": 0.6,
    "compression_ratio_threshold": 2.4,
}
STOCK_APP = """
import transformers
model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
processor = transformers.AutoProcessor.from_pretrained("openai/whisper-tiny")

def hear(samples, language):
    inputs = processor(samples, sampling_rate=16000, truncation=False, padding="longest", return_tensors="pt")
    (tokens,) = model.generate(**inputs, language=language, return_timestamps=True)
    return processor.decode(tokens, skip_special_tokens=True)
"""


def test_a_long_clip_is_what_stock_generate_makes_of_it_and_an_old_golden_says_why_it_differs(tmp_path):
    (tmp_path / "app.py").write_text(STOCK_APP)
    extra = {"stock": {"python": "app:hear"}}
    outcome = gate(tmp_path, WHISPER, write_long_clip(tmp_path, *SUBTITLES.cases), extra)
    assert verdicts(outcome) == {"stock": "pass"}, outcome.output
    assert outcome.suite.pipelines["native"].cases["long"].segments[-1].end > 30

    with edited_json(tmp_path / "golden" / "suite.json") as golden:
        del golden["cases"]["long"]["long_form"]
        golden["cases"]["long"]["prompt"].append(50363)
    write_suite(tmp_path, model=WHISPER, clips="clips.jsonl", pipelines=["native"])
    assert [finding.code for finding in equiv(tmp_path, "check", "--no-probes").findings] == ["long-form-changed"]


def swap_attentions(model):
    rename_tensors(
        model.graph, {"cross_attentions.0": "cross_attentions.3", "cross_attentions.3": "cross_attentions.0"}
    )


@pytest.mark.slow
def test_every_setting_at_once(tmp_path):
    clips = write_long_clip(tmp_path, *SUBTITLES.cases)
    write_suite(tmp_path, model=WHISPER, clips=clips, generate=EVERYTHING)
    made = equiv(tmp_path, "export", "--no-probes", "--update", "--out", "dist")
    assert made.status == 0, made.output
    native = made.suite.pipelines["native"].cases["long"]
    assert all(pipeline.cases["long"].segments == native.segments for pipeline in made.suite.pipelines.values())
    recorded = json.loads((tmp_path / "golden" / "suite.json").read_bytes())["cases"]["long"]
    assert recorded["segments"] == [segment.model_dump() for segment in native.segments]
    # More windows ended than a clip of this length has, so one was tried again.
    assert recorded["tokens"].count(50257) > 2

    swapped = copy_of(tmp_path / "dist" / "onnx", tmp_path / "swapped", "encoder", "embed_tokens", "decoder")
    edit_graph(swapped / "decoder.onnx", swap_attentions)
    optimum = copy_of(optimum_whisper(), tmp_path / "optimum", "encoder_model", "decoder_model_merged")
    outcome = gate(
        tmp_path, WHISPER, clips, {"swapped": {"onnx": swapped}, "optimum": {"onnx": optimum}}, generate=EVERYTHING
    )
    assert verdicts(outcome) == {"swapped": "timing", "optimum": "pass"}
    assert "the same tokens get other times" in message(outcome, "swapped")
    assert "Word times were not checked" in outcome.suite.pipelines["optimum"].not_checked[0]

    segments = ExportedModel(tmp_path / "dist").segments(tmp_path / "long.flac", "en")
    assert "leisure" in segments[0].text + segments[1].text and segments[-1].end > 30


@pytest.mark.parametrize("samples", [480_160, 700_001, 800_319])
def test_features_made_in_parts_are_those_of_the_whole_clip(monkeypatch, samples):
    monkeypatch.setattr(long_form, "_FRAMES_AT_ONCE", 1000)
    family = open_family(optimum_whisper(), Settings())
    audio = np.resize(soundfile.read(CLIPS / "en_1.flac", dtype="float32")[0], samples) * np.geomspace(
        1e-4, 1, samples, dtype="f"
    )
    extractor = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    expected = extractor(audio, sampling_rate=16000, truncation=False, padding="longest")["input_features"]
    np.testing.assert_allclose(family.clip_features(audio)[0], expected, atol=1e-5)


@pytest.mark.parametrize(("text", "codes"), [("some words", ["timestamps-lost"]), ("", [])])
def test_timestamps_are_lost_if_speech_ends_without_any_and_not_if_it_was_skipped(text, codes):
    windows = [Window(text="some words", stop="eos"), Window(text="a loop", stop="length")]
    trace = Trace(windows=windows, transcript=Transcript(text=text, segments=[], is_long=True, is_timed=False))
    observations = Observations(
        reference=ReferenceProfile(gives_timestamps=True), pipelines={"native": PipelineTraces(traces={"clip": trace})}
    )
    header = SuiteResult(golden=Golden(model={}, settings={}, normaliser="", cases={}))
    cases = [Case("clip", "audio", "")]
    facts = SuiteFacts("suite", cases, {"clip": ""}, Limits(), [], "basic", header, False, None, False, False)
    assert [finding.code for finding in SuiteJudge(facts, observations).judge().findings] == codes
