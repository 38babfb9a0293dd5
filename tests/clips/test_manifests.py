import gzip
import json
import subprocess
import sys
import time
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from harness.clips import files
from harness.clips.audio import wav_bytes
from harness.clips.case import Case
from harness.clips.files import is_clip
from harness.clips.manifest import read_clips
from harness.clips.validation import former_ids
from harness.errors import CannotCheckError

SILENCE = wav_bytes(np.zeros(10_000, np.float32), 1000)


def read_cases(path):
    return read_clips(path).cases


@pytest.fixture
def make(tmp_path):
    """Writes files and returns the first. Any that is named as audio holds ten seconds of it."""

    def make_files(name: str, content: str | bytes = "", *others: str) -> Path:
        for other in others:
            make_files(other)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content or (SILENCE if is_clip(path) else "")
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return make_files


def jsonl(*rows: object) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def texts(path: Path) -> dict[str, str | None]:
    return {case.id: case.reference_text for case in read_cases(path)}


def refusal(path: Path) -> str:
    with pytest.raises(CannotCheckError) as error:
        read_cases(path)
    return str(error.value)


@pytest.mark.parametrize("name", ["m.jsonl", "m.json"])
def test_nemo(make, tmp_path, name):
    rows = jsonl(
        {"audio_filepath": "wavs/a.wav", "text": "x\u2028y", "offset": 1, "duration": 2.5, "lang": " PT-br "},
        {"audio_filepath": str(tmp_path / "b.wav"), "text": "", "id": 7},
        {"audio_filepath": "b.wav", "text": None, "duration": None},
    )
    make(name, rows, "wavs/a.wav", "b.wav")
    assert read_cases(tmp_path) == [
        Case("a", "audio", f"{name}:1", tmp_path / "wavs/a.wav", 1.0, 2.5, None, "x\u2028y", "pt-br"),
        Case("7", "audio", f"{name}:2", tmp_path / "b.wav", reference_text=""),
        Case("b", "audio", f"{name}:3", tmp_path / "b.wav"),
    ]


def test_nemo_source_lang_is_the_language_of_the_speech(make):
    rows = jsonl({"audio_filepath": "a.wav", "source_lang": "DE", "target_lang": "en", "text": "hi"})
    assert [case.language for case in read_cases(make("m.jsonl", rows, "a.wav"))] == ["de"]


@pytest.mark.parametrize(("name", "content"), [("m.jsonl.gz", '{"path": "a.wav"}'), ("m.TSV.GZ", "path\r\na.wav")])
def test_a_manifest_may_be_gzipped(make, tmp_path, name, content):
    make(name, gzip.compress(content.encode()), "a.wav", "unlisted.wav")
    assert texts(tmp_path) == {"a": None}


def test_json_array(make):
    rows = [{"audio": {"path": "a.wav"}, "sentence": "hi"}]
    assert texts(make("m.json", json.dumps(rows, indent=2), "a.wav")) == {"a": "hi"}


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("file_name,transcription\na.wav,hi", "hi"),
        ("file_name,speaker_id,label\na.wav,s1,hi", "hi"),
        ("file_name,speaker,mic,frase\na.wav,Ann Lee,usb,hi there", "hi there"),
        ("file_name,speaker\na.wav,Ann Lee", None),
        ("file_name,text\na.wav,", None),
    ],
)
def test_audiofolder_text_column(make, tmp_path, table, expected):
    make("train/metadata.csv", table, "train/a.wav")
    assert texts(tmp_path) == {"a": expected}


COMMON_VOICE_HEADER = "client_id\tpath\tsentence\tlocale\n"


