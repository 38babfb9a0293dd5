"""Every architecture through its pipelines, and its export through the Python API."""

import json
import shutil
import sys

import numpy as np
import pytest
import soundfile
import torch
import transformers
from peft import LoraConfig, get_peft_model

from devkit.architectures import build
from devkit.projects import CLIPS, MODELS, write_clips, write_suite
from harness.errors import CannotCheckError
from harness.execution import kernels
from harness.families import open_family
from harness.runtime import ExportedModel
from harness.specs import Settings
from tests.families.in_process import check_here
from tests.gate import check, equiv

SPOKEN = "he was not an ill disposed young man"


@pytest.mark.parametrize("name", ["granite-mini", "qwen2-audio-mini", "moonshine-mini", "wav2vec2-mini"])
def test_an_export_passes_and_transcribes(exported, name):
    model = ExportedModel(exported(name))

    assert model.transcribe(CLIPS / "en_2.flac").lower() == SPOKEN
    assert model.transcribe(soundfile.read(CLIPS / "en_2.flac")[0]).lower() == SPOKEN
    with pytest.raises(CannotCheckError, match="use transcribe"):
        model.translate("hola")


def test_an_exported_text_model_translates_with_its_own_beam_search(exported):
    row = json.loads((CLIPS / "sentences.jsonl").read_text("utf-8").splitlines()[5])

    assert ExportedModel(exported("marian-mini")).translate(row["source_text"]) == row["target_text"]


def test_granite_is_right_at_four_seconds_and_its_golden_has_prompt_and_audio_tokens(exported, tmp_path):
    soundfile.write(tmp_path / "four.wav", np.resize(soundfile.read(CLIPS / "en_2.flac")[0], 64000), 16000)
    write_suite(
        tmp_path, model=MODELS / "granite-mini", clips=".", onnx=exported("granite-mini") / "onnx", pipelines=["onnx"]
    )

    assert equiv(tmp_path, "check", "--update", "--no-probes").status == 0
    case = json.loads((tmp_path / "golden" / "suite.json").read_text("utf-8"))["cases"]["four"]
    assert case["audio_tokens"] == 42
    assert case["prompt"].count(450) == 1


def test_granite_has_a_fixed_default_prompt_and_takes_another():
    default = open_family(MODELS / "granite-mini", Settings()).chat
    other = open_family(MODELS / "granite-mini", Settings(system="Be brief.", prompt="Write it down.")).chat

    assert "April 9, 2025" in default
    assert "Be brief." in other
    assert "<|audio|>Write it down." in other


def test_granite_without_torchaudio_names_the_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio", None)

    with pytest.raises(CannotCheckError, match="pip install torch torchaudio"):
        open_family(MODELS / "granite-mini", Settings()).features([np.zeros(16000, np.float32)])


def test_granite_with_a_torchaudio_that_does_not_load_says_why(monkeypatch, tmp_path):
    (tmp_path / "torchaudio.py").write_text("raise OSError('libc10_cuda.so: no such file')")
    monkeypatch.delitem(sys.modules, "torchaudio", raising=False)
    monkeypatch.syspath_prepend(tmp_path)

    with pytest.raises(CannotCheckError, match=r"libc10_cuda.*force-reinstall"):
        open_family(MODELS / "granite-mini", Settings()).features([np.zeros(16000, np.float32)])


def test_a_forgotten_adapter_is_suggested(exported, tmp_path):
    base = shutil.copytree(MODELS / "granite-mini", tmp_path / "base", ignore=shutil.ignore_patterns("adapter_*"))
    flags = {
        "model": base,
        "clips": write_clips(tmp_path, "en_2"),
        "onnx": exported("granite-mini"),
        "pipelines": "onnx",
    }
    outcome = check(tmp_path, "--no-probes", **flags)

    assert outcome.causes == [("native", "reference"), ("onnx", "prefill")]
    assert "give it as `adapter`" in outcome.findings[1].message


def test_granite_without_an_adapter_passes(exported, tmp_path):
    outcome = check(
        tmp_path,
        "--no-probes",
        model=exported("granite-mini") / "merged",
        clips=write_clips(tmp_path, "en_2"),
        pipelines="manual",
    )

    assert outcome.status == 0, outcome.output
    assert outcome.suite.pipelines["manual"].cases["en_2"].text == SPOKEN


