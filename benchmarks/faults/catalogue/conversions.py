"""Faults in folders converted for CTranslate2 and OpenVINO."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import peft

from benchmarks.faults import edits
from benchmarks.faults.making import write_mild_adapter
from benchmarks.faults.subjects import MARIAN, TUNED, WHISPER
from benchmarks.faults.trial import Bench, Kind
from devkit.converters import change_constant, to_ctranslate2, to_openvino
from devkit.projects import edited_json, update_json
from tests.artefacts.optimum import optimum_whisper

in_ctranslate2 = Kind("CTranslate2")
in_openvino = Kind("OpenVINO")
change = Kind("harmless")
RARE_IDS = slice(40000, 40100)


def _declare_int8(bench: Bench) -> None:
    """With room for WER, so that only the numbers can fail it."""
    bench.keys |= {"precision": "int8", "max_wer_increase": 1.0}


def _converted(
    bench: Bench, strength: float = 1.0, int8: bool = False, edit: Callable[[Any], object] | None = None
) -> Path:
    def merge_and_edit(model: Any) -> None:
        if bench.subject.adapter:
            tuned = peft.PeftModel.from_pretrained(model, bench.subject.adapter)
            for layer in tuned.modules():
                if isinstance(layer, peft.tuners.lora.LoraLayer):
                    layer.scaling["default"] *= strength
            tuned.merge_and_unload()
        if edit:
            edit(model.model)

    if int8:
        _declare_int8(bench)
    bench.keys["ctranslate2"] = str(folder := bench.folder / "ct2")
    return to_ctranslate2(bench.subject.model, folder, "int8" if int8 else None, merge_and_edit)


@in_ctranslate2(TUNED, "prefill", says="scaled by 1.02")
def ct2_adapter_two_percent_off(bench: Bench) -> None:
    _converted(bench, strength=1.02)


@in_ctranslate2(TUNED, "prefill", says="the adapter is missing")
def ct2_adapter_lost(bench: Bench) -> None:
    _converted(bench, strength=0)


@in_ctranslate2(TUNED, "prefill", says="the adapter is missing")
def ct2_adapter_lost_behind_int8(bench: Bench) -> None:
    _converted(bench, strength=0, int8=True)


@in_ctranslate2(WHISPER, "prefill", says="the adapter is missing")
def ct2_mild_adapter_lost_behind_int8(bench: Bench) -> None:
    _converted(bench, int8=True)
    adapter = write_mild_adapter(bench.folder / "adapter")
    bench.keys |= {"model": WHISPER.model, "adapter": str(adapter), "pipelines": ["ctranslate2"]}


@in_ctranslate2(TUNED, "prefill", says="delta is there, scaled by")
def ct2_adapter_doubled_behind_int8(bench: Bench) -> None:
    _converted(bench, strength=2, int8=True)


@in_ctranslate2(TUNED, "encoder")
def ct2_encoder_matrix_half_a_percent_off(bench: Bench) -> None:
    _converted(bench, edit=lambda model: model.encoder.layers[2].fc1.weight.mul_(1.005))


@in_ctranslate2(TUNED, "prefill")
def ct2_decoder_matrix_half_a_percent_off(bench: Bench) -> None:
    _converted(bench, edit=lambda model: model.decoder.layers[1].encoder_attn.out_proj.weight.mul_(1.005))


@in_ctranslate2(TUNED, "encoder", says="layers.2.fc1.weight (scaled by 1.005)")
def ct2_encoder_matrix_half_a_percent_off_behind_int8(bench: Bench) -> None:
    _converted(bench, int8=True, edit=lambda model: model.encoder.layers[2].fc1.weight.mul_(1.005))


@in_ctranslate2(TUNED, "prefill", says="layers.0.final_layer_norm.weight (scaled by 1.03)")
def ct2_norm_three_percent_off_behind_int8(bench: Bench) -> None:
    _converted(bench, int8=True, edit=lambda model: model.decoder.layers[0].final_layer_norm.weight.mul_(1.03))


@in_ctranslate2(TUNED, "embed", says="100 of")
def ct2_embeddings_wiped_behind_int8(bench: Bench) -> None:
    _converted(bench, int8=True, edit=lambda model: model.decoder.embed_tokens.weight[RARE_IDS].zero_())


@in_ctranslate2(TUNED, "step", says="position table")
def ct2_late_positions_wiped(bench: Bench) -> None:
    _converted(bench, edit=lambda model: model.decoder.embed_positions.weight[200:].zero_())


@in_ctranslate2(TUNED, "encoder", says='precision = "int8"')
def ct2_int8_not_declared(bench: Bench) -> None:
    _converted(bench, int8=True)
    del bench.keys["precision"]


@in_ctranslate2(TUNED, "rules", says="suppress_tokens lacks 359")
def ct2_one_suppressed_id_missing(bench: Bench) -> None:
    with edited_json(_converted(bench) / "config.json") as config:
        config["suppress_ids"].remove(359)


@in_ctranslate2(TUNED, "rules", says="alignment_heads")
def ct2_default_alignment_heads(bench: Bench) -> None:
    update_json(_converted(bench) / "config.json", alignment_heads=[[i, j] for i in (2, 3) for j in range(6)])


@in_ctranslate2(TUNED, "prompt", says="lang_ids lacks 50357")
def ct2_one_language_missing(bench: Bench) -> None:
    with edited_json(_converted(bench) / "config.json") as config:
        config["lang_ids"].remove(50357)


@in_ctranslate2(TUNED, "text", says="vocabulary.json")
def ct2_two_vocabulary_entries_swapped(bench: Bench) -> None:
    with edited_json(_converted(bench) / "vocabulary.json") as tokens:
        tokens[40000], tokens[40001] = tokens[40001], tokens[40000]


@in_ctranslate2(TUNED, "features", says="n_fft")
def ct2_preprocessor_of_another_model(bench: Bench) -> None:
    update_json(_converted(bench) / "preprocessor_config.json", n_fft=512)


@in_ctranslate2(MARIAN, "embed", says="the embedding of <pad>")
def ct2_start_embedding_moved_in_training(bench: Bench) -> None:
    """Training has done so to the miniature, as it does to any Marian whose head is tied."""
    _converted(bench)


@change(TUNED)
def ct2_float32(bench: Bench) -> None:
    _converted(bench)


@change(TUNED)
def ct2_int8(bench: Bench) -> None:
    _converted(bench, int8=True)


def _exported(bench: Bench, *flags: str) -> Path:
    bench.keys["openvino"] = str(bench.folder / "ir")
    return shutil.copytree(optimum_whisper(*flags, runtime="openvino"), bench.folder / "ir")


def _wiped(table: np.ndarray) -> np.ndarray:
    table[RARE_IDS] = 0
    return table


@in_openvino(WHISPER, "encoder")
def ir_encoder_matrix_half_a_percent_off(bench: Bench) -> None:
    change_constant(_exported(bench) / "openvino_encoder_model.xml", "layers.2.fc1.weight", lambda x: x * 1.005)


@in_openvino(WHISPER, "prefill")
def ir_decoder_matrix_half_a_percent_off(bench: Bench) -> None:
    change_constant(_exported(bench) / "openvino_decoder_model.xml", "layers.1.fc2.weight", lambda x: x * 1.005)


@in_openvino(WHISPER, "step")
def ir_late_positions_wiped(bench: Bench) -> None:
    early = (np.arange(448) < 200)[:, None]
    change_constant(_exported(bench) / "openvino_decoder_model.xml", "embed_positions.weight", lambda x: x * early)


@in_openvino(WHISPER, "embed", says="100 of")
def ir_embeddings_wiped(bench: Bench) -> None:
    change_constant(_exported(bench) / "openvino_decoder_model.xml", "embed_tokens.weight", _wiped)


@in_openvino(WHISPER, "rules", says="suppress_tokens lacks 359")
def ir_one_suppressed_id_missing(bench: Bench) -> None:
    with edited_json(_exported(bench) / "generation_config.json") as config:
        config["suppress_tokens"].remove(359)


@in_openvino(TUNED, "prefill", says="the adapter is missing")
def ir_adapter_lost_behind_int8(bench: Bench) -> None:
    _exported(bench, "--weight-format", "int8")
    _declare_int8(bench)


@in_openvino(MARIAN, "encoder", says="compress_to_fp16")
def ir_compressed_by_default(bench: Bench) -> None:
    bench.keys["openvino"] = str(to_openvino(bench.pristine / "onnx", bench.folder / "ir", as_fp16=True))


@in_openvino(MARIAN, "encoder")
def ir_encoder_ignores_mask(bench: Bench) -> None:
    edits.ignore_mask(bench.onnx / "encoder.onnx", "attention_mask")
    bench.keys = {"openvino": str(to_openvino(bench.onnx, bench.folder / "ir"))}


@change(MARIAN)
def ir_from_onnx(bench: Bench) -> None:
    bench.keys["openvino"] = str(to_openvino(bench.pristine / "onnx", bench.folder / "ir"))


@change(WHISPER)
def ir_stateful(bench: Bench) -> None:
    _exported(bench)


@change(WHISPER)
def ir_int8_weights(bench: Bench) -> None:
    _exported(bench, "--weight-format", "int8")
    _declare_int8(bench)