@pytest.mark.parametrize(
    "sentences",
    [('"Go on', 'and on"', 'Say "hi".'), ('"""Go on"', '"and on"""', '"Say ""hi""."')],
    ids=["as published", "saved by a spreadsheet"],
)
def test_common_voice(make, tmp_path, sentences):
    rows = "".join(f"c\t{name}.mp3\t{text}\tzh-CN\n" for name, text in zip("abc", sentences, strict=True))
    manifest = make("validated.tsv", COMMON_VOICE_HEADER + rows, "clips/a.mp3", "clips/b.mp3", "clips/c.mp3")
    make("invalidated.tsv", COMMON_VOICE_HEADER)
    assert texts(manifest) == texts(tmp_path) == {"a": '"Go on', "b": 'and on"', "c": 'Say "hi".'}
    assert read_cases(manifest)[0].language == "zh-cn"


def test_common_voice_languages_are_joined_and_the_test_split_is_preferred(make, tmp_path):
    make("en/validated.tsv", COMMON_VOICE_HEADER + "c\tz.mp3\tno\ten", "en/clips/z.mp3")
    make("en/test.tsv", COMMON_VOICE_HEADER + "c\ta.mp3\tyes\ten", "en/clips/a.mp3")
    make("pt/validated.tsv", COMMON_VOICE_HEADER + "c\tb.mp3\tsim\tpt", "pt/clips/b.mp3")
    assert texts(tmp_path) == {"a": "yes", "b": "sim"}


def test_librispeech(make, tmp_path):
    make("dev/1/2/1-2.trans.txt", "1-2-0 HELLO THERE\r\n", "dev/1/2/1-2-0.flac", "LICENSE.TXT")
    make("dev/3/4/3-4.trans.txt", "3-4-0 BYE\n", "dev/3/4/3-4-0.wav")
    assert texts(tmp_path) == {"1-2-0": "HELLO THERE", "3-4-0": "BYE"}


def test_kaldi(make, tmp_path):
    scp = make("data/dev/wav.scp", "r audio/my talk.wav\n", "audio/my talk.wav")
    assert texts(scp) == {"r": None}
    make("data/dev/segments", "u r 0.1 0.3\nv r 2 -1\n")
    make("data/dev/text", "v\nu HELLO THERE\n")
    make("data/dev/utt2lang", "u EN\n")
    audio = tmp_path / "audio/my talk.wav"
    for path in (tmp_path, scp.parent, scp):
        assert read_cases(path) == [
            Case("u", "audio", "segments:1", audio, 0.1, 0.2, None, "HELLO THERE", "en"),
            Case("v", "audio", "segments:2", audio, 2.0, None, None, ""),
        ]


def test_kaldi_in_capitals(make, tmp_path):
    make("TEXT", "r HELLO\n")
    scp = make("wav.SCP", "r a.wav\n", "a.wav")
    assert texts(tmp_path) == texts(scp) == {"r": "HELLO"}


def test_kaldi_lists_every_problem_and_runs_nothing(make, tmp_path):
    make("wav.scp", f"p touch {tmp_path}/ran |\nq x.ark:12\nr a.wav\nr a.wav\ns\n", "a.wav")
    make("segments", "a p 0 1\nb gone 0 1\nc r 2 1\nd r 0\ne r x 1\n")
    make("text", "a HI\nz HI\n")
    message = refusal(tmp_path)
    assert "has 9 problems" in message
    for problem in [
        "wav.scp:1: a piped command",
        "wav.scp:2: an offset into an archive",
        'wav.scp:4: the id "r" is also on wav.scp:3',
        "wav.scp:5: names no file",
        'segments:2: "gone" is not in wav.scp',
        "segments:3: the clip does not end after it starts",
        "segments:4: 3 fields",
        'segments:5: "x" is not a number',
        'text:2: "z" is not in segments',
    ]:
        assert problem in message
    assert not (tmp_path / "ran").exists()


def test_bare_folder(make, tmp_path):
    make("a.TXT", "\ufeffHello\r\nthere\r\n", "a.WAV", "sub/b.mp3", "._a.wav", "c.flac", "c.flac.txt")
    make("dataset_info.json", '{"description": "clips"}')
    make("a.json", '{"path": "a.WAV"}')
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    assert texts(tmp_path) == {"a": "Hello there", "b": None, "c": ""}
    assert texts(tmp_path / "a.WAV") == {"a": "Hello there"}


