"""Bad input gets exit 2 and one message with the file, the place and the remedy."""

import json
import os
import re
import shutil

import numpy as np
import onnx
import pytest
import soundfile
from huggingface_hub import snapshot_download

from devkit.projects import CLIPS, MODELS, edited_json, our_rows, write_clips, write_rows
from tests.gate import equiv
from tests.projects import MARIAN, golden_file, own_model, record, run, write_project

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def assert_refused(outcome, *words, starts_workers=False):
    assert outcome.status == 2, outcome.output
    assert outcome.results.verdict == "error"
    assert sum(line.startswith("ERROR") for line in outcome.output.splitlines()) == 1
    assert "unexpected" not in outcome.output
    assert starts_workers or not re.search(r"(?m)^\S+: native", outcome.output), "a model was loaded"
    assert [word for word in words if word not in outcome.output] == [], outcome.output


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch, request):
    """So that the output shows whether a model was loaded."""
    if "exported" not in request.fixturenames:
        monkeypatch.setenv("EQUIV_CACHE", os.fspath(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ({"max_were": 0.1}, ["equivalence.toml", "suites.suite.max_were", "did you mean 'max_wer'"]),
        ({"tolerance": "small"}, ["equivalence.toml", "suites.suite.tolerance", "number, not 'small'"]),
        ({"pipelines": ["onxx"]}, ["did you mean 'onnx'"]),
        ({"pipelines": ["merged"]}, ["no adapter"]),
        ({"extra": {"app": {"comand": ["x"]}}}, ["suites.suite.extra.app.comand", "did you mean 'command'"]),
        ({"extra": {"adapter": {"merged": "dist"}}}, ["`extra.adapter`", "Rename it"]),
        ({"clips": "~nobody-at-all/a.jsonl"}, ["a.jsonl does not exist"]),
        ({"v1": {"model": "m"}}, ['[suites."suite.v1"]']),
        ({"clips": "absent.jsonl"}, ["absent.jsonl"]),
        ({"model": "./absent"}, ["model", "absent", "does not exist"]),
        ({"merged": MODELS / "whisper-tiny-lora", "pipelines": ["merged"]}, ["holds only an adapter"]),
        ({"onnx": "./absent", "pipelines": ["onnx"]}, ["onnx", "absent"]),
    ],
)
def test_a_bad_setting(tmp_path, table, words):
    write_project(tmp_path, **table)
    assert_refused(run(tmp_path), *words)


@pytest.mark.parametrize(
    ("content", "words"),
    [(b"", ["suites"]), (b"[suites.a]\nmodel = C:\\x", ["line 2"]), ("[suites.a]".encode("utf-16"), ["UTF-8"])],
)
def test_a_bad_suites_file(tmp_path, content, words):
    (tmp_path / "equivalence.toml").write_bytes(content)
    assert_refused(run(tmp_path), "equivalence.toml", *words)


@pytest.mark.parametrize(
    ("switches", "words"),
    [
        (["--suite", "suit"], ["did you mean 'suite'"]),
        (["--case", "es_9"], ["es_9"]),
        (["--onnx", "dist"], ["--model"]),
        (["--model", MARIAN, "--clips", "clips.jsonl", "--update"], ["equiv init"]),
        (["--model", MARIAN, "--clips", "clips.jsonl", "--generate", "num_beams"], ["--generate"]),
    ],
)
def test_bad_switches(tmp_path, switches, words):
    write_project(tmp_path)
    assert_refused(run(tmp_path, *switches), *words)


def test_no_clips(tmp_path):
    (tmp_path / "clips.jsonl").touch()
    write_project(tmp_path)
    assert_refused(run(tmp_path), "clips.jsonl")


def test_half_an_escape_pair(tmp_path):
    (tmp_path / "clips.jsonl").write_text('{"source_text": "Hola", "target_text": "Hi \\ud83d"}')
    write_project(tmp_path)
    assert_refused(run(tmp_path), "clips.jsonl:1", "target_text", "not text")


def test_duplicate_ids(tmp_path):
    write_clips(tmp_path, "es_1", "es_2", "es_1")
    write_project(tmp_path)
    assert_refused(run(tmp_path), "clips.jsonl:3", "es_1")


