"""NeMo's transducers: with the prediction and joint networks in one graph (onnx-asr), or in two (sherpa-onnx)."""

from abc import abstractmethod

import numpy as np

from harness.arrays import Array, Tensors, log_softmax
from harness.crashes import enter_stage
from harness.decoding.transducer import advance_of, token_of
from harness.graphs.protocol import SIGNAL, BoundGraph, ModelShape, unknown_layout
from harness.recording import HIDDEN, LENGTHS, without_padding
from harness.runtimes.graphs.driver import Driver, Parts

# How near to 1 the exponentials of log-probabilities sum, even in fp16.
_NORMALISED = 0.01


class _Transducer(Driver):
    """A step is one of a transducer's path, and is the same for all rows of a batch."""

    def __init__(self, parts: Parts, model_shape: ModelShape) -> None:
        super().__init__(parts.encoder, [parts.later])
        self._blank, self._state_shape = model_shape.blank, model_shape.cache_shape

    @property
    def has_cache(self) -> bool:
        """Its state has no uncached pass to be held against."""
        return False

    @property
    def decodes_batches(self) -> bool:
        # The states, whose shape is [layers, batch, width], come last.
        decoder, *others = self.decoders
        shapes = [decoder.shape(name) for name in decoder.input_names]
        is_free = [bool(shape) and None in (shape or ())[:2] for shape in shapes]
        return all(is_free) and all(graph.takes_batches for graph in others)

    @abstractmethod
    def _encode(self, signal: Array, length: Array) -> list[Array]:
        """[batch, width, frames], and the number of each row's frames."""

    @abstractmethod
    def _predict(self, targets: Array) -> None:
        """Reads a token, which moves the state on."""

    @abstractmethod
    def _join(self, frame: Array) -> Array: ...

    def encode(self, features: Tensors) -> Tensors:
        hidden, lengths = self._encode(
            features["input_features"].swapaxes(1, 2), features["attention_mask"].sum(axis=1)
        )
        return {HIDDEN: without_padding(hidden.astype(np.float32).swapaxes(1, 2), lengths), LENGTHS: lengths}

    def start(self, features: Tensors, encoded: Tensors, prompt: list[int]) -> Array:
        self._hidden, self._frame = encoded[HIDDEN], 0
        layers, width = self._state_shape
        self._states = [np.zeros((layers, len(self._hidden), width), np.float32) for _ in range(2)]
        self._predict(np.full((len(self._hidden), 1), prompt[0], np.int32))
        self.gives_log_probabilities = False
        steps = [self._scores()]
        # NeMo's joint network ends in a log-softmax when it is exported on a CPU.
        if (np.abs(steps[0] - log_softmax(steps[0])) < _NORMALISED).all():
            self.gives_log_probabilities, steps = True, [log_softmax(steps[0])]
        for number, step in enumerate(prompt[1:], 1):
            enter_stage("step", number)
            steps.append(self.step(np.array([step])))
        return np.stack(steps, axis=1)

    def step(self, tokens: Array) -> Array:
        step = int(tokens[0])
        self._frame += advance_of(step)
        if token_of(step) != self._blank:
            self._predict(np.full((len(self._hidden), 1), token_of(step), np.int32))
        return self._scores()

    def _scores(self) -> Array:
        scores = self._join(self._hidden[:, self._frame, :, None]).reshape(len(self._hidden), -1)
        return log_softmax(scores) if self.gives_log_probabilities else scores

    def reorder(self, rows: Array) -> None:
        raise NotImplementedError("a transducer is decoded greedily")


class DecoderJoint(_Transducer):
    """Each call reads the last token again. The state that it gives is kept only once another token follows."""

    def __init__(self, parts: Parts, model_shape: ModelShape) -> None:
        super().__init__(parts, model_shape)
        for graph, needed in (
            (parts.encoder, ("outputs", "encoded_lengths")),
            (parts.later, ("outputs", "output_states_1", "output_states_2")),
        ):
            if lacking := [name for name in needed if name not in graph.output_names]:
                why = f"{graph.label} has no output {', '.join(lacking)}, by which name onnx-asr reads it"
                raise unknown_layout(why, {graph.label: graph.input_names})

    @staticmethod
    def fits(parts: Parts, model_shape: ModelShape) -> bool:
        return model_shape.blank is not None and "encoder_outputs" in parts.later.input_names

    def _encode(self, signal: Array, length: Array) -> list[Array]:
        assert self.encoder
        outputs = self.encoder.run({SIGNAL: signal, "length": length})
        return [outputs["outputs"], outputs["encoded_lengths"]]

    def _predict(self, targets: Array) -> None:
        self._targets, self._read = targets, self._states

    def _join(self, frame: Array) -> Array:
        outputs = self.decoders[0].run(
            {
                "encoder_outputs": frame,
                "targets": self._targets,
                "target_length": np.ones(len(frame), np.int32),
                "input_states_1": self._read[0],
                "input_states_2": self._read[1],
            }
        )
        self._states = [outputs["output_states_1"], outputs["output_states_2"]]
        return self.decoders[0].main_output(outputs, "outputs")


class SherpaTransducer(_Transducer):
    """sherpa-onnx binds tensors by position, and NeMo leaves the states with whatever names tracing gave them."""

    def __init__(self, parts: Parts, model_shape: ModelShape) -> None:
        super().__init__(parts, model_shape)
        graphs = [graph for graph in (parts.encoder, parts.later, parts.joiner) if graph]
        if [len(graph.input_names) for graph in graphs] != [2, 4, 2] or len(parts.later.output_names) < 4:
            why = "a transducer needs an encoder, and either a decoder_joint or NeMo's decoder and joiner"
            raise unknown_layout(why, {graph.label: graph.input_names for graph in graphs})
        self.decoders = graphs[1:]

    @staticmethod
    def fits(parts: Parts, model_shape: ModelShape) -> bool:
        return model_shape.blank is not None

    @property
    def labels(self) -> list[str]:
        return [" and ".join(super().labels)]

    def _encode(self, signal: Array, length: Array) -> list[Array]:
        assert self.encoder
        return _by_position(self.encoder, signal, length)[:2]

    def _predict(self, targets: Array) -> None:
        outputs = _by_position(self.decoders[0], targets, np.ones(len(targets), np.int32), *self._states)
        self._predicted, self._states = outputs[0], outputs[2:4]

    def _join(self, frame: Array) -> Array:
        return _by_position(self.decoders[1], frame, self._predicted)[0].astype(np.float32)


def _by_position(graph: BoundGraph, *values: Array) -> list[Array]:
    outputs = graph.run(dict(zip(graph.input_names, values, strict=True)))
    return [outputs[name] for name in graph.output_names]
