"""A quick part of the fault benchmark, and how the gate words and relates its findings."""

import dataclasses
import shutil

import pytest
import soundfile
import transformers

from benchmarks.faults import edits
from benchmarks.faults.catalogue import TRIALS
from benchmarks.faults.running import plant
from benchmarks.faults.table import Score
from devkit.projects import MODELS, write_clips, write_suite
from tests.gate import check, equiv

QUICK = """
    granite-adapter-absent  granite-merge-scale-one-percent-off  granite-saved-in-bf16  granite-adapter-not-merged
    granite-adapter-left-beside-the-merge  granite-save-pretrained-renames-keys  marian-head-merged-into-tied-embeddings
    granite-merge-scale-off-in-declared-bf16  granite-logits-scaling-lost-from-config  granite-prompt-newline-lost
    granite-embedding-multiplier-twice  granite-decoder-quantised  granite-cached-position-off-by-one
    marian-source-split-by-the-target-model  marian-encoder-ignores-mask  marian-final-logits-bias-missing
    marian-late-positions-missing  marian-cache-not-cleared  marian-pad-not-banned  marian-embedding-frozen
    marian-one-embedding-row-lost  marian-weights-went-through-fp16  marian-letter-dropped-as-special
    wav2vec2-waveform-not-normalised  wav2vec2-nan-on-silence  wav2vec2-length-frozen  wav2vec2-two-letters-swapped
    wav2vec2-runtime-reads-stereo-as-mono  lone-optimiser-drops-1e-10
    marian-graphs-optimised  marian-ban-spelt-as-suppression  marian-scale-moved-between-graphs
    granite-weights-resharded  wav2vec2-training-only-weight-left-out  lone-window-folded-into-the-dft
    qwen2-embedding-table-cut-short  granite-audio-row-left-out
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def outcomes(exported, tmp_path_factory):
    trials = [trial for trial in TRIALS if trial.name in QUICK]
    suites = plant(trials, tmp_path_factory.mktemp("faults"), lambda subject: exported(subject.name))
    return {outcome.trial.name: outcome for suite in suites for outcome in suite.check()}


@pytest.mark.parametrize("name", QUICK)
def test_a_fault_is_one_finding_at_its_stage_and_a_harmless_change_is_none(outcomes, name):
    outcome = outcomes[name]
    assert outcome.error is None
    stages = [finding.stage for finding in outcome.findings]
    assert stages == [outcome.trial.stage] * bool(outcome.trial.stage), outcome.findings
    assert all(outcome.trial.says in finding.message for finding in outcome.findings)


def test_a_failure_names_its_step_and_its_file_and_covers_every_case(outcomes):
    (finding,) = outcomes["granite-cached-position-off-by-one"].findings
    headline, detail, *_, advice = finding.message.splitlines()
    assert headline == "the decoder's cached step differs from native"
    assert detail.startswith("step 1 of ") and ", after '" in detail and "(tolerance 0.0005)" in detail
    assert advice.endswith("cache wiring of decoder.onnx.")
    assert {"en_2", "en_6", "en_7", "pt_1"} <= set(finding.cases)


def test_the_benchmark_fails_on_a_miss_or_a_false_alarm(outcomes):
    fault, harmless = outcomes["marian-pad-not-banned"], outcomes["marian-graphs-optimised"]
    assert Score([fault, harmless]).holds
    assert "| marian-pad-not-banned | prompt and rules | yes | rules | rules | no |" in Score([fault]).tables()
    assert not Score([dataclasses.replace(fault, findings=[])]).holds
    assert not Score([dataclasses.replace(harmless, findings=fault.findings)]).holds


def test_a_failing_probe_is_saved_and_fails_again_as_a_clip(exported, tmp_path):
    onnx = shutil.copytree(exported("wav2vec2-mini") / "onnx", tmp_path / "onnx")
    edits.splice(onnx / "model.onnx", "input_values", "y = Div(x, x)")
    suite = {"model": MODELS / "wav2vec2-mini", "onnx": onnx, "pipelines": "onnx"}
    outcome = check(tmp_path, clips=write_clips(tmp_path, "en_6"), **suite)
    saved = tmp_path / "reports" / outcome.suite.cases["probe:silence"].saved_input
    assert not soundfile.read(saved)[0].any()
    (tmp_path / "again").mkdir()
    shutil.copy(saved, tmp_path / "again")
    assert "NaN" in check(tmp_path, "--no-probes", clips="again", **suite).findings[0].message


def test_the_rungs_made_from_a_bad_merge_follow_from_it(exported, tmp_path):
    merged = shutil.copytree(exported("wav2vec2-mini") / "merged", tmp_path / "merged")
    with edits.tensors_of(merged / "model.safetensors") as tensors:
        tensors["lm_head.weight"] *= 1.1
    clips = write_clips(tmp_path, "en_6")
    outcome = check(tmp_path, "--no-probes", model=MODELS / "wav2vec2-mini", merged=merged, clips=clips)
    assert [(finding.pipeline, finding.follows) for finding in outcome.findings] == [
        ("merged", None),
        ("manual", "merged"),
        ("onnx", "merged"),
    ]
    assert "1 of the checkpoint's" in outcome.findings[0].message and "lm_head.weight" in outcome.findings[0].message


@pytest.mark.parametrize(
    ("model", "case", "head", "generate"),
    [
        ("marian-mini", "es_1", "model.shared.weight", {"num_beams": 1}),
        ("marian-mini", "es_1", "model.shared.weight", {}),
        ("wav2vec2-mini", "en_6", "lm_head.weight", {}),
    ],
    ids=["greedy", "beam", "ctc"],
)
def test_a_tie_is_named_and_can_be_allowed(tmp_path, model, case, head, generate):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS / model)
    said, twin = tokenizer.convert_tokens_to_ids(["t", "y"])
    if model == "marian-mini":
        said = tokenizer(text_target="Good morning.")["input_ids"][1]
    for name, factor in (("model", 1 - 4e-6), ("merged", 1 + 4e-6)):
        with edits.tensors_of(shutil.copytree(MODELS / model, tmp_path / name) / "model.safetensors") as tensors:
            tensors[head][twin] = factor * tensors[head][said]
            bias = tensors.get("lm_head.bias", tensors.get("final_logits_bias")).view(-1)
            bias[twin] = bias[said]
    suite = {"model": "model", "merged": "merged", "clips": write_clips(tmp_path, case), "generate": generate}

    def findings(**more):
        write_suite(tmp_path, pipelines=["merged", "manual"], **suite, **more)
        return [found for found in equiv(tmp_path, "check", "--no-probes").findings if found.stage != "golden"]

    assert [(found.pipeline, found.tie) for found in findings()] == [("merged", True), ("manual", True)]
    assert findings(allow_ties=True) == []


def test_a_fault_in_the_encoder_is_given_no_step(outcomes):
    [finding] = outcomes["marian-encoder-ignores-mask"].findings
    assert (finding.stage, finding.step) == ("encoder", None)
    assert "step 0" not in finding.message
    assert "its effect on the decoder: logit error" in finding.message
