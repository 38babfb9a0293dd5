"""Spreadsheets, Parquet, lhotse's cuts and subtitles. `fixtures/write.py` made the files of lhotse and `datasets`."""

import datetime
import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow
import pysubs2
import pytest
import soundfile
from pyarrow.parquet import write_table

from harness.clips import files, parquet
from harness.clips.audio import load_audio
from harness.clips.manifest import read_clips
from harness.errors import CannotCheckError
from harness.files import sha256
from harness.suite.inventory import input_digests
from tests.clips.test_audio import encode
from tests.clips.test_manifests import jsonl, read_cases, refusal, texts

FIXTURES = Path(__file__).parent / "fixtures"
RATE = 8000
NOTE, MEMO = ((FIXTURES / name).read_bytes() for name in ("note.flac", "memo.flac"))


def samples(name):
    return soundfile.read(FIXTURES / name, dtype="float32")[0]


@pytest.fixture
def folder(tmp_path):
    for name in ("call.flac", "note.flac"):
        shutil.copy(FIXTURES / name, tmp_path)
    return tmp_path


def workbook(file, hidden=(), **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


def test_a_workbook_is_read_from_every_sheet_with_a_header(folder):
    header = [None, "ID", "File Name", "Text", "Start", "End (s)"]
    workbook(
        folder / "clips.xlsx",
        hidden=["old"],
        about=[["Recorded in May"]],
        old=[["path"], ["gone.wav"]],
        en=[["Clips"], [], header, [None, 7, "note.flac", 42, 0.125, 1, "a remark"], []],
        es=[header, [None, "b", "call.flac", "Sí,\nvale", datetime.time(0, 0, 0, 500_000), datetime.timedelta(0, 1)]],
    )
    workbook(folder / "speakers.xlsx", all=[["speaker", "age"], ["ann", 30]])
    assert [(one.id, one.origin, one.reference_text, one.offset, one.duration) for one in read_cases(folder)] == [
        ("7", "clips.xlsx, en:4", "42", 0.125, 0.875),
        ("b", "clips.xlsx, es:2", "Sí,\nvale", 0.5, 0.5),
    ]
    assert texts(workbook(folder / "m.xlsx", all=[["path", "text"], ["note.flac", None]])) == {"note": None}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([["path", "text"], ["note.flac", "#N/A"]], 'm.xlsx:2: "text" holds #N/A'),
        ([["path", "text"], ["note.flac", datetime.date(2024, 5, 1)]], '"text" holds the date or time 2024-05-01'),
        ([["recording"], ["note.flac"]], "no column names the input in any sheet"),
        ([["path"], *[[]] * 1000, {"XFD": "x"}], "over the limit of 10,000,000 cells"),
        ([], "holds no clips"),
    ],
)
def test_bad_workbooks(folder, rows, cause):
    assert cause in refusal(workbook(folder / "m.xlsx", all=rows))


def test_parquet_as_datasets_writes_it(folder):
    note, memo = cases = read_cases(FIXTURES / "test-00000-of-00001.parquet")
    assert [(case.id, case.reference_text, case.language, case.duration) for case in cases] == [
        ("note", "Buenos días", "es", None),
        ("memo", "hello", "en", None),
    ]
    for case in cases:
        assert np.array_equal(load_audio(case, RATE), samples(f"{case.id}.flac"))
    digests = input_digests(cases, sha256)
    assert digests[note.id] == input_digests(read_cases(folder / "note.flac"), sha256)["note"] != digests[memo.id]


def table(file, /, **cells):
    file.parent.mkdir(parents=True, exist_ok=True)
    write_table(pyarrow.table(cells), file)
    return file


def audio(content, path=None):
    return {"bytes": content, "path": path}


def test_ids_of_embedded_audio_do_not_depend_on_the_order_of_rows(tmp_path):
    note, memo = (sha256(FIXTURES / name) for name in ("note.flac", "memo.flac"))
    for cells, expected in [
        ({"audio": [NOTE, MEMO]}, [f"clip-{note[:12]}", f"clip-{memo[:12]}"]),
        ({"audio": [audio(NOTE, "a.wav"), audio(MEMO, "a.wav")]}, [f"a-{note[:8]}", f"a-{memo[:8]}"]),
        ({"audio": [audio(NOTE), audio(MEMO)], "file": ["/x/a.flac", "x\\b.flac"], "id": [3, 3]}, ["a", "b"]),
        ({"speech": [audio(NOTE, "a.wav"), audio(MEMO, "b.wav")], "id": [3, 4]}, ["3", "4"]),
    ]:
        for step in (1, -1):
            file = table(tmp_path / "m.parquet", **{name: column[::step] for name, column in cells.items()})
            assert list(texts(file)) == expected[::step]


