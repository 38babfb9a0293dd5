"""An unsound reference is named, and a sound one merges correctly whatever kind of LoRA it has."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.faults import edits
from benchmarks.faults.catalogue import references
from benchmarks.faults.making import write_adapter
from benchmarks.faults.trial import Bench
from devkit.projects import MODELS, write_clips
from tests.gate import check

ATTENTION = {"target_modules": ["q_proj", "v_proj"]}


def checked(folder, model, **flags):
    clips = write_clips(folder, "es_1" if "marian" in str(model) else "en_6")
    return check(folder, "--no-probes", model=model, clips=clips, **flags)


def problem(folder, model):
    outcome = checked(folder, model, pipelines="native")
    assert outcome.status == 1 and outcome.causes[0] == ("native", "reference"), outcome.output
    return outcome.findings[0].message


@pytest.mark.parametrize("trial", references.fault.trials, ids=lambda trial: trial.name)
def test_an_unsound_reference_fails(tmp_path, exported, trial):
    bench = Bench(trial.subject, tmp_path / "bench", exported)
    trial.plant(bench)
    assert trial.says in problem(tmp_path, bench.model)


def test_an_adapter_that_does_not_fit_cannot_be_checked(tmp_path):
    adapter = write_adapter(MODELS / "moonshine-mini", tmp_path / "adapter", target_modules=["fc1"])
    outcome = checked(tmp_path, MODELS / "wav2vec2-mini", adapter=adapter, pipelines="native")
    assert outcome.status == 2 and "the adapter does not fit the model" in outcome.output


def test_a_model_that_does_not_load_cannot_be_checked(tmp_path):
    model = shutil.copytree(MODELS / "wav2vec2-mini", tmp_path / "model")
    with edits.tensors_of(model / "model.safetensors") as tensors:
        tensors["lm_head.bias"] = tensors["lm_head.bias"][:3]
    outcome = checked(tmp_path, model, pipelines="native")
    assert outcome.status == 2 and "cannot load the model" in outcome.output
    outcome = checked(tmp_path, MODELS / "wav2vec2-mini", merged=model, pipelines="merged")
    assert outcome.causes == [("merged", "weights")]


def in_fp16(adapter):
    with edits.tensors_of(adapter / "adapter_model.safetensors") as tensors:
        tensors |= {name: tensor.half() for name, tensor in tensors.items()}


def as_bin(adapter):
    file = adapter / "adapter_model.safetensors"
    torch.save(load_file(file), file.with_suffix(".bin"))
    file.unlink()


LORA_KINDS = {
    "DoRA": ("moonshine-mini", ATTENTION | {"use_dora": True}, None),
    "rsLoRA in fp16": ("moonshine-mini", ATTENTION | {"use_rslora": True}, in_fp16),
    "all linear layers as .bin": ("qwen2-audio-mini", {"target_modules": "all-linear"}, as_bin),
    "modules to save": ("wav2vec2-mini", ATTENTION | {"modules_to_save": ["lm_head"]}, None),
    "a tied head to save": ("marian-mini", ATTENTION | {"modules_to_save": ["lm_head"]}, None),
    "trained biases": ("marian-mini", ATTENTION | {"bias": "lora_only"}, None),
    "tied embeddings": ("moonshine-mini", {"target_modules": ["embed_tokens"]}, None),
    "shared embeddings": ("marian-mini", {"target_modules": ["embed_tokens"]}, None),
    "a tied head": ("marian-mini", {"target_modules": ["lm_head"]}, None),
    "the encoder's convolutions": ("moonshine-mini", {"target_modules": ["conv2", "conv3"]}, None),
}


@pytest.mark.parametrize("kind", LORA_KINDS)
def test_a_correct_merge_passes(tmp_path, kind):
    model, lora, store = LORA_KINDS[kind]
    adapter = write_adapter(MODELS / model, tmp_path / "adapter", **lora)
    if store:
        store(adapter)
    outcome = checked(tmp_path, MODELS / model, adapter=adapter, pipelines="merged,manual")
    assert outcome.status == 0, outcome.output
