"""A user's own back end. Tests copy this file beside their suite, as a user would have it."""

import ctypes
import time

import numpy as np
import onnxruntime


class Board:
    """Like a vendor's runtime, it casts nothing and writes each result into a buffer that it reuses."""

    def __init__(self, file):
        self._session = onnxruntime.InferenceSession(file)
        self.input_names = [value.name for value in self._session.get_inputs()]
        self.output_names = [value.name for value in self._session.get_outputs()]
        self._buffers = {}

    def run(self, feed):
        outputs = {}
        for name, result in zip(self.output_names, self._session.run(None, feed), strict=True):
            outputs[name] = self._buffers.setdefault((name, result.shape), np.empty_like(result))
            outputs[name][...] = result
        return outputs


class Drifting(Board):
    def run(self, feed):
        return {name: 1.01 * output for name, output in super().run(feed).items()}


class Dying(Board):
    """At the third token of a sequence."""

    def __init__(self, file, die):
        super().__init__(file)
        self._die = die

    def run(self, feed):
        if feed["past_key_values.0.decoder.key"].shape[2] == 2:
            self._die()
        return super().run(feed)


def segfaulting_decoder():
    return Dying("decoder.onnx", lambda: ctypes.string_at(0))


def hanging_decoder():
    return Dying("decoder.onnx", lambda: time.sleep(600))


def encoder():
    return Board("encoder.onnx")


def drifting_encoder():
    return Drifting("encoder.onnx")


def body():
    return Board("body.onnx")


def drifting_body():
    return Drifting("body.onnx")


def not_a_graph():
    return object()
