"""Reduced precision, made by ONNX Runtime's own tools."""

from functools import partial

import onnx
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16


def _weights_only(source, target, **settings):
    quantiser = MatMulNBitsQuantizer(onnx.load(source), **settings)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


def _half(source, target):
    onnx.save(convert_float_to_float16(onnx.load(source)), target)


_TOOLS = {
    "fp16": _half,
    "int8": partial(_weights_only, bits=8, block_size=32),
    "q4": partial(_weights_only, bits=4, block_size=32),
    "coarse": partial(_weights_only, bits=4, block_size=128),
    # These quantise activations too.
    "level4": partial(_weights_only, bits=8, block_size=32, accuracy_level=4),
    "quantized": partial(quantize_dynamic, op_types_to_quantize=["MatMul"]),
}


def add_variant(folder, variant, *graphs):
    """Writes `<graph>_<variant>.onnx` beside each graph."""
    for name in graphs:
        _TOOLS[variant](folder / f"{name}.onnx", folder / f"{name}_{variant}.onnx")
