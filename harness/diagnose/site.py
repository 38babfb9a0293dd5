"""Finds the first module whose output differs from the reference's, and what is wrong in it."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch

from harness.arrays import Array, Tensors, jitter
from harness.compare.comparison import LogitsComparison
from harness.compare.outputs import OutputsComparison
from harness.crashes import current_stage, enter_stage
from harness.decoding.search import Steps
from harness.diagnose.causes import WeightFinding, Weights, repeated_by, sample_of
from harness.diagnose.pairing import THRESHOLD, Expected, Pair, Pairing, View, unlikeness
from harness.diagnose.watching import CandidateWatch, Change, ModelWatch, graph_tensors, weights_of, with_noise
from harness.families.kinds.family import Family, Model, to_array
from harness.graphs.protocol import cast
from harness.graphs.stepwise import Stepwise
from harness.recording import Call
from harness.reference.noise import plain_sums
from harness.results import ModuleError, Place, Site
from harness.runtimes.offers import Caches
from harness.specs import Precision
from harness.trace import SiteSearch
from harness.weights.adapters import Adapter
from harness.weights.loading import load_base

# The share of a value that each type loses in rounding. A quantiser loses more, and less evenly.
_ROUNDING: dict[Precision, float] = {"fp32": 2.0**-23, "fp16": 2.0**-11, "bf16": 2.0**-8, "int8": 0.01, "int4": 0.03}
# Two right implementations of one function may differ by a few last bits.
_LEAST_NOISE = 2
_MOST_LOOKED_UP = 24
_MOST_TRIED = 3
_SAME_WEIGHTS = "It has the trained weights, and computes another function."
_OTHER_FUNCTION = "It has no weights, and computes another function."


class Trained:
    """The reference with its adapter merged, so that its modules have their plain names."""

    def __init__(self, family: Family) -> None:
        self.model: Model = load_base(family).model
        self.base: dict[str, Array] = {}
        """Samples of the weights that the adapter changed."""
        if family.adapter:
            before = self._samples()
            Adapter(self.model, family, family.adapter).merge()
            after = self._samples()
            self.base = {name: x for name, x in before.items() if not np.array_equal(x, after.get(name, x))}

    def _samples(self) -> Tensors:
        return {name: sample_of(to_array(weight)) for name, weight in self.model.named_parameters() if weight.numel()}


@dataclass(frozen=True)
class _Fault:
    index: int | None
    """Of the expected tensor. None if only a range is known."""
    suspects: list[int]
    found: int | None = None
    pair: Pair | None = None
    cause: str | None = None


def _site(pairing: Pairing, fault: _Fault) -> Site:
    expected = pairing.expected
    site = Site(cause=fault.cause, threshold=THRESHOLD)
    if fault.found is not None:
        site.node, site.file = pairing.found[fault.found].node, pairing.found[fault.found].file
    if fault.index is not None:
        site.module = expected[fault.index].module
    if fault.index is None or not expected[fault.index].is_output:
        end = fault.suspects[-1]
        last = pairing.last_agreeing(fault.suspects[0] if fault.index is None else end)
        following = (one.module for one in expected[end:] if one.is_output and end in pairing.partners)
        site.between = None if last is None else expected[last].module, next(following, None)
    partners = pairing.partners | ({fault.index: fault.pair} if fault.index is not None and fault.pair else {})
    site.errors = [
        # JSON has no infinity.
        ModuleError(module=one.module, over_noise=pair and float(f"{min(pair.over_noise, 1e30):.3g}"))
        for index, one in enumerate(expected)
        if one.is_output or index == fault.index
        for pair in [partners.get(index)]
    ]
    return site


def _by_values(pairing: Pairing, suspects: list[int]) -> _Fault:
    """The last of the suspects, if it has a partner and no other of them lies outside its module."""
    end = suspects[-1]
    pair, module = pairing.partners.get(end), pairing.expected[end].module
    inside = all(f"{pairing.expected[index].module}.".startswith(f"{module}.") for index in suspects)
    if pair and inside and module and pairing.is_sudden(end):
        return _Fault(end, suspects, pair.found, pair)
    return _Fault(None, suspects)


class _Search:
    """For one call of the model, up to one step."""

    def __init__(
        self, comparison: LogitsComparison, family: Family, trained: Trained, call: Call, search: SiteSearch, step: int
    ) -> None:
        self._runtime, self._family, self._trained = comparison.runtime, family, trained
        self._call, self._search, self._step = call, search, step
        self._at_step = partial(_Search, comparison, family, trained, call, search)
        self._path = call.path[: step + 1] if family.decoding.steps.has_decoder else call.path
        self._precision = comparison.host.spec.limits.precision
        self._rounding = _ROUNDING[self._precision]

    def _force(self, features: Tensors | None = None) -> None:
        self._family.force(self._trained.model, features or self._call.features, self._call.prompt, self._path)

    def _expected(self, change: Change = lambda _, tensor: tensor) -> list[Expected]:
        model, random = self._trained.model, torch.Generator().manual_seed(0)

        def jittered(place: int, tensor: torch.Tensor) -> torch.Tensor:
            tensor = change(place, tensor)
            wobble = torch.empty(tensor.shape).uniform_(-self._rounding, self._rounding, generator=random)
            return torch.addcmul(tensor, tensor, wobble.to(tensor.device))

        features = {
            name: jitter(x, 0, self._rounding) if x.dtype.kind == "f" else x for name, x in self._call.features.items()
        }
        plain = ModelWatch(model, change).run(self._force)
        with plain_sums(model):
            noisy = ModelWatch(model, jittered).run(lambda: self._force(features))
        return with_noise(plain, noisy, _LEAST_NOISE * self._rounding)

    def _watch_candidate(self, expected: list[Expected], keep: Collection[int] = ()) -> CandidateWatch:
        wanted = {None, self._step}
        watch = CandidateWatch(expected, lambda: current_stage()[1] in wanted, keep)
        with watch.watching():
            enter_stage(None)
            sessions = self._runtime.start(self._family, self._call.features, None)
            session = next((one for one in sessions if list(one.files) == self._search.graphs), sessions[0])
            if isinstance(session, Caches) and not session.has_cache:
                wanted.add(0)
                logits = session.uncached(self._call.prompt + self._path[:-1])
            else:
                logits = session.logits(self._call.prompt, self._path)
        watch.add_outputs({**session.encoded, "logits": logits[:, -1] if isinstance(session, Steps) else logits})
        return watch

    @cached_property
    def _pairing(self) -> Pairing:
        expected = self._expected()
        return Pairing(expected, self._watch_candidate(expected).found)

    def site(self) -> Site | None:
        pairing = self._pairing
        fault = self._fault(pairing)
        if not fault or fault.index is None:
            named = (i for i, one in enumerate(pairing.expected) if one.module in self._search.wrong_weights)
            if (index := next(named, None)) is not None:
                return Site(module=pairing.expected[index].module)
        if not fault:
            return None
        if self._search.overflows and fault.index is None:
            # An overflow leaves nothing to pair, and it is known that the graph goes wrong there and not before.
            fault = replace(fault, index=fault.suspects[0], suspects=fault.suspects[:1])
        if self._search.overflows or fault.index is None:
            return _site(pairing, fault)
        if site := self._left_in_the_cache(fault.index):
            return site
        fault = self._changed_afterwards(fault) or fault
        return _site(pairing, fault).model_copy(update={"second": self._second(fault)})

    def _left_in_the_cache(self, index: int) -> Site | None:
        """A first call on one token attends to it whatever its key is. A wrong key shows only in the next step."""
        attention = self._pairing.expected[index]
        if not self._step or attention.is_output:
            return None
        right = {self._pairing.expected[other].module for other in self._pairing.equals}
        first = self._at_step(0)
        for other, one in enumerate(first._pairing.expected):
            is_part = one.is_output and one.module.startswith(f"{attention.module}.") and one.module in right
            if is_part and other not in first._pairing.equals:
                fault = first._fault(first._pairing, among=[other])
                if fault and fault.cause:
                    return _site(first._pairing, fault)
        return None

    def _module(self, pairing: Pairing, index: int) -> torch.nn.Module:
        module: torch.nn.Module = self._trained.model.get_submodule(pairing.expected[index].module)
        return module

    def _fault(
        self, pairing: Pairing, change: Change = lambda _, tensor: tensor, among: list[int] | None = None
    ) -> _Fault | None:
        if not (suspects := among or pairing.first_range()):
            return None
        rounding = 0.0 if self._precision == "fp32" else self._rounding
        weights, left = Weights(pairing, self._trained.base, rounding), []
        for index in suspects[:_MOST_LOOKED_UP]:
            one, module = pairing.expected[index], self._module(pairing, index)
            has_right_input = all(parent in pairing.equals for parent in one.parents)
            product = self._product(pairing, index, module) if has_right_input and one.is_output else None
            pair = product or pairing.partners.get(index)
            found = weights.of(one.module, module, product and product.found)
            if changed := next((finding for finding in found if finding.change), None):
                return _Fault(index, [index], changed.found, pair, changed.change)
            if one.is_output and has_right_input and (fault := self._behaviour(pairing, index, pair, found, change)):
                return fault
            # A table that is looked up by position has no input that could be wrong.
            if one.parents or pair or not found or any(finding.found is None for finding in found):
                left.append(index)
        left += suspects[_MOST_LOOKED_UP:]
        return _by_values(pairing, left or suspects)

    def _product(self, pairing: Pairing, index: int, module: torch.nn.Module) -> Pair | None:
        """A node that applies a weight of the module's size to its input, however far off the result is."""
        if (weight := getattr(module, "weight", None)) is None or weight.ndim < 2:
            return None
        places = [
            place
            for parent in pairing.expected[index].parents
            for place in pairing.read_soon_after(parent, hops=1)
            if any(stored.size == weight.numel() for stored in pairing.found[place].weights)
        ]
        pairs: list[Pair] = []
        for place in places:
            # Far off, the values cannot tell whether the node adds the bias too. Its weights can.
            is_bare = len(pairing.found[place].weights) == 1 and "whole without bias" in pairing.expected[index].views
            views: list[View] = ["whole without bias", "last without bias"] if is_bare else ["whole", "last"]
            pairs += filter(None, [pairing.pair_with(index, place, views)])
        return pairs[0] if len(pairs) == 1 else None

    def _behaviour(
        self, pairing: Pairing, index: int, pair: Pair | None, weights: list[WeightFinding], change: Change
    ) -> _Fault | None:
        """Of a module whose input is right, and whose weights are not known to be wrong."""
        watch = ModelWatch(self._trained.model, change)
        watch.run(self._force, keep_arguments=[index])
        module, arguments = self._module(pairing, index), watch.arguments.get(index)
        has_weights = bool(weights) and all(finding.found is not None for finding in weights)
        if arguments and (repeated := repeated_by(pairing, index, module, arguments)):
            match, cause = repeated
            return _Fault(index, [index], match.found, pairing.pair_with(index, match.found, [match.view]), cause)
        if pair and pairing.is_sudden(index):
            said = _SAME_WEIGHTS if has_weights else None if weights_of(module) else _OTHER_FUNCTION
            return _Fault(index, [index], pair.found, pair, said)
        return None

    def _with(self, index: int, pair: Pair, values: Array) -> Change | None:
        """Puts a tensor of the candidate in place of the reference's."""
        # Later than the first cached step, the candidate's cache would hold the fault at other positions too.
        if not self._pairing.expected[index].is_output or self._step > 1:
            return None
        bias = self._module(self._pairing, index).bias if "bias" in pair.view else 0.0

        def change(place: int, tensor: torch.Tensor) -> torch.Tensor:
            if place != index:
                return tensor
            changed = tensor.clone()
            part = changed[..., -1, :] if "last" in pair.view else changed
            part.copy_(tensor.new_tensor(values).reshape(part.shape) + bias)  # type: ignore[operator]
            return changed

        return change

    def _changed_afterwards(self, fault: _Fault) -> _Fault | None:
        """A node that the model does not have may change a module's output, which then shows only in the next."""
        if fault.cause not in (None, _SAME_WEIGHTS, _OTHER_FUNCTION) or not fault.pair or fault.index is None:
            return None
        pairing, tries = self._pairing, []
        for parent in sorted(pairing.expected[fault.index].parents, reverse=True):
            for place in pairing.read_soon_after(parent, hops=2):
                pair, own = pairing.pair_with(parent, place), pairing.found[place].sketch
                is_between = place < fault.pair.found and len(pairing.found[place].parents) == 1
                if (
                    pair
                    and own
                    and is_between
                    and unlikeness(own.sums, pairing.expected[parent].views[pair.view].sums) < 0.5
                ):
                    tries.append((parent, pair))
        tries = tries[:_MOST_TRIED]
        kept = self._watch_candidate(pairing.expected, [pair.found for _, pair in tries]).kept if tries else {}
        for parent, pair in tries:
            if change := self._with(parent, pair, kept[pair.found]):
                views = ModelWatch(self._trained.model, change).run(self._force)[fault.index].views
                if pairing.matches(views, pairing.expected[fault.index].noise):
                    cause = "It is right itself, and this node, which the model does not have, changes its output."
                    return _Fault(parent, [parent], pair.found, pair, cause)
        return None

    def _second(self, fault: _Fault) -> Place | None:
        """With the first fault put into the reference too, all the rest should agree."""
        # Without a cause, the tensor may be that of several modules folded into one.
        if fault.index is None or not (fault.cause and (pair := fault.pair)) or not np.isfinite(pair.error):
            return None
        first = self._pairing
        if not first.expected[fault.index].is_output or self._step > 1:
            return None
        change = self._with(fault.index, pair, self._watch_candidate(first.expected, [pair.found]).kept[pair.found])
        assert change
        pairing = Pairing(self._expected(change), first.found)
        second = self._fault(pairing, change)
        if (
            not second
            or second.index is None
            or pairing.expected[second.index].module == first.expected[fault.index].module
        ):
            return None
        return Place(**_site(pairing, second).model_dump(include=set(Place.model_fields)))


