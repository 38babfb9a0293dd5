"""OpenVINO's IR: optimum-intel's folders, and graphs converted from ONNX. The drivers are those of ONNX files."""

import importlib.util
import math
import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from harness.arrays import Array, Tensors
from harness.crashes import enter_stage
from harness.errors import CandidateError, CannotCheckError, describe, require_resources
from harness.files import relative
from harness.graphs.discovery import assign_roles, graphs_in_use, role_of
from harness.graphs.protocol import PAST, BoundGraph, Operation, Show, Weight
from harness.runtimes.graphs.assembly import drivers_for
from harness.runtimes.graphs.driver import Driver
from harness.runtimes.graphs.encoder_decoder import Stateful
from harness.runtimes.graphs.runtime import Graphs
from harness.runtimes.offers import Host, Reading, UnreadableError
from harness.specs import CandidateSpec, GraphFile, GraphsSpec, Precision, TensorSpec
from harness.trace import CandidateProfile, Problem
from harness.weights.sketches import Table, TableSketch, projected
from harness.wording import names

# Otherwise importing OpenVINO reports to its maker's analytics.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
import openvino as ov  # noqa: E402

DEVICE = "CPU"
_INFERENCE, _CACHE = "INFERENCE_PRECISION_HINT", "KV_CACHE_PRECISION"
_GROUPS = "DYNAMIC_QUANTIZATION_GROUP_SIZE"
# A quantised IR says itself what runs in integers.
_PROPERTIES: dict[Precision, dict[str, str]] = {
    "fp32": {_INFERENCE: "f32", _CACHE: "f32", _GROUPS: "0"},
    "fp16": {_INFERENCE: "f16", _CACHE: "f16", _GROUPS: "0"},
    "bf16": {_INFERENCE: "bf16", _CACHE: "bf16", _GROUPS: "0"},
    "int8": {_INFERENCE: "f32", _CACHE: "u8"},
    "int4": {_INFERENCE: "f32", _CACHE: "u8"},
}
_COARSEST_FIRST = ("u4", "u8", "bf16", "f16", "f32")
_LARGE_CONSTANT = 1024
_SHOWN_AT_ONCE = 96
# Workers share the cores, and OpenVINO would pin each of them to the first.
_SHARING = {"ENABLE_CPU_PINNING": "NO"}


def properties_of(spec: CandidateSpec, threads: int) -> dict[str, Any]:
    return (
        _SHARING | {"INFERENCE_NUM_THREADS": str(threads)} | _PROPERTIES[spec.limits.precision] | spec.runtime_options
    )


def _cause(error: Exception) -> str:
    """The lines before it are places in OpenVINO's source."""
    return str(error).strip().splitlines()[-1]


def _name(port: Any) -> str:
    """A tensor may have several. The drivers know those that exporters give."""
    usual = [
        name for name in port.get_names() if name in ("logits", "input_ids") or name.startswith((PAST, "present."))
    ]
    words = [name for name in port.get_names() if name.isidentifier()]
    return str(min(usual or words or port.get_names() or [f"output {port.get_index()}"]))


def _tensor_name(port: Any) -> str:
    return f"{port.get_node().get_name()}:{port.get_index()}"


def _spec(port: Any) -> TensorSpec:
    shape = port.get_partial_shape()
    sizes = None if shape.rank.is_dynamic else tuple(size.get_length() if size.is_static else None for size in shape)
    return TensorSpec(port.get_element_type().to_dtype().name, sizes)


