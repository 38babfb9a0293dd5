"""Other tools' exports pass when they are right, and fail at the right stage when they are not."""

import json
import shutil

import numpy as np
import onnx
import pytest
import soundfile
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks.faults.edits import replace_text, scale
from devkit.projects import CLIPS, MODELS, update_json, write_suite
from harness.errors import CannotCheckError
from harness.graphs.discovery import choose_graphs
from harness.graphs.onnx_files import session_options
from tests.artefacts import speech_llm
from tests.artefacts.hand_made import marian_one_graph, moonshine_two_graphs, onnx_asr_wav2vec2
from tests.artefacts.optimum import optimum_export, optimum_whisper
from tests.artefacts.sherpa import metadata, sherpa_whisper, write_tokens
from tests.artefacts.suites import SPLIT, WHISPER, gate, message, verdicts
from tests.artefacts.surgery import batch_of_one, copy_of, edit_graph, late_by_one, rename, retype
from tests.gate import equiv


def folders(**paths):
    return {name: {"onnx": path} for name, path in paths.items()}


def changed(source, target, graph, *changes):
    edit_graph(shutil.copytree(source, target) / graph, *changes)
    return target


def test_optimum_whisper_passes_with_probes(tmp_path):
    # The folder holds a split and a merged decoder, and both are run.
    extra = {"all": {"onnx": optimum_whisper(), "client": "onnx-asr"}}
    outcome = gate(tmp_path, WHISPER, ["en_6"], extra, True, generate={"max_new_tokens": 12})
    assert outcome.status == 0, outcome.output
    pipelines = outcome.suite.pipelines
    assert pipelines["all"].not_checked == []
    assert pipelines["all+onnx-asr"].cases["en_6"].text == pipelines["native"].cases["en_6"].text


def test_session_options_reach_onnx_runtime(tmp_path, exported):
    given = {
        "plain": {"graph_optimization_level": "ORT_DISABLE_ALL", "session.disable_prepacking": True},
        "typo": {"x": 1},
    }
    extra = {name: {"onnx": exported("marian-mini") / "onnx", "runtime_options": one} for name, one in given.items()}
    outcome = gate(tmp_path, MODELS / "marian-mini", ["es_1"], extra)
    assert verdicts(outcome) == {"plain": "pass", "typo": "error"}
    assert "using graph_optimization_level=ORT_DISABLE_ALL" in outcome.output
    assert session_options(given["plain"]).get_session_config_entry("session.disable_prepacking") == "1"


def test_other_names_for_the_cross_cache_and_what_a_frozen_batch_leaves_unchecked(tmp_path, exported):
    right = shutil.copytree(exported("marian-mini") / "onnx", tmp_path / "right")
    for file in right.glob("*coder.onnx"):
        graph = onnx.load(file).graph
        names = {value.name: value.name.replace(".encoder.", ".cross.") for value in (*graph.input, *graph.output)}
        edit_graph(file, rename(**names))
    wrong = shutil.copytree(right, tmp_path / "wrong")
    scale(wrong / "encoder.onnx", "present.0.cross.value", 1.5)
    single = changed(right, tmp_path / "single", "encoder.onnx", batch_of_one)
    outcome = gate(tmp_path, MODELS / "marian-mini", ["es_1"], folders(right=right, wrong=wrong, single=single), True)
    assert verdicts(outcome) == {"right": "pass", "wrong": "encoder", "single": "pass"}
    assert "single: probe:batch did not count: the graphs declare no batch axis" in outcome.output


def test_each_part_of_an_optimum_folder_is_a_layout(tmp_path):
    source = optimum_whisper()
    hidden_fault = copy_of(source, tmp_path / "fault", *SPLIT, "decoder_model_merged")
    edit_graph(hidden_fault / "decoder_with_past_model.onnx", late_by_one)
    retyped = copy_of(source, tmp_path / "retyped", "encoder_model", "decoder_model_merged")
    flag = retype(
        "use_cache_branch", "bool", "axis = Constant <value_ints = [0]> () inner = Unsqueeze (use_cache_branch, axis)"
    )
    ids = retype("input_ids", "int32[batch, tokens]", "inner = Cast <to = 7> (input_ids)")
    edit_graph(retyped / "decoder_model_merged.onnx", flag, ids)
    unbanned = copy_of(source, tmp_path / "unbanned", *SPLIT)
    update_json(unbanned / "generation_config.json", suppress_tokens=[])
    extra = folders(
        uncached=copy_of(source, tmp_path / "uncached", *SPLIT[:2]),
        half=copy_of(source, tmp_path / "half", *SPLIT[::2]),
        retyped=retyped,
        fault=hidden_fault,
        unbanned=unbanned,
    )
    outcome = gate(tmp_path, WHISPER, ["en_6"], extra)
    assert verdicts(outcome) == {
        "uncached": "pass",
        "half": "error",
        "retyped": "pass",
        "fault": "step",
        "unbanned": "rules",
    }
    assert "decoder_with_past_model.onnx" in message(outcome, "fault")


