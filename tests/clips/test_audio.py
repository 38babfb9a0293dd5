from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from harness.clips import files
from harness.clips.audio import inspect_audio, load_audio
from harness.clips.case import Case
from harness.errors import CannotCheckError

RATE = 16_000
SUFFIXES = ["wav", "flac", "mp3", "ogg", "opus"]


def sweep(seconds: float = 2.0, rate: int = RATE) -> np.ndarray:
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 60 * time) * time)).astype(np.float32)


def write(path: Path, samples: np.ndarray, rate: int = RATE, **options) -> Path:
    if path.suffix == ".opus":
        options = {"format": "OGG", "subtype": "OPUS"}
    soundfile.write(path, samples, rate, **options)
    return path


def encode(path: Path, codec: str | None, seconds: float = 2.0, video_seconds: int = 0) -> Path:
    """The sweep in stereo at 48 kHz, as FFmpeg writes it."""
    options = {"movflags": "faststart"} if path.suffix in (".mp4", ".mov", ".m4a") else {}
    with av.open(path, "w", options=options) as container:
        video = container.add_stream("mpeg4", rate=5, width=32, height=32) if video_seconds else None
        if codec:
            audio = container.add_stream(codec, rate=48_000)
            frame = av.AudioFrame.from_ndarray(np.stack([sweep(seconds, 48_000)] * 2), "fltp", "stereo")
            frame.sample_rate, frame.pts = 48_000, 0
            packets = audio.encode(frame) + audio.encode()
        else:
            packets = []
        if video:
            for _ in range(5 * video_seconds):
                packets += video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24"))
            packets += video.encode()
        container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def clip(path: Path, **times) -> Case:
    return Case(id="a", kind="audio", origin="manifest.jsonl:3", path=path, **times)


def refusal(path: Path, **times) -> str:
    with pytest.raises(CannotCheckError) as error:
        inspect_audio(clip(path, **times))
    prefix = f"manifest.jsonl:3: {path} "
    assert str(error.value).startswith(prefix)
    return str(error.value).removeprefix(prefix)


def drop_xing_frame(path: Path) -> Path:
    content = path.read_bytes()
    path.write_bytes(content[content.index(content[:2], 200) :])
    return path


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [
        ("a.wav", 8_000, "PCM_U8"),
        ("a.wav", 8_000, "ULAW"),
        ("a.wav", 16_000, "PCM_16"),
        ("a.wav", 44_100, "PCM_24"),
        ("a.wav", 96_000, "DOUBLE"),
        ("é 1.flac", 22_050, "PCM_24"),
        ("a.mp3", 32_000, None),
        ("a.ogg", 44_100, None),
        ("a.opus", 48_000, None),
    ],
)
def test_every_format_gives_the_same_samples(tmp_path, name, rate, subtype):
    case = clip(write(tmp_path / name, sweep(rate=rate), rate, subtype=subtype))
    samples = load_audio(case, RATE)
    assert samples.dtype == np.float32
    assert inspect_audio(case) == pytest.approx(2.0)
    np.testing.assert_allclose(samples[800:-800], sweep()[800:-800], atol=0.05)


MEDIA = [
    ("a.mp4", "aac", 3),
    ("a.mov", "pcm_s16le", 3),
    ("a.mkv", "flac", 3),
    ("a.avi", "pcm_s16le", 3),
    ("a.m4a", "alac", 0),
    ("b.m4a", "aac", 0),
    ("a.webm", "libopus", 0),
    ("a.wv", "wavpack", 0),
]


@pytest.mark.parametrize(("name", "codec", "video_seconds"), MEDIA)
def test_video_and_other_containers_are_read(tmp_path, name, codec, video_seconds):
    path = encode(tmp_path / name, codec, video_seconds=video_seconds)
    np.testing.assert_allclose(load_audio(clip(path), RATE)[800:31_000], sweep()[800:31_000], atol=0.05)
    part = load_audio(clip(path, offset=1.0, duration=0.5), RATE)
    np.testing.assert_allclose(part[800:-800], sweep()[16_800:23_200], atol=0.05)


