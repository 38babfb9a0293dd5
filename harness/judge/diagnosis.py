"""Adds a diagnosis to the finding that it explains, as fields and as sentences."""

import json
from collections.abc import Iterator

from harness.diagnose.stage import STRAY_WEIGHTS
from harness.results import Finding, Place, Site
from harness.trace import Diagnosis

_NO_OPTIMISATION = (
    "The export is right with ONNX Runtime's graph optimisations off, and wrong with them on. "
    'Look at its session options, or ship it with graph_optimization_level = "ORT_DISABLE_ALL".'
)


def with_diagnosis(finding: Finding, diagnosis: Diagnosis, usual_advice: str, budget: float) -> Finding:
    """What was measured takes the place of `usual_advice`, which only lists what to look at."""
    site = diagnosis.site
    lines = [*([_NO_OPTIMISATION] * diagnosis.needs_no_optimisation), *(_site_lines(site, finding) if site else ())]
    lines += _ranking_lines(diagnosis, budget)
    headline, *rest = finding.message.split("\n")
    is_in_a_layer = site and site.module and not site.between and finding.code != "overflow"
    # In a cached step, a module with the right weights may have been given the wrong positions.
    is_in_a_layer = is_in_a_layer and finding.stage != "step"
    if diagnosis.needs_no_optimisation or diagnosis.keep_in_float or is_in_a_layer:
        rest = [line for line in rest if line != usual_advice]
    if site and site.cause:
        # The lint's leads about stray weights guess at what has now been measured.
        rest = [line for line in rest if STRAY_WEIGHTS not in line]
    if is_in_a_layer and site and site.node and not finding.in_files:
        rest.append("Look at what wrote or changed that node: the export, or a step after it.")
    message = "\n".join([headline, *lines, *rest])
    return finding.model_copy(update={"message": message, "site": site, "keep_in_float": diagnosis.keep_in_float})


def _where(place: Place) -> str:
    return f" (node {place.node} of {place.file})" if place.node else ""


def _site_lines(site: Site, finding: Finding) -> Iterator[str]:
    after, before = site.between or (None, None)
    stretch = f"after {after or 'the input'} and before {before or 'the output'}"
    if finding.code == "overflow":
        yield f"It is in {site.module}." if site.module else f"It lies {stretch}."
        return
    if not site.module:
        yield f"The fault lies {stretch}. No tensor between the two could be paired."
    elif finding.stage == "graph":
        yield f"The first tensor that differs is {site.module}{_where(site)}."
    elif site.between:
        yield f"First in {site.module}, {stretch}{_where(site)}; all before it agree."
    else:
        yield f"First in {site.module}{_where(site)}{'; all before it agree' * bool(site.errors)}."
    if site.cause:
        yield site.cause
    if site.second:
        yield f"A second fault follows, in {site.second.module}{_where(site.second)}."


def _ranking_lines(diagnosis: Diagnosis, budget: float) -> Iterator[str]:
    if not (diagnosis.kl and (nodes := diagnosis.keep_in_float)):
        return
    as_it_is, in_float = diagnosis.kl
    yield f"On its worst clips, mean KL is {as_it_is:.2g}, and {in_float:.2g} with all weights in float. Kept in float:"
    modules = {node.module: node for node in nodes}
    for number, (module, node) in enumerate(modules.items()):
        megabytes = float(f"{node.added_bytes / 1e6:.3g}")
        yield f"  {'and ' * bool(number)}{module}: KL {node.kl:.2g}, for {megabytes:g} MB more"
    if nodes[-1].kl > budget:
        yield f"That is still over its budget ({budget:.2g}). Check again for the next ones, or quantise more finely."
    yield "Quantise it again, and add these to any nodes that you exclude already:"
    # Graphs that are quantised one by one may use the same name for different nodes.
    for file in dict.fromkeys(node.file for node in nodes):
        yield f"  {file}: nodes_to_exclude={json.dumps([node.node for node in nodes if node.file == file])}"
    if diagnosis.quantises_more:
        yield 'It quantises other operators too. These figures are for op_types_to_quantize=["MatMul", "Gemm", "Conv"].'
