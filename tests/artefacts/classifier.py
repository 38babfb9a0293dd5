"""An audio classifier with a DFT front end, and rewrites of it made with onnxscript."""

import numpy as np
import onnx
import onnx.parser
import onnxscript
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxscript import ir

FRAME, FRAMES = 2048, 24
_BINS, _BANDS, _LABELS = FRAME // 2 + 1, 32, 10
_GRAPH = f"""
<ir_version: 10, opset_import: ["" : 18]>
classifier (float[batch, {FRAME * FRAMES}] audio)
=> (float[batch, {_LABELS}] scores, float[batch, {_BANDS}] embedding) {{
    frames = Reshape (audio, framing)
    windowed = Mul (frames, window)
    signal = Unsqueeze (windowed, last)
    complex = DFT <axis = 2, onesided = 1> (signal)
    spectrum = Gather <axis = 3> (complex, real)
    power = Mul (spectrum, spectrum)
    bands = MatMul (power, filters)
    floored = Add (bands, floor)
    levels = Log (floored)
    embedding = ReduceMean <keepdims = 0> (levels, time)
    scores = MatMul (embedding, head)
}}"""


def classifier(file, floor=1e-10):
    edges = np.linspace(0, _BINS, _BANDS + 2)
    filters = np.maximum(1 - np.abs(np.arange(_BINS)[:, None] - edges[1:-1]) / edges[1], 0)
    head = np.random.default_rng(0).normal(0, _BANDS**-0.5, (_BANDS, _LABELS))
    floats = {"window": np.hanning(FRAME), "filters": filters, "floor": floor, "head": head}
    integers = {"framing": [-1, FRAMES, FRAME], "last": [-1], "real": 0, "time": [1]}
    model = onnx.parser.parse_model(_GRAPH)
    for values, dtype in ((floats, np.float32), (integers, np.int64)):
        model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array(x, dtype), n) for n, x in values.items())
    onnx.save(model, file)
    return file


def cosines(dtype=np.float64):
    times, bins = np.arange(FRAME, dtype=dtype), np.arange(_BINS, dtype=dtype)
    return np.cos(np.outer(times, bins) * (2 * np.pi / FRAME)).astype(np.float32)


def dft_as_matmul(source, target, matrix):
    def real_part(op, frames):
        return op.Gather(op.DFT(op.Unsqueeze(frames, _allow_other_inputs=True)), _allow_other_inputs=True)

    def product(op, frames):
        return op.MatMul(frames, op.initializer(ir.tensor(matrix), name="cosines"))

    model = ir.load(source)
    assert onnxscript.rewriter.pattern.RewriteRule(real_part, product).apply_to_model(model) == 1
    ir.save(model, target)
    return target


def optimised(source, target):
    onnx.save(onnxscript.optimizer.optimize(onnx.load(source)), target)
    return target


def small_graph(file, signature, nodes, **constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> graph {signature} {{ {nodes} }}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.array(values, np.float32), name) for name, values in constants.items()
    )
    onnx.save(model, file)
    return file


def scorer(file, last="Identity", columns=40, gain=1, bias=0, factor=1, shift=0):
    """Two layers, and y = last(logits) * gain * factor + bias beside a far larger output. `shift` rolls the columns."""
    random = np.random.default_rng(0)
    return small_graph(
        file,
        f"(float[1, n, 64] x) => (float[1, n, 64] large, float[1, n, {columns}] y)",
        f"""a = MatMul(x, first)  hidden = Relu(a)  large = Mul(a, thousand)  logits = MatMul(hidden, second)
            b = {last}(logits)  c = Mul(b, gain)  y = Add(c, bias)""",
        first=random.normal(0, 0.18, (64, 64)),
        second=np.roll(random.normal(0, 0.25, (64, columns)), shift, axis=1),
        thousand=1000,
        gain=np.multiply(gain, factor),
        bias=bias,
    )


def converted(source, target, precision):
    """By the tool that a user would take for that precision."""
    if precision == "fp32":
        optimised(source, target)
    elif precision == "fp16":
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)
    elif precision == "int8":
        quantize_dynamic(source, target)
    else:
        quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
        quantiser.process()
        onnx.save(quantiser.model.model, target)
    return target
