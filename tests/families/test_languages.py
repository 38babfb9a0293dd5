"""A case's language is applied or refused, never dropped."""

import json
import shutil

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from devkit.architectures import build
from devkit.projects import MODELS, edited_json, our_rows, update_json, write_clips, write_rows
from harness.errors import LanguageError
from harness.families.kinds.languages import model_code
from tests.artefacts.suites import WHISPER
from tests.families.in_process import check_here
from tests.gate import check, equiv


@pytest.mark.parametrize(
    ("language", "code"),
    [("pt", "por_Latn"), ("pt-br", "por_Latn"), ("por_latn", "por_Latn"), ("deu", "de_DE"), ("zh-hant", "zho_Hant")],
)
def test_a_language_is_found_under_the_models_own_code(language, code):
    assert model_code(language, ["por_Latn", "de_DE", "zho_Hans", "zho_Hant"]) == code


@pytest.mark.parametrize(("language", "cause"), [("zh", "several codes"), ("fr", "knows no"), ("?", "knows no")])
def test_an_unknown_or_ambiguous_language_is_refused(language, cause):
    with pytest.raises(LanguageError, match=cause):
        model_code(language, ["por_Latn", "zho_Hans", "zho_Hant"])


def test_whisper_without_language_ids_takes_only_the_language_that_it_forces(tmp_path):
    model = shutil.copytree(
        snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "*.safetensors"]), tmp_path / "m"
    )
    with edited_json(model / "generation_config.json") as config:
        for name in ("lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id"):
            del config[name]
        config["forced_decoder_ids"] = [[1, 50259], [2, 50359], [3, 50363]]

    def outcome(clip):
        return check(tmp_path, "--no-probes", model=model, clips=write_clips(tmp_path, clip), pipelines="native")

    assert outcome("en_6").status == 0
    refused = outcome("pt_1")
    assert refused.status == 2 and "cannot be told the language 'pt'" in refused.output


@pytest.fixture(scope="module")
def mms(tmp_path_factory):
    """English by default, with other weights and another alphabet for Portuguese."""
    folder = shutil.copytree(MODELS / "wav2vec2-mini", tmp_path_factory.mktemp("mms") / "model")
    english = json.loads((folder / "vocab.json").read_bytes())
    alphabets = {
        "por": {letter.upper() if len(letter) == 1 else letter: i for letter, i in english.items() if i < 30},
        "eng": english,
    }
    (folder / "vocab.json").write_text(json.dumps(alphabets))
    update_json(folder / "tokenizer_config.json", target_lang="eng")
    for language, alphabet in alphabets.items():
        torch.manual_seed(len(alphabet))
        changes = {"adapter_attn_dim": 4, "do_stable_layer_norm": True, "vocab_size": len(alphabet)}
        model = transformers.AutoModelForCTC.from_pretrained(
            MODELS / "wav2vec2-mini", ignore_mismatched_sizes=True, **changes
        )
        save_file(
            {name: w.detach() for name, w in model._get_adapters().items()}, folder / f"adapter.{language}.safetensors"
        )
    model.save_pretrained(folder)
    return folder


def test_mms_is_checked_with_the_weights_of_the_clips_language(tmp_path, mms):
    for language, clip in (("eng", "en_6"), ("por", "pt_1")):
        done = equiv(
            tmp_path, "export", "--no-probes", "--model", mms, "--clips", write_clips(tmp_path, clip), "--out", language
        )
        assert done.status == 0, done.output
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "por" / "onnx").target_lang == "por"

    def outcome(export):
        return check(tmp_path, "--no-probes", model=mms, clips="clips.jsonl", onnx=f"{export}/onnx", pipelines="onnx")

    right = outcome("por")
    assert right.status == 0 and any(map(str.isupper, right.suite.pipelines["onnx"].cases["pt_1"].text))
    assert outcome("eng").causes == [("onnx", "encoder")]


@pytest.mark.parametrize(
    ("clips", "cause"), [(["en_6", "pt_1"], "a suite for each language"), (["uk_1"], "no language 'uk'")]
)
def test_mms_refuses_languages_that_it_cannot_apply(tmp_path, mms, clips, cause):
    outcome = check(tmp_path, model=mms, clips=write_clips(tmp_path, *clips))
    assert outcome.status == 2 and cause in outcome.output


@pytest.mark.parametrize(
    ("kind", "source", "target", "setting"),
    [
        ("nllb", "spa_Latn", "fra_Latn", "forced_bos_token_id"),
        ("m2m_100", "es", "__fr__", "forced_bos_token_id"),
        ("mbart50", "es_XX", "fr_XX", "forced_bos_token_id"),
        ("mbart", "es_XX", "fr_XX", "decoder_start_token_id"),
    ],
)
def test_a_translation_model_is_told_both_languages(tmp_path, kind, source, target, setting):
    folder = build(kind, tmp_path)["model"]
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.src_lang = source
    told = {setting: tokenizer.convert_tokens_to_ids(target)}
    expected = model.generate(**tokenizer("el gato.", return_tensors="pt"), **told)[0].tolist()
    shutil.copytree(tmp_path / "model", tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")

    def outcome(language):
        row = {"id": "cat", "source_text": "el gato.", "source_lang": "es", "target_lang": language}
        clips = write_rows(tmp_path / "t.jsonl", [row])
        return check_here(tmp_path, model="model", merged="merged", clips=clips, pipelines="merged,manual")

    done = outcome("fr")
    assert done.result.verdict == "pass", (done.result.error, done.findings)
    case = done.result.golden.cases["cat"]
    assert case.prompt + case.tokens == expected
    assert "knows no language 'tlh'" in outcome("tlh").result.error


def test_marian_with_separate_vocabularies(tmp_path):
    model = shutil.copytree(MODELS / "marian-mini", tmp_path / "model")
    vocabulary = json.loads((model / "vocab.json").read_bytes())
    (model / "target_vocab.json").write_text(json.dumps(vocabulary))
    (model / "vocab.json").write_text(json.dumps(vocabulary | {f"▁word{i}": 208 + i for i in range(40)}))
    update_json(model / "tokenizer_config.json", separate_vocabs=True)
    changes = {"vocab_size": 248, "decoder_vocab_size": 208, "share_encoder_decoder_embeddings": False}
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(model, tie_word_embeddings=False, **changes)
    separate = transformers.AutoModelForSeq2SeqLM.from_config(config)
    separate.generation_config = transformers.GenerationConfig.from_pretrained(model, max_length=8)
    separate.save_pretrained(model)
    merged = shutil.copytree(model, tmp_path / "merged")
    flags = {
        "model": model,
        "merged": merged,
        "clips": write_rows(tmp_path / "t.jsonl", our_rows("es_1")),
        "pipelines": "merged,manual",
    }
    assert (right := check(tmp_path, **flags)).status == 0, right.output

    with edited_json(merged / "target_vocab.json") as table:
        table["t"], table["y"] = table["y"], table["t"]
    assert "the target vocabulary differs" in check(tmp_path, "--no-probes", **flags).output
