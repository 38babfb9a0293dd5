"""Graph against graph."""

import numpy as np
import pytest

from tests.artefacts.classifier import FRAME, FRAMES, classifier, cosines, dft_as_matmul, optimised
from tests.artefacts.suites import gate, message, verdicts
from tests.artefacts.surgery import edit_graph, rename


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
    outcome = gate(tmp_path, original, ["en_1", "en_6"], extra, probes=True)
    assert verdicts(outcome) == dict.fromkeys(extra, "graph") | dict.fromkeys(
        ("matmul", "renamed", "reordered"), "pass"
    )
    assert "the first tensor that differs is 'spectrum'" in message(outcome, "column")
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