@pytest.mark.parametrize("suffix", [".mp4", ".MOV", ".mkv", ".avi", ".3gp", ".ts", ".mka", ".wv", ".w64"])
def test_a_bare_folder_keeps_every_kind_of_media(make, tmp_path, suffix):
    make("b.txt", "hi", "a.wav", f"b{suffix}")
    assert texts(tmp_path) == {"a": None, "b": "hi"}


def test_a_bare_folder_names_each_kind_of_file_that_it_leaves_out(make, tmp_path):
    make("a.TXT", "hi", "a.wav")
    assert read_clips(tmp_path).not_checked == []
    make("z/call.pcm", "", "z/no-suffix", *(f"{number}.lab" for number in range(8)))
    [sentence] = read_clips(tmp_path).not_checked
    assert sentence.startswith("Left out 10 files of the clips folder (not known as audio or video")
    assert sentence.endswith(": 0.lab, z/call.pcm, z/no-suffix, 1.lab, 2.lab and 5 more.")
    (tmp_path / "a.wav").unlink()
    assert "z/call.pcm" in refusal(tmp_path)


def test_media_that_a_folders_manifest_does_not_list_is_named(make, tmp_path):
    manifest = make("set/m.csv", "path\na.wav\n../b.wav", "set/a.wav", "b.wav", "talk.mp4", "README.md")
    assert read_clips(tmp_path).not_checked == ["Left out 1 file of the clips folder (not in the manifest): talk.mp4."]
    assert read_clips(manifest).not_checked == []


def test_a_manifest_may_have_the_name_of_the_video_that_it_was_cut_from(make, tmp_path):
    make("talk.csv", "path,text\nwavs/a.wav,hi", "talk.mp4", "wavs/a.wav")
    assert texts(tmp_path) == {"a": "hi"}


def test_bare_folder_lists_every_unreadable_transcript(make, tmp_path):
    make("a.txt", b"\xe9", "a.wav", "b.wav")
    make("b.txt", b"\xe9")
    assert refusal(tmp_path).count("not UTF-8") == 2


def test_a_manifest_is_told_from_other_tables(make, tmp_path):
    make("speakers.csv", "speaker,age\nann,30")
    make("clips.csv", "path,text\na.wav,hi", "a.wav")
    assert texts(tmp_path) == {"a": "hi"}
    make("more.jsonl", jsonl({"path": "a.wav"}))
    assert "several manifests: clips.csv, more.jsonl" in refusal(tmp_path)


def test_a_packed_log_is_no_manifest_and_a_list_of_sources_is_not_lhotse(make, tmp_path):
    make("log.csv.gz", gzip.compress(b"step,loss\n1,2"), "a.wav")
    assert texts(tmp_path) == {"a": None}
    make("m.jsonl", jsonl({"path": "a.wav", "text": "hi", "sources": ["radio"]}))
    assert texts(tmp_path) == {"a": "hi"}


def test_a_folder_whose_manifest_is_wrong_is_not_taken_for_bare_audio(make, tmp_path):
    make("clips.csv", "recording,words\na.wav,hi", "a.wav")
    assert "clips.csv:1: no column names the input" in refusal(tmp_path)


def test_feeds(make, tmp_path):
    feed = make("feeds/a.npz")
    manifest = make("m.jsonl", jsonl({"path": "feeds/a.npz"}))
    for path in (feed, feed.parent, manifest):
        assert [(case.id, case.kind, case.path) for case in read_cases(path)] == [("a", "feed", feed)]


def test_text_rows_keep_their_ids_when_a_row_is_inserted(make):
    header, row = "source_text,target_text,target_language\n", "Good day,Guten Tag,DE\n"
    [case] = read_cases(make("m.csv", header + row))
    assert case == Case(case.id, "text", "m.csv:2", None, 0.0, None, "Good day", "Guten Tag", "de")
    inserted, moved = read_cases(make("m.csv", header + "Good day!,,de\n" + row))
    assert (moved.id, inserted.reference_text) == (case.id, None)
    assert len(texts(make("m.csv", header + row + "Good day,Tag,de\n"))) == 2


