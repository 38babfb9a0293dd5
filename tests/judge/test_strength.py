"""An adapter that is lost, halved or doubled fails at any precision, and the message says so."""

import numpy as np
import peft
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.faults.making import base_model
from devkit.projects import MODELS, write_clips
from harness.compare.calls import compare_logits
from harness.judge.strength import strength_of
from harness.recording import Call
from harness.trace import Trace, Window
from tests.artefacts.suites import gate, message, verdicts
from tests.artefacts.tuned import lora, tune
from tests.gate import check

MOONSHINE = MODELS / "moonshine-mini"


def measured(share, noise, seed):
    base, effect, error = np.random.default_rng(seed).normal(size=(3, 1, 60, 40))
    window = Window()
    compare_logits(
        window, base + share * effect + noise * error + 7, Call({}, {}, base + effect, base_logits=base), True
    )
    return strength_of([Trace(windows=[window])])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sampled_from([0, 0.5, 1, 2]), st.floats(0, 1), st.integers(0, 999))
def test_the_strength_is_found_under_noise_as_large_as_the_effect(share, noise, seed):
    strength = measured(share, noise, seed)
    assert strength.value == pytest.approx(share, abs=0.12)
    assert strength.is_wrong == (share != 1)


def test_too_much_noise_is_said_and_is_no_failure():
    strength = measured(1, 20, 0)
    assert strength.is_too_noisy and not strength.is_wrong


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    tune("moonshine-mini", lora(), 0.01).save_pretrained(folder)
    return folder


def test_checkpoints_declared_int8(tmp_path, adapter):
    shares = {"lost": 0, "halved": 0.5, "whole": 1, "doubled": 2}
    for name, share in shares.items():
        config = lora(lora_alpha=12 * share)
        peft.PeftModel.from_pretrained(
            base_model(MOONSHINE), adapter, config=config
        ).merge_and_unload().save_pretrained(tmp_path / name)
    extra = {name: {"merged": name, "precision": "int8"} for name in shares}
    outcome = gate(tmp_path, MOONSHINE, ["en_2", "en_6"], extra, adapter=adapter)
    assert verdicts(outcome) == dict.fromkeys(shares, "weights") | {"whole": "pass"}
    assert {name: outcome.suite.pipelines[name].adapter_strength for name in shares} == pytest.approx(shares, abs=0.1)
    for name, says in {"lost": "is missing", "halved": "is halved", "doubled": "is doubled"}.items():
        assert message(outcome, name).startswith(f"the adapter {says}")


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_an_export_of_the_base(tmp_path, adapter, exported, precision):
    flags = {"onnx": exported("moonshine-mini") / "onnx", "precision": precision, "pipelines": "onnx"}
    outcome = check(
        tmp_path, "--no-probes", model=MOONSHINE, adapter=adapter, clips=write_clips(tmp_path, "en_6"), **flags
    )
    (finding,) = outcome.findings
    assert finding.message.startswith("the adapter is missing") and "rounded" not in finding.message
