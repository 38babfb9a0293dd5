"""A client's text may differ from native's, within limits."""

import pytest

from harness.clips.case import Case
from harness.judge.text import ClientText
from harness.judge.wer import Scorer
from harness.specs import CandidateSpec, ClientSpec
from harness.trace import Observations, PipelineTraces, ReferenceProfile, Trace, Transcript, Window

SAID = "one two three four five six seven eight nine ten"
OTHER = "one two three four a b c d e f"


def codes(text, reference_text=None, on_its_features=None, is_long=False):
    def traces(said):
        return PipelineTraces(traces={"clip": Trace(windows=[Window(text=said, stop="eos")])})

    observations = Observations(reference=ReferenceProfile(), pipelines={"native": traces(SAID), "app": traces(text)})
    observations.pipelines["app"].native_on_its_features = {"clip": on_its_features or SAID}
    observations.pipelines["app"].profile.hears_one_window = True
    observations.pipelines["native"].traces["clip"].transcript = Transcript(
        text=SAID, segments=[], is_long=is_long, is_timed=True
    )
    artefact = CandidateSpec(name="ctranslate2", runtime="ctranslate2")
    spec = ClientSpec(name="app", client="faster-whisper", artefact=artefact, derived_from=(artefact.name,))
    scorer = Scorer([Case("clip", "audio", "", reference_text=reference_text)], "basic")
    return [fault.code for fault in ClientText(observations, spec, scorer).faults(["clip"]).values()]


@pytest.mark.parametrize("reference_text", [None, SAID])
@pytest.mark.parametrize("text", ["", "one", " ".join([SAID] * 3)])
def test_going_silent_or_looping_fails_even_where_the_features_explain_it(text, reference_text):
    assert codes(text, reference_text, on_its_features=text) == ["derailed"]


def test_other_words_count_only_where_the_features_do_not_explain_them():
    assert codes(SAID.replace("ten", "then")) == []
    assert codes(OTHER) == ["over-budget"]
    assert codes(OTHER, on_its_features=OTHER) == []


def test_dropping_what_follows_the_first_window_is_no_matter_of_features():
    heard = SAID.partition(" seven")[0]
    assert codes(heard, on_its_features=heard, is_long=True) == ["derailed"]
    assert codes(SAID, is_long=True) == []
