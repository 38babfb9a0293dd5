"""A part of a torch model as a graph. The module that runs here is the module that is exported."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from harness.arrays import Tensors
from harness.specs import TensorSpec

OPSET = 18


class Example:
    """The shape of one input: a size for a fixed axis, a name and a size to trace with for a free one."""

    def __init__(self, *axes: int | tuple[str, int], dtype: torch.dtype = torch.float32) -> None:
        self.axes = axes
        self.dtype = dtype

    def tensor(self) -> torch.Tensor:
        # A new object each time: the exporter takes one tensor that is given twice for a single input.
        return torch.ones([axis if isinstance(axis, int) else axis[1] for axis in self.axes], dtype=self.dtype)

    def free_axes(self) -> dict[int, str]:
        return {index: axis[0] for index, axis in enumerate(self.axes) if not isinstance(axis, int)}

    def spec(self) -> TensorSpec:
        shape = tuple(axis if isinstance(axis, int) else None for axis in self.axes)
        return TensorSpec(str(self.dtype).removeprefix("torch."), shape)


class TorchGraph(torch.nn.Module):
    def __init__(
        self,
        model: Any,
        compute: Callable[..., Sequence[torch.Tensor]],
        examples: dict[str, Example],
        output_names: list[str],
        file_name: str | None = None,
        beside: Mapping[str, str] | None = None,
    ) -> None:
        """A layout may fix the graph's `file_name`, and need texts `beside` it, by the names of their files."""
        super().__init__()
        self.file_name, self._beside = file_name, beside or {}
        self.model = model
        self.compute = compute
        self.examples = examples
        self.input_names = list(examples)
        self.output_names = output_names
        self.specs = {name: example.spec() for name, example in examples.items()}
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.compute(**dict(zip(self.input_names, inputs, strict=True))))

    def run(self, feed: Tensors) -> Tensors:
        device = self.model.device
        outputs = self.forward(*(torch.from_numpy(feed[name]).to(device) for name in self.input_names))
        return {name: output.detach().cpu().numpy() for name, output in zip(self.output_names, outputs, strict=True)}

    def export(self, file: Path) -> None:
        size = sum(weight.nbytes for weight in self.model.parameters())
        program = torch.onnx.export(
            self,
            tuple(example.tensor() for example in self.examples.values()),
            input_names=self.input_names,
            output_names=self.output_names,
            dynamic_shapes=(tuple(example.free_axes() for example in self.examples.values()),),
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
        assert program
        strip_metadata(program.model)
        # A protobuf cannot pass 2 GB.
        program.save(file, external_data=size > 1 << 30)
        for name, text in self._beside.items():
            file.with_name(name).write_text(text, encoding="utf-8", newline="\n")


def strip_metadata(model: Any) -> None:
    """The exporter notes where each node came from, in stack traces that hold the user's paths."""
    # Only an export needs it, and every worker imports this module.
    from onnxscript import ir

    parts: list[Any] = [model]
    for top in (model.graph, *model.functions.values()):
        for graph in (top, *top.subgraphs()):
            parts += [graph, *graph.inputs]
            for value in graph.initializers.values() if isinstance(graph, ir.Graph) else ():
                parts += [value, value.const_value]
            for node in graph:
                parts += [node, *node.outputs]
                for attribute in node.attributes.values():
                    attribute.doc_string = None
                    if attribute.type == ir.AttributeType.TENSOR:
                        parts.append(attribute.value)
    for part in parts:
        if isinstance(part, ir.serde.TensorProtoTensor):
            part.raw.ClearField("doc_string")
            part.raw.ClearField("metadata_props")
        elif part is not None:
            part.doc_string = None
        if part is not None:
            part.metadata_props.clear()


def embed_graph(model: Any, table: torch.nn.Module) -> TorchGraph:
    ids = Example(("batch", 2), ("tokens", 3), dtype=torch.int64)
    return TorchGraph(model, lambda input_ids: [table(input_ids)], {"input_ids": ids}, ["inputs_embeds"])


def cache_of(tensors: Sequence[torch.Tensor]) -> DynamicCache:
    cache = DynamicCache()
    for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
        # update() would copy the whole cross-attention cache at every step.
        layer = DynamicLayer()
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        cache.layers.append(layer)
    return cache


def tensors_of(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
