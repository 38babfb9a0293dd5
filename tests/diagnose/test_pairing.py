"""The parts of a diagnosis that need no model."""

import numpy as np
import onnx
import onnx.parser
import pytest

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
    ],
    ids=["in range", "over", "under", "a mask", "infinite in fp32 too", "a mask is cast", "a value is cast"],
)
def test_what_counts_as_an_overflow(tmp_path, body, values, largest):
    text = f'<ir_version: 8, opset_import: ["" : 18]> g (float16[2] x) => (float16[n] y) {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "g.onnx")
    seen = []
    Stepwise(tmp_path / "g.onnx", 1).run_showing({"x": np.float16(values)}, lambda one: seen.append(one.overflow()))
    assert max(seen) == largest
