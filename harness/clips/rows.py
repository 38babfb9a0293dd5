"""Cases from a manifest with columns: NeMo, audiofolder, Common Voice, parallel text, or a user's own."""

import difflib
import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from harness.clips import columns
from harness.clips.case import Case, Embedded
from harness.clips.files import MAX_TEXT_CHARACTERS, FileFinder, kind_of
from harness.clips.tables import Row, Table, refuse_too_wide
from harness.clips.validation import Problems, too_long
from harness.errors import CannotCheckError

_NEVER_A_TRANSCRIPT = re.compile(
    r"speaker|name|author|licen[cs]e|attribution|source|corpus|note|comment|remark|accent|gender|date|time"
    r"|split|domain|variant|path|lang|pred|prompt|context|(^|_)(id|age)$|^$"
)
_LONGEST_NUMBER = 100
_DECIMAL_COMMA = re.compile(r"\d*,\d+")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED_WITH_FRACTION = re.compile(r"(?P<whole>\d{1,3}(?P<mark>[.,\s])\d{3})(?!(?P=mark))[.,](?P<fraction>\d+)")


def read_rows(path: Path, table: Table, problems: Problems) -> list[Case]:
    if not table.rows:
        return []
    names = list(dict.fromkeys(name for row in table.rows for name in row.cells))
    refuse_too_wide(len(names), path)
    _refuse_misspelt(table.rows, names, problems)
    if columns.INPUT.isdisjoint(names):
        problems.add(
            table.rows[0].origin,
            f'no key names the input among: {", ".join(names)}. Add "audio_filepath", or "source_text".',
        )
        return []
    reader = _RowReader(path, table, names, problems)
    return [case for row in table.rows if (case := reader.case(row))]


def _refuse_misspelt(rows: list[Row], names: list[str], problems: Problems) -> None:
    """An ignored `ofset` would check the wrong audio without a word."""
    optional = {"text", "offset", "duration", "language", "target_text", "target_language"}
    for name in names:
        if name not in columns.KNOWN:
            for meant in difflib.get_close_matches(name, optional, n=1, cutoff=0.86):
                if row := next((row for row in rows if name in row.cells and meant not in row.cells), None):
                    problems.add(row.origin, f'unknown column "{name}". Did you mean "{meant}"?')


def _unnamed_text_columns(path: Path, rows: list[Row], names: list[str]) -> list[str]:
    """Audiofolder has no fixed name for the transcript, so look for the one column that holds sentences."""
    others = [name for name in names if name not in columns.KNOWN and not _NEVER_A_TRANSCRIPT.search(name)]
    alone = path.stem.lower() == "metadata" and len(others) == 1
    sentence = re.compile(r"[^\W\d]" if alone else r"[^\W\d]\W* \w|[^\x00-\x7f]")
    found = []
    for name in others:
        values = [value for row in rows if (value := row.cells.get(name))]
        if 2 * sum(isinstance(value, str) and bool(sentence.search(value[:1000])) for value in values) > len(values):
            found.append(name)
    if len(found) > 1:
        raise CannotCheckError(f'{path}: any of {", ".join(found)} may be the transcript. Name it "text".')
    return found