def test_parquet_may_name_files_or_hold_text(folder):
    mixed = table(folder / "a.parquet", audio=[audio(None, "call.flac"), audio(MEMO, "memo.flac")], text=["hi", None])
    assert texts(mixed) == {"call": "hi", "memo": None}
    [case] = read_cases(table(folder / "b.parquet", source_text=["Hola"], target_text=["Hello"], tokens=[[1, 2]]))
    assert (case.kind, case.source_text, case.reference_text) == ("text", "Hola", "Hello")


def test_embedded_video_is_decoded(tmp_path):
    video = encode(tmp_path / "a.mp4", "aac", video_seconds=1)
    [embedded] = read_cases(table(tmp_path / "m.parquet", video=[audio(video.read_bytes())]))
    assert np.array_equal(load_audio(embedded, RATE), load_audio(read_cases(video)[0], RATE))


@pytest.mark.parametrize("pattern", ["data/{}-0000{}-of-00002.parquet", "en/{}/000{}.parquet"])
def test_a_folder_of_shards_gives_the_held_out_split_and_names_the_others(tmp_path, pattern):
    for split, number in [("test", 0), ("test", 1), ("train", 0)]:
        table(tmp_path / pattern.format(split, number), audio=[audio(NOTE, f"{split}{number}.flac")])
    cases, [left_out] = read_clips(tmp_path)
    assert [case.id for case in cases] == ["test0", "test1"]
    assert left_out.endswith(f"(of another split): {pattern.format('train', 0)}.")


def test_bad_parquet(tmp_path, monkeypatch):
    file = tmp_path / "m.parquet"
    assert "decoded samples" in refusal(table(file, audio=[{"array": [0.5], "sampling_rate": RATE}]))
    assert "any of left, right may be the audio" in refusal(table(file, left=[NOTE], right=[MEMO]))
    message = refusal(table(file, audio=[None, audio(b"words", "a.wav"), audio(NOTE[:2000], "b.flac")]))
    for cause in ("row 1: the row names no file", "row 2: its audio is not audio", "row 3: its audio is truncated"):
        assert cause in message
    [case] = read_cases(table(file, audio=[NOTE]))
    table(file, audio=[MEMO])
    with pytest.raises(CannotCheckError, match="has changed since the run began"):
        load_audio(case, RATE)
    monkeypatch.setattr(parquet, "_MAX_ROW_GROUP_BYTES", 1000)
    assert "a row group over the limit" in refusal(file)
    monkeypatch.setattr(files, "MAX_CASES", 0)
    assert "over the limit of 0 cases" in refusal(file)


def test_cuts_give_the_channel_and_the_stretch_that_lhotse_would_load(folder):
    manifests = folder / "data" / "manifests"
    manifests.mkdir(parents=True)
    for name in ("cuts.jsonl.gz", "recordings.jsonl", "supervisions.jsonl"):
        shutil.copy(FIXTURES / name, manifests)
    cases = read_cases(manifests)
    assert [(case.id, case.reference_text, case.language) for case in cases] == [
        ("left", "Buenos días", "spanish"),
        ("right", "hello", "en"),
        ("call-0", "Buenos días hello", None),
        ("note-1", "one and two", "en"),
    ]
    call = samples("call.flac")
    expected = [call[1000:5000, 0], call[4000:6000, 1], call.mean(axis=1), samples("note.flac")]
    for case, wanted in zip(cases, expected, strict=True):
        assert np.array_equal(load_audio(case, RATE), wanted)
    channels = [replace(cases[0], id=str(chosen), channels=chosen) for chosen in (None, (0,), (1,))]
    assert len(set(input_digests(channels, sha256).values())) == 3
    with pytest.raises(CannotCheckError, match="has no channel 1"):
        load_audio(replace(cases[3], channels=(1,)), RATE)