def test_a_hub_id_with_graphs_in_a_subfolder_and_external_data(tmp_path, monkeypatch):
    repository, commit = tmp_path / "hub" / "models--someone--whisper", "0" * 40
    snapshot = copy_of(optimum_whisper(), repository / "snapshots" / commit)
    for folder in (snapshot / "onnx", repository / "blobs", repository / "refs"):
        folder.mkdir()
    (repository / "refs" / "main").write_text(commit)
    for name in (f"{graph}.onnx" for graph in SPLIT):
        model = onnx.load(optimum_whisper() / name)
        onnx.save(model, snapshot / "onnx" / name, save_as_external_data=True, location=f"{name}_data")
    for number, file in enumerate(sorted((snapshot / "onnx").iterdir())):
        file.rename(repository / "blobs" / str(number))
        file.symlink_to(f"../../../blobs/{number}")
    (snapshot / "onnx" / "encoder_model_q4.onnx").write_text("another variant, which is never opened")
    model = snapshot_download(WHISPER, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    outcome = gate(tmp_path, model, ["en_6"], folders(hub="someone/whisper"))
    assert outcome.status == 0, outcome.output


@pytest.mark.parametrize(("beams", "probes"), [(1, True), (4, False)])
@pytest.mark.slow
def test_optimum_t5(tmp_path, beams, probes):
    extra = folders(optimum=optimum_export("google-t5/t5-small", "text2text-generation-with-past"))
    settings = {"prompt": "translate English to German: ", "generate": {"num_beams": beams, "max_new_tokens": 10}}
    outcome = gate(tmp_path, "google-t5/t5-small", ["es_1"], extra, probes, **settings)
    assert outcome.status == 0, outcome.output


@pytest.mark.slow
def test_optimum_wav2vec2(tmp_path):
    model = "facebook/wav2vec2-base-960h"
    outcome = gate(tmp_path, model, ["en_6"], folders(optimum=optimum_export(model, "automatic-speech-recognition")))
    assert outcome.status == 0, outcome.output


@pytest.mark.slow
def test_wav2vec2_passes_on_digital_zeros_after_speech_and_a_fault_there_does_not(tmp_path):
    model = "facebook/wav2vec2-base-960h"
    right = optimum_export(model, "automatic-speech-recognition")
    speech = soundfile.read(CLIPS / "uk_2.flac")[0][:48000]
    soundfile.write(tmp_path / "padded.wav", np.r_[speech, np.zeros(80000)], 16000)
    wrong = changed(
        right, tmp_path / "wrong", "model.onnx", retype("input_values", "float[b, n]", "inner = Tanh (input_values)")
    )
    write_suite(
        tmp_path, model=model, clips="padded.wav", pipelines=["right", "wrong"], extra=folders(right=right, wrong=wrong)
    )
    outcome = equiv(tmp_path, "check", "--update", "--no-probes")
    assert outcome.causes == [("wrong", "encoder")]
    assert outcome.suite.pipelines["right"].cases["padded"].tolerance < 0.05


def test_two_graphs_without_a_cache_or_configs(tmp_path):
    right = moonshine_two_graphs(tmp_path / "right")
    renamed = changed(right, tmp_path / "renamed", "encoder.onnx", rename(encoder_hidden_states="memory"))
    edit_graph(renamed / "decoder.onnx", rename(encoder_hidden_states="memory"))
    squashed = retype("input_values", "float[1, n]", "inner = Tanh (input_values)")
    extra = folders(
        right=right,
        renamed=renamed,
        wrong=changed(right, tmp_path / "wrong", "encoder.onnx", squashed),
        unknown=changed(right, tmp_path / "unknown", "decoder.onnx", rename(input_ids="mystery")),
    )
    outcome = gate(tmp_path, MODELS / "moonshine-mini", ["en_6"], extra, probes=True)
    assert verdicts(outcome) == {"right": "pass", "renamed": "pass", "wrong": "encoder", "unknown": "error"}
    assert "tokenizer: the reference's was borrowed" in outcome.suite.pipelines["right"].not_checked[0]
    assert "decoder.onnx: mystery, encoder_hidden_states" in message(outcome, "unknown")


def test_one_graph_with_four_inputs_under_beam_search(tmp_path):
    right = marian_one_graph(tmp_path / "right")
    ones = "one = Constant <value_int = 1> () inner = Max (attention_mask, one)"
    extra = folders(
        right=right,
        single=changed(right, tmp_path / "single", "model.onnx", batch_of_one),
        unmasked=changed(right, tmp_path / "unmasked", "model.onnx", retype("attention_mask", "int64[b, t]", ones)),
    )
    outcome = gate(tmp_path, MODELS / "marian-mini", ["es_1", "es_2"], extra, probes=True)
    assert verdicts(outcome) == {"right": "pass", "single": "pass", "unmasked": "prefill"}
    assert outcome.findings[0].cases == ["probe:batch"]


def test_speech_llm_layouts(tmp_path, exported):
    ours = exported("granite-mini") / "onnx"
    asr = speech_llm.onnx_asr_layout(ours, tmp_path / "asr")
    extra = folders(
        asr=asr,
        raw=speech_llm.with_raw_audio(asr, tmp_path / "raw"),
        symmetric=speech_llm.with_raw_audio(asr, tmp_path / "symmetric", periodic=False),
        js=speech_llm.transformers_js_layout(ours, tmp_path / "js", takes_positions=True),
        js_bare=speech_llm.transformers_js_layout(ours, tmp_path / "js_bare", takes_positions=False),
    )
    grouped = speech_llm.as_with_group_query_attention
    extra |= folders(grouped=changed(tmp_path / "js", tmp_path / "grouped", "onnx/decoder_model_merged.onnx", grouped))
    outcome = gate(tmp_path, MODELS / "granite-mini", ["en_6"], extra, probes=True)
    assert outcome.suite.pipelines["grouped"].cases["probe:batch"].status == "not applicable"
    assert verdicts(outcome) == dict.fromkeys(extra, "pass") | {"symmetric": "encoder"}

    faults = {name: shutil.copytree(asr, tmp_path / name) for name in ("prompt", "rules", "text")}
    update_json(
        faults["prompt"] / "config.json",
        prompt_prefix_ids=json.loads((asr / "config.json").read_text())["prompt_prefix_ids"][1:],
    )
    update_json(faults["rules"] / "config.json", eos_token_ids=[0, 1])
    update_json(faults["text"] / "vocab.json", a=10**6)
    restart = retype(
        "position_ids", "int64[b, s]", "least = ReduceMin (position_ids) inner = Sub (position_ids, least)"
    )
    faults["step"] = changed(tmp_path / "js", tmp_path / "restarts", "onnx/decoder_model_merged.onnx", restart)
    outcome = gate(tmp_path, MODELS / "granite-mini", ["en_6"], folders(**faults))
    assert verdicts(outcome) == {stage: stage for stage in faults}


def fix_frames(model):
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_value = 3000


@pytest.mark.slow
def test_sherpa_whisper(tmp_path):
    right = sherpa_whisper(WHISPER, tmp_path / "right")
    early = "one = Constant <value_int = 1> () later = Min (offset, one) inner = Add (offset, later)"
    tokens = shutil.copytree(right, tmp_path / "tokens") / "tiny-tokens.txt"
    tokens.write_text(tokens.read_text().replace("IQ== 0\n", "Pw== 0\n", 1))
    late = changed(right, tmp_path / "offset", "tiny-decoder.onnx", retype("offset", "int64[1]", early))
    edit_graph(late / "tiny-decoder.onnx", lambda model: model.graph.input.append(model.graph.input.pop(0)))
    extra = folders(
        right=right,
        tokens=tokens.parent,
        task=changed(right, tmp_path / "task", "tiny-encoder.onnx", metadata(sot_sequence="50258,50259,50358")),
        bare=changed(right, tmp_path / "bare", "tiny-encoder.onnx", lambda model: model.ClearField("metadata_props")),
        fixed=changed(right, tmp_path / "fixed", "tiny-encoder.onnx", fix_frames),
        order=changed(right, tmp_path / "order", "tiny-decoder.onnx", lambda model: model.graph.input.reverse()),
        offset=late,
    )
    extra["right"]["client"] = extra["fixed"]["client"] = "sherpa-onnx"
    outcome = gate(tmp_path, WHISPER, ["en_2"], extra)
    assert verdicts(outcome) == {
        **{"right": "pass", "tokens": "text", "task": "prompt", "bare": "prompt", "fixed": "encoder"},
        **{"order": "prefill", "offset": "step", "right+sherpa-onnx": "pass", "fixed+sherpa-onnx": "text"},
    }
    assert "metadata lacks sot" in message(outcome, "bare") and "1,100 frames" in message(outcome, "fixed")
    assert "it gives no text" in message(outcome, "fixed+sherpa-onnx")
    pipelines = outcome.suite.pipelines
    assert pipelines["right+sherpa-onnx"].cases["en_2"].text == pipelines["native"].cases["en_2"].text


def test_sherpa_moonshine(tmp_path):
    model = MODELS / "moonshine-mini"
    export = optimum_export(model, "automatic-speech-recognition-with-past")
    (right := tmp_path / "right").mkdir()
    for name in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        shutil.copy(export / name, right)
    tokenizer = AutoTokenizer.from_pretrained(model)
    write_tokens(tokenizer, len(tokenizer), right / "tokens.txt")
    replace_text(shutil.copytree(right, tmp_path / "tokens") / "tokens.txt", "IQ== 3\n", "Pw== 3\n")
    extra = {"right": {"onnx": right, "client": "sherpa-onnx"}, "tokens": {"onnx": "tokens"}}
    outcome = gate(tmp_path, model, ["en_6"], extra)
    assert verdicts(outcome) == {"right": "pass", "tokens": "text", "right+sherpa-onnx": "pass"}, outcome.output
    assert outcome.suite.pipelines["right+sherpa-onnx"].cases["en_6"].text == "ten of clubs"


def test_onnx_asr_gives_wav2vec2_raw_audio_and_reads_vocab_txt(tmp_path):
    right = onnx_asr_wav2vec2(tmp_path / "right")
    extra = folders(right=right, unnormalised=onnx_asr_wav2vec2(tmp_path / "unnormalised", normalises=False))
    for name, old, new in (("blank", "<blk>", "<pad>"), ("space", "▁", "|"), ("letter", "\nq ", "\nz ")):
        replace_text(shutil.copytree(right, tmp_path / name) / "vocab.txt", old, new)
    update_json(shutil.copytree(right, tmp_path / "cut") / "config.json", subsampling_factor=2000)
    extra |= {name: {"onnx": name} for name in ("blank", "space", "letter", "cut")}
    outcome = gate(tmp_path, MODELS / "wav2vec2-mini", ["en_6"], extra, probes=True)
    assert verdicts(outcome) == dict.fromkeys(extra, "text") | {
        "right": "pass",
        "unnormalised": "encoder",
        "cut": "encoder",
    }
    assert "onnx-asr needs <blk>" in message(outcome, "blank")


@pytest.mark.parametrize(
    ("names", "variant", "chosen"),
    [
        ("encoder encoder_fp16 decoder decoder_q4", None, "encoder decoder"),
        ("encoder encoder_fp16 decoder decoder_q4", "q4", "encoder decoder_q4"),
        ("model model_int8 model_uint8 model_quantized", "int8", "model_int8"),
        ("model model_int8 model_quantized", "q8", "model_quantized"),
        ("tiny-encoder.int8 tiny-decoder.int8", None, "tiny-encoder.int8 tiny-decoder.int8"),
        ("encoder_model decoder_model decoder_model_merged_q4", None, "encoder_model decoder_model"),
        ("model model_O2", "O2", "model_O2"),
    ],
)
def test_a_variant_picks_one_file_for_each_graph(tmp_path, names, variant, chosen):
    files = [tmp_path / "onnx" / f"{name}.onnx" for name in names.split()]
    assert {file.stem for file in choose_graphs(tmp_path, files, variant)} == set(chosen.split())


@pytest.mark.parametrize(("variant", "said"), [("q4", "it has fp16, int8"), (None, "Choose one with `variant`")])
def test_a_missing_or_unclear_variant_is_an_error(tmp_path, variant, said):
    with pytest.raises(CannotCheckError, match=said):
        choose_graphs(tmp_path, [tmp_path / "model_fp16.onnx", tmp_path / "model_int8.onnx"], variant)
