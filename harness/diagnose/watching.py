"""Takes sketches of the inner tensors of a torch model or a graph while it runs."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from harness.arrays import Array, Tensors, jitter
from harness.diagnose.pairing import Expected, Found, Sketch, View, distances, sketch
from harness.families.kinds.family import to_array
from harness.graphs.protocol import Graph, Operation, ShowsTensors, Weight, graphs_run_by

_FEWEST_VALUES = 2

Change = Callable[[int, torch.Tensor], torch.Tensor]
"""Given the place and the value of a module's output, gives what the model goes on with."""


def _first_floats(value: object) -> torch.Tensor | None:
    tensors = (x for x in tree_leaves(value) if isinstance(x, torch.Tensor) and x.is_floating_point())
    return next((x for x in tensors if x.numel() >= _FEWEST_VALUES), None)


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Its own, with weight norm applied."""
    names = [*dict(module.named_parameters(recurse=False)), *getattr(module, "parametrizations", ())]
    return {name: getattr(module, name) for name in names}


def views_of(tensor: torch.Tensor, module: torch.nn.Module | None = None) -> dict[View, Sketch]:
    values = to_array(tensor)
    views: dict[View, Sketch] = {"whole": sketch(values)}
    has_positions = values.ndim > 1 and values.shape[-2] > 1
    if has_positions:
        views["last"] = sketch(values[..., -1, :])
    if isinstance(module, torch.nn.Linear) and module.bias is not None:
        views["whole without bias"] = sketch(values := values - to_array(module.bias))
        if has_positions:
            views["last without bias"] = sketch(values[..., -1, :])
    return views


def with_noise(plain: list[Expected], jittered: list[Expected], least: float) -> list[Expected]:
    for one, other in zip(plain, jittered, strict=True):
        one.noise = {
            view: max(float(distances(other.views[view].sums, own.sums)), least) for view, own in one.views.items()
        }
    return plain


class _Origin(NamedTuple):
    parents: frozenset[int]
    module: str
    is_listed: bool = False


class ModelWatch(TorchFunctionMode):
    """Lists what goes into and comes out of each module, and what each of those tensors was computed from."""

    def __init__(self, model: torch.nn.Module, change: Change = lambda _, tensor: tensor) -> None:
        super().__init__()
        self.expected: list[Expected] = []
        self.arguments: dict[int, tuple[Any, ...]] = {}
        """Of the calls whose outputs are at the places that `run` is asked for."""
        self._model, self._change, self._running = model, change, [""]
        self._origins = WeakIdKeyDictionary()

    def run(self, call: Callable[[], object], keep_arguments: Collection[int] = ()) -> list[Expected]:
        with ExitStack() as hooks, self:
            for name, module in self._model.named_modules():
                if "parametrizations" not in name:
                    hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(partial(self._leave, name, keep_arguments)))
            call()
        return self.expected

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        made = [x for x in tree_leaves(args[0] if name == "__setitem__" else result) if isinstance(x, torch.Tensor)]
        if not made or name.endswith("_like") or name.startswith("new_"):
            return result
        # These take only a type or a shape from their other arguments.
        read = args[:1] if name.endswith("_as") or name == "to" else tree_leaves((args, kwargs))
        origins = [self._origins[x] for x in read if isinstance(x, torch.Tensor) and x in self._origins]
        is_in_place = name.startswith(("__i", "__set")) or (name.endswith("_") and not name.endswith("__"))
        for tensor in made:
            if is_in_place or (kwargs and kwargs.get("inplace")) or tensor not in self._origins:
                self._origins[tensor] = _Origin(frozenset().union(*(one.parents for one in origins)), self._running[-1])
        return result

    def _is_new(self, tensor: torch.Tensor) -> bool:
        return not (tensor in self._origins and self._origins[tensor].is_listed)

    def _list(self, tensor: torch.Tensor, origin: _Origin | None, module: torch.nn.Module | None = None) -> None:
        parents, name, _ = origin or _Origin(frozenset(), self._running[-1])
        self._origins[tensor] = _Origin(frozenset([len(self.expected)]), name, is_listed=True)
        self.expected.append(Expected(name, views_of(tensor, module), parents, is_output=module is not None))

    def _enter(self, name: str, module: torch.nn.Module, args: object, kwargs: object) -> None:
        # Only what a module computes on is of use. Others are also handed masks and caches.
        tensor = _first_floats(args or kwargs) if _is_leaf(module) else None
        if tensor is not None and self._is_new(tensor):
            self._list(tensor, self._origins.get(tensor))
        self._running.append(name)

    def _leave(self, name: str, kept: Collection[int], module: torch.nn.Module, args: Any, output: Any) -> Any:
        if (tensor := _first_floats(output)) is not None and self._is_new(tensor):
            origin, place = self._origins.get(tensor), len(self.expected)
            if _is_leaf(module) and tensor is output:
                if place in kept:
                    self.arguments[place] = args
                output = self._change(place, tensor)
                self._list(output, _Origin(origin.parents if origin else frozenset(), name), module)
            else:
                self._list(tensor, origin)
        self._running.pop()
        return output


def _is_leaf(module: torch.nn.Module) -> bool:
    return all(name == "parametrizations" for name, _ in module.named_children())


def graph_tensors(graph: ShowsTensors, feed: Tensors, rounding: float = 0.0) -> list[Expected]:
    """Of a graph that is itself the reference. Its nodes stand for modules. `rounding` jitters their outputs."""
    expected: list[Expected] = []
    origins: dict[str, frozenset[int]] = {}

    def show(operation: Operation) -> None:
        parents = frozenset[int]().union(*(origins.get(name, ()) for name in operation.inputs))
        for name, values in operation.outputs.items():
            origins[name] = parents
            if (parents or not operation.node) and (operation.node is None or _is_telling(values)):
                origins[name] = frozenset([len(expected)])
                if rounding and _is_telling(values):
                    values[...] = jitter(values, len(expected), rounding)
                module = f"{name!r} (from {operation.operator})"
                expected.append(Expected(module, {"whole": sketch(values)}, parents, name=name))

    graph.run_showing({name: values.copy() for name, values in feed.items()}, show)
    return expected


def _is_telling(values: Array) -> bool:
    return values.dtype.kind == "f" and values.size >= _FEWEST_VALUES


class CandidateWatch:
    """Lists the tensors of whatever graphs and torch modules run while `is_wanted()`."""

    def __init__(self, expected: list[Expected], is_wanted: Callable[[], bool], keep: Collection[int] = ()) -> None:
        self._sizes = {size for one in expected for size, _ in one.views.values()}
        self._is_wanted, self._keep = is_wanted, keep
        self.found: list[Found] = []
        self.kept: dict[int, Array] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            graphs_run_by(self._run_graph),
            register_module_forward_pre_hook(lambda module, args: self._module(None, args)),
            register_module_forward_hook(lambda module, args, output: self._module(module, output)),
        ):
            yield

    def add(self, operation: Operation, file: str | None = None, places: dict[str, int] | None = None) -> None:
        places = {} if places is None else places
        parents = [places[name] for name in operation.inputs if name in places]
        for name, values in operation.outputs.items():
            places[name] = len(self.found)
            if len(self.found) in self._keep:
                self.kept[len(self.found)] = np.array(values, np.float32)
            own = sketch(values) if values.size in self._sizes and values.dtype.kind in "fiu" else None
            self.found.append(Found(name, operation.node, file, parents, operation.weights, own))

    def add_outputs(self, outputs: Mapping[str, Array], file: str | None = None) -> None:
        self.add(Operation(None, "output", (), dict(outputs)), file)

    def _run_graph(self, graph: Graph, label: str, feed: Tensors) -> Tensors:
        if not self._is_wanted():
            return graph.run(feed)
        if isinstance(graph, ShowsTensors):
            return graph.run_showing(feed, partial(self.add, file=label, places={}))
        self.add_outputs(feed)
        self.add_outputs(outputs := graph.run(feed), label)
        return outputs

    def _module(self, module: torch.nn.Module | None, values: object) -> None:
        if self._is_wanted() and (tensor := _first_floats(values)) is not None:
            own = module.parameters(recurse=False) if module is not None else ()
            weights = [Weight(weight.numel(), partial(to_array, weight)) for weight in own]
            self.add(Operation(None, "module", (), {"": to_array(tensor)}, weights))