@pytest.mark.parametrize(("name", "codec", "video_seconds"), MEDIA)
@pytest.mark.parametrize("kept", [0.01, 0.5, 0.8])
def test_truncated_video_and_other_containers_are_refused(tmp_path, name, codec, video_seconds, kept):
    path = encode(tmp_path / name, codec, 4, video_seconds)
    assert inspect_audio(clip(path)) == pytest.approx(4, abs=0.05)
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * kept)])
    assert "truncated" in refusal(path)


def test_a_video_without_sound_is_refused(tmp_path):
    assert "has no audio track" in refusal(encode(tmp_path / "a.mp4", None, video_seconds=1))


def test_a_playlist_is_not_followed(tmp_path):
    write(tmp_path / "b.wav", sweep())
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile b.wav\n")
    assert "not audio" in refusal(tmp_path / "a.mp4")


def test_channels_are_averaged(tmp_path):
    channels = np.stack([sweep(), 0 * sweep(), 2 * sweep()], axis=1)
    samples = load_audio(clip(write(tmp_path / "a.wav", channels, subtype="FLOAT")), RATE)
    np.testing.assert_allclose(samples, sweep(), atol=1e-6)


def test_content_decides_the_format(tmp_path):
    assert inspect_audio(clip(write(tmp_path / "a.mp3", sweep()).rename(tmp_path / "a.wav"))) == 2.0


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("offset", [0.75, 4.5, 7.25])
def test_offset_and_duration_select_a_part(tmp_path, suffix, offset):
    path = write(tmp_path / f"a.{suffix}", sweep(8))
    whole = load_audio(clip(path), RATE)
    part = load_audio(clip(path, offset=offset, duration=0.5), RATE)
    np.testing.assert_allclose(part, whole[int(offset * RATE) :][: RATE // 2], atol=0.02)
    assert inspect_audio(clip(path, offset=offset)) == 8 - offset


@pytest.mark.parametrize(("duration", "frames"), [(2.0, 32_555), (2.03, 32_555), (2.1, 32_555), (1.5, 24_000)])
def test_a_rounded_duration_cuts_nothing(tmp_path, duration, frames):
    path = write(tmp_path / "a.wav", sweep(32_555 / RATE))
    assert len(load_audio(clip(path, duration=duration), RATE)) == frames


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("kept", [0.001, 0.5, 0.99])
def test_truncated_files_are_refused(tmp_path, suffix, kept):
    path = write(tmp_path / f"a.{suffix}", sweep(4))
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * kept)])
    assert "truncated" in refusal(path)


@pytest.mark.parametrize("container", ["RF64", "W64", "AIFF", "AU", "NIST"])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "ULAW"])
def test_other_containers_are_refused_only_when_cut(tmp_path, container, subtype):
    path = write(tmp_path / "a.audio", sweep(32_001 / RATE), format=container, subtype=subtype)
    assert inspect_audio(clip(path)) == pytest.approx(2, abs=0.001)
    path.write_bytes(path.read_bytes()[:-300])
    assert "truncated" in refusal(path)


def test_ogg_cut_between_pages_is_refused(tmp_path):
    path = write(tmp_path / "a.opus", sweep(4))
    path.write_bytes(path.read_bytes().rpartition(b"OggS")[0])
    assert "truncated" in refusal(path)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0x7FFFFFFF, 0xFFFFFFFF])
def test_streamed_wav_is_read_whole(tmp_path, size):
    path = write(tmp_path / "a.wav", sweep())
    content = bytearray(path.read_bytes())
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    path.write_bytes(content)
    assert inspect_audio(clip(path)) == 2.0