class _RowReader:
    def __init__(self, path: Path, table: Table, names: list[str], problems: Problems) -> None:
        self._path, self._problems = path.absolute(), problems
        clips = path.parent / "clips"
        # Common Voice names its files bare and keeps them in clips/.
        self._finder = FileFinder([clips, path.parent] if "client_id" in names else [path.parent, clips])
        self._has_files = not set(columns.FILE).isdisjoint(names)
        self._text_columns: Sequence[str] = columns.TEXT
        if self._has_files and set(columns.TEXT).isdisjoint(names):
            self._text_columns = _unnamed_text_columns(path, table.rows, names)
        # A column left blank throughout was never filled in; it does not say that every clip is silent.
        if not table.has_nulls and all(_cell(row, self._text_columns)[1] in (None, "") for row in table.rows):
            self._text_columns = ()
        timing = [name for name in columns.TIMING if name in names]
        times = [row.cells[name] for name in timing for row in table.rows if name in row.cells]
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        self._decimal_comma = shows_decimal_comma(times) or (
            table.delimiter == ";" and not any("." in str(time) for time in times)
        )

    def case(self, row: Row) -> Case | None:
        if row.embedded:
            return self._embedded_case(row, row.embedded)
        if name := self._text(row, columns.FILE):
            return self._file_case(row, self._finder.find(name))
        if source_text := self._text(row, columns.SOURCE_TEXT):
            return Case(
                id=self._text(row, columns.ID) or "",
                kind="text",
                origin=row.origin,
                source_text=source_text,
                reference_text=self._text(row, columns.TARGET_TEXT) or None,
                language=self._language(row, columns.TARGET_LANGUAGE),
                source_language=self._language(row, columns.SOURCE_LANGUAGE),
            )
        missing = "names no file" if self._has_files else "has no source_text"
        self._problems.add(row.origin, f"the row {missing}. Fill it in or remove the row.")
        return None

    def _file_case(self, row: Row, path: Path) -> Case:
        offset = self._seconds(row, columns.OFFSET) or 0.0
        duration = self._seconds(row, columns.DURATION)
        if duration is None and (end := self._seconds(row, columns.END)) is not None:
            duration = round(end - offset, 9)
        return Case(
            id=self._text(row, columns.ID) or "",
            kind=kind_of(path),
            origin=row.origin,
            path=path,
            offset=offset,
            duration=duration,
            reference_text=self._text(row, self._text_columns),
            language=self._language(row, columns.SPOKEN_LANGUAGE),
        )

    def _embedded_case(self, row: Row, embedded: Embedded) -> Case:
        """The audio is cut already. Any times in the row are those in the recording that it came from."""
        return Case(
            id=self._text(row, columns.ID) or "",
            kind="audio",
            origin=row.origin,
            path=self._path,
            reference_text=self._text(row, self._text_columns),
            language=self._language(row, columns.SPOKEN_LANGUAGE),
            embedded=replace(embedded, name=PureWindowsPath(self._text(row, columns.FILE) or "").name),
        )

    def _language(self, row: Row, names: Sequence[str]) -> str | None:
        return unicodedata.normalize("NFKC", self._text(row, names) or "").lower() or None

    def _text(self, row: Row, names: Sequence[str]) -> str | None:
        name, value = _cell(row, names)
        if isinstance(value, dict) and "path" in value:  # how `datasets` writes an audio column
            value = value["path"]
        if isinstance(value, bool | list | dict):
            self._problems.add(row.origin, f'"{name}" is not text. Write it as one string.')
            return None
        if isinstance(value, str) and len(value) > MAX_TEXT_CHARACTERS:
            self._problems.add(row.origin, too_long(f'"{name}"', value, MAX_TEXT_CHARACTERS))
            return None
        if isinstance(value, str) and re.search(r"[\ud800-\udfff]", value):
            self._problems.add(row.origin, f'"{name}" holds half of a \\u escape pair, which is not text. Remove it.')
            return None
        return None if value is None else str(value).strip()

    def _seconds(self, row: Row, names: Sequence[str]) -> float | None:
        name, value = _cell(row, names)
        if value is None or not str(value).strip():
            return None
        try:
            return parse_seconds(value, decimal_comma=self._decimal_comma)
        except ValueError as error:
            self._problems.add(row.origin, f"{name} {error}")
            return None


def _cell(row: Row, names: Sequence[str]) -> tuple[str, object]:
    for name in names:
        if (value := row.cells.get(name)) is not None:
            return name, value
    return "", None


def shows_decimal_comma(values: Iterable[object]) -> bool:
    """Whether a value such as `3,72` settles what `7,895` means in the same file."""
    texts = (value.strip() for value in values if isinstance(value, str))
    return any(_DECIMAL_COMMA.fullmatch(text) and not _MAYBE_THOUSANDS.fullmatch(text) for text in texts)


def parse_seconds(value: object, *, decimal_comma: bool = False) -> float:
    """Raises ValueError with the cause and the remedy."""
    text = unicodedata.normalize("NFKC", str(value).strip()[:_LONGEST_NUMBER])
    grouped = _MAYBE_THOUSANDS.fullmatch(text) if isinstance(value, str) else None
    if grouped and (grouped[1] == ",") != decimal_comma:
        raise ValueError(
            f'"{text}" may have a decimal mark or a thousands separator. '
            "Use decimal points throughout, and no separators."
        )
    if both_marks := _GROUPED_WITH_FRACTION.fullmatch(text):
        text = re.sub(r"\D", "", both_marks["whole"]) + "." + both_marks["fraction"]
    try:
        seconds = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f'"{text}" is not a number of seconds. Write one that is not negative, such as 2.5.')
    return seconds
