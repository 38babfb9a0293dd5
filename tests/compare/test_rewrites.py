"""Graph against graph."""

import numpy as np
import pytest

from benchmarks.faults.catalogue.graph_outputs import change, fault
from benchmarks.faults.running import plant
from devkit.projects import write_clips
from tests.artefacts.classifier import (
    FRAME,
    FRAMES,
    classifier,
    converted,
    cosines,
    dft_as_matmul,
    optimised,
    scorer,
    small_graph,
)
from tests.artefacts.suites import gate, message, verdicts
from tests.artefacts.surgery import edit_graph, rename
from tests.gate import check


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewrites")
    original = classifier(folder / "original.onnx")
    one_wrong = cosines()
    one_wrong[:, 100] = one_wrong[:, 101]
    matrices = {"matmul": cosines(), "float32": cosines(np.float32), "column": one_wrong}
    files = {name: dft_as_matmul(original, folder / f"{name}.onnx", matrix) for name, matrix in matrices.items()}
    names = rename(audio="input", scores="output", embedding="output_1")
    files["renamed"] = edit_graph(files["matmul"], names, to=folder / "renamed.onnx")
    files["reordered"] = edit_graph(original, lambda model: model.graph.output.reverse(), to=folder / "reordered.onnx")
    files["fewer"] = edit_graph(original, lambda model: model.graph.output.pop(), to=folder / "fewer.onnx")
    files["optimised"] = optimised(original, folder / "optimised.onnx")
    return original, {name: {"onnx": file} for name, file in files.items()}


def test_rewrites_on_clips(tmp_path, graphs):
    original, extra = graphs
    outcome = gate(tmp_path, original, ["en_1", "en_6"], extra, probes=True, diagnosis=True)
    assert verdicts(outcome) == dict.fromkeys(extra, "graph") | dict.fromkeys(
        ("matmul", "renamed", "reordered"), "pass"
    )
    assert "The first tensor that differs is 'spectrum'" in message(outcome, "column")
    # The optimiser takes `+ 1e-10` for `+ 0`.
    assert "probe:silence" in next(finding for finding in outcome.findings if finding.pipeline == "optimised").cases


def test_a_float32_matrix_passes_where_the_front_end_does_not_magnify_its_error(tmp_path):
    original = classifier(tmp_path / "original.onnx", floor=1.0)
    rewrite = dft_as_matmul(original, tmp_path / "rewrite.onnx", cosines(np.float32))
    outcome = gate(tmp_path, original, ["en_6"], {"float32": {"onnx": rewrite}}, probes=True)
    assert outcome.status == 0, outcome.output


def test_rewrites_on_stored_feeds(tmp_path, graphs):
    original, extra = graphs
    (tmp_path / "feeds").mkdir()
    noise = np.random.default_rng(0).normal(0, 0.1, (2, FRAME * FRAMES))
    np.savez(tmp_path / "feeds" / "named.npz", audio=noise[:1].astype(np.float32))
    np.savez(tmp_path / "feeds" / "positional.npz", noise)
    chosen = {name: extra[name] for name in ("renamed", "column", "optimised")}
    outcome = gate(tmp_path, original, tmp_path / "feeds", chosen, probes=True)
    assert verdicts(outcome) == {"renamed": "pass", "column": "graph", "optimised": "graph"}
    assert outcome.findings[-1].cases == ["probe:silence"]


def write_feeds(folder, rows):
    (folder / "feeds").mkdir()
    for seed in (1, 2, 3):
        np.savez(folder / f"feeds/{seed}.npz", x=np.random.default_rng(seed).normal(0, 1, (1, rows, 64)).astype("f"))
    return folder / "feeds"


def first(count, value, rest=0):
    return [value] * count + [rest] * (40 - count)


OUTPUTS = {
    "one masked": (50, {"bias": first(1, -1e9)}),
    "most masked": (1, {"bias": first(30, -1e4)}),
    "lowest float": (50, {"bias": first(5, np.finfo(np.float32).min)}),
    "minus infinity": (1, {"bias": first(5, -np.inf)}),
    "outlier": (50, {"bias": first(1, 9e3)}),
    "large columns": (50, {"gain": first(4, 1e3, 1)}),
    "offset": (50, {"bias": 300}),
    "bias": (1, {"bias": np.linspace(-200, 200, 40)}),
    "small": (50, {"gain": 1e-3}),
    "softmax": (50, {"last": "Softmax"}),
    "one softmax": (1, {"last": "Softmax"}),
    "sigmoid": (50, {"last": "Sigmoid"}),
    "scalar": (1, {"columns": 1}),
}
FAULTS = {"zeroed": {"factor": 0}, "negated": {"factor": -1}, "shrunk": {"factor": 0.01}, "shuffled": {"shift": 1}}


