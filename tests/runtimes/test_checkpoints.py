"""A checkpoint is run as `from_pretrained()` runs it: its dtype, its configs, its `generate()`."""

import shutil

import transformers

from benchmarks.faults import edits
from devkit.projects import MODELS, edited_json, update_json
from tests.artefacts.suites import WHISPER, gate, message, verdicts

MOONSHINE = MODELS / "moonshine-mini"


def copies(folder, *names):
    return [shutil.copytree(MOONSHINE, folder / name) for name in names]


def test_the_dtype_comes_from_the_config_or_the_tensors(tmp_path):
    by_config, by_tensors, overflows = copies(tmp_path, "by_config", "by_tensors", "overflows")
    update_json(by_config / "config.json", dtype="bfloat16")
    with (
        edits.tensors_of(by_tensors / "model.safetensors") as tensors,
        edited_json(by_tensors / "config.json") as config,
    ):
        tensors |= {name: tensor.half() for name, tensor in tensors.items()}
        del config["dtype"]
    extra = {name: {"merged": name} for name in ("by_config", "by_tensors")}
    extra["declared"] = {"merged": "by_tensors", "precision": "fp16"}
    outcome = gate(tmp_path, MOONSHINE, ["en_6"], extra)
    assert verdicts(outcome) == {"by_config": "weights", "by_tensors": "weights", "declared": "pass"}
    assert "loads the checkpoint as bf16" in message(outcome, "by_config")
    assert "loads the checkpoint as fp16" in message(outcome, "by_tensors")

    # Every weight fits fp16, and an activation does not.
    with edits.tensors_of(overflows / "model.safetensors") as tensors:
        tensors["model.encoder.conv2.weight"] *= 1e5
    transformers.AutoModelForSpeechSeq2Seq.from_pretrained(overflows).half().save_pretrained(tmp_path / "half")
    outcome = gate(
        tmp_path / "overflow", overflows, ["en_6"], {"half": {"merged": tmp_path / "half", "precision": "fp16"}}
    )
    assert verdicts(outcome) == {"half": "encoder"} and "NaN" in message(outcome, "half")


SETTINGS = {
    "crashes": ({"cache_implementation": "offloaded"}, "in generate()"),
    "speculates": ({"assistant_early_exit": 1}, "assistant_early_exit is 1"),
    "a time limit": ({"max_time": 500.0}, "max_time is 500"),
    "pads with a word": ({"pad_token_id": 60}, "pad_token_id is 60"),
    "gives a dict": ({"return_dict_in_generate": True}, "return_dict_in_generate is True"),
    "no cache": ({"use_cache": False, "top_k": 50, "another_programs_key": 1}, None),
}


def test_every_generation_setting_is_compared_or_run(tmp_path):
    for folder, (settings, _) in zip(copies(tmp_path, *SETTINGS), SETTINGS.values(), strict=True):
        edits.set_generation(folder, **settings)
    outcome = gate(tmp_path, MOONSHINE, ["en_6"], {name: {"merged": name} for name in SETTINGS})
    assert verdicts(outcome) == {name: "rules" if says else "pass" for name, (_, says) in SETTINGS.items()}
    assert all(says in message(outcome, name) for name, (_, says) in SETTINGS.items() if says)


def test_a_lost_generation_config_is_not_borrowed(tmp_path):
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER)
    for name in ("lost", "no_heads"):
        model.save_pretrained(tmp_path / name)
    (tmp_path / "lost" / "generation_config.json").unlink()
    edits.set_generation(tmp_path / "no_heads", alignment_heads=None)
    outcome = gate(tmp_path, WHISPER, ["pt_1"], {name: {"merged": name} for name in ("lost", "no_heads")})
    assert verdicts(outcome) == {"lost": "prompt", "no_heads": "rules"}
    assert "has no generation_config.json" in message(outcome, "lost")
    assert "no preprocessor config, no tokenizer" in outcome.suite.pipelines["lost"].not_checked[0]
