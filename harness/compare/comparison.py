"""Chooses the deepest comparison that a runtime allows."""

from dataclasses import dataclass
from typing import Protocol

from harness.arrays import Tensors
from harness.clips.case import Case
from harness.clips.probes import Item
from harness.compare.logits import LogitsComparison
from harness.compare.outputs import OutputsComparison
from harness.crashes import enter_stage
from harness.recording import Recording
from harness.runtimes.offers import Describes, GivesLogits, GivesOutputs, GivesText, Host, ReadsFiles, open_runtime
from harness.trace import CandidateProfile, Trace, Window


class Comparison(Protocol):
    def profile(self, seed: Case, sketches: Tensors) -> CandidateProfile:
        """What shows without any case. `sketches` are those of the reference's weights or tables."""

    def trace(self, item: Item, recording: Recording) -> Trace: ...


def comparison_for(host: Host) -> Comparison:
    runtime = open_runtime(host)
    if isinstance(runtime, GivesLogits):
        return LogitsComparison(runtime, host)
    if isinstance(runtime, GivesOutputs):
        return OutputsComparison(runtime, host)
    assert isinstance(runtime, GivesText), f"{host.spec.runtime} has no `start`, `outputs` or `transcribe` method"
    return _TextComparison(runtime, host)


@dataclass
class _TextComparison:
    runtime: GivesText
    host: Host

    def profile(self, seed: Case, sketches: Tensors) -> CandidateProfile:
        lacking = "It gives only text: logits, tokens and rules were not compared, and no probe was run."
        # A client's artefact has a pipeline of its own for those.
        profile = CandidateProfile(gives_logits=False, not_checked=[] if self.host.spec.derived_from else [lacking])
        if isinstance(self.runtime, Describes):
            self.runtime.describe(profile)
        return profile

    def trace(self, item: Item, recording: Recording) -> Trace:
        if item.probe:
            return Trace()
        profile = self.host.profile
        hears_all = profile.decodes_long_clips or (isinstance(self.runtime, ReadsFiles) and self.runtime.reads_the_file)
        enter_stage("text")
        batches = item.passes(profile.sample_rate, None if hears_all else profile.window)
        return Trace(windows=[Window(text=self.runtime.transcribe(source, item.case).strip()) for (source,) in batches])
