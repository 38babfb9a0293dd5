"""A folder of clips, through the whole gate."""

import shlex
import shutil

import pyarrow
from pyarrow.parquet import write_table

from devkit.projects import CLIPS, MODELS, write_suite
from harness.goldens import read_golden
from tests.clips.test_audio import encode
from tests.gate import check
from tests.projects import run
from tests.test_released_formats import RELEASED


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


def test_embedded_audio_reaches_every_pipeline_as_the_file_would(tmp_path):
    clip = CLIPS / "en_6.flac"
    audio = [{"bytes": clip.read_bytes(), "path": clip.name}]
    write_table(pyarrow.table({"audio": audio, "text": ["ten of clubs"]}), tmp_path / "test.parquet")
    command = ["sh", "-c", f'cmp "$0" {shlex.quote(str(clip))} && echo ten of clubs', "{file}"]
    model, extra = MODELS / "wav2vec2-mini", {"app": {"command": command}}
    write_suite(tmp_path, "speech", model=model, clips="test.parquet", pipelines=["app"], extra=extra, language="en")
    # Recorded from the file itself.
    shutil.copytree(RELEASED / "golden", tmp_path / "golden")
    outcome = run(tmp_path)
    assert outcome.status == 0, outcome.output
    assert outcome.suite.cases["en_6"].preview
    assert outcome.suite.golden.cases == read_golden(RELEASED / "golden" / "speech.json").cases
