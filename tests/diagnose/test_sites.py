"""The first module that differs, what to keep in float, and fp16's range."""

import shutil

import numpy as np
import onnx
import onnx.parser
import pytest
import transformers
from onnx import numpy_helper
from onnxruntime import quantization

from devkit.converters import to_ctranslate2, to_openvino
from devkit.graphs import edited_model
from devkit.planting import fuse, plant, plant_in, readers, scramble
from devkit.projects import MODELS, update_json
from tests.artefacts.optimum import optimum_export
from tests.artefacts.quantised import add_variant
from tests.artefacts.suites import gate, message, verdicts
from tests.artefacts.surgery import copy_of

MARIAN = MODELS / "marian-mini"
GRAPHS = ("encoder", "embed_tokens", "decoder")
ENCODER, DECODER = "model.encoder.layers.", "model.decoder.layers."
COSTLY = f"{ENCODER}1.fc1"
# With the fault, and what is said of it.
PLANTED = {
    "rounded": ("encoder", f"{ENCODER}1.fc1", "rounded to bf16"),
    "transposed": ("decoder", f"{DECODER}0.encoder_attn.q_proj", "Its weight is transposed"),
    "zeroed": ("decoder", f"{DECODER}1.fc2", "all zeros"),
    "epsilon": ("encoder", f"{ENCODER}0.final_layer_norm", "an epsilon of 0.01, not 1e-05"),
    "extra node": ("decoder", f"{DECODER}0.self_attn_layer_norm", "which the model does not have"),
}


