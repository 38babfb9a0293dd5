"""An ONNX graph as the reference, for checking a rewrite of it."""

import math
from collections.abc import Callable

import numpy as np

from harness.arrays import Array, Tensors, absolute_error, jitter, peak
from harness.cases.case import Case
from harness.cases.item import Item
from harness.cases.probes import audio_probes, feed_probes
from harness.criteria.tolerance import NOISE_SEEDS
from harness.errors import CannotCheckError, describe
from harness.graphs.ort_graph import onnx_port
from harness.pipelines.passes import Pass
from harness.specs import CPU, ReferenceSpec
from harness.trace import Crash, ReferenceProfile, Trace, Window


def scaled_error(actual: Array, expected: Array) -> float:
    """The tolerance is made for logits, so outputs much larger or smaller than those are brought to their size."""
    if actual.shape != expected.shape:
        return float("inf")
    error = float(absolute_error(actual, expected).max(initial=0))
    if expected.dtype.kind != "f":
        return error
    largest = peak(expected) or 1.0
    return error / (largest if largest < 1 else max(largest / 10, 1))


def label(number: int) -> str:
    return f"label-{number}"


def top_labels(outputs: Tensors) -> Window:
    """Of each output that is one row of scores."""
    rows = [row for out in outputs.values() if out.dtype.kind == "f" and (row := out.squeeze()).ndim == 1]
    labels = [int(row.argmax()) for row in rows if len(row)]
    return Window(tokens=labels, text=" ".join(map(label, labels)), outputs=list(outputs))


def jittered(feed: Tensors, seed: int) -> Tensors:
    return {name: jitter(array, seed) if array.dtype.kind == "f" else array for name, array in feed.items()}


class LoneGraph:
    def __init__(self, spec: ReferenceSpec, threads: int) -> None:
        assert spec.graph
        self._rate = spec.settings.sample_rate
        self._port = onnx_port(spec.graph, [CPU], threads, str(spec.model))

    def _audio_shape(self) -> tuple[int | None, ...]:
        """The shape of one row; None is for the samples' axis if it is free."""
        names = self._port.input_names
        shape = self._port.shape(names[0]) or (None, None)
        row = shape[1:] if len(shape) > 1 else shape
        if len(names) > 1 or sum(size != 1 for size in row) != 1:
            raise CannotCheckError(
                f"{self._port.label}: its inputs ({', '.join(names)}) are not one waveform. Give .npz feeds as `clips`."
            )
        return row

    @property
    def _window(self) -> int | None:
        shape = self._audio_shape()
        return None if None in shape else math.prod(size or 1 for size in shape)

    def _feeds(self, item: Item) -> list[Tensors]:
        if item.case.kind == "text":
            raise CannotCheckError(f"{item.case.origin}: an ONNX model takes audio clips or .npz feeds, not text.")
        if item.case.kind == "feed":
            feed = self._stored_feed(item.case)
            changes: dict[str, Callable[[Array], Array]] = {"silence": np.zeros_like, "reversed": np.flip}
            kinds = [signals[0].kind for signals in item.probe.passes] if item.probe else ["speech"]
            return [
                {
                    name: changes[kind](x).copy() if kind in changes and x.dtype.kind == "f" else x
                    for name, x in feed.items()
                }
                for kind in kinds
            ]
        shape, window, feeds = [size or -1 for size in self._audio_shape()], self._window, []
        for batch in item.passes(self._rate, window):
            length = window or max(map(len, batch))
            rows = [np.pad(row[:length], (0, max(length - len(row), 0))).reshape(shape) for row in batch]
            name = self._port.input_names[0]
            # A graph that takes integers takes 16-bit PCM, and a plain cast would leave only zeros.
            is_pcm = self._port.specs[name].dtype.startswith("int")
            feeds.append({name: np.stack(rows).clip(-1, 1) * 32767 if is_pcm else np.stack(rows)})
        return feeds

    def _stored_feed(self, case: Case) -> Tensors:
        assert case.path
        try:
            with np.load(case.path, allow_pickle=False) as stored:
                arrays = dict(stored)
        except Exception as error:
            raise CannotCheckError(f"{case.path}: is not an .npz of plain arrays ({describe(error)})") from None
        wanted = self._port.input_names
        if set(wanted) <= set(arrays):
            return {name: arrays[name] for name in wanted}
        if len(arrays) != len(wanted):
            raise CannotCheckError(f"{case.path}: holds {', '.join(arrays)}, and the graph takes {', '.join(wanted)}")
        return pair(arrays, wanted)

    def profile(self, seed: Case) -> tuple[ReferenceProfile, Tensors]:
        feed = self._feeds(Item(seed))[0]
        try:
            first, second = self._port.run(feed), self._port.run(feed)
        except Exception as error:
            raise CannotCheckError(f"{self._port.label}: does not run on {seed.id}: {describe(error)}") from None
        profile = ReferenceProfile(sample_rate=self._rate, probes=feed_probes())
        if any(scaled_error(second[name], output) > 1e-4 for name, output in first.items()):
            profile.problems.append("the graph is not repeatable: a second run gives other outputs")
        if seed.kind == "audio":
            profile.window = self._window
            probes = audio_probes(self._rate, 1, profile.window, {}, detects_language=False)
            profile.probes = [probe for probe in probes if probe.steps]
        return profile, {}

    def run(self, item: Item) -> tuple[Trace, list[Pass]]:
        feeds = self._feeds(item)
        try:
            passes = [Pass(feed, self._port.run(feed)) for feed in feeds]
        except Exception as error:
            if item.probe:
                return Trace(not_applicable=f"native rejects this input: {describe(error)}"), []
            return Trace(crash=Crash(message=describe(error))), []
        if not item.probe and any(np.isnan(out).any() for one in passes for out in one.encoded.values()):
            return Trace(crash=Crash(message="its outputs hold NaN")), []
        return Trace(windows=[top_labels(one.encoded) for one in passes]), passes

    def noise(self, item: Item, passes: list[Pass]) -> float:
        return max(
            scaled_error(output, one.encoded[name])
            for one in passes
            for seed in NOISE_SEEDS
            for name, output in self._port.run(jittered(one.features, seed)).items()
            if output.dtype.kind == "f" or len(one.encoded) == 1
        )

    def add_stages(self, passes: list[Pass]) -> None:
        """The rewrite decides which tensors both graphs have, so it runs both itself."""


def pair(tensors: Tensors, names: list[str]) -> Tensors:
    """The tensors under these names: by name where they have it, and the rest by position."""
    spare = iter(array for name, array in tensors.items() if name not in names)
    found = {name: tensors[name] if name in tensors else next(spare, None) for name in names}
    return {name: array for name, array in found.items() if array is not None}
