"""Folders from CTranslate2's own converter, by their numbers and through faster-whisper."""

import json
import shutil
import subprocess
import sys

import peft
import pytest
import transformers

from benchmarks.faults import edits
from benchmarks.faults.making import write_mild_adapter
from devkit.architectures import build
from devkit.converters import to_ctranslate2
from devkit.projects import MODELS, edited_json, update_json, write_clips, write_rows
from tests.artefacts.suites import WHISPER, gate, message, verdicts
from tests.families.test_families import random_text_model
from tests.gate import check, equiv

INT8 = {"precision": "int8", "max_wer_increase": 1.0}


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    """With the embedding of <pad> at zero, as the published models have it."""
    folder = shutil.copytree(MODELS / "marian-mini", tmp_path_factory.mktemp("marian") / "model")
    with edits.tensors_of(folder / "model.safetensors") as tensors:
        tensors["model.shared.weight"][-1] = 0
    return folder


def scaled(layer, factor, rows=slice(None)):
    return lambda model: model.get_submodule(layer).weight[rows].mul_(factor)


def swap_query_and_key(model):
    attention = model.model.decoder.layers[0].self_attn
    attention.q_proj, attention.k_proj = attention.k_proj, attention.q_proj


def test_marian_under_its_own_beam_search(tmp_path, marian):
    def converted(name, *how, **keys):
        return {"ctranslate2": to_ctranslate2(marian, tmp_path / name, *how), **keys}

    extra = {
        "right": converted("right"),
        "int8": converted("int8", "int8", **INT8),
        "half": converted("half", "float16", precision="fp16"),
        "undeclared": {"ctranslate2": "int8"},
        "encoder": converted("encoder", None, scaled("model.encoder.layers.0.fc1", 1.005)),
        "hidden": converted("hidden", "int8", scaled("model.decoder.layers.0.fc1", 1.005), **INT8),
        "row": converted("row", "int8", scaled("model.decoder.layers.0.fc1", 0, 3), **INT8),
        "table": converted("table", "int8", scaled("model.shared", 0, 200), **INT8),
        "swapped": converted("swapped", "int8", swap_query_and_key, **INT8),
        "norm": converted("norm", "int8", scaled("model.encoder.layers.0.final_layer_norm", 1.03), **INT8),
        "bias": converted("bias", "int8", lambda model: model.final_logits_bias[0, 11].sub_(10), **INT8),
        "twice": converted("twice"),
        "floats": {"ctranslate2": "int8", "runtime_options": {"compute_type": "float32"}, **INT8},
        "strict": {"ctranslate2": "int8", "max_kl": 1e-12, **INT8},
    }
    update_json(tmp_path / "twice" / "config.json", add_source_eos=True)
    outcome = gate(tmp_path, marian, ["es_1", "es_2"], extra, probes=True)
    assert verdicts(outcome) == dict.fromkeys(("right", "int8", "half", "floats"), "pass") | {
        **{"undeclared": "encoder", "encoder": "encoder", "hidden": "prefill", "row": "prefill"},
        **{"table": "embed", "twice": "prefill", "strict": "prefill"},
        **{"swapped": "prefill", "norm": "encoder", "bias": "prefill"},
    }, outcome.output
    assert "holds int8 weights" in message(outcome, "undeclared") and "over max_kl" in message(outcome, "strict")
    assert "decoder.layers.0.fc1.weight (scaled by 1.005)" in message(outcome, "hidden")
    assert "compute_type=float32 for right" in outcome.output
    assert "floats: CTranslate2's default for it on this device is lower (int8)" in outcome.output


def test_a_marian_whose_start_embedding_was_trained_cannot_be_converted(tmp_path):
    folder = to_ctranslate2(MODELS / "marian-mini", tmp_path / "ct2")
    outcome = check(
        tmp_path, "--no-probes", model=MODELS / "marian-mini", clips=write_clips(tmp_path, "es_1"), ctranslate2=folder
    )
    assert outcome.causes == [("ctranslate2", "embed")] and "the embedding of <pad>" in outcome.output
    assert list(outcome.suite.pipelines) == ["native", "ctranslate2"]


def test_bart(tmp_path):
    flags = random_text_model(tmp_path, "bart")
    del flags["adapter"]
    # The converter reads this, and published configs have it.
    update_json(flags["model"] / "config.json", normalize_before=False, decoder_start_token_id=207)
    update_json(flags["model"] / "tokenizer_config.json", bos_token="</s>")
    outcome = check(tmp_path, ctranslate2=to_ctranslate2(flags["model"], tmp_path / "ct2"), **flags)
    assert outcome.status == 0 and "not found" not in outcome.output, outcome.output


def test_every_weight_of_a_gated_t5_is_found(tmp_path):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    config = transformers.T5Config(feed_forward_proj="gated-gelu", **sizes)
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    for part in (transformers.T5ForConditionalGeneration(config), tokenizer):
        part.save_pretrained(model := tmp_path / "model")
    flags = {"model": model, "clips": write_clips(tmp_path, "es_1"), "generate": "max_new_tokens = 4"}
    outcome = check(tmp_path, "--no-probes", ctranslate2=to_ctranslate2(model, tmp_path / "ct2"), **flags)
    assert outcome.status == 0 and "not found" not in outcome.output, outcome.output


