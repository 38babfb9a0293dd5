"""Tables are compared row by row, wherever they are and however they are stored."""

import json
import shutil

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
import torch
from onnx import numpy_helper
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from transformers import MarianConfig, MarianMTModel, MarianTokenizer

from benchmarks.faults import making
from benchmarks.faults.catalogue.embeddings import MARIAN_TOKENS, change_table, swapped, wiped
from benchmarks.faults.edits import change_weights
from devkit.graphs import rename_tensors
from devkit.projects import MODELS, write_clips
from tests.artefacts.optimum import optimum_whisper
from tests.artefacts.suites import SPLIT, WHISPER, gate, message, verdicts
from tests.artefacts.surgery import copy_of, edit_graph
from tests.gate import equiv

MARIAN = MODELS / "marian-mini"
UNREAD = 200
"""An id that is neither in the sentence es_1 nor in its translation."""


def lookup_in(graph, tables):
    return next(node for node in graph.node if node.op_type == "Gather" and node.input[0] in tables)


def own_table(edit, branch=None):
    """Gives Whisper's lookup an edited copy of the table, which the head does not share."""

    def change(model):
        (table,) = (tensor for tensor in model.graph.initializer if list(tensor.dims) == [51865, 384])
        graph = onnx.helper.get_node_attr_value(model.graph.node[-1], branch) if branch else model.graph
        lookup_in(graph, [table.name]).input[0] = "t0"
        model.graph.initializer.append(numpy_helper.from_array(edit(numpy_helper.to_array(table)), "t0"))

    return change


def to_int4(file):
    quantiser = MatMulNBitsQuantizer(onnx.load(file), block_size=16, op_types_to_quantize=("Gather",))
    quantiser.process()
    assert any(node.op_type == "GatherBlockQuantized" for node in quantiser.model.model.graph.node)
    onnx.save(quantiser.model.model, file)


def test_tables_inside_optimum_decoders(tmp_path):
    source, merged = optimum_whisper(), "decoder_model_merged"
    extra = {}
    for branch in ("then_branch", "else_branch"):
        extra[branch] = {"onnx": copy_of(source, tmp_path / branch, "encoder_model", merged)}
        edit_graph(tmp_path / branch / f"{merged}.onnx", own_table(wiped(slice(30000, 41734)), branch))
    # Two rows that are closer to each other than the tolerance of int4.
    table = next(t for t in onnx.load(source / "decoder_model.onnx").graph.initializer if 51865 in t.dims)
    rows = numpy_helper.to_array(table)[30000:40000]
    gaps = np.linalg.norm(np.diff(rows, axis=0), axis=1) / np.linalg.norm(rows[1:], axis=1)
    near = 30000 + int(np.abs(gaps - 0.25).argmin())
    extra["int4"] = {"onnx": copy_of(source, tmp_path / "int4", *SPLIT), "precision": "int4"}
    to_int4(edit_graph(tmp_path / "int4" / f"{SPLIT[2]}.onnx", own_table(swapped(near, near + 1))))
    outcome = gate(tmp_path, WHISPER, ["en_6"], extra)
    assert verdicts(outcome) == dict.fromkeys(extra, "embed"), outcome.output
    for branch in ("then_branch", "else_branch"):
        assert f"{merged}.onnx differs from native's in 11,734 of 51,865 rows\nids 30000 (" in message(outcome, branch)
    assert f"of {SPLIT[2]}.onnx differs from native's in 2 of 51,865 rows\nids {near} (" in message(outcome, "int4")


def rewritten(nodes, **weights):
    """Replaces the lookup by nodes in ONNX's text syntax. Each of `weights` makes one from the table."""

    def change(model):
        graph = model.graph
        tables = {tensor.name: tensor for tensor in graph.initializer if tensor.dims[1:] == [MARIAN_TOKENS[1]]}
        lookup = lookup_in(graph, tables)
        table = tables[lookup.input[0]]
        added = onnx.parser.parse_graph(f"added () => () {{ {nodes} }}")
        rename_tensors(added, {"ids": lookup.input[1], "rows": lookup.output[0]})
        stored = [
            onnx.helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(make(values))))
            for values in [numpy_helper.to_array(table)]
            for name, make in weights.items()
        ]
        place = list(graph.node).index(lookup)
        joined = [*graph.node[:place], *stored, *added.node, *graph.node[place + 1 :]]
        others = [tensor for tensor in graph.initializer if tensor.name != table.name]
        graph.CopyFrom(onnx.helper.make_graph(joined, graph.name, graph.input, graph.output, others))

    return lambda file: edit_graph(file, change)


def row_steps(table):
    return np.abs(table).max(axis=1).clip(1e-6) / 127


def in_a_sidecar(file):
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights.data")