@pytest.mark.parametrize(
    ("text", "words", "formerly"),
    [
        ("¡Buenos días!", "buenos-días", "buenos-d-as"),
        ("Доброго ранку, Україно", "доброго-ранку-україно", "text"),
        ("नमस्ते दुनिया", "नमस्ते-दुनिया", "text"),
        ("안녕 2", "안녕-2", "2"),
        ("Don't go_there now, Ann", "don-t-go-there", None),
    ],
)
def test_ids_keep_letters_of_any_script_in_any_unicode_form(make, text, words, formerly):
    composed, decomposed = (
        read_cases(make("m.jsonl", jsonl({"source_text": unicodedata.normalize(form, text)})))[0]
        for form in ("NFC", "NFD")
    )
    start, _, digest = composed.id.rpartition("-")
    assert (start, decomposed.id) == (words, composed.id)
    for case in (composed, decomposed):
        assert former_ids([case]).get(f"{formerly}-{digest}") == (formerly and composed.id)
        assert not former_ids([replace(case, id=f"{words}-mine")])


def test_colliding_stems_get_ids_that_ignore_row_order(make):
    rows = ["en/a.wav,,", "de/a.wav,,", "b.wav,,", "b.mp3,,", "c.wav,0,1", "c.wav,1.5,1", "c.wav,1.5,2"]
    expected = ["en/a", "de/a", "b.wav", "b.mp3", "c@0", "c@1.5+1", "c@1.5+2"]
    paths = [row.split(",")[0] for row in rows]
    for step in (1, -1):
        manifest = make("m.csv", "\n".join(["path,offset,duration", *rows[::step]]), *paths)
        assert list(texts(manifest)) == expected[::step]


def test_ids_hold_no_absolute_path(make):
    rows = [{"path": str(make(f"corpus/{language}/a.wav"))} for language in ("en", "de")]
    assert list(texts(make("lists/m.jsonl", jsonl(*rows)))) == ["en/a", "de/a"]


CLEAN = 'file_name,text,offset,duration\nmy clips/é 1.wav,"Oui, ça",1200.5,7.895\nb.wav,,0,3.72\n'
AS_SAVED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "header case": CLEAN.replace("file_name,text,offset,duration", "File Name, TEXT ,Offset,Duration (s)"),
    "title and blank rows": "Audio\n,,,\n\n" + CLEAN.replace("\nb", "\n,,,\nb") + "\n\n",
    "repeated header": CLEAN.replace("\nb", "\nfile_name,text,offset,duration\nb"),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "backslashes and case": CLEAN.replace("my clips/", ".\\My Clips\\"),
    "decomposed name": CLEAN.replace("é", unicodedata.normalize("NFD", "é")),
    "decimal commas": CLEAN.replace("1200.5,7.895", '"1200,5","7,895"').replace("3.72", '"3,72"'),
    "full-width digits": CLEAN.replace("3.72", "３．７２"),
    "thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "semicolons": "sep=;\npath;text;offset;duration\nmy clips/é 1.wav;Oui, ça;1.200,5;7,895\nb.wav;;0;3,72",
    "tabs, end": "path\ttext\tstart\tend\nmy clips/é 1.wav\tOui, ça\t1200.5\t1208.395\nb.wav\t\t\t3.72",
}


@pytest.mark.parametrize("content", AS_SAVED.values(), ids=AS_SAVED)
def test_files_as_people_save_them(make, tmp_path, content):
    manifest = make("m.csv", content, "my clips/é 1.wav", "b.wav")
    assert [replace(case, origin="") for case in read_cases(manifest)] == [
        Case("é 1", "audio", "", tmp_path / "my clips/é 1.wav", 1200.5, 7.895, None, "Oui, ça"),
        Case("b", "audio", "", tmp_path / "b.wav", 0.0, 3.72, None, ""),
    ]


