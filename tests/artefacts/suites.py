"""Gates several artefacts in one suite, so that they share one run of the reference."""

from devkit.projects import write_clips, write_suite
from tests.gate import equiv

WHISPER = "openai/whisper-tiny"
SPLIT = ("encoder_model", "decoder_model", "decoder_with_past_model")


def gate(folder, model, clips, extra, probes=False, diagnosis=False, **settings):
    clips = write_clips(folder, *clips) if isinstance(clips, list) else clips
    write_suite(folder, model=model, clips=clips, pipelines=list(extra), extra=extra, **settings)
    outcome = equiv(folder, "check", "--update", *["--no-probes"] * (not probes), diagnosis=diagnosis)
    assert not set(extra) - set(outcome.suite.pipelines), outcome.output
    return outcome


def verdicts(outcome):
    """By pipeline: `pass`, `error`, or the stage of its first finding."""
    stages = {finding.pipeline: finding.stage for finding in reversed(outcome.findings)}
    pipelines = outcome.suite.pipelines
    return {name: stages.get(name, pipelines[name].verdict) for name in pipelines if name != "native"}


def message(outcome, pipeline):
    found = [finding.message for finding in outcome.findings if finding.pipeline == pipeline]
    return "\n".join(found) or outcome.suite.pipelines[pipeline].problem