def test_cuts_whose_audio_is_in_no_file_are_refused_and_nothing_is_run(folder):
    cut = json.loads(gzip.decompress((FIXTURES / "cuts.jsonl.gz").read_bytes()).splitlines()[0])
    source = {"type": "command", "channels": [0], "source": f"touch {folder}/ran"}
    more = [cut | {"recording": {"sources": [source]}}, cut | {"recording": None}, cut | {"channel": 2}]
    file = folder / "cuts.jsonl"
    file.write_text((FIXTURES / "augmented.jsonl").read_text("utf-8") + jsonl(*more, cut | {"start": -1}), "utf-8")
    causes = ["1: lhotse would apply Speed", "2: a mixed", "4: a source of type", "5: the cut has no recording"]
    causes += ["6: no one file", "7: not a cut as lhotse writes it: start"]
    for line, cause in zip(refusal(file).split("\n")[1:], causes, strict=True):
        assert line.startswith(f"  cuts.jsonl:{cause}")
    assert not (folder / "ran").exists()
    assert "lhotse cut simple" in refusal(FIXTURES / "recordings.jsonl")


@pytest.mark.parametrize("name", ["note.srt", "NOTE.VTT", "note.pt-BR.srt", "note.flac.vtt"])
def test_subtitles_are_the_reference_of_a_whole_clip_or_a_case_for_each_cue(folder, name):
    subtitles = pysubs2.SSAFile()
    for start, end, text in [(0, 250, r"{\i1}Room{\i0}\N101"), (250, 500, ""), (500, 1000, r"¿Sí?\N7")]:
        subtitles.append(pysubs2.SSAEvent(start, end, text=text))
    subtitles.save(folder / name, format_=name[-3:].lower())
    assert texts(folder) == {"call": None, "note": "Room 101 ¿Sí? 7"}
    assert not read_clips(folder).not_checked
    assert [(one.id, one.path.name, one.duration, one.reference_text) for one in read_cases(folder / name)] == [
        ("note@0", "note.flac", 0.25, "Room 101"),
        ("note@0.5", "note.flac", 0.5, "¿Sí? 7"),
    ]


def test_only_what_is_spoken_is_taken_from_webvtt(folder):
    file = folder / "note.vtt"
    file.write_text(
        "WEBVTT - a title\n\nSTYLE\n::cue { color: red }\n\nintro\n00:00.000 --> 00:00.500 line:0\n"
        "<v Ann>Tom &amp; <00:00.100>Jerry <00:00.200>run</v>\n\nNOTE check this\n\n"
        "second cue\n00:00:00.500 --> 00:00:01.000\n<ruby>東<rt>ひがし</rt></ruby>\n",
        "utf-8",
    )
    assert list(texts(file).values()) == ["Tom & Jerry run", "東"]
    file.write_text(
        "WEBVTT\n\n00:00.000 --> 00:00.400\n \none<00:00.200><c> two</c>\n\n00:00.400 --> 00:00.410\none two\n \n\n"
        "00:00.410 --> 00:01.000\none two\nthree<00:00.700><c> four</c>\n"
    )
    assert texts(folder)["note"] == "one two three four"


def test_subtitles_that_are_not_used_are_named(folder):
    for name in ("call.en.srt", "call.de.srt", "note.srt"):
        (folder / name).write_text("1\n00:00:00,000 --> 00:00:01,000\nfrom the subtitles\n")
    (folder / "note.txt").write_text("from the text")
    assert texts(folder) == {"call": None, "note": "from the text"}
    assert read_clips(folder).not_checked[0].endswith(": call.de.srt, call.en.srt, note.srt.")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("gone.srt", "00:00:00,000 --> 00:00:01,000\nhi", "no audio or video beside it"),
        ("note.srt", "only words", "has no cues"),
        ("note.srt", "1\n00:00:00,000 --> 00:00:00,500\nhi\n\n2\n00:00:01 --> 00:00:02\nho", "note.srt:6: cannot read"),
        ("note.srt", "1\n00:00:01,000 --> 00:00:00,500\nhi", "note.srt:2: the clip does not end after it starts"),
    ],
)
def test_bad_subtitles(folder, name, content, cause):
    (folder / name).write_text(content)
    assert cause in refusal(folder / name)