def test_a_file_named_on_macos_keeps_its_id(make):
    assert texts(make("m.csv", "path\né.wav", unicodedata.normalize("NFD", "é.wav"))) == {"é": None}


def test_lines_are_counted_through_titles_and_quoted_breaks(make):
    cases = read_cases(make("m.csv", 'Title\n\npath,text\na.wav,"x\ny"\nb.wav,z', "a.wav", "b.wav"))
    assert [case.origin for case in cases] == ["m.csv:4", "m.csv:6"]


def test_every_bad_row_is_listed_in_order(make):
    rows = [
        ({"path": "gone.wav", "id": "x"}, "gone.wav does not exist"),
        ({"path": "a.wav", "id": "x"}, 'the id "x" is also on m.jsonl:1'),
        ({"path": "a.wav", "id": "probe:x"}, "reserved"),
        ({"path": "a.wav", "id": "a\nb"}, "not text"),
        ({"path": "a.wav", "id": "1", "offset": -1}, 'offset "-1" is not a number'),
        ({"path": "a.wav", "id": "2", "duration": float("nan")}, 'duration "nan" is not a number'),
        ({"path": "a.wav", "id": "3", "duration": 0}, "does not end after it starts"),
        ({"path": "a.wav", "id": "4", "duration": 7895}, "over the limit of 3600 s"),
        ({"path": "a.wav", "id": "5", "duration": "1,250"}, "thousands separator"),
        ({"path": "a.wav", "id": "6", "text": ["hi"]}, '"text" is not text'),
        ({"path": "a.wav", "id": "7", "ofset": 1}, 'Did you mean "offset"?'),
        ({"path": "x" * 300}, "does not exist"),
        ({"text": "hi"}, "names no file"),
        ({"source_text": "hi"}, "Give each kind its own suite"),
        (["a.wav"], "not a JSON object"),
    ]
    manifest = make("m.jsonl", jsonl(*(row for row, _ in rows)) + "{oops\n", "a.wav")
    causes = [cause for _, cause in rows] + ["not valid JSON"]
    for number, (line, cause) in enumerate(zip(refusal(manifest).split("\n")[1:], causes, strict=True), 1):
        assert line.startswith(f"  m.jsonl:{number}: ")
        assert cause in line


def test_a_very_long_list_of_problems_is_cut(make):
    manifest = make("m.csv", "path\n" + "".join(f"{number}.wav\n" for number in range(1005)))
    assert refusal(manifest).endswith("and 5 more")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.csv", "", "holds no clips"),
        ("m.csv", "path,text\n", "holds no clips"),
        ("m.json", "[]", "holds no clips"),
        ("m.json", '[\n{"path": "a.wav"},\n]', "m.json:3: not valid JSON"),
        ("m.jsonl", '{"clip": "a.wav"}', "m.jsonl:1: no key names the input"),
        ("m.csv", "path,text\na.wav,é".encode("cp1252"), "m.csv:2: not UTF-8"),
        ("m.csv", "path,text".encode("utf-16"), "m.csv:1: not UTF-8"),
        ("m.csv", "path,text".encode("utf-16-le"), "NUL bytes"),
        ("m.csv", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.xlsx", "PK", "cannot be read as a spreadsheet"),
        ("m.parquet", "PAR1", "cannot be read as Parquet"),
        ("m.jsonl.gz", gzip.compress(b"{}" * 99)[:-9], "damaged gzip"),
        ("m.tar.gz", "x", "Unpack it"),
        ("m.csv", "path,text\na.wav,yes, no", "m.csv:2: 3 cells under 2"),
        ("m.csv", 'path,text\na.wav,"yes\na.wav,no', "m.csv:2: cannot be read as CSV"),
        ("m.csv", "path,text,Text\na.wav,a,b", 'two columns are named "text"'),
        ("m.csv", "path,uno,dos\na.wav,a b,c d", "any of uno, dos may be the transcript"),
        ("m.csv", "path\na.wav\na.wav", "is also on m.csv:2"),
        ("m.csv", "path;offset;duration\na.wav;1.200;2,5", "thousands separator"),
        ("m.csv", "source_text,target_text\n,Hallo", "m.csv:2: the row has no source_text"),
    ],
)
def test_bad_manifests(make, name, content, cause):
    assert cause in refusal(make(name, content, "a.wav"))


