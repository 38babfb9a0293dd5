"""An audio classifier with a DFT front end, and rewrites of it made with onnxscript."""

import numpy as np
import onnx
import onnx.parser
import onnxscript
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