def coarsen(file, node_name):
    """Leaves one quantised weight a few levels."""
    with edited_model(file) as model:
        makers = {name: node for node in model.graph.node for name in node.output}
        names = [node_name + suffix for suffix in ("", "_quant", "_Q8")]
        name = next(node for node in model.graph.node if node.name in names).input[1]
        name = makers[name].input[0] if name in makers else name
        tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
        values = numpy_helper.to_array(tensor)
        tensor.CopyFrom(numpy_helper.from_array(values // 32 * 32 + 16, name))


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        ids = np.arange(2, 200).reshape(-1, 1, 11)
        self.feeds = ({"input_ids": row, "attention_mask": np.ones_like(row)} for row in ids)

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(scope="module")
def model():
    return transformers.MarianMTModel.from_pretrained(MARIAN)


@pytest.fixture(scope="module")
def outcome(exported, model, tmp_path_factory):
    folder, extra = tmp_path_factory.mktemp("sites"), {}

    def copy(name, **settings):
        extra[name] = {"onnx": folder / name, **settings}
        return copy_of(exported("marian-mini") / "onnx", folder / name, *GRAPHS)

    for kind, (graph, module, _) in PLANTED.items():
        plant_in(file := copy(kind) / f"{graph}.onnx", model, module, kind)
        scramble(file)
    plant_in(copy("two") / "encoder.onnx", model, f"{ENCODER}0.fc2", "scaled")
    plant_in(folder / "two" / "decoder.onnx", model, f"{DECODER}1.fc1", "noisy")
    fuse(folder / "two" / "encoder.onnx")
    extra["openvino"] = {"openvino": to_openvino(folder / "zeroed", folder / "ir")}

    extra["checkpoint"] = {"merged": shutil.copytree(MARIAN, folder / "checkpoint")}
    update_json(folder / "checkpoint" / "config.json", activation_function="relu")
    converted = to_ctranslate2(MARIAN, folder / "ct2", change=lambda m: m.get_submodule(COSTLY).weight.mul_(1.1))
    extra["ctranslate2"] = {"ctranslate2": converted}

    # The two changes cancel, so only the tensor between them is large.
    encoder = copy("overflow", precision="fp16", variant="fp16") / "encoder.onnx"
    with edited_model(encoder) as graph:
        node = next(reader.node for reader in readers(graph, model) if reader.module == COSTLY)
        graph.graph.initializer.append(numpy_helper.from_array(np.float32(250), "large"))
        steps = [("Mul", "a", "b"), ("Mul", "b", "c"), ("Div", "c", "d"), ("Div", "d", node.output[0])]
        node.output[0], place = "a", list(graph.graph.node).index(node) + 1
        for operator, source, result in reversed(steps):
            graph.graph.node.insert(place, onnx.helper.make_node(operator, [source, "large"], [result], f"to {result}"))
    add_variant(encoder.parent, "fp16", "encoder", "decoder")
    add_variant(copy("half", precision="fp16", variant="fp16"), "fp16", "encoder", "decoder")

    for variant in ("quantized", "int8", "quant"):
        encoder = copy(variant, precision="int8", variant=variant, max_kl=1e-7) / "encoder.onnx"
        if variant == "quant":
            quantization.quantize_static(
                encoder, encoder.with_stem("encoder_quant"), Calibration(), op_types_to_quantize=["MatMul"]
            )
        else:
            add_variant(encoder.parent, variant, "encoder")
        coarsen(encoder.with_stem(f"encoder_{variant}"), costly_node(encoder, model))
    return gate(folder, MARIAN, ["es_1"], extra, diagnosis=True, max_wer_increase=1.0)


def costly_node(file, model):
    return next(reader.node.name for reader in readers(onnx.load(file), model) if reader.module == COSTLY)


def finding_of(outcome, pipeline):
    return next(finding for finding in outcome.findings if finding.pipeline == pipeline)


@pytest.mark.parametrize("kind", PLANTED)
def test_the_module_and_the_cause_are_found_without_names(outcome, kind):
    (graph, module, cause), finding = PLANTED[kind], finding_of(outcome, kind)
    assert (finding.site.module, finding.site.file, finding.site.second) == (module, f"{graph}.onnx", None)
    assert f"First in {module} (node {finding.site.node} of {graph}.onnx)" in outcome.output
    assert cause in finding.message
    errors = {error.module: error.over_noise for error in finding.site.errors}
    assert errors[f"{ENCODER}0.fc1"] < finding.site.threshold < errors[module]


def test_a_second_fault_is_named_after_the_first(outcome):
    site = finding_of(outcome, "two").site
    assert (site.module, site.second.module) == (f"{ENCODER}0.fc2", f"{DECODER}1.fc1")
    assert "scaled by 1.02" in site.cause


def test_other_runtimes_have_sites(outcome):
    sites = {name: finding_of(outcome, name).site for name in ("openvino", "checkpoint", "ctranslate2")}
    assert {name: site.module for name, site in sites.items()} == {
        "openvino": PLANTED["zeroed"][1],
        "checkpoint": f"{ENCODER}0.activation_fn",
        "ctranslate2": COSTLY,
    }
    assert sites["checkpoint"].cause == "It computes ReLU."


def test_an_overflow_that_the_processor_hides_fails_fp16(outcome):
    finding = finding_of(outcome, "overflow")
    assert (finding.code, finding.stage, finding.site.module) == ("overflow", "encoder", COSTLY)
    assert "node to c of encoder_fp16.onnx reaches" in finding.message
    assert outcome.suite.pipelines["overflow"].measures["mean KL"] < 1e-4
    assert verdicts(outcome)["half"] == "pass", message(outcome, "half")


@pytest.mark.parametrize("variant", ["quantized", "int8", "quant"], ids=["dynamic", "MatMulNBits", "QDQ"])
def test_the_costliest_quantised_node_comes_first(outcome, exported, model, variant):
    finding, node = finding_of(outcome, variant), costly_node(exported("marian-mini") / "onnx" / "encoder.onnx", model)
    worst = finding.keep_in_float[0]
    assert (worst.module, worst.node, worst.file) == (COSTLY, node, f"encoder_{variant}.onnx")
    assert worst.kl < outcome.suite.pipelines[variant].measures["mean KL"] / 2
    # A block of MatMulNBits is padded to its full size.
    assert worst.added_bytes == 96 * (4 * 48 - (64 if variant == "int8" else 48))
    assert "other operators" not in finding.message
    assert f'nodes_to_exclude=["{node}"' in finding.message


def test_a_fault_in_the_cached_branch_of_a_merged_decoder(tmp_path):
    weights, module = MODELS / "moonshine-mini", "model.decoder.layers.1.self_attn.o_proj"
    export = optimum_export(weights, "automatic-speech-recognition-with-past")
    decoder = copy_of(export, tmp_path / "dist", "encoder_model", "decoder_model_merged") / "decoder_model_merged.onnx"
    with edited_model(decoder) as graph:
        cached = onnx.helper.get_node_attr_value(graph.graph.node[-1], "then_branch")
        every = readers(graph, transformers.AutoModelForSpeechSeq2Seq.from_pretrained(weights))
        plant(graph, next(one for one in every if one.module == module and one.graph == cached), "scaled")
    scramble(decoder)
    (finding,) = gate(tmp_path, weights, ["en_6"], {"branch": {"onnx": "dist"}}, diagnosis=True).findings[:1]
    assert (finding.stage, finding.site.module, finding.site.file) == ("step", module, decoder.name)
    assert (finding.site.cause, finding.site.second) == ("Its weight is the trained one, scaled by 1.02.", None)


def test_a_graph_that_is_wrong_only_when_optimised(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 18, "com.microsoft" : 1]>
    g (float[1, 16000] audio) => (float[1, 16000] y) {
        gain = Constant<value = float {20}>()  x = Mul(audio, gain)  rest = com.microsoft.Gelu(x)
        plain = Relu(x)  y = Sub(rest, plain)
    }"""
    onnx.save(onnx.parser.parse_model(text), file := tmp_path / "gelu.onnx")
    extra = {"fast": {"onnx": file, "runtime_options": {"optimization.enable_gelu_approximation": True}}}
    finding = gate(tmp_path, file, ["en_6"], extra, diagnosis=True).findings[0]
    assert "right with ONNX Runtime's graph optimisations off" in finding.message
    assert finding.site is None