class _Ir:
    def __init__(self, core: Any, file: Path, properties: dict[str, Any]) -> None:
        try:
            self.model = core.read_model(file)
        except RuntimeError as error:
            raise CannotCheckError(
                f"{file}: is no IR, or its .bin file is missing or cut short ({_cause(error)})"
            ) from None
        self._core, self._properties, self._is_stateful = core, properties, bool(self.model.get_sinks())
        self._history: list[Tensors] = []
        """The feeds that its cache was filled by."""
        self.input_names = [_name(port) for port in self.model.inputs]
        self.output_names = [_name(port) for port in self.model.outputs]
        inputs = dict(zip(self.input_names, map(_spec, self.model.inputs), strict=True))
        self.file = GraphFile(file, inputs, tuple(self.output_names), {}, {}, quantises_dynamically=True)

    @cached_property
    def compiled(self) -> Any:
        return self._core.compile_model(self.model, DEVICE, self._properties)

    @cached_property
    def _request(self) -> Any:
        return self.compiled.create_infer_request()

    def reset_state(self) -> None:
        self._request.reset_state()
        self._history.clear()

    def run_showing(self, feed: Tensors, show: Show) -> Tensors:
        """Compiles it anew for each group of nodes, with their outputs as outputs of its own."""
        show(Operation(None, "input", (), {_tensor_name(port): feed[_name(port)] for port in self.model.inputs}))
        computed, shown = {node.get_name() for node in self.model.get_parameters()}, []
        weights: dict[str, list[Weight]] = {}
        nodes = self.model.get_ordered_ops()
        for place, node in enumerate(nodes):
            sources = [source.get_node().get_name() for source in node.input_values()]
            weights[node.get_name()] = [weight for name in sources if name not in computed for weight in weights[name]]
            if node.get_type_name() == "Constant" and node.get_element_type() in (ov.Type.f32, ov.Type.f16):
                weights[node.get_name()] = [Weight(math.prod(node.get_output_shape(0)), node.get_data)]
            if computed.intersection(sources) and node.get_type_name() not in ("ShapeOf", "Result", "Assign"):
                computed.add(node.get_name())
                shown += [(place, port.get_index()) for port in node.outputs() if port.get_element_type().is_real()]
        for start in range(0, len(shown), _SHOWN_AT_ONCE):
            group = shown[start : start + _SHOWN_AT_ONCE]
            for (place, index), values in zip(group, self._inner(group, feed), strict=True):
                node = nodes[place]
                inputs = [_tensor_name(source) for source in node.input_values()]
                outputs = {_tensor_name(node.output(index)): values}
                show(
                    Operation(node.get_friendly_name(), node.get_type_name(), inputs, outputs, weights[node.get_name()])
                )
        return self.run(feed)

    def _inner(self, ports: list[tuple[int, int]], feed: Tensors) -> list[Array]:
        model = self.model.clone()
        nodes = model.get_ordered_ops()
        results = [ov.opset13.result(nodes[place].output(index)) for place, index in ports]
        # Its cache fills only if the whole graph runs.
        rest = model.get_results() if model.get_sinks() else []
        part = ov.Model([*results, *rest], model.get_sinks(), model.get_parameters())
        request = self._core.compile_model(part, DEVICE, self._properties).create_infer_request()
        for one in (*self._history, feed):
            outputs = request.infer([one[name] for name in self.input_names])
        return list(outputs.to_tuple()[: len(ports)])

    def run(self, feed: Tensors) -> Tensors:
        if self._is_stateful:
            self._history.append(feed)
        outputs = self._request.infer([feed[name] for name in self.input_names])
        return dict(zip(self.output_names, outputs.to_tuple(), strict=True))

    def weight_types(self) -> set[str]:
        constants = (node for node in self.model.get_ops() if node.get_type_name() == "Constant")
        large = (node for node in constants if np.prod(list(node.get_output_shape(0))) >= _LARGE_CONSTANT)
        return {node.get_element_type().get_type_name() for node in large} - {"i32", "i64", "boolean"}

    def table(self, readers: tuple[str, ...], expected: TableSketch) -> Array | UnreadableError:
        """Of the constant matrices that such nodes read, the one with most nearly the expected rows."""
        found = []
        for node in self.model.get_ordered_ops():
            for source in node.input_values() if node.get_type_name() in readers else ():
                shape = _spec(source).shape if source.get_element_type().is_real() else None
                if shape and len(shape) == 2 and expected.width in shape and all(shape):
                    # A product's weights may be stored either way round. A lookup's are not.
                    is_turned = shape[1] != expected.width
                    if not is_turned or "Gather" not in readers:
                        found.append(
                            (abs(np.prod(np.array(shape)) / expected.width - len(expected)), is_turned, source)
                        )
        distance, is_turned, source = min(found, key=lambda one: one[0], default=(np.inf, False, None))
        if distance > len(expected) / 2:
            return UnreadableError("it was not found in the graph")
        try:
            constant = self._core.compile_model(ov.Model([source], []), DEVICE, self._properties | _PROPERTIES["fp32"])
        except RuntimeError as error:
            return UnreadableError(f"OpenVINO cannot compute it alone ({describe(error)})")
        rows = np.asarray(constant()[0], np.float32)
        return projected(rows.T if is_turned else rows)[: len(expected)]


