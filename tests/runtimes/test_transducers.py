"""Parakeet's miniatures through every pipeline, in both layouts and with both clients."""

import json
import shutil
from dataclasses import replace

import onnx_asr
import pytest
import soundfile
import torch

from benchmarks.faults import edits
from benchmarks.faults.catalogue import transducers
from benchmarks.faults.making import write_adapter
from benchmarks.faults.running import plant
from benchmarks.faults.subjects import TDT
from devkit.projects import CLIPS, MODELS, edited_json, write_clips, write_suite
from harness.judge.criterion import times_fault
from harness.results import Segment
from harness.runtime import ExportedModel
from harness.trace import Window
from tests.artefacts.sherpa import metadata, sherpa_transducer
from tests.artefacts.suites import gate, message, verdicts
from tests.artefacts.surgery import edit_graph
from tests.gate import equiv

RNNT = MODELS / "parakeet-rnnt-mini"
ONLY_IN_THE_BENCHMARK = (
    "parakeet-hidden-and-cell-state-swapped",
    "parakeet-joint-activation-lost",
    "parakeet-encoder-length-not-subsampled",
    "parakeet-checkpoint-takes-the-padding-for-the-blank",
)
SAID = "he was not an ill disposed young man"


def test_each_planted_fault_is_found_at_its_stage(exported, tmp_path):
    subject = replace(TDT, cases=("en_2",))
    trials = [replace(trial, subject=subject) for trial in transducers.fault.trials]
    trials = [trial for trial in trials if trial.name not in ONLY_IN_THE_BENCHMARK]
    (suite,) = plant(trials, tmp_path, lambda subject: exported(subject.name))
    outcomes = suite.check()
    assert len(outcomes) == 10
    assert {one.trial.name: one.error or one.findings for one in outcomes if not one.is_right} == {}


def test_onnx_asr_loads_our_export_as_it_is(exported):
    folder, clip = exported("parakeet-tdt-mini") / "onnx", CLIPS / "en_2.flac"
    kind = json.loads((folder / "config.json").read_bytes())["model_type"]
    heard = onnx_asr.load_model(kind, folder).with_timestamps().recognize(soundfile.read(clip, dtype="float32")[0])
    words = ExportedModel(folder).segments(clip)
    assert heard.text == " ".join(word.text for word in words) == SAID
    starts = [time for time, token in zip(heard.timestamps, heard.tokens, strict=True) if token.startswith(" ")]
    assert [word.start for word in words] == pytest.approx(starts)


def test_a_ctc_head_is_exported_for_both_clients(exported, tmp_path):
    ours = exported("parakeet-ctc-mini") / "onnx"
    sherpa = shutil.copytree(ours, tmp_path / "sherpa")
    (sherpa / "vocab.txt").rename(sherpa / "tokens.txt")
    edit_graph(sherpa / "model.onnx", metadata(vocab_size=161, subsampling_factor=8, normalize_type="per_feature"))
    edits.replace_text(shutil.copytree(ours, tmp_path / "cut") / "config.json", ": 8\n", ": 16\n")
    extra = {"ours": {"onnx": ours, "client": "onnx-asr"}, "sherpa": {"onnx": sherpa, "client": "sherpa-onnx"}}
    outcome = gate(tmp_path, MODELS / "parakeet-ctc-mini", ["en_2"], extra | {"cut": {"onnx": "cut"}})
    assert {name: stage for name, stage in verdicts(outcome).items() if stage != "pass"} == {"cut": "rules"}
    assert outcome.suite.pipelines["ours+onnx-asr"].cases["en_2"].text == SAID
    assert outcome.suite.pipelines["sherpa+sherpa-onnx"].cases["en_2"].text


@pytest.mark.filterwarnings("ignore")
def test_an_rnnt_in_sherpas_layout(tmp_path):
    right = sherpa_transducer(RNNT, tmp_path / "right")
    changes = {"unnormalised": {"normalize_type": ""}, "tdt": {"is_tdt": 1}}
    for name, entries in changes.items():
        edit_graph(shutil.copytree(right, tmp_path / name) / "encoder.onnx", metadata(**entries))
    edits.scale(shutil.copytree(right, tmp_path / "state") / "decoder.onnx", "onnx::Slice_3", 0)
    (shutil.copytree(right, tmp_path / "alone") / "joiner.onnx").unlink()
    extra = {name: {"onnx": name} for name in (*changes, "state", "alone")}
    outcome = gate(tmp_path, RNNT, ["en_2"], extra | {"right": {"onnx": right, "client": "sherpa-onnx"}})
    assert verdicts(outcome) == {
        **{"right": "pass", "right+sherpa-onnx": "pass"},
        **{"unnormalised": "encoder", "tdt": "rules", "state": "step", "alone": "error"},
    }, outcome.output
    assert outcome.suite.pipelines["right+sherpa-onnx"].cases["en_2"].text == SAID
    assert "normalize_type is missing" in message(outcome, "unnormalised") and "joiner" in message(outcome, "alone")


def test_a_lora_is_merged_and_the_golden_holds_the_times_of_words(tmp_path):
    torch.manual_seed(0)
    write_adapter(RNNT, tmp_path / "lora", 0.005, target_modules=["q_proj", "embedding", "decoder_projector", "head"])
    suite = {"model": RNNT, "adapter": "lora", "clips": write_clips(tmp_path, "en_2")}
    write_suite(tmp_path, **suite, generate={"return_timestamps": True}, pipelines=["merged", "manual"])
    outcome = equiv(tmp_path, "check", "--update")
    assert outcome.status == 0, outcome.output
    assert outcome.suite.pipelines["manual"].adapter_strength == 1
    assert {"probe:symbols", "probe:leading-silence", "probe:batch"} <= set(outcome.suite.pipelines["manual"].cases)
    with edited_json(tmp_path / "golden" / "suite.json") as golden:
        words = golden["cases"]["en_2"]["segments"]
        assert [word["text"] for word in words] == SAID.split()
        words[1]["start"] += 0.08
    assert "segments differ from the golden" in equiv(tmp_path, "check").findings[0].message


def test_the_same_tokens_at_other_frames_fail():
    ours, theirs = (Window(tokens=[5], segments=[Segment(start=at, end=1, text="he")]) for at in (0.16, 0.08))
    assert times_fault(ours, theirs, allowed=0).details == ["'he' is at 0.16 to 1.0 s, not 0.08 to 1.0 s"]
    assert times_fault(ours, theirs, allowed=0.2) is None
