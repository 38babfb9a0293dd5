"""An ONNX graph as the reference, for checking a rewrite of it."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from harness.arrays import Array, Tensors
from harness.clips.case import Case
from harness.clips.probes import Item, audio_probes, feed_probes
from harness.errors import CannotCheckError, describe
from harness.graphs.onnx_files import open_onnx
from harness.graphs.output_error import jittered, pair, scale_of, scaled_error, top_labels
from harness.recording import Call, Keep, Recording
from harness.results import NATIVE
from harness.specs import GraphsSpec, ReferenceSpec
from harness.tolerances import NOISE_SEEDS
from harness.trace import OUTPUTS, Problem, ReferenceProfile, Trace

# ONNX Runtime has one class of error for a size that does not fit and for a failed allocation.
_ABOUT_A_SIZE = re.compile(r"shape|dimension|\bdims?\b|broadcast|bounds|\bpad|(signal|dft)[ _](size|length)", re.I)


def _other_feeds(feed: Tensors) -> Iterator[Tensors]:
    """Inputs of the same shapes, which show what part of an output depends on the input."""
    random = np.random.default_rng(0)

    def drawn(array: Array, level: float, shape: tuple[int, ...]) -> Array:
        if array.size < 2 or array.dtype.kind not in "fiu":
            return array
        if array.dtype.kind == "f":
            values = random.normal(0, level * (float(array.std(dtype=np.float64)) or 0.1), shape)
        else:
            values = random.choice(array.ravel(), shape)
        return np.broadcast_to(values, array.shape).astype(array.dtype)

    for level in (0, 0.5, 1):
        yield {name: drawn(array, level, array.shape) for name, array in feed.items()}
    # One frame throughout: a mean over time would make all noise look alike.
    yield {name: drawn(array, 1.5, array.shape[-1:]) for name, array in feed.items()}


class LoneGraph:
    def __init__(self, spec: ReferenceSpec, threads: int) -> None:
        assert spec.graph
        self._rate = spec.settings.sample_rate
        self._graph = open_onnx(spec.graph, GraphsSpec(name=NATIVE), threads, str(spec.model))

    def _audio_shape(self) -> tuple[int | None, ...]:
        """The shape of one row; None is for the samples' axis if it is free."""
        names = self._graph.input_names
        shape = self._graph.shape(names[0]) or (None, None)
        row = shape[1:] if len(shape) > 1 else shape
        if len(names) > 1 or sum(size != 1 for size in row) != 1:
            raise CannotCheckError(
                f"{self._graph.label}: its inputs ({', '.join(names)}) are not one waveform. "
                "Give .npz feeds as `clips`."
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
            name = self._graph.input_names[0]
            # A graph that takes integers takes 16-bit PCM, and a plain cast would leave only zeros.
            is_pcm = self._graph.specs[name].dtype.startswith("int")
            feeds.append({name: np.stack(rows).clip(-1, 1) * 32767 if is_pcm else np.stack(rows)})
        return feeds

    def _stored_feed(self, case: Case) -> Tensors:
        assert case.path
        try:
            with np.load(case.path, allow_pickle=False) as stored:
                arrays = dict(stored)
        except Exception as error:
            raise CannotCheckError(f"{case.path}: is not an .npz of plain arrays ({describe(error)})") from None
        wanted = self._graph.input_names
        if set(wanted) <= set(arrays):
            return {name: arrays[name] for name in wanted}
        if len(arrays) != len(wanted):
            raise CannotCheckError(f"{case.path}: holds {', '.join(arrays)}, and the graph takes {', '.join(wanted)}")
        return pair(arrays, wanted)

    def profile(self, seed: Case) -> tuple[ReferenceProfile, Tensors]:
        feed = self._feeds(Item(seed))[0]
        try:
            first, second = self._graph.run(feed), self._graph.run(feed)
        except Exception as error:
            raise CannotCheckError(f"{self._graph.label}: does not run on {seed.id}: {describe(error)}") from None
        profile = ReferenceProfile(sample_rate=self._rate, probes=feed_probes(), steps=OUTPUTS)
        if any(scaled_error(second[name], output, scale_of(output)) > 1e-4 for name, output in first.items()):
            message = "the graph is not repeatable: a second run gives other outputs"
            profile.problems.append(Problem(code="not-repeatable", message=message))
        if seed.kind == "audio":
            profile.window = self._window
            probes = audio_probes(self._rate, 1, profile.window, {}, detects_language=False)
            profile.probes = [probe for probe in probes if probe.steps]
        return profile, {}

    def record(self, item: Item, keep: Keep) -> Trace:
        trace = Trace()
        remedy = "Fix the graph, or " + (
            "leave the probes out with --no-probes." if item.probe else "remove that case."
        )
        for feed in self._feeds(item):
            try:
                outputs = self._graph.run(feed)
            except Exception as error:
                if item.probe and self._rejects_size(feed, item.case, error):
                    return Trace(not_applicable=f"native rejects an input of this size: {describe(error)}")
                raise CannotCheckError(
                    f"{self._graph.label}: does not run on {item.id}: {describe(error)}. {remedy}"
                ) from None
            if spoilt := [name for name, output in outputs.items() if np.isnan(output).any()]:
                raise CannotCheckError(
                    f"{self._graph.label}: its output {spoilt[0]!r} holds NaN on {item.id}, "
                    f"so nothing can be compared with it. {remedy}"
                )
            keep(Call(feed, outputs, scales=self._scales(feed, outputs)))
            trace.windows.append(top_labels(outputs))
        return trace

    def _rejects_size(self, feed: Tensors, seed: Case, error: Exception) -> bool:
        """Whether the error is about the input's size, and the first case's values fail at that size too."""
        usual = self._feeds(Item(seed))[0]
        if all(usual[name].shape == x.shape for name, x in feed.items()) or not _ABOUT_A_SIZE.search(str(error)):
            return False
        try:
            self._graph.run({name: np.resize(usual[name], x.shape) for name, x in feed.items()})
        except Exception as again:
            return bool(_ABOUT_A_SIZE.search(str(again)))
        return False

    def _scales(self, feed: Tensors, outputs: Tensors) -> Tensors:
        others = []
        for other in _other_feeds(feed):
            # Random values need not be a valid input. Without any, an output's own spread gives its scale.
            with suppress(Fail, InvalidArgument, RuntimeException):
                others.append(self._graph.run(other))
        return {name: scale_of(output, [other[name] for other in others]) for name, output in outputs.items()}

    def noise(self, item: Item, recording: Recording) -> float:
        return max(
            scaled_error(output, one.encoded[name], one.scales[name])
            for one in recording
            for seed in NOISE_SEEDS
            for name, output in self._graph.run(jittered(one.features, seed)).items()
            if output.dtype.kind == "f" or len(one.encoded) == 1
        )

    def with_stages(self, call: Call) -> Call:
        """The rewrite decides which inner tensors both graphs have, so both are run when a fault is located."""
        return call
