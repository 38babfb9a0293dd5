"""A folder of clips, through the whole gate."""

import shutil

from devkit.projects import CLIPS, MODELS
from tests.clips.test_audio import encode
from tests.gate import check


def test_a_video_is_checked_and_an_unknown_file_is_named(tmp_path):
    clips = tmp_path / "clips"
    clips.mkdir()
    shutil.copy(CLIPS / "en_6.flac", clips)
    encode(clips / "talk.mp4", "aac", video_seconds=2)
    (clips / "call.pcm").write_bytes(bytes(3200))
    outcome = check(tmp_path, "--no-probes", model=MODELS / "wav2vec2-mini", clips=clips, pipelines="native")
    assert outcome.status == 0, outcome.output
    assert list(outcome.suite.cases) == ["en_6", "talk"]
    assert "Left out 1 file of the clips folder" in outcome.output
    assert "call.pcm" in outcome.output
