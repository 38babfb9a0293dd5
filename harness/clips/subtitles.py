"""SRT and WebVTT files: the reference text of a whole recording, or a case for each cue."""

import html
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from harness.clips.case import Case
from harness.clips.files import MAX_TEXT_CHARACTERS, folded, is_clip, is_video, list_folder, read_text, refuse_too_many
from harness.errors import CannotCheckError

SUBTITLE_SUFFIXES = (".srt", ".vtt")
_TIMING = re.compile(r"^([^\S\n]*-?\d+:\d[\d:.,]*[^\S\n]*[-–—]+[^\S\n]?>.*)$", re.MULTILINE)
_LANGUAGE_TAG = re.compile(r"\.[a-z]{2,3}([-_][a-z0-9]{2,8})*$")
_WORD_TIME = re.compile(r"<\d+:[\d:.]+>")
_READING_AID = re.compile(r"<rt>[^<]*</rt>")
_LONGEST_CUE = MAX_TEXT_CHARACTERS // 25


class Cue(NamedTuple):
    line: int
    start_ms: int
    end_ms: int
    text: str


def is_subtitles(path: Path) -> bool:
    return path.suffix.lower() in SUBTITLE_SUFFIXES


def recording_names(subtitles: Path) -> list[str]:
    """What the recording's stem or name may be, folded: `talk.en.srt` is of `talk.en` or else of `talk`."""
    stem = folded(subtitles.stem)
    return list(dict.fromkeys([stem, _LANGUAGE_TAG.sub("", stem)]))


def whole_text(path: Path) -> str:
    return " ".join(cue.text for cue in _cues(path))


def read_subtitles(path: Path) -> list[Case]:
    """A case for each cue, cut from the audio or video that has the file's name."""
    recording = _recording(path, list_folder(path.absolute().parent))
    return [
        Case(
            id="",
            kind="audio",
            origin=f"{path.name}:{cue.line}",
            path=recording,
            offset=cue.start_ms / 1000,
            duration=(cue.end_ms - cue.start_ms) / 1000,
            reference_text=cue.text,
        )
        for cue in _cues(path)
    ]


def _recording(path: Path, beside: Iterable[Path]) -> Path:
    clips = sorted(filter(is_clip, beside), key=is_video)
    for name in recording_names(path):
        for clip in clips:
            if name in (folded(clip.stem), folded(clip.name)):
                return clip
    raise CannotCheckError(f"{path}: no audio or video beside it has its name. Add one, such as {path.stem}.wav.")


def _cues(path: Path) -> list[Cue]:
    """Those with text, in the order in which they start.

    pysubs2 gets one at a time. From a whole file it takes WebVTT's notes and cue names, and a line of times that it
    cannot read, for words of the cue before.
    """
    import pysubs2

    text = read_text(path)
    refuse_too_many(text.count("-->"), path)
    head, *parts = _TIMING.split(text)
    is_vtt = head.lstrip().startswith("WEBVTT") or path.suffix.lower() == ".vtt"
    if not parts:
        raise CannotCheckError(f"{path} has no cues. Each needs a line such as 00:00:01,000 --> 00:00:02,500.")
    # YouTube's own captions time each word, and repeat each line as the next one scrolls in.
    scrolls = is_vtt and "><c>" in text
    cues, number, previous = [], head.count("\n") + 1, ""
    for index, (timing, body) in enumerate(zip(parts[::2], parts[1::2], strict=True), 1):
        lines = _text_lines(body, is_vtt, is_last=2 * index == len(parts))
        if scrolls and lines:
            lines, previous = lines[lines[0] == previous :], lines[-1]
        if len(words := " ".join(lines)) > _LONGEST_CUE:
            raise CannotCheckError(f"{path}:{number}: the cue is over the limit of {_LONGEST_CUE:,} characters.")
        events = pysubs2.SSAFile.from_string(f"{timing.replace(',', '.')}\n{words}", "vtt" if is_vtt else "srt")
        if len(events) != 1 or timing.lstrip().startswith("-"):
            raise CannotCheckError(f"{path}:{number}: cannot read its times. Write 00:00:01.000 --> 00:00:02.500.")
        if spoken := " ".join(html.unescape(events[0].plaintext).split()):
            cues.append(Cue(number, events[0].start, events[0].end, spoken))
        number += body.count("\n")
    return sorted(cues, key=lambda cue: cue.start_ms)


def _text_lines(body: str, is_vtt: bool, is_last: bool) -> list[str]:
    """Of all that lies between two lines of times, those that are the cue's own."""
    if is_vtt:
        body = _READING_AID.sub("", _WORD_TIME.sub("", body)).replace("<c>", "").replace("</c>", "")
        # A blank line ends the cue. Only YouTube starts one with a line of spaces.
        body = re.split(r"\n\n|(?<=\S)[^\S\n]*+\n[^\S\n]*+\n", body, maxsplit=1)[0]
    lines = [line for line in (line.strip(" \t\ufeff") for line in body.split("\n")) if line]
    has_next_number = not (is_vtt or is_last) and lines and lines[-1].isdecimal() and not body.endswith("\n\n")
    return lines[:-1] if has_next_number else lines
