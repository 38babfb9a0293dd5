"""Changes that leave the model as it was, and must raise no alarm."""

import numpy as np
import onnx
import onnxruntime

from benchmarks.faults import edits, making
from benchmarks.faults.boards import Board, install_app, put_on_board
from benchmarks.faults.classifier import FRAME, classifier_and_copy
from benchmarks.faults.subjects import CLASSIFIER, CTC, GRANITE, MARIAN, MOONSHINE, QWEN, RECORDER, WHISPER
from benchmarks.faults.trial import Bench, Kind
from devkit.graphs import rename_tensors
from devkit.projects import edited_json

change = Kind("harmless")


def graphs_optimised(bench: Bench) -> None:
    for file in bench.onnx.glob("*.onnx"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(file)
        onnxruntime.InferenceSession(file.read_bytes(), options)


for subject in (GRANITE, QWEN, MOONSHINE, MARIAN, CTC):
    change(subject)(graphs_optimised)


@change(WHISPER)
def suppress_lists_reordered(bench: Bench) -> None:
    with edited_json(bench.onnx / "generation_config.json") as config:
        config["suppress_tokens"].reverse()
        config["begin_suppress_tokens"].reverse()


@change(QWEN)
def stop_ids_reordered(bench: Bench) -> None:
    edits.set_generation(bench.onnx, eos_token_id=[448, 0])


@change(MARIAN)
def ban_spelt_as_suppression(bench: Bench) -> None:
    edits.set_generation(bench.onnx, bad_words_ids=None, suppress_tokens=[207], eos_token_id=[0])


@change(MOONSHINE)
def limit_spelt_as_new_tokens(bench: Bench) -> None:
    edits.set_generation(bench.onnx, max_length=None, max_new_tokens=193)


@change(GRANITE)
def template_spelt_otherwise(bench: Bench) -> None:
    edits.replace_text(bench.onnx / "chat_template.jinja", "message.role", "message['role']")


@change(CTC)
def unused_preprocessor_setting(bench: Bench) -> None:
    edits.set_extractor(bench.onnx, exported_by="a tool")


@change(MOONSHINE)
def tensors_renamed(bench: Bench) -> None:
    for file in bench.onnx.glob("*.onnx"):
        with edits.graph_of(file) as graph:
            inner = {name for node in graph.node for name in node.output} - {value.name for value in graph.output}
            names = sorted(inner | {tensor.name for tensor in graph.initializer})
            rename_tensors(graph, {name: f"t{number}" for number, name in enumerate(names)})


@change(MARIAN)
def weights_in_sidecars(bench: Bench) -> None:
    for file in bench.onnx.glob("*.onnx"):
        onnx.save(onnx.load(file), file, save_as_external_data=True, location=f"{file.name}.data")


@change(MARIAN)
def scale_moved_between_graphs(bench: Bench) -> None:
    edits.scale(bench.onnx / "embed_tokens.onnx", "inputs_embeds", 4)
    edits.scale(bench.onnx / "decoder.onnx", "inputs_embeds", 0.25)


@change(GRANITE)
def audio_row_left_out(bench: Bench) -> None:
    edits.change_weights(bench.onnx / "embed_tokens.onnx", "weight", lambda table: table[:-1])


@change(GRANITE)
def eager_attention(bench: Bench) -> None:
    with edited_json(bench.merged / "config.json") as config:
        config["attn_implementation"] = "eager"


@change(GRANITE)
def weights_resharded(bench: Bench) -> None:
    (bench.merged / "model.safetensors").unlink()
    making.opened(bench.pristine / "merged")[1].save_pretrained(bench.merged, max_shard_size="200KB")


@change(GRANITE)
def merged_in_float64(bench: Bench) -> None:
    model = making.opened(GRANITE.folder)[1].double()
    making.merge_in_place(model)
    making.save_merged(bench, model.float())


@change(GRANITE)
def declared_bf16(bench: Bench) -> None:
    making.save_merged(bench, making.opened(bench.pristine / "merged")[1].bfloat16())
    bench.keys["precision"] = "bf16"


@change(CTC)
def training_only_weight_left_out(bench: Bench) -> None:
    with edits.tensors_of(bench.merged / "model.safetensors") as tensors:
        del tensors["wav2vec2.masked_spec_embed"]


@change(CTC)
def three_threads(bench: Bench) -> None:
    bench.keys |= {"model": CTC.model, "onnx": str(bench.onnx)}
    bench.environment["EQUIV_THREADS"] = "3"


@change(MARIAN)
def decoder_on_a_board(bench: Bench) -> None:
    put_on_board(bench, "decoder", Board)


@change(RECORDER)
def runtime_resamples_by_itself(bench: Bench) -> None:
    install_app(bench)


@change(CLASSIFIER)
def window_folded_into_the_dft(bench: Bench) -> None:
    file = classifier_and_copy(bench)
    edits.change_weights(file, "window", np.ones_like)
    # Of both the sines and the cosines.
    edits.change_weights(file, "sines", lambda matrix: np.hanning(FRAME + 1)[:-1, None] * matrix)
