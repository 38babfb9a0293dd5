"""Ties are judged on the scores that choose: after penalties, between beams, and between languages."""

import shutil

import numpy as np
import pytest
import transformers

from benchmarks.faults import edits
from devkit.projects import MODELS, our_rows, write_clips, write_rows, write_suite
from harness.compare.calls import divergence
from harness.decoding.rules import Rules, Search
from harness.families import open_family
from harness.recording import Call
from harness.specs import Settings
from tests.artefacts.suites import WHISPER
from tests.gate import equiv

MARIAN = MODELS / "marian-mini"


@pytest.mark.parametrize(("repeated", "gap"), [(8.0, 0.0), (4.0, 2.0)])
def test_the_gap_is_taken_after_penalties(repeated, gap):
    family = open_family(MARIAN, Settings(generate={"num_beams": 1, "repetition_penalty": 2.0}))
    logits = np.zeros((1, 2, 208), np.float32)
    logits[0, 1, [5, 6]] = repeated, 4.0
    assert divergence(family, [5, 5], logits, Call({}, {}, logits, [207], [5, 6])).gap == pytest.approx(gap, abs=1e-5)


def test_beams_tie_only_if_their_whole_results_score_alike():
    search = Search(Rules(eos_token_id=0, num_beams=2), [3], 9, None)
    even, sure = [0.0, 5.0, 5.0], [9.0, 0.0, 0.0]
    native = [1, 0], np.array([even, sure])
    assert search.beam_gap(native, ([2, 0], np.array([even, sure]))) == 0
    assert search.beam_gap(native, ([2, 0], np.array([even, even]))) > 1
    assert search.beam_gap(native, ([2], np.array([even]))) == np.inf


def findings(folder, *switches, **suite):
    write_suite(folder, **suite)
    return [
        (found.pipeline, found.stage, found.tie) for found in equiv(folder, "check", "--no-probes", *switches).findings
    ]


def test_a_golden_records_a_tie_between_beams(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MARIAN)
    said, twin = tokenizer(text_target="Good morning.")["input_ids"][1], tokenizer.convert_tokens_to_ids("y")
    for name, factor in (("before", 1 - 4e-6), ("after", 1 + 4e-6)):
        with edits.tensors_of(shutil.copytree(MARIAN, tmp_path / name) / "model.safetensors") as tensors:
            tensors["model.shared.weight"][twin] = factor * tensors["model.shared.weight"][said]
            tensors["final_logits_bias"][0, twin] = tensors["final_logits_bias"][0, said]
    suite = {"clips": write_clips(tmp_path, "es_1"), "pipelines": ["native"]}
    assert findings(tmp_path, "--update", model="before", **suite) == []
    assert ("native", "golden", True) in findings(tmp_path, model="after", **suite)
    assert findings(tmp_path, model="after", allow_ties=True, **suite) == []


def test_a_tie_between_two_detected_languages(tmp_path):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER).requires_grad_(False)
    english, german = (model.generation_config.lang_to_id[token] for token in ("<|en|>", "<|de|>"))
    for name, factor in (("model", 1 - 4e-6), ("merged", 1 + 4e-6)):
        model.proj_out.weight[german] = factor * model.proj_out.weight[english]
        model.save_pretrained(tmp_path / name)
        transformers.AutoProcessor.from_pretrained(WHISPER).save_pretrained(tmp_path / name)
    clips = write_rows(tmp_path / "clips.jsonl", [row | {"language": None} for row in our_rows("en_6")])
    suite = {"model": "model", "merged": "merged", "clips": clips, "pipelines": ["merged"]}
    assert findings(tmp_path, "--update", allow_ties=True, **suite) == []
    assert findings(tmp_path, **suite) == [("merged", "prompt", True)]
    assert findings(tmp_path, precision="fp16", **suite) == []

    flipped = {"model": "merged", "clips": clips, "pipelines": ["native"]}
    assert findings(tmp_path, **flipped) == [("native", "golden", True)]
    assert findings(tmp_path, allow_ties=True, **flipped) == []
