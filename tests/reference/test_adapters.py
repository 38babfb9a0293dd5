"""The reference is what was trained: whatever peft loads, with the files that were saved beside it."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from benchmarks.faults import edits
from benchmarks.faults.making import base_model
from devkit.projects import MODELS, edited_json, update_json, write_clips, write_rows
from tests.artefacts.suites import WHISPER
from tests.artefacts.tuned import ATTENTION, lora, ship, tune
from tests.gate import check, equiv


def checked(folder, **flags):
    return check(folder, "--no-probes", **{"clips": write_clips(folder, "en_6")} | flags)


def with_new_tokens(folder, config, **saving):
    model, tokenizer = (
        base_model(MODELS / "marian-mini"),
        transformers.AutoTokenizer.from_pretrained(MODELS / "marian-mini"),
    )
    tokenizer.add_tokens(["<hl>", "{"])
    model.resize_token_embeddings(len(tokenizer))
    flags = ship(folder, "marian-mini", tune(model, config), **saving)
    tokenizer.save_pretrained(folder / "adapter")
    return flags | {"clips": write_rows(folder / "text.jsonl", [{"source_text": "El <hl> gato { duerme."}])}, tokenizer


def test_the_tokenizer_beside_an_adapter_is_the_references(tmp_path):
    flags, tokenizer = with_new_tokens(tmp_path, lora(), save_embedding_layers=True)
    wrong = check(tmp_path, "--no-probes", **flags)
    assert wrong.causes == [("merged", "text")] and "tokenizer" in wrong.findings[0].message

    for name in ("vocab.json", "source.spm", "tokenizer_config.json"):
        (flags["merged"] / name).unlink()
    assert "it has no tokenizer, and the base model's lacks" in check(tmp_path, "--no-probes", **flags).output

    tokenizer.save_pretrained(flags["merged"])
    assert (right := check(tmp_path, "--no-probes", **flags)).status == 0, right.output


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["embed_tokens", "proj_out"]}, {"trainable_token_indices": {"embed_tokens": [5, 6]}}],
    ids=["modules to save", "token rows"],
)
def test_tables_that_peft_saves_under_two_names(tmp_path, options):
    model = base_model(MODELS / "moonshine-mini")
    model.resize_token_embeddings(model.config.vocab_size + 1, pad_to_multiple_of=64)
    outcome = checked(
        tmp_path, **ship(tmp_path, "moonshine-mini", tune(model, lora(**options)), save_embedding_layers=True)
    )
    assert outcome.status == 0, outcome.output


def test_an_export_ships_the_tokenizer_and_settings_of_the_adapter(tmp_path):
    flags, _ = with_new_tokens(tmp_path, lora(), save_embedding_layers=True)
    transformers.GenerationConfig.from_pretrained(flags["model"], num_beams=2).save_pretrained(flags["adapter"])
    given = [f"--{key}={flags[key]}" for key in ("model", "adapter", "clips")]
    outcome = equiv(tmp_path, "export", "--no-probes", "--out", "dist", *given)
    assert outcome.status == 0, outcome.output
    for shipped in (tmp_path / "dist").iterdir():
        assert transformers.AutoTokenizer.from_pretrained(shipped).convert_tokens_to_ids("<hl>") == 208
        assert transformers.GenerationConfig.from_pretrained(shipped).num_beams == 2


def test_new_rows_that_were_not_saved_are_refused(tmp_path):
    flags, _ = with_new_tokens(tmp_path, lora(), save_embedding_layers=False)
    outcome = check(tmp_path, "--no-probes", **flags)
    assert outcome.status == 2 and "save_embedding_layers=True" in outcome.output


def test_the_preprocessor_beside_an_adapter_is_the_references(tmp_path):
    flags = ship(tmp_path, "wav2vec2-mini", tune("wav2vec2-mini", lora()))
    transformers.AutoFeatureExtractor.from_pretrained(flags["model"], do_normalize=False).save_pretrained(
        flags["adapter"]
    )
    assert checked(tmp_path, **flags).causes == [("merged", "features")]


def test_part_of_a_tokenizer_is_refused(tmp_path):
    flags = ship(tmp_path, "moonshine-mini", tune("moonshine-mini", lora()))
    (flags["adapter"] / "added_tokens.json").write_text('{"<laugh>": 999}')
    outcome = checked(tmp_path, **flags)
    assert outcome.status == 2 and "part of a tokenizer (added_tokens.json)" in outcome.output


@pytest.mark.parametrize("saves_config", [False, True])
@pytest.mark.parametrize("letters", [20, 60])
def test_a_new_ctc_alphabet(tmp_path, letters, saves_config):
    source = MODELS / "wav2vec2-mini"
    model = transformers.AutoModelForCTC.from_pretrained(source, vocab_size=letters, ignore_mismatched_sizes=True)
    flags = ship(tmp_path, "wav2vec2-mini", tune(model, lora(modules_to_save=["lm_head"])), save_embedding_layers=False)
    alphabet = ["<pad>", "<s>", "</s>", "<unk>", "|", *map(chr, range(0x3B1, 0x3B1 + letters - 5))]
    for folder in (flags["adapter"], flags["merged"]):
        (folder / "vocab.json").write_text(json.dumps({letter: number for number, letter in enumerate(alphabet)}))
        shutil.copy(source / "tokenizer_config.json", folder)
    if saves_config:
        model.config.save_pretrained(flags["adapter"])
    outcome = checked(tmp_path, **flags | {"pipelines": "merged,manual"})
    assert outcome.status == 0, outcome.output
    assert set(outcome.suite.pipelines["native"].cases["en_6"].text) & set(alphabet[5:])


def pruned_adalora():
    tuned = tune(
        "moonshine-mini", peft.AdaLoraConfig(init_r=4, target_r=2, total_step=2, target_modules=ATTENTION), 0.1
    )
    kept = [name.removeprefix("base_model.model.") for name, _ in tuned.named_parameters() if "lora_E" in name]
    tuned.peft_config["default"].rank_pattern = {name: [True, False, True, False] for name in kept}
    for name, weight in tuned.named_parameters():
        if "lora_E" in name:
            weight.data[1::2] = 0
    return tuned


def vblora():
    return tune("moonshine-mini", peft.VBLoRAConfig(r=2, num_vectors=8, vector_length=8, target_modules=ATTENTION), 0.1)


KINDS = {
    "pruned AdaLoRA": pruned_adalora,
    "VeRA": lambda: tune("moonshine-mini", peft.VeraConfig(r=4, target_modules=ATTENTION), 0.1),
    "VB-LoRA": vblora,
    "SHiRA": lambda: tune("moonshine-mini", peft.ShiraConfig(r=2, target_modules=ATTENTION)),
    "IA3": lambda: tune("moonshine-mini", peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])),
    "PiSSA": lambda: tune("moonshine-mini", lora(init_lora_weights="pissa")),
    "OLoRA": lambda: tune("moonshine-mini", lora(init_lora_weights="olora")),
    "trainable tokens": lambda: tune("moonshine-mini", lora(trainable_token_indices={"embed_tokens": [1, 5, 9]})),
}


@pytest.mark.parametrize("kind", KINDS)
def test_pefts_own_merge_passes_and_the_base_fails(tmp_path, kind):
    flags = ship(tmp_path, "moonshine-mini", KINDS[kind]())
    outcome = checked(tmp_path, **flags | {"pipelines": "merged,manual"})
    assert outcome.status == 0, outcome.output
    assert outcome.suite.pipelines["merged"].adapter_strength == 1

    outcome = checked(tmp_path, **flags | {"merged": flags["model"]})
    assert outcome.causes == [("merged", "weights")] and "was not merged" in outcome.output
    assert outcome.suite.pipelines["merged"].adapter_strength == 0


def test_our_merge_unties_what_pefts_would_spoil(tmp_path):
    flags = ship(tmp_path, "moonshine-mini", tune("moonshine-mini", lora(target_modules=["embed_tokens"])))
    theirs = checked(tmp_path, **flags)
    assert theirs.causes == [("merged", "weights")] and "one matrix" in theirs.output

    del flags["merged"]
    assert checked(tmp_path, **flags).status == 0


def test_the_model_may_be_an_adapters_folder(tmp_path):
    adapter = ship(tmp_path, "moonshine-mini", tune("moonshine-mini", lora()))["adapter"]
    outcome = checked(tmp_path, model=adapter, pipelines="merged")
    assert outcome.status == 0 and outcome.suite.pipelines["merged"].adapter_strength == 1, outcome.output

    update_json(adapter / "adapter_config.json", base_model_name_or_path="/gone/with/the/cluster")
    outcome = checked(tmp_path, model=adapter, pipelines="merged")
    assert outcome.status == 2 and "Give the base as `model`" in outcome.output


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lora(init_lora_weights="pissa_niter_4"), "'pissa_niter_4' changed the base weights"),
        (peft.PromptTuningConfig(task_type="SEQ_2_SEQ_LM", num_virtual_tokens=2), "acts on the prompt"),
    ],
    ids=["fast PiSSA", "prompt tuning"],
)
def test_what_cannot_be_rebuilt_is_refused_by_its_cause(tmp_path, config, cause):
    tune("marian-mini", config).save_pretrained(tmp_path / "adapter")
    outcome = checked(
        tmp_path, model=MODELS / "marian-mini", adapter="adapter", clips=write_clips(tmp_path / "text", "es_1")
    )
    assert outcome.status == 2 and cause in outcome.output


def test_lora_on_whispers_convolutions_is_refused(tmp_path):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    tune(model, lora(target_modules=["conv1"])).save_pretrained(tmp_path / "adapter")
    outcome = checked(tmp_path, model=WHISPER, adapter="adapter")
    assert outcome.status == 2 and "convolutions (conv1)" in outcome.output


def test_a_shape_mismatch_names_the_tensor_and_both_shapes(tmp_path):
    flags = ship(tmp_path, "moonshine-mini", tune("moonshine-mini", lora()))
    with edits.tensors_of(flags["merged"] / "model.safetensors") as tensors:
        width = len(tensors["model.encoder.conv3.bias"])
        tensors["model.encoder.conv3.bias"] = torch.zeros(3)
    assert f"conv3.bias is [3], and the config asks for [{width}]" in checked(tmp_path, **flags).output

    with edited_json(flags["adapter"] / "adapter_config.json") as config:
        config["r"] = 5
    outcome = checked(tmp_path, **flags)
    assert outcome.status == 2 and all(part in outcome.output for part in ("lora_A", f"[4, {width}]", f"[5, {width}]"))