@pytest.mark.parametrize(("rate", "channels"), [(16_000, 1), (16_000, 2), (44_100, 1), (44_100, 2)])
def test_variable_rate_mp3_without_a_length_is_read_whole(tmp_path, rate, channels):
    samples = np.zeros((3 * rate, channels))
    samples[: rate // 2] = np.random.default_rng(0).uniform(-0.5, 0.5, (rate // 2, channels))
    path = drop_xing_frame(write(tmp_path / "a.mp3", samples, rate))
    path.write_bytes(b"ID3\4\0\0\0\0\1\0" + bytes(128) + path.read_bytes() + b"TAG" + bytes(125))
    assert inspect_audio(clip(path)) == pytest.approx(3.05, abs=0.05)


def test_mp3_without_a_length_is_refused_only_when_cut(tmp_path):
    path = drop_xing_frame(write(tmp_path / "a.mp3", sweep(), bitrate_mode="CONSTANT", compression_level=0.5))
    assert inspect_audio(clip(path)) == pytest.approx(2.05, abs=0.05)
    path.write_bytes(path.read_bytes()[:-50])
    assert "truncated" in refusal(path)
    assert "truncated" in refusal(path, offset=0.5, duration=0.5)


def test_variable_rate_mp3_gives_the_same_samples_with_padding_after_it(tmp_path):
    path = drop_xing_frame(write(tmp_path / "a.mp3", sweep(4) * np.linspace(1, 0, 4 * RATE) ** 8))
    whole = load_audio(clip(path), RATE)
    path.write_bytes(path.read_bytes() + bytes(700))
    np.testing.assert_array_equal(load_audio(clip(path), RATE), whole)
    assert len(whole) >= 4 * RATE


def test_a_wav_with_long_tags_is_refused_only_when_cut(tmp_path):
    with soundfile.SoundFile(tmp_path / "a.wav", "w", RATE, 1) as sound:
        sound.title = sound.artist = sound.comment = sound.album = "la" * 450
        sound.write(sweep())
    assert inspect_audio(clip(tmp_path / "a.wav")) == 2.0
    (tmp_path / "a.wav").write_bytes((tmp_path / "a.wav").read_bytes()[:-300])
    assert "truncated" in refusal(tmp_path / "a.wav")


def test_flac_without_a_length_is_read_whole(tmp_path):
    path = write(tmp_path / "a.flac", sweep())
    content = bytearray(path.read_bytes())
    content[22:26] = bytes(4)
    path.write_bytes(content)
    assert inspect_audio(clip(path)) == 2.0


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Not found</html>" * 20, "not audio"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
)
def test_other_content_is_refused(tmp_path, content, cause):
    (tmp_path / "a.wav").write_bytes(content)
    assert cause in refusal(tmp_path / "a.wav")


def test_missing_file_and_no_samples_are_refused(tmp_path):
    assert "No such file" in refusal(tmp_path / "a.wav")
    assert "no samples" in refusal(write(tmp_path / "a.wav", sweep(0)))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_samples_must_be_finite(tmp_path, value):
    samples = sweep()
    samples[100] = value
    assert "NaN or infinite" in refusal(write(tmp_path / "a.wav", samples, subtype="FLOAT"))


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        ({"offset": 2.0}, "offset 2 is past its end"),
        ({"duration": 2.5}, "end at 2.5 s is past its end"),
        ({"offset": 1.5, "duration": 1.0}, "end at 2.5 s is past its end"),
        ({"offset": 1.0, "duration": 1e-6}, "no samples between"),
    ],
)
def test_times_must_lie_in_the_file(tmp_path, times, cause):
    assert cause in refusal(write(tmp_path / "a.wav", sweep()), **times)


def test_the_length_limit_is_on_the_clip_and_is_read_from_the_header(tmp_path, monkeypatch):
    path = write(tmp_path / "a.wav", np.zeros(10 * (files.MAX_CLIP_SECONDS + 1)), rate=10)
    assert inspect_audio(clip(path, offset=3000.0, duration=5.0)) == 5.0
    monkeypatch.delattr(soundfile.SoundFile, "read")
    assert "over the limit of 3600 s" in refusal(path)
