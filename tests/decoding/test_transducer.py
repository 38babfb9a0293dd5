"""Our transducer loop against stock `generate()`, on the miniatures with heads that are drawn at random."""

import functools

import numpy as np
import pytest
import soundfile
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from devkit.projects import CLIPS, MODELS
from harness.decoding.transducer import frames_along, step_of
from harness.errors import CannotCheckError
from harness.families import open_family
from harness.recording import Call
from harness.runtimes.graphs.runtime import Graphs
from harness.runtimes.offers import Host
from harness.specs import CaseNeeds, GraphsSpec, ReferenceSpec, Settings
from harness.trace import ReferenceProfile
from harness.weights.loading import load_model

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
SPEECH = soundfile.read(CLIPS / "en_7.flac", dtype="float32")[0]


@pytest.fixture(autouse=True)
def one_thread():
    """Beside other tests, threads that wait for each other make each tiny step slow."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@functools.cache
def opened(head):
    folder = MODELS / f"parakeet-{head}-mini"
    spec = GraphsSpec(name="manual", checkpoint=folder)
    host = Host(spec, ReferenceSpec(folder, None, Settings(), CaseNeeds("audio", "", {})), ReferenceProfile(), 1)
    return host.family, Graphs(spec, host)


@pytest.mark.parametrize("head", ["rnnt", "tdt"])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 99),
    samples=st.sampled_from([400, 3839, 3840, 4000]),
    blank_bias=st.sampled_from([-9.0, 2.0, 4.0]),
    generate=st.sampled_from([{}, {}, {"max_new_tokens": 5}, {"eos_token_id": list(range(20))}]),
)
def test_our_loop_takes_the_steps_of_generate(head, seed, samples, blank_bias, generate):
    family, graphs = opened(head)
    family, model = family.with_settings(Settings(generate=generate)), graphs._model
    torch.manual_seed(seed)
    model.joint.head.weight.normal_(std=0.1)
    model.joint.head.bias.normal_()[family.blank] = blank_bias
    features = family.features([SPEECH[8000 : 8000 + samples]])
    stock = family.generate(model, features)
    ours = family.decoding.decode(graphs.start(family, features, None)[0], features, stock.prompt)
    assert ours.path == stock.path == family.decoding.implied_path(stock, stock.logits)
    np.testing.assert_allclose(np.stack(ours.logits, axis=1), stock.logits, atol=1e-4)
    np.testing.assert_allclose(family.force(model, features, stock.prompt, stock.path).logits, stock.logits, atol=1e-4)


@pytest.mark.parametrize("head", ["rnnt", "tdt"])
def test_token_times_are_the_processors(head):
    family = open_family(MODELS / f"parakeet-{head}-mini", Settings(generate={"return_token_timestamps": True}))
    model, processor = (
        load_model(family, family.folder).model,
        transformers.AutoProcessor.from_pretrained(family.folder),
    )
    output = model.generate(**processor(SPEECH, sampling_rate=16000))
    _, (expected,) = processor.decode(output.sequences, durations=output.durations)
    found = family.segments(family.generate(model, family.features([SPEECH])).path)
    assert len(found) > 3
    assert [(one.start, one.end) for one in found] == [pytest.approx((one["start"], one["end"])) for one in expected]


def test_a_near_tie_between_tokens_excuses_no_other_duration():
    decoding = opened("tdt")[0].decoding
    logits = np.zeros((1, 1, decoding.vocabulary + 5), np.float32)
    logits[0, 0, [7, 8, -3, -2]] = 5, 4.999, 3, 2.998
    call = Call({}, {}, logits, [decoding.blank], [step_of(7, 2)])
    gaps = [decoding.gap(call, 0, step_of(*choice)) for choice in ((8, 2), (7, 3), (8, 4), (9, 3))]
    assert gaps == pytest.approx([0.001, 0.002, 3, 5], abs=1e-5)


def test_probes_visit_every_frame_and_a_ctc_head_drops_the_frame_of_padding():
    family = opened("tdt")[0]
    _, edge, beyond = family.boundaries()["subsampling"]
    for samples, frames in ((edge, 13), (beyond, 14)):
        features = family.features([SPEECH[:samples]])
        assert set(frames_along(family.decoding.probe_path(features, [], 3))) == set(range(frames))
    ctc = open_family(MODELS / "parakeet-ctc-mini", Settings())
    model, features = load_model(ctc, ctc.folder).model, ctc.features([SPEECH[:edge]])
    stock = model.generate(**{name: torch.tensor(value) for name, value in features.items()})[0].tolist()
    assert [*ctc.generate(model, features).path, ctc.blank] == stock


def test_beams_are_refused():
    with pytest.raises(CannotCheckError, match="only greedily"):
        opened("tdt")[0].with_settings(Settings(generate={"num_beams": 2})).check_settings()