def write_audio_project(folder, names):
    (folder / "clips.jsonl").write_text("".join(json.dumps({"audio_filepath": name}) + "\n" for name in names))
    write_project(folder, model=MODELS / "wav2vec2-mini")


def test_all_missing_clips_are_listed_at_once(tmp_path):
    write_audio_project(tmp_path, ["a.wav", "b.wav"])
    assert_refused(run(tmp_path), "clips.jsonl:1", "a.wav", "clips.jsonl:2", "b.wav")


def test_all_unusable_clips_are_listed_at_once(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("not audio")
    (tmp_path / "cut.flac").write_bytes((CLIPS / "en_2.flac").read_bytes()[:20_000])
    soundfile.write(tmp_path / "nan.wav", np.full(16000, np.nan), 16000, "FLOAT")
    soundfile.write(tmp_path / "endless.wav", np.zeros(4_000_000), 1000)
    names = ["empty.wav", "text.wav", "cut.flac", "nan.wav", "endless.wav"]
    write_audio_project(tmp_path, names)
    assert_refused(run(tmp_path), *names, "clips.jsonl:5")


def test_bad_rows_and_unusable_clips_are_one_list(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    soundfile.write(tmp_path / "nan.wav", np.full(16000, np.nan), 16000, "FLOAT")
    write_audio_project(tmp_path, ["absent.wav", "text.wav", str(CLIPS / "en_2.flac"), "nan.wav"])
    assert_refused(run(tmp_path), "has 3 problems", "does not exist", "is not audio", "clips.jsonl:4", "NaN")


def test_a_manifest_past_the_size_limit(tmp_path):
    write_project(tmp_path)
    os.truncate(tmp_path / "clips.jsonl", 200_000_000)
    assert_refused(run(tmp_path), "clips.jsonl", "100")


@pytest.mark.parametrize(
    ("ids", "language", "words"),
    [
        (("en_2", "en_6"), "englsh", ["clips.jsonl:1, clips.jsonl:2", "did you mean 'english'"]),
        (("es_1", "es_2"), "en", ["clips.jsonl:1", "takes audio clips"]),
    ],
)
def test_cases_that_the_model_cannot_take_are_refused_before_it_is_loaded(tmp_path, ids, language, words):
    configs = snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.txt"])
    model = shutil.copytree(configs, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "*.bin"))
    (model / "pytorch_model.bin").write_text("loading this would be another error")
    write_rows(tmp_path / "clips.jsonl", [row | {"language": language} for row in our_rows(*ids)])

    refused = equiv(tmp_path, "init", "--model", "model", "--clips", "clips.jsonl")
    assert (refused.status, words[1] in refused.output) == (2, True), refused.output
    assert not (tmp_path / "equivalence.toml").exists()

    write_project(tmp_path, model="model")
    assert_refused(run(tmp_path, "--workers", "3"), *words, starts_workers=True)


@pytest.mark.parametrize(
    ("generate", "words"),
    [
        ({"num_beams": "2"}, ["generate.num_beams", "integer, not '2'"]),
        ({"max_new_tokens": 2.5, "repetition_penalty": 0}, ["generate.max_new_tokens", "generate.repetition_penalty"]),
        ({"max_new_tokens": 448}, ["generate.max_new_tokens", "room for 444"]),
        ({"no_speech_threshold": 0.6}, ["generate.no_speech_threshold", "logprob_threshold"]),
        ({"temperature": [0, "hot"]}, ["generate.temperature"]),
        ({"task": "translat"}, ["generate.task", "transcribe"]),
    ],
)
def test_a_bad_generation_setting(tmp_path, generate, words):
    write_clips(tmp_path, "en_6")
    write_project(tmp_path, model="openai/whisper-tiny", generate=generate)
    assert_refused(run(tmp_path), *words, starts_workers=True)


@pytest.mark.parametrize(
    ("lost", "words"),
    [
        (["tokenizer.json"], ["every text would be empty"]),
        (["tokenizer.json", "tokenizer_config.json"], ["tokenizer files cannot be loaded"]),
    ],
)
def test_a_model_without_its_vocabulary_is_not_recorded(tmp_path, lost, words):
    shutil.copytree(MODELS / "moonshine-mini", tmp_path / "model", ignore=shutil.ignore_patterns(*lost))
    write_clips(tmp_path, "en_6")
    write_project(tmp_path, model="model")
    assert_refused(run(tmp_path, "--update"), *words, starts_workers=True)
    assert not golden_file(tmp_path).exists()


@pytest.mark.parametrize("name", ["tokenizer_config.json", "generation_config.json", "vocab.json"])
def test_a_damaged_config_of_an_export_is_one_error(tmp_path, exported, name):
    os.truncate(shutil.copytree(exported("marian-mini") / "onnx", tmp_path / "dist") / name, 30)
    write_project(tmp_path, onnx="dist", pipelines=["onnx"])
    assert_refused(run(tmp_path, "--update"), "dist", name, starts_workers=True)


def test_a_thread_count_that_is_none(tmp_path, monkeypatch):
    monkeypatch.setenv("EQUIV_THREADS", "many")
    write_project(tmp_path)
    assert_refused(run(tmp_path), "EQUIV_THREADS", "'many'")


def test_init_refuses_an_unusable_clip(tmp_path):
    (tmp_path / "a.wav").write_text("not audio")
    refused = equiv(tmp_path, "init", "--model", MODELS / "wav2vec2-mini", "--clips", ".")
    assert (refused.status, "a.wav is not audio" in refused.output) == (2, True)


@pytest.mark.parametrize("size", [0, 100, 100_000])
def test_truncated_weights(tmp_path, size):
    os.truncate(own_model(tmp_path) / "model.safetensors", size)
    write_project(tmp_path, model="model")
    assert_refused(run(tmp_path), "model.safetensors", "cut short")


def test_a_missing_shard_of_weights(tmp_path):
    model = own_model(tmp_path)
    (model / "model.safetensors").rename(model / "model-1.safetensors")
    shards = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    write_project(tmp_path, model="model")
    assert_refused(run(tmp_path), "model-2.safetensors", "lacks")


def test_an_lfs_pointer_in_place_of_weights(tmp_path):
    (own_model(tmp_path) / "model.safetensors").write_text(LFS_POINTER)
    write_project(tmp_path, model="model")
    assert_refused(run(tmp_path), "model.safetensors", "git lfs pull")


def test_an_external_data_file_that_is_cut_or_missing(tmp_path, exported):
    graph = shutil.copytree(exported("marian-mini") / "onnx", tmp_path / "onnx") / "encoder.onnx"
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="encoder.data")
    write_project(tmp_path, onnx="onnx", pipelines=["onnx"])
    data = graph.with_suffix(".data")
    os.truncate(data, data.stat().st_size - 1)
    assert_refused(run(tmp_path), "encoder.data: is cut short")
    data.unlink()
    assert_refused(run(tmp_path), "encoder.onnx", "encoder.data")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{\n<<<<<<< HEAD\n"format": 1', ["suite.json:2", "merge-conflict"]),
        ('{"format": 2}', ["newer", "Upgrade"]),
        ('{"format": 1, "mod', ["line 1", "record again"]),
        ("[]", ["record again"]),
    ],
)
def test_a_bad_golden(tmp_path, content, words):
    write_project(tmp_path)
    golden_file(tmp_path).parent.mkdir()
    golden_file(tmp_path).write_text(content)
    assert_refused(run(tmp_path, "--update"), "suite.json", *words)
    assert golden_file(tmp_path).read_text() == content


def test_a_golden_with_a_mistyped_value(tmp_path):
    with edited_json(record(tmp_path)) as golden:
        golden["cases"]["es_2"]["tokens"] = "none"
    assert_refused(run(tmp_path), "suite.json", "cases.es_2.tokens")


def test_accepting_a_file_that_holds_no_results(tmp_path):
    write_project(tmp_path)
    outcome = equiv(tmp_path, "accept", "clips.jsonl")
    assert outcome.status == 2
    assert "clips.jsonl: is not a results.json" in outcome.output