def site_in_model(comparison: LogitsComparison, family: Family, call: Call, search: SiteSearch) -> Site | None:
    if call.rows > 1 and family.takes == "audio" and "input_ids" in call.features:
        # A speech LLM's padded positions hold whatever each side leaves there.
        return None
    trained, ranges = Trained(comparison.host.reference_family), []
    for step in search.steps:
        site = _Search(comparison, family, trained, call, search, step).site()
        if site and site.module:
            return site
        ranges.append(site)
    return next(filter(None, ranges), None)


def site_in_graph(comparison: OutputsComparison, call: Call) -> Site | None:
    """Graph against graph. The original's tensors stand for modules."""
    original, rounding = (
        Stepwise(comparison.original.path, comparison.host.threads),
        _ROUNDING[comparison.host.spec.limits.precision],
    )
    feed = {name: cast(x, comparison.original.inputs[name]) for name, x in call.features.items()}
    expected = with_noise(
        graph_tensors(original, feed), graph_tensors(original, feed, rounding), _LEAST_NOISE * rounding
    )
    watch = CandidateWatch(expected, lambda: True)
    with watch.watching():
        comparison.runtime.outputs(call.features, is_batch=False)
    pairing = Pairing(expected, watch.found)
    if not (suspects := pairing.first_range()):
        return None
    # A rewrite leaves out and reorders nodes, so the first tensor that differs is the first that it has too.
    return _site(pairing, _by_values(pairing, suspects[-1:] if suspects[-1] in pairing.partners else suspects))
