"""Runs a failing case again: with the reference's tensors in place of each stage, or to look inside it."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from harness.arrays import Array, step_kl
from harness.clips.probes import Item
from harness.compare.comparison import Comparison, LogitsComparison, comparison_for
from harness.compare.outputs import OutputsComparison
from harness.diagnose.keep_in_float import rank
from harness.diagnose.site import Trained, site_in_graph, site_in_model
from harness.families.kinds.family import to_array
from harness.graphs.onnx_files import constants_of, load_structure, walk
from harness.graphs.stepwise import values_of
from harness.recording import Recording
from harness.specs import GraphsSpec
from harness.tolerances import mean_kl
from harness.trace import Diagnosis, Location, SiteSearch

_RANKED_STEPS = 32


def locate(comparison: Comparison, item: Item, recording: Recording) -> Location:
    if not isinstance(comparison, LogitsComparison):
        return Location()
    given_features = comparison.replay(item, recording, gives_encoder=False)
    has_encoder = bool(recording.read(0).encoded)
    given_encoder = comparison.replay(item, recording, gives_encoder=True) if has_encoder else None
    return Location(given_features=given_features, given_encoder=given_encoder)


def find_site(comparison: Comparison, item: Item, recording: Recording, search: SiteSearch) -> Diagnosis:
    call = recording.read(search.window)
    if isinstance(comparison, OutputsComparison):
        site = site_in_graph(comparison, call)
    else:
        assert isinstance(comparison, LogitsComparison)
        site = site_in_model(comparison, comparison.host.family.for_case(item.case), call, search)
    if site and site.module:
        return Diagnosis(site=site)
    is_cured = _needs_no_optimisation(comparison, item, recording, search.tolerance)
    return Diagnosis(site=None if is_cured else site, needs_no_optimisation=is_cured)


def _needs_no_optimisation(
    comparison: LogitsComparison | OutputsComparison, item: Item, recording: Recording, tolerance: float | None
) -> bool:
    host, spec = comparison.host, comparison.host.spec
    if not (tolerance and isinstance(spec, GraphsSpec) and spec.graph_files) or spec.user_graphs:
        return False
    options = spec.runtime_options | {"graph_optimization_level": "ORT_DISABLE_ALL"}
    trace = comparison_for(replace(host, spec=replace(spec, runtime_options=options))).trace(item, recording)
    return bool(trace.windows) and not trace.crash and trace.error <= tolerance


def rank_quantised(comparison: Comparison, cases: Sequence[tuple[Item, Recording]]) -> Diagnosis:
    if isinstance(comparison, OutputsComparison):
        file = comparison.original.path
        stored = [one for graph in walk(load_structure(file).graph) for one in constants_of(graph).items()]
        weights = {name: values_of(tensor, file.parent) for name, tensor in stored if len(tensor.dims) > 1}

        def graph_kl(count: int | None = None) -> float:
            return mean_kl([comparison.trace(*case) for case in cases[:count]])

        return rank(weights, graph_kl, lambda: graph_kl(1))
    assert isinstance(comparison, LogitsComparison)
    calls = [(comparison.host.family.for_case(item.case), recording.read(0)) for item, recording in cases]

    def model_kl(count: int | None = None, steps: int = _RANKED_STEPS, every_decoder: bool = False) -> float:
        kl = []
        for family, call in calls[:count]:
            path = call.path[:steps] if family.decoding.steps.has_decoder else call.path
            for session in comparison.runtime.start(family, call.features, None)[: None if every_decoder else 1]:
                logits = session.logits(call.prompt, path)
                kl += step_kl(logits, call.logits[:, : logits.shape[1]])
        return fmean(kl)

    return rank(_weights_by_module(comparison), model_kl, lambda: model_kl(1, steps=2, every_decoder=True))


def _weights_by_module(comparison: LogitsComparison) -> dict[str, Array]:
    modules = Trained(comparison.host.reference_family).model.named_modules()
    weights = {name: getattr(module, "weight", None) for name, module in modules if "parametrizations" not in name}
    return {name: to_array(weight) for name, weight in weights.items() if weight is not None and weight.ndim > 1}