@pytest.mark.parametrize("name", ["granite-mini", "moonshine-mini"])
def test_beam_search_works_for_speech(exported, tmp_path, name):
    clips = write_clips(tmp_path, "en_2", "uk_1")
    outcome = check(
        tmp_path,
        "--no-probes",
        model=MODELS / name,
        clips=clips,
        onnx=exported(name) / "onnx",
        generate="num_beams = 3",
    )

    assert outcome.status == 0, outcome.output
    assert outcome.suite.pipelines["onnx"].cases["en_2"].text == SPOKEN


def test_whisper_hears_a_long_clip_to_its_end_and_detects_its_language(tmp_path):
    speech, last = (soundfile.read(CLIPS / f"{name}.flac")[0] for name in ("en_1", "en_2"))
    soundfile.write(tmp_path / "long.wav", np.concatenate([speech, np.zeros(25 * 16000), last]), 16000)
    outcome = check(
        tmp_path,
        "--no-probes",
        model="openai/whisper-tiny",
        clips=tmp_path,
        pipelines="manual",
        generate="num_beams = 2",
    )

    assert outcome.status == 0, outcome.output
    text = outcome.suite.pipelines["manual"].cases["long"].text
    assert "leisure" in text
    assert "young man" in text
    assert outcome.suite.pipelines["manual"].cases["long"].segments[-1].end > 30


def test_a_setting_that_the_loop_lacks_is_refused_by_name(tmp_path):
    clips = write_clips(tmp_path, "es_1")
    outcome = check(
        tmp_path, "--no-probes", model=MODELS / "marian-mini", clips=clips, pipelines="manual", generate="max_time = 99"
    )

    assert outcome.status == 2
    assert "does not implement max_time" in outcome.output


def random_text_model(folder, architecture):
    """With the Marian miniature's tokenizer, and an adapter."""
    torch.manual_seed(0)
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 16))
    }
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=208, d_model=16, init_std=0.2, pad_token_id=207, scale_embedding=True, **sizes
    )
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    shutil.copytree(MODELS / "marian-mini", folder / "model")
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder / "model", max_length=12)
    model.save_pretrained(folder / "model")
    get_peft_model(
        model, LoraConfig(r=2, lora_alpha=4, target_modules=["v_proj"], init_lora_weights=False)
    ).save_pretrained(folder / "adapter")
    return {"model": folder / "model", "adapter": folder / "adapter", "clips": write_clips(folder, "es_1")}


def test_bart_passes_every_pipeline(tmp_path):
    outcome = check(tmp_path, **random_text_model(tmp_path, "bart"))

    assert outcome.status == 0, outcome.output
    assert list(outcome.suite.pipelines) == ["native", "merged", "manual", "onnx"]


def test_an_unknown_architecture_gets_native_and_merged_but_no_graphs(tmp_path):
    flags = build("pegasus", tmp_path)
    assert list(check_here(tmp_path, **flags).result.pipelines) == ["native", "merged"]

    outcome = check(tmp_path, pipelines="onnx", **flags)
    assert outcome.status == 2
    assert "'pegasus'" in outcome.output
    assert "marian, mbart, moonshine" in outcome.output


@pytest.mark.parametrize("shape", [(1, 1, 384), (2, 50, 384), (7, 384)])
def test_the_fast_kernels_give_what_the_stock_ones_do(shape):
    torch.manual_seed(0)
    rows, weight, bias = torch.randn(shape), torch.randn(384, 512).T, torch.randn(512)
    ids, members = torch.randint(50, shape), torch.tensor([3, 49, 7])

    torch.testing.assert_close(kernels.linear(rows, weight, bias), rows @ weight.T + bias, atol=1e-4, rtol=1e-5)
    for odd in (torch.randn(1024)[::2], torch.randn(1).expand(512), torch.randn(1)):
        torch.testing.assert_close(kernels.linear(rows, weight, odd), rows @ weight.T + odd, atol=1e-4, rtol=1e-5)
    assert torch.equal(kernels.isin(ids, members), torch.isin(ids, members))