@pytest.mark.filterwarnings("ignore:the float32 number")
@pytest.mark.parametrize("kind", OUTPUTS)
def test_no_kind_of_output_hides_a_fault_or_fails_a_real_conversion(tmp_path, kind):
    rows, output = OUTPUTS[kind]
    original, extra = scorer(tmp_path / "original.onnx", **output), {}
    faults = [name for name in FAULTS if (kind, name) != ("scalar", "shuffled")]
    for precision in ("fp32", "fp16", "int8", "int4"):
        extra[precision] = {
            "onnx": converted(original, tmp_path / f"{precision}.onnx", precision),
            "precision": precision,
        }
    for name in faults:
        file = scorer(tmp_path / f"{name}.onnx", **output, **FAULTS[name])
        for precision in ("fp32", "fp16", "bf16", "int8", "int4"):
            extra[f"{name}-{precision}"] = {"onnx": file, "precision": precision}
    outcome = gate(tmp_path, original, write_feeds(tmp_path, rows), extra)
    assert verdicts(outcome) == {name: "graph" if "-" in name else "pass" for name in extra}
    assert all("output 'y'" in message(outcome, name) for name in extra if "-" in name)


def test_planted_faults_are_named_and_harmless_changes_pass(tmp_path):
    for suite in plant([*fault.trials, *change.trials], tmp_path, exported=None):
        (outcome,) = suite.check()
        assert outcome.is_right, outcome


def test_one_lost_frame_of_many_fails_as_fp16(tmp_path):
    kept = np.ones((2000, 1))
    original = scorer(tmp_path / "original.onnx", gain=kept)
    kept[-1] = 0
    extra = {"lost": {"onnx": scorer(tmp_path / "lost.onnx", gain=kept), "precision": "fp16"}}
    assert "output 'y': relative error" in message(gate(tmp_path, original, write_feeds(tmp_path, 2000), extra), "lost")


def test_labels_that_are_off_by_one_fail_as_int4(tmp_path):
    nodes = "best = ArgMax <axis = 2> (x)  step = Cast <to = 7> (shift)  y = Add(best, step)"
    original, shifted = (
        small_graph(tmp_path / f"{shift}.onnx", "(float[1, n, 64] x) => (int64[1, n, 1] y)", nodes, shift=shift)
        for shift in (0, 1)
    )
    outcome = gate(tmp_path, original, write_feeds(tmp_path, 50), {"shifted": {"onnx": shifted, "precision": "int4"}})
    assert "output 'y': 50 of 50 values differ" in message(outcome, "shifted")


@pytest.mark.parametrize(
    ("nodes", "says"),
    [
        ("y = Div(level, level)", "its output 'y' holds NaN on probe:silence"),
        (
            "huge = Div(one, level)  capped = Min(huge, many)  at = Cast <to = 7> (capped)  y = Gather(table, at)",
            "does not run on probe:silence",
        ),
    ],
    ids=["nan", "error"],
)
def test_an_original_that_fails_on_a_probe_is_an_error(tmp_path, nodes, says):
    signature, nodes = "(float[1, n, 64] x) => (float[1, 1, 1] y)", f"level = ReduceL2(x)  {nodes}"
    graph = small_graph(tmp_path / "graph.onnx", signature, nodes, one=1, many=9, table=[1, 2])
    outcome = check(tmp_path, model=graph, onnx=graph, clips=write_feeds(tmp_path, 50))
    assert (outcome.status, says in outcome.output) == (2, True), outcome.output


def test_a_probe_that_is_shorter_than_the_originals_kernel_is_not_applicable(tmp_path):
    signature, kernel = "(float[1, 1, n] x) => (float[1, 1, m] y)", np.hanning(400)[None, None]
    graph = small_graph(tmp_path / "graph.onnx", signature, "y = Conv <strides = [160]> (x, kernel)", kernel=kernel)
    outcome = check(tmp_path, model=graph, onnx=graph, clips=write_clips(tmp_path, "en_6"))
    assert outcome.status == 0, outcome.output
    skipped = {name for name, case in outcome.suite.pipelines["onnx"].cases.items() if case.status == "not applicable"}
    assert skipped == {"probe:shortest", "probe:batch"}