def test_nllb_is_told_its_languages_and_its_embeddings_are_compared(tmp_path):
    model = build("nllb", tmp_path)["model"]
    clips = write_rows(tmp_path / "t.jsonl", [{"source_text": "el gato.", "source_lang": "es", "target_lang": "fr"}])
    changes = {"right": None, "wrong": scaled("model.shared", 0, 200)}
    extra = {name: {"ctranslate2": to_ctranslate2(model, tmp_path / name, None, one)} for name, one in changes.items()}
    outcome = gate(tmp_path, model, clips, extra, probes=True)
    assert verdicts(outcome) == {"right": "pass", "wrong": "embed"}, outcome.output
    assert "ids 200 (" in message(outcome, "wrong")


def test_whisper_with_an_adapter(tmp_path):
    adapter = write_mild_adapter(tmp_path / "adapter")
    right = to_ctranslate2(
        WHISPER,
        tmp_path / "right",
        None,
        lambda model: peft.PeftModel.from_pretrained(model, adapter).merge_and_unload(),
    )
    (mute := tmp_path / "mute").mkdir()
    for file in right.iterdir():
        (shutil.copyfile if file.suffix == ".json" else lambda old, new: new.hardlink_to(old))(file, mute / file.name)
    with edited_json(mute / "config.json") as config:
        config["suppress_ids"].remove(359)
        config["lang_ids"].remove(50357)
    update_json(mute / "preprocessor_config.json", feature_size=128)
    extra = {
        "right": {"ctranslate2": right, "client": "faster-whisper"},
        "base": {"ctranslate2": to_ctranslate2(WHISPER, tmp_path / "base", "int8"), **INT8},
        "mute": {"ctranslate2": mute, "client": "faster-whisper"},
    }
    outcome = gate(tmp_path, WHISPER, ["en_7", "en_6"], extra, adapter=adapter, max_wer_increase=1.0)
    assert verdicts(outcome) == {
        **{"right": "pass", "base": "prefill", "mute": "features"},
        **{"right+faster-whisper": "pass", "mute+faster-whisper": "text"},
    }, outcome.output
    assert outcome.suite.pipelines["right"].adapter_strength == 1 and outcome.suite.pipelines["right"].not_checked == []
    assert "the adapter is missing" in message(outcome, "base")
    assert "suppress_tokens lacks 359" in message(outcome, "mute") and "lang_ids lacks 50357" in message(
        outcome, "mute"
    )
    assert "it crashed" in message(outcome, "mute+faster-whisper")
    assert "pads the audio; given those features, native says the same." in outcome.suite.notes[0]


def test_what_cannot_be_opened_is_refused_by_its_cause(tmp_path, marian):
    folder = to_ctranslate2(marian, tmp_path / "ct2")
    with (shutil.copytree(folder, tmp_path / "cut") / "model.bin").open("r+b") as file:
        file.truncate(5000)
    extra = {"cut": {"ctranslate2": "cut"}, "option": {"ctranslate2": "ct2", "runtime_options": {"compute_type": "x"}}}
    outcome = gate(tmp_path, marian, ["es_1"], extra | {"client": {"ctranslate2": "ct2", "client": "faster-whisper"}})
    assert outcome.status == 2
    assert "is cut short" in message(outcome, "cut") and "CTranslate2 refuses" in message(outcome, "option")
    assert "does not run this kind of model" in message(outcome, "client+faster-whisper")

    for flags, cause in (
        ({"onnx": folder}, "Give it as `ctranslate2`"),
        ({"merged": folder}, "Give it as `ctranslate2`"),
        ({"model": folder}, "the checkpoint that it was made from as `model`"),
        ({"ctranslate2": marian}, "has no model.bin"),
        ({"ctranslate2": folder, "client": "onnx_asr"}, "runs a folder given as `onnx`"),
        ({"ctranslate2": folder, "max_kl": 0.1}, "budget for reduced precision"),
        ({"runtime_options": "a = 1"}, "are for one runtime"),
    ):
        refused = check(tmp_path, **{"model": marian, "clips": "clips.jsonl"} | flags)
        assert refused.status == 2 and cause in refused.output


def test_a_missing_runtime_is_exit_2_with_the_install_command(tmp_path, marian):
    to_ctranslate2(marian, tmp_path / "ct2")
    flags = ["check", f"--model={marian}", f"--clips={write_clips(tmp_path, 'es_1')}", "--ctranslate2=ct2"]
    script = (
        f"import sys, harness.cli; sys.modules['ctranslate2'] = None; sys.exit(harness.cli.main({json.dumps(flags)}))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and "pip install ctranslate2" in done.stdout


def test_init_knows_a_converted_folder(tmp_path, marian):
    to_ctranslate2(marian, tmp_path / "dist" / "ct2")
    flags = ["init", "--model", marian, "--clips", write_clips(tmp_path, "es_1")]
    assert 'add to the suite: ctranslate2 = "dist/ct2"' in equiv(tmp_path, *flags, "--suite", "plain").output
    assert "through native, ctranslate2." in equiv(tmp_path, *flags, "--onnx", "dist/ct2").output
    assert 'ctranslate2 = "dist/ct2"' in (tmp_path / "equivalence.toml").read_text()