class OpenVino(Graphs):
    def __init__(self, spec: CandidateSpec, host: Host) -> None:
        assert spec.folder
        self._core, self._given, self._folder = ov.Core(), spec, spec.folder
        try:
            # A device checks its properties only once it is loaded. They stay off the core that gives the defaults.
            (trial := ov.Core()).get_versions(DEVICE)
            trial.set_property(DEVICE, spec.runtime_options)
        except (RuntimeError, TypeError) as error:
            raise CannotCheckError(
                f"runtime_options: OpenVINO refuses {spec.runtime_options}: {_cause(error)}"
            ) from None
        paths = [
            file for file in sorted(spec.folder.glob("*.xml")) if "tokenizer" not in file.name and file.name[0] != "."
        ]
        self._files = {path: _Ir(self._core, path, properties_of(spec, host.threads)) for path in paths}
        files = tuple(graphs_in_use([ir.file for ir in self._files.values()]))
        super().__init__(GraphsSpec(name=spec.name, limits=spec.limits, graph_files=files), host)
        self._reference = host.reference_family
        _ = self._graphs

    def _open(self, file: GraphFile, label: str) -> BoundGraph:
        try:
            _ = self._files[file.path].compiled
        except RuntimeError as error:
            require_resources(error)
            enter_stage("encoder" if role_of(file.inputs, file.outputs, label) == "encoder" else "prefill")
            advice = "\nConvert the split decoders in place of the merged one." * ("use_cache_branch" in file.inputs)
            raise CandidateError(f"OpenVINO cannot compile {label}: {_cause(error)}{advice}") from None
        return BoundGraph(self._files[file.path], label, file.inputs)

    def _with_float_cache(self, driver: Driver) -> Driver:
        has_integer_cache = str(properties_of(self._given, 0)[_CACHE]).startswith("u") and isinstance(driver, Stateful)
        return self._float_driver if has_integer_cache and self._given.limits.is_reduced else driver

    @cached_property
    def _float_driver(self) -> Driver:
        file, shape = assign_roles(self._spec.graph_files)["decoder_with_past"], self._family.model_shape()
        assert shape
        decoder = _Ir(self._core, file.path, properties_of(self._given, self._threads) | {_CACHE: "f32"})
        return drivers_for(
            self._graphs | {"decoder_with_past": BoundGraph(decoder, file.path.name, file.inputs)}, shape
        )[0]

    def tables(self, expected: dict[Table, TableSketch]) -> Iterator[Reading]:
        for role, file in assign_roles(self._spec.graph_files).items():
            wanted: dict[Table, tuple[str, ...]] = {}
            if {"input_ids", "decoder_input_ids", "targets"} & set(file.inputs):
                wanted["encoder" if role == "encoder" else "decoder", "embedding table"] = ("Gather", "If")
            # At fp32 every logit is compared at every step, which leaves no row of the head unseen.
            if "logits" in file.outputs and self._spec.limits.is_reduced:
                wanted["decoder", "output head"] = ("MatMul",)
            ir = self._files[file.path]
            for table in wanted.keys() & expected.keys():
                is_quantised = any(kind[0] in "iu" for kind in ir.weight_types())
                yield Reading(
                    table, file.path.name, ir.table(wanted[table], expected[table]), is_quantised=is_quantised
                )

    def describe(self, profile: CandidateProfile) -> None:
        run = [self._files[file.path] for file in self._spec.graph_files]
        is_stateful = any(ir.model.get_sinks() for ir in run)
        profile.options = {key: str(value) for key, value in self._given.runtime_options.items()}
        lower = []
        for key in (_INFERENCE, *[_CACHE] * is_stateful):
            used, default = run[0].compiled.get_property(key), self._core.get_property(DEVICE, key)
            used, default = used.get_type_name(), default.get_type_name()
            profile.options[key] = used
            if {used, default} <= set(_COARSEST_FIRST) and _COARSEST_FIRST.index(default) < _COARSEST_FIRST.index(used):
                lower.append(f"{key}={default}")
        if lower:
            profile.not_checked.append(
                f"OpenVINO's default on this processor is lower ({', '.join(lower)}). Ship it with the options above."
            )
        if (precision := self._spec.limits.precision) in ("fp16", "bf16") and profile.options[_INFERENCE] == "f32":
            profile.not_checked.append(
                f"It computed in f32: the weights were checked, and not {precision}'s arithmetic or range."
            )
        checked = {ir.file.path for ir in run} | self._compare_detokenizer(profile)
        if left := [relative(file, self._folder) for file in sorted(set(self._folder.rglob("*.xml")) - checked)]:
            profile.not_checked.append(f"These graphs were not run: {', '.join(left)}.")
        if not self._spec.limits.is_reduced and (
            held := sorted({kind for ir in run for kind in ir.weight_types()} - {"f32"})
        ):
            hint = f"The IR holds {' and '.join(held)} weights. If that is meant, declare it with `precision`."
            hint += " ovc writes f16 unless it is given --compress_to_fp16=False." if "f16" in held else ""
            for stage in ("encoder", "embed", "prefill"):
                profile.hints.setdefault(stage, []).append(hint)

    def _compare_detokenizer(self, profile: CandidateProfile) -> set[Path]:
        """Token by token. Gives its file if it could be run, which takes openvino-tokenizers."""
        file = self._folder / "openvino_detokenizer.xml"
        if not (file.exists() and importlib.util.find_spec("openvino_tokenizers")):
            return set()
        import openvino_tokenizers  # noqa: F401 (It adds its operators to every new core.)

        enter_stage("text")
        tokenizer = self._reference.tokenizer
        ids = sorted(set(tokenizer.get_vocab().values()) - set(tokenizer.all_special_ids))
        # Markers never reach the text, and each library shows a part of a letter in its own way.
        texts = zip(ids, tokenizer.batch_decode([[number] for number in ids], skip_special_tokens=True), strict=True)
        expected = {
            number: text.strip() for number, text in texts if text.strip() and "\ufffd" not in text and "<|" not in text
        }
        found = ov.Core().compile_model(file, DEVICE)(np.array(list(expected))[:, None])[0].tolist()
        wrong = [
            f"id {number} is {own.strip()!r}, not {text!r}"
            for (number, text), own in zip(expected.items(), found, strict=True)
            if own.strip() != text and text.isprintable()
        ]
        if wrong:
            message = f"{file.name} differs from the reference's vocabulary in {len(wrong):,} entries\n{names(wrong)}"
            profile.differences["text"] = Problem(code="tokenizer-differs", message=f"{message}\nExport it again.")
        return {file}


RUNTIME = OpenVino