STORAGE = {
    "plain": ("fp32", lambda file: None),
    "sidecar": ("fp32", in_a_sidecar),
    "transposed": ("fp32", rewritten("w = Transpose(t)  rows = Gather(w, ids)", t=np.transpose)),
    "columns": (
        "fp32",
        rewritten("c = Gather <axis = 1> (t, ids)  rows = Transpose <perm = [1, 2, 0]> (c)", t=np.transpose),
    ),
    "scaled": ("fp32", rewritten("r = Gather(t, ids)  rows = Div(r, s)", t=lambda t: 3 * t, s=lambda _: np.float32(3))),
    "fp16": ("fp16", lambda file: onnx.save(convert_float_to_float16(onnx.load(file), keep_io_types=True), file)),
    "bf16": (
        "bf16",
        rewritten("w = Cast <to = 1> (t)  rows = Gather(w, ids)", t=lambda t: t.astype(ml_dtypes.bfloat16)),
    ),
    "dequantised after": ("int8", lambda file: quantize_dynamic(file, file, op_types_to_quantize=["Gather"])),
    "dequantised before": (
        "int8",
        rewritten(
            "w = DequantizeLinear <axis = 0> (t, s)  rows = Gather(w, ids)",
            t=lambda t: np.rint(t / row_steps(t)[:, None]).astype(np.int8),
            s=row_steps,
        ),
    ),
    "blocks": ("int4", to_int4),
}


def marian_copy(exported, folder, graph, edit):
    shutil.copytree(exported("marian-mini") / "onnx", folder)
    change_table(folder / graph, MARIAN_TOKENS, edit)
    return folder


def test_a_table_passes_however_it_is_stored_and_one_wrong_row_fails(tmp_path, exported):
    extra = {}
    for name, (precision, store) in STORAGE.items():
        for label, edit in ((name, np.copy), (f"{name} wiped", wiped([UNREAD]))):
            folder = marian_copy(exported, tmp_path / label, "encoder.onnx", edit)
            store(folder / "encoder.onnx")
            extra[label] = {"onnx": folder, "precision": precision}
    outcome = gate(tmp_path, MARIAN, ["es_1"], extra)
    assert verdicts(outcome) == {name: "embed" if "wiped" in name else "pass" for name in extra}, outcome.output
    token = {id_: token for token, id_ in json.loads((MARIAN / "vocab.json").read_bytes()).items()}[UNREAD]
    for name in STORAGE:
        assert outcome.suite.pipelines[name].not_checked == []
        said = f"encoder.onnx differs from native's in 1 of 208 rows\nids {UNREAD} ({token!r})"
        assert said in message(outcome, f"{name} wiped")


FAULTS = {
    "most": (wiped(slice(50, 200)), "differs from native's in 150 of 208 rows\nids 50 ("),
    "all": (lambda table: np.ones_like(table), "differs from native's in 208 of 208 rows"),
    "swapped": (swapped(190, UNREAD), "differs from native's in 2 of 208 rows\nids 190 ("),
    "doubled": (lambda table: np.r_[table[:50], 2 * table[50:200], table[200:]], "differs from native's in 150 of"),
    "nan": (lambda table: np.r_[table[:200], np.nan * table[:1], table[201:]], "differs from native's in 1 of 208"),
    "missing": (lambda table: table[:-3], "lacks some of native's rows: 3 of 208\nids 205 ("),
}


@pytest.mark.parametrize("graph", ["embed_tokens.onnx", "encoder.onnx"])
def test_wrong_rows_fail_at_every_precision(tmp_path, exported, graph):
    extra = {}
    for name, (edit, _) in FAULTS.items():
        folder = marian_copy(exported, tmp_path / name, graph, edit)
        edit_graph(folder / graph, lambda model: model.graph.ClearField("value_info"))
        for precision in ("fp32", "fp16", "bf16", "int8", "int4"):
            extra[f"{name} {precision}"] = {"onnx": folder, "precision": precision}
    outcome = gate(tmp_path, MARIAN, ["es_1"], extra)
    for name in extra:
        assert f"the embedding table of {graph} {FAULTS[name.split()[0]][1]}" in message(outcome, name)


def test_ids_that_are_clamped_fail_and_a_lookup_that_is_not_found_is_named(tmp_path, exported):
    changes = {
        "clamped": rewritten("i = Min(ids, last)  rows = Gather(t, i)", t=np.copy, last=lambda _: np.int64(205)),
        "one-hot": rewritten(
            "hot = OneHot(ids, depth, values)  rows = MatMul(hot, t)",
            t=np.copy,
            depth=lambda table: np.int64(len(table)),
            values=lambda _: np.float32([0, 1]),
        ),
    }
    for name, change in changes.items():
        change(marian_copy(exported, tmp_path / name, "encoder.onnx", np.copy) / "encoder.onnx")
    outcome = gate(tmp_path, MARIAN, ["es_1"], {name: {"onnx": tmp_path / name} for name in changes})
    assert "in 2 of 208 rows\nids 206 (" in message(outcome, "clamped")
    assert verdicts(outcome)["one-hot"] == "pass"
    assert (
        "The embedding table of encoder.onnx was not compared row by row, because it was not found in the graph"
        in outcome.suite.pipelines["one-hot"].not_checked
    )


