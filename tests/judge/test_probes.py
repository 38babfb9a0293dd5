"""The inputs that probes make, and the pure parts that judge them."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.arrays import rounded_to, scale_between
from harness.clips.case import REPEAT, is_probe
from harness.clips.probes import audio_probes, render, text_probes
from harness.compare.calls import worst_of
from harness.crashes import Crash
from harness.judge.candidate import CandidateJudge
from harness.judge.exact import Exact
from harness.judge.rules import prompt_difference, rule_differences
from harness.judge.wer import Scorer
from harness.results import NATIVE, Divergence
from harness.specs import GraphsSpec, Limits
from harness.tolerances import CEILING, FLOOR, measured_tolerance, window_of
from harness.trace import DecodingRules, Location, Observations, PipelineTraces, ReferenceProfile, Signal, Trace, Window

seeded = settings(derandomize=True, deadline=None, max_examples=50)
kinds = st.sampled_from(["speech", "reversed", "silence", "noise", "onset", "faint"])
ids = st.lists(st.integers(0, 9), min_size=1, max_size=12)
PROBES = audio_probes(16000, 400, None, {"block": [63999, 64000]}, detects_language=True)


@seeded
@given(kinds, st.integers(1, 5000), st.lists(st.floats(-1, 1, width=32), min_size=1, max_size=200))
def test_audio_has_its_length_and_is_the_same_every_time(kind, length, clip):
    first, second = (render(Signal(kind=kind, length=length), np.array(clip, np.float32)) for _ in range(2))
    assert first.shape == (length,) and first.dtype == np.float32 and np.abs(first).max() <= 1
    assert np.array_equal(first, second)


@seeded
@given(kinds, st.integers(0, 300))
def test_text_has_its_length_in_words(kind, length):
    assert len(render(Signal(kind=kind, length=length), "El gato duerme.").split()) == length


def test_a_short_probe_is_taken_from_where_the_clip_is_loud():
    clip = np.r_[np.zeros(8000), np.full(100, 0.1), np.zeros(8000)]
    assert render(Signal(kind="speech", length=50), clip).any()
    assert render(Signal(kind="onset", length=50), clip)[0] == 1
    assert 0 < render(Signal(kind="faint", length=50), clip).max() < 1e-3


@pytest.mark.parametrize("probes", [PROBES, text_probes({"range": [136]}, 200)], ids=["audio", "text"])
def test_probes_cover_late_positions_state_and_padding(probes):
    by_id = {probe.id: probe for probe in probes}
    assert len(by_id) == len(probes) and all(map(is_probe, by_id))
    assert by_id["probe:late-positions"].steps is None
    first, other, last = by_id[REPEAT].passes
    assert first == last != other
    assert len({signal.length for signal in by_id["probe:batch"].passes[0]}) == 2


@seeded
@given(st.floats(0, 10), st.floats(0, 10))
def test_tolerance_grows_with_noise_between_its_bounds(noise, more):
    assert FLOOR <= measured_tolerance(noise) <= measured_tolerance(noise + more) <= CEILING


@seeded
@given(st.lists(st.integers(1, 5), min_size=1, max_size=5))
def test_steps_are_counted_through_windows(lengths):
    trace = Trace(windows=[Window(errors=[0] * length) for length in lengths])
    places = [(index, step) for index, length in enumerate(lengths) for step in range(length)]
    assert [window_of(trace, step) for step in range(sum(lengths))] == places


@seeded
@given(ids, ids)
def test_prompts_differ_only_if_their_ids_do(ours, theirs):
    found = rule_differences(*(DecodingRules(prompts={"the prompt": prompt}) for prompt in (ours, theirs)))
    assert list(found) == ["prompt"] * (ours != theirs)


def test_a_lost_prompt_token_is_pointed_at():
    assert prompt_difference([5, 7], [5, 6, 7]) == "at position 1 it has [] where native has [6]"


@pytest.mark.parametrize(("limit", "differs"), [(100, True), (256, False), (500, False), (None, False)])
def test_a_limit_that_only_the_candidate_has_must_leave_room(limit, differs):
    used = {"length limit": 256}
    native, candidate = (DecodingRules(rules=used, file_rules={"length limit": own}) for own in (None, limit))
    assert bool(rule_differences(candidate, native)) == differs


@seeded
@given(st.floats(0, 20).filter(lambda ratio: abs(ratio - 1) > 1e-3), st.integers(0, 99))
def test_a_scale_is_told_from_other_changes(ratio, seed):
    values, other = np.random.default_rng(seed).normal(size=(2, 200))
    assert scale_between(ratio * values, values) == pytest.approx(ratio)
    assert scale_between(values + other, values) is None


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "fp16"), (torch.float32, None)])
def test_rounding_shows_in_float32_values(dtype, name):
    assert rounded_to(torch.linspace(-1, 3, 100).to(dtype).float().numpy()) == name


def run(*errors, tokens=(1, 2), encoder=0.0, **more):
    return Trace(windows=[Window(errors=errors, tokens=tokens, stage_errors={"encoder": encoder}, **more)])


def judged(trace, case="clip", precision="fp32", noise=0.0, given_encoder=None):
    native = Trace(windows=[Window(tokens=[1, 2], stop="end")] * max(len(trace.windows), 1))
    location = Location(given_features=trace, given_encoder=given_encoder or trace)
    pipelines = {
        NATIVE: PipelineTraces(traces={case: native}),
        "onnx": PipelineTraces(traces={case: trace}, locations={case: location}),
    }
    evidence = Observations(reference=ReferenceProfile(probes=PROBES), pipelines=pipelines, noise={case: noise})
    judge = CandidateJudge(evidence, GraphsSpec(name="onnx", limits=Limits(precision)), Scorer([], "basic"), [case])
    return judge.result(), judge.findings


def flip(gap):
    return Divergence(step=1, after="a", native=[], candidate=[], gap=gap)


STALE = Trace(windows=[Window(errors=[error], kl=[0]) for error in (0.01, 0.01, 2)])
SYMPTOMS = {
    "only the decoder": ({"trace": run(90, 90), "given_encoder": run(90.001, 90)}, "prefill", "first call"),
    "encoder and decoder": ({"trace": run(0.02, encoder=1e-3), "given_encoder": run(0.01)}, "encoder", "differs"),
    "a small fault in every call": ({"trace": run(4e-4, 7e-4)}, "prefill", "step 1 of 2"),
    "a late NaN": ({"trace": run(0, math.inf)}, "step", "NaN"),
    "a crash in a step": ({"trace": Trace(crash=Crash(message="x", stage="step", step=3))}, "step", "crashed"),
    "a death": ({"trace": Trace(crash=Crash(message="killed"))}, "encoder", "killed"),
    "a noisy reference": ({"trace": run(0.2), "noise": 0.1}, "reference", "too noisy"),
    "another prompt": ({"trace": run(0, prompt=[4])}, "prompt", "[4]"),
    "a retry": ({"trace": run(0, decision="tries it again", decision_gap=1)}, "rules", "decides otherwise"),
    "other text": ({"trace": run(0, text="x")}, "text", "same tokens"),
    "fewer tokens": ({"trace": run(0, tokens=[1])}, "rules", "1 tokens"),
    "a far flip": ({"trace": run(0, 0, tokens=[1, 3], divergence=flip(1))}, "rules", "same logits"),
    "a near flip": ({"trace": run(0, 0, tokens=[1, 3], divergence=flip(8e-4))}, "step", "another token"),
    "over budget": ({"trace": run(3, kl=[1], agreed=1), "precision": "int8"}, "prefill", "over the budget"),
    "a loop": ({"trace": run(0, tokens=[1] * 40), "precision": "int8"}, "step", "loops"),
    "a far probe": ({"trace": run(9, kl=[9]), "precision": "fp16", "case": "probe:10s"}, "prefill", "fp16 explains"),
    "state within a budget": ({"trace": STALE, "precision": "int8", "case": REPEAT}, "prefill", "not repeatable"),
}


@pytest.mark.parametrize("name", SYMPTOMS)
def test_each_symptom_has_its_stage(name):
    evidence, stage, says = SYMPTOMS[name]
    _, (finding,) = judged(**evidence)
    assert finding.stage == stage and says in finding.message and not finding.tie


def test_a_probe_on_which_the_reference_is_noisy_does_not_apply():
    result, findings = judged(run(0.2), case="probe:silence", noise=0.1)
    assert not findings and result.cases["probe:silence"].status == "not applicable"


def test_an_error_within_the_measured_noise_passes():
    assert not judged(run(5e-3), noise=1e-3)[1]
    assert judged(run(9e-3), noise=1e-3)[1]


def test_every_far_probe_has_its_noise_measured_unless_a_clip_fails_anyway():
    def measured(*cases):
        traces = PipelineTraces(traces=dict.fromkeys(cases, run(0.2)))
        evidence = Observations(reference=ReferenceProfile(), pipelines={NATIVE: traces, "onnx": traces})
        return sorted(Exact(evidence, GraphsSpec(name="onnx")).needs_noise())

    probes = [probe.id for probe in PROBES]
    assert measured(*probes) == sorted(probes)
    assert len(measured("clip", *probes)) == 2


def test_a_tie_in_one_decoder_hides_no_fault_of_the_other():
    tied = Window(errors=[0, 1e-5], tokens=[1, 3], divergence=flip(1e-5), graphs=["merged"])
    wrong = Window(errors=[0, 0.05], tokens=[1, 2], graphs=["split"])
    both = worst_of([tied, wrong], 2, Limits())
    assert (both.errors, both.tokens, both.graphs) == ([0, 0.05], [1, 3], ["split"])

    looping = Window(errors=[1, 1], tokens=[1] * 40, kl=[0, 0], agreed=2)
    coarse = Window(errors=[2, 2], tokens=[1, 2], kl=[1, 1], agreed=1)
    both = worst_of([looping, coarse], 2, Limits("int8"))
    assert (len(both.tokens), both.kl, both.agreed) == (40, [1, 1], 1)


def test_a_decision_at_its_threshold_is_a_tie():
    _, (finding,) = judged(run(0, decision="tries it again", decision_gap=1e-5))
    assert finding.code == "tie"
