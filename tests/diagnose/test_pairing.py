"""The parts of a diagnosis that need no model."""

import numpy as np
import onnx
import onnx.parser
import pytest

from harness.diagnose.causes import with_norm_folded
from harness.diagnose.pairing import Expected, Found, Pairing, distances, sketch
from harness.graphs.stepwise import Stepwise


@pytest.mark.parametrize("seed", range(20))
def test_a_sketch_keeps_the_error_of_a_tensor_even_in_one_value(seed):
    random = np.random.default_rng(seed)
    values = random.normal(3, 1, random.integers(2, 50_000)).astype(np.float32)
    one, many = values.copy(), values + random.normal(0, 0.01, len(values)).astype(np.float32)
    one[random.integers(len(values))] += 0.5
    for other in (one, many):
        assert 0.5 < distances(sketch(other).sums, sketch(values).sums) / distances(other, values) < 2


def test_a_norm_folded_into_a_convolution_is_told_from_a_scale():
    random = np.random.default_rng(0)
    weight = random.normal(size=(16, 1, 9))
    folded = weight * random.uniform(0.5, 2, (16, 1, 1))
    assert np.allclose(with_norm_folded(weight, folded.round(3)), folded, atol=1e-2)
    assert with_norm_folded(weight, 1.02 * weight) is None


def test_two_branches_may_use_one_name(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 18]> g (bool c, float[1] x) => (float[1] y) {
        y = If(c) <then_branch = a () => (float[1] t) { t = Neg(x) }, else_branch = b () => (float[1] t) { t = Abs(x) }>
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "g.onnx")
    graph, names = Stepwise(tmp_path / "g.onnx", 1), []
    for condition, expected in ((True, -2), (False, 2)):
        feed = {"c": np.array(condition), "x": np.float32([2])}
        assert graph.run_showing(feed, lambda one: names.extend(one.outputs))["y"] == expected
    assert len(set(names) - {"c", "x", "y"}) == 2


def chain(*candidate):
    """A reference of four modules in a row. Each number scales a module's output, and None fuses it away."""
    tensors = np.random.default_rng(0).normal(size=(4, 1000))
    expected = [
        Expected(f"m{i}", {"whole": sketch(x)}, frozenset([i - 1] if i else []), noise={"whole": 1e-7})
        for i, x in enumerate(tensors)
    ]
    pairs = zip(candidate, tensors, strict=True)
    return Pairing(expected, [Found("", None, None, [], (), sketch(scale * x)) for scale, x in pairs if scale])


@pytest.mark.parametrize(
    ("candidate", "suspects"),
    [((1, None, 1, 1), []), ((1, 2, 1, 1), []), ((1, 1, 1.01, 1.01), [2]), ((1, None, None, 1.01), [1, 2, 3])],
    ids=["fused away", "a scale moved", "one module", "only a range"],
)
def test_a_tensor_without_an_equal_is_suspect_unless_a_later_one_agrees(candidate, suspects):
    assert chain(*candidate).first_range() == suspects


@pytest.mark.parametrize(
    ("body", "values", "largest"),
    [
        ("y = Mul(x, x)", [2, 255], 0),
        ("y = Mul(x, x)", [2, 256], 65536),
        ("y = Add(x, x)", [1, -40000], 80000),
        ("y = Add(x, x)", [1, -65504], 0),
        ("y = Log(x)", [1, 0], 0),
        ("c = Constant<value = float[1] {-1e9}>() y = Cast<to = 10>(c)", [1, 1], 0),
        ("c = Constant<value = float[1] {1e5}>() y = Cast<to = 10>(c)", [1, 1], 1e5),
        ("w = Cast<to = 1>(x) s = Mul(w, w) y = Cast<to = 10>(s)", [1, 16384], 2**28),
        ("y = Mul(n, n) n = Neg(x)", [2, 256], 65536),
    ],
    ids=[
        "in range",
        "over",
        "under",
        "a mask",
        "infinite in fp32 too",
        "a mask is cast",
        "a value is cast",
        "a square is cast",
        "unsorted",
    ],
)
def test_what_counts_as_an_overflow(tmp_path, body, values, largest):
    text = f'<ir_version: 8, opset_import: ["" : 18]> g (float16[2] x) => (float16[n] y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "g.onnx")
    seen = []
    Stepwise(tmp_path / "g.onnx", 1).run_showing({"x": np.float16(values)}, lambda one: seen.append(one.overflow()))
    assert max(seen) == largest