def test_an_adapter_on_the_embeddings_is_part_of_the_reference(tmp_path, exported):
    adapter = making.write_adapter(MARIAN, tmp_path / "adapter", target_modules=["embed_tokens"])
    clips = write_clips(tmp_path, "es_1")
    made = equiv(tmp_path, "export", "--model", MARIAN, "--adapter", adapter, "--clips", clips, "--out", "dist")
    assert made.status == 0, made.output
    stale = shutil.copytree(tmp_path / "dist" / "onnx", tmp_path / "stale")
    base = making.base_model(MARIAN).get_input_embeddings().weight.numpy()
    change_table(stale / "encoder.onnx", MARIAN_TOKENS, lambda t: np.r_[t[:200], base[200:201], t[201:]])
    outcome = gate(tmp_path, MARIAN, clips, {"stale": {"onnx": stale}}, adapter=adapter)
    assert "encoder.onnx differs from native's in 1 of 208 rows\nids 200 (" in message(outcome, "stale")


def test_source_and_target_vocabularies_have_a_table_each(tmp_path):
    model, source = tmp_path / "model", json.loads((MARIAN / "vocab.json").read_bytes())
    (tmp_path / "target.json").write_text(json.dumps(source | {f"word{id_}": id_ for id_ in range(208, 220)}))
    files = (str(MARIAN / name) for name in ("source.spm", "target.spm", "vocab.json"))
    MarianTokenizer(*files, str(tmp_path / "target.json"), separate_vocabs=True).save_pretrained(model)
    config = MarianConfig.from_pretrained(MARIAN, decoder_vocab_size=220, share_encoder_decoder_embeddings=False)
    torch.manual_seed(0)
    MarianMTModel(config).save_pretrained(model)
    clips = write_clips(tmp_path, "es_1")
    made = equiv(tmp_path, "export", "--model", model, "--clips", clips, "--no-probes", "--out", "dist")
    assert made.status == 0, made.output
    wrong = shutil.copytree(tmp_path / "dist" / "onnx", tmp_path / "wrong")
    change_table(wrong / "encoder.onnx", MARIAN_TOKENS, wiped([UNREAD]))
    change_table(wrong / "embed_tokens.onnx", (220, 48), wiped([215]))
    said = message(gate(tmp_path, model, clips, {"wrong": {"onnx": wrong}}), "wrong")
    assert "encoder.onnx differs from native's in 1 of 208 rows" in said
    assert "embed_tokens.onnx differs from native's in 1 of 220 rows\nids 215 ('word215')" in said


def test_rows_of_the_head_and_positions_that_no_clip_shows(tmp_path, exported):
    head = marian_copy(exported, tmp_path / "head", "decoder.onnx", wiped([UNREAD]))
    extra = {"head": {"onnx": head, "precision": "int4"}}
    for graph in ("encoder", "decoder"):
        extra[graph] = {"onnx": marian_copy(exported, tmp_path / graph, "decoder.onnx", np.copy)}
        change_weights(tmp_path / graph / f"{graph}.onnx", "embed_positions", wiped([60]))
    outcome = gate(tmp_path, MARIAN, ["es_1"], extra)
    assert verdicts(outcome) == {"head": "prefill", "encoder": "encoder", "decoder": "step"}
    assert "output head of decoder.onnx differs from native's in 1 of 208 rows\nids 200 (" in message(outcome, "head")
    for graph in ("encoder", "decoder"):
        assert f"position table of {graph}.onnx differs from native's in 1 of" in message(outcome, graph)
        assert "\nrows 60\n" in message(outcome, graph)


def test_a_table_in_a_file_that_the_users_code_reads(tmp_path, exported):
    table = making.base_model(MARIAN).get_input_embeddings().weight.numpy()
    np.save(tmp_path / "table.npy", wiped(slice(50, 200))(table))
    (tmp_path / "table_reader.py").write_text(
        "import numpy as np\n"
        "class Table:\n"
        "    input_names, output_names = ['input_ids'], ['inputs_embeds']\n"
        "    def __init__(self): self.rows = np.load('table.npy')\n"
        "    def run(self, feed): return {'inputs_embeds': self.rows[feed['input_ids']]}\n"
    )
    keys = {"onnx": exported("marian-mini") / "onnx", "graphs": {"embed": "table_reader:Table"}}
    outcome = gate(tmp_path, MARIAN, ["es_1"], {"own": keys})
    assert "table_reader:Table differs from native's in 150 of 208 rows" in message(outcome, "own")