def test_missing_empty_and_unreadable_paths(tmp_path):
    assert "does not exist" in refusal(tmp_path / "gone")
    assert "holds no clips" in refusal(tmp_path)
    (tmp_path / "m.csv").symlink_to(tmp_path / "gone")
    assert "m.csv cannot be read" in refusal(tmp_path)


def test_size_limit(make):
    manifest = make("m.jsonl")
    with manifest.open("wb") as file:
        file.truncate(files.MAX_MANIFEST_BYTES + 1)
    assert "over the limit of 100 MB" in refusal(manifest)


LONG = 88_000_000
PAST_A_LIMIT = {
    "line": ("m.jsonl", lambda: jsonl({"path": "a.wav", "text": "a " * (LONG // 2)}), "m.jsonl:1: the line has 88,"),
    "header": ("m.csv", lambda: "a," * (LONG // 2), "over the limit of 5,000,000"),
    "lines": ("m.csv", lambda: "a\n" * (LONG // 2), "over the limit of 5,000,000 lines"),
    "text": ("m.json", lambda: json.dumps([{"source_text": "a " * 10**6}]), '"source_text" has 2,000,000 characters'),
    "cell": ("m.csv", lambda: "path,text\na.wav," + "a" * 10**6, "m.csv:2: a cell is over the limit of 125,000"),
    "Kaldi's id": ("wav.scp", lambda: "a" * 5000 + " a.wav", "the id has 5,000 characters"),
    "transcript": ("a.txt", lambda: "a\n" * 10**6, "the reference text has 2,000,000 characters"),
    "cue": ("a.srt", lambda: "00:00:00,000 --> 00:00:01,000\n" + "<a " * 10**6, "a.srt:1: the cue is over the limit"),
    "columns": ("m.jsonl", lambda: jsonl(*({f"key {n}": 1} for n in range(2000))), "2,000 columns"),
    "nested line": ("m.jsonl", lambda: '{"path": ' + "[" * 10**5, "m.jsonl:1: its brackets are nested too deeply"),
    "nested array": ("m.json", lambda: "[" * 10**5, "nested too deeply"),
    "number": ("m.jsonl", lambda: '{"offset": ' + "1" * 5000 + "}", "thousands of digits"),
    "unpacked": ("m.jsonl.gz", lambda: gzip.compress(bytes(10**7), 1) * 500, "over the limit of 100 MB"),
}


@pytest.mark.parametrize(("name", "content", "cause"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_quickly(make, tmp_path, name, content, cause):
    path = make(name, content(), "a.wav")
    started = time.process_time()
    message = refusal(tmp_path if path.stem == "a" else path)
    assert time.process_time() - started < 5
    assert cause in message and len(message) < 1000
    path.unlink()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.jsonl", "{}\n" * 3),
        ("m.json", "[{},{},{}]"),
        ("m.csv", "path\n" * 40),
        ("wav.scp", "a\n" * 3),
        ("a.wav", ""),
    ],
)
def test_case_limit(make, tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(files, "MAX_CASES", 2)
    path = make(name, content, "b.wav", "c.wav")
    assert "over the limit of 2 cases" in refusal(tmp_path if name == "a.wav" else path)


def test_reading_imports_nothing_heavy(make):
    code = (
        "import sys, pathlib; from harness.clips.manifest import read_clips;"
        "read_clips(pathlib.Path(sys.argv[1]));"
        "assert not {'torch', 'numpy', 'soundfile', 'pyarrow', 'python_calamine', 'pysubs2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, make("m.csv", "path\na.wav", "a.wav")], check=True)
