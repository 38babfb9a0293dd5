"""Rules and prompts compared whole, whether or not any clip shows the difference."""

from collections.abc import Mapping
from difflib import SequenceMatcher

from harness.results import Stage
from harness.specs import CandidateSpec, GraphsSpec
from harness.trace import DecodingRules, Problem, Trace
from harness.wording import names

_LIMIT = "length limit"


def _rule(name: str, ours: object, theirs: object) -> str:
    if isinstance(ours, list) and isinstance(theirs, list):
        changes = {"lacks": [x for x in theirs if x not in ours], "adds": [x for x in ours if x not in theirs]}
        if said := [f"{verb} {names(list(map(str, items)), 8)}" for verb, items in changes.items() if items]:
            return f"{name} {' and '.join(said)}"
    return f"{name} is {ours}, not {theirs}"


def _rule_differences(candidate: DecodingRules, native: DecodingRules) -> list[str]:
    found = {}
    for name in candidate.rules | native.rules:
        if candidate.rules.get(name) != native.rules.get(name):
            found[name] = _rule(name, candidate.rules.get(name), native.rules.get(name))
    # The suite's `generate` overrides both sides here, and neither once the candidate has shipped.
    for name in candidate.file_rules | native.file_rules:
        ours, theirs = candidate.file_rules.get(name), native.file_rules.get(name)
        used = native.rules.get(name)
        is_roomy = (
            name == _LIMIT and theirs is None and isinstance(ours, int) and isinstance(used, int) and ours >= used
        )
        if ours not in (theirs, used) and not is_roomy:
            found.setdefault(name, _rule(name, ours, used if theirs is None else theirs))
    return list(found.values())


def prompt_difference(ours: list[int], theirs: list[int]) -> str:
    _, start, end, our_start, our_end = next(
        change for change in SequenceMatcher(None, theirs, ours, autojunk=False).get_opcodes() if change[0] != "equal"
    )
    return f"at position {start} it has {ours[our_start:our_end][:12]} where native has {theirs[start:end][:12]}"


def idle_differences(candidate: DecodingRules, native: DecodingRules) -> list[str]:
    return [
        _rule(name, candidate.idle.get(name), was)
        for name, was in native.idle.items()
        if candidate.idle.get(name) != was
    ]


def rule_differences(candidate: DecodingRules, native: DecodingRules, with_idle: bool = False) -> dict[Stage, Problem]:
    differences: dict[Stage, Problem] = {}
    for label, ids in native.prompts.items():
        if (ours := candidate.prompts.get(label, [])) != ids:
            message = (
                f"{label} differs from native's\n{prompt_difference(ours, ids)}\n"
                "Look at its chat template or prompt ids, and the start, language and task ids that it sets."
            )
            differences["prompt"] = Problem(code="prompt-differs", message=message)
            break
    if rules := _rule_differences(candidate, native) + (idle_differences(candidate, native) if with_idle else []):
        lines = [f"its decoding rules differ from native's: {rules[0]}", *rules[1:]]
        message = "\n".join([*lines, candidate.remedy])
        differences["rules"] = Problem(code="rules-differ", message=message)
    return differences


def uses_every_setting(spec: CandidateSpec, native: Mapping[str, Trace]) -> bool:
    """Another library's search may read any. Ours needs those for timestamps only where a clip has segments."""
    return not isinstance(spec, GraphsSpec) or any(trace.transcript for trace in native.values())
