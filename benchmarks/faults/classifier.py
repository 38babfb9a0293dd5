"""A sound classifier as one ONNX graph, with its spectrogram inside."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

from benchmarks.faults.trial import Bench

FRAME = 256
_BINS = FRAME // 2 + 1
_GRAPH = f"""<ir_version: 9, opset_import: ["": 18]>
classifier (float[batch, {125 * FRAME}] audio) => (float[batch, 12] scores) {{
    framing = Constant <value_ints = [0, 125, {FRAME}]> ()
    time = Constant <value_ints = [1]> ()
    floor = Constant <value = float {{1e-10}}> ()
    frames = Reshape(audio, framing)
    windowed = Mul(frames, window)
    real = MatMul(windowed, cosines)
    imaginary = MatMul(windowed, sines)
    real_squared = Mul(real, real)
    imaginary_squared = Mul(imaginary, imaginary)
    power = Add(real_squared, imaginary_squared)
    bands = MatMul(power, filters)
    loudest = ReduceMax <keepdims = 0> (bands, time)
    floored = Add(loudest, floor)
    levels = Log(floored)
    scores = MatMul(levels, classes)
}}"""


def classifier_and_copy(bench: Bench) -> Path:
    """Makes the classifier the reference, and gives the file that is checked against it."""
    model, random = onnx.parser.parse_model(_GRAPH), np.random.default_rng(0)
    angles = 2 * np.pi / FRAME * np.outer(np.arange(FRAME), np.arange(_BINS))
    weights = {
        "window": np.hanning(FRAME + 1)[:-1],
        "cosines": np.cos(angles),
        "sines": np.sin(angles),
        "filters": np.maximum(0, 1 - np.abs(np.arange(_BINS)[:, None] / 8 - np.arange(16))),
        "classes": random.normal(0, 0.5, (16, 12)),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x.astype(np.float32), n) for n, x in weights.items())
    for key in ("model", "onnx"):
        bench.keys[key] = str(bench.folder / f"{key}.onnx")
        onnx.save(model, bench.keys[key])
    return Path(bench.keys["onnx"])
