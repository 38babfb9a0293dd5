"""JSON, JSON Lines, CSV and TSV files as rows of named cells."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.clips import columns
from harness.clips.case import Embedded
from harness.clips.files import (
    MAX_COLUMNS,
    MAX_TEXT_CHARACTERS,
    format_suffix,
    numbered_lines,
    read_text,
    refuse_too_many,
)
from harness.clips.validation import Problems
from harness.errors import CannotCheckError
from harness.files import TOO_DEEP

_DELIMITERS = "\t;,|"
LINES_BEFORE_HEADER = 30
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')

Records = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Row:
    origin: str
    cells: dict[str, object]
    embedded: Embedded | None = None


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    delimiter: str | None = None
    has_nulls: bool = True
    """Whether the format tells a missing value from an empty text."""


def read_table(path: Path, problems: Problems) -> Table:
    """The content decides the format, since NeMo's JSON Lines are often named `.json`."""
    text = read_text(path)
    if not (start := text.lstrip()):
        return Table([])
    if format_suffix(path) in (".json", ".jsonl", ".ndjson") or start.startswith("{"):
        return Table(_json_rows(path, text, problems))
    return _delimited_table(path, text, numbered_lines(text, path), problems)


def _json_rows(path: Path, text: str, problems: Problems) -> list[Row]:
    if re.match(r"\s*(\[|\{[^\S\n]*\n)", text):
        entries = _json_document(path, text)
    else:
        lines = numbered_lines(text, path)
        refuse_too_many(len(lines), path)
        entries = _json_lines(path, lines, problems)
    rows = []
    for origin, entry in entries:
        if isinstance(entry, dict):
            refuse_too_wide(len(entry), origin)
            rows.append(Row(origin, {columns.column_name(key): value for key, value in entry.items()}))
        else:
            problems.add(origin, 'not a JSON object. Write {"audio_filepath": "...", "text": "..."}.')
    return rows


def refuse_too_wide(width: int, origin: object) -> None:
    if width > MAX_COLUMNS:
        raise CannotCheckError(f"{origin}: {width:,} columns are over the limit of {MAX_COLUMNS:,}. Remove some.")


def _json_document(path: Path, text: str) -> list[tuple[str, object]]:
    try:
        document = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise CannotCheckError(
            f"{path}:{error.lineno}: {_not_json(error)} Write one array of objects, or one object per line."
        ) from None
    except (RecursionError, ValueError) as error:
        raise CannotCheckError(f"{path}: {_past_a_limit(error)}") from None
    entries = document if isinstance(document, list) else [document]
    refuse_too_many(len(entries), path)
    return [(f"{path.name}, entry {number}", entry) for number, entry in enumerate(entries, 1)]


def _json_lines(path: Path, lines: list[tuple[int, str]], problems: Problems) -> list[tuple[str, object]]:
    decoder = json.JSONDecoder(strict=False)
    entries = []
    for number, line in lines:
        origin = f"{path.name}:{number}"
        try:
            # Concatenated files leave byte-order marks on a line, and rows pasted from an array leave commas.
            entries.append((origin, decoder.decode(line.strip("\ufeff \t,"))))
        except json.JSONDecodeError as error:
            problems.add(origin, f"{_not_json(error)} Write one object per line, and a backslash as \\\\.")
        except (RecursionError, ValueError) as error:
            problems.add(origin, _past_a_limit(error))
    return entries


def _past_a_limit(error: Exception) -> str:
    return TOO_DEEP if isinstance(error, RecursionError) else "a number has thousands of digits. Correct it."


def _not_json(error: json.JSONDecodeError) -> str:
    return f"not valid JSON ({error.msg}, column {error.colno})."


def _delimited_table(path: Path, text: str, lines: list[tuple[int, str]], problems: Problems) -> Table:
    refuse_too_many(len(lines) - LINES_BEFORE_HEADER, path)
    header_line, delimiter = _find_header(path, lines)
    body = text.split("\n", header_line - 1)[-1]
    records = [(f"{path.name}:{number}", cells) for number, cells in _records(path, body, header_line, delimiter)]
    return Table(under_header(records, delimiter, problems), delimiter, has_nulls=False)


def under_header(
    records: Sequence[tuple[str, Sequence[object]]], delimiter: str | None, problems: Problems
) -> list[Row]:
    """The rows after the first, which names the columns. A spreadsheet has no delimiter."""
    header_origin, header = records[0]
    names = [columns.column_name(str(cell)) for cell in header]
    for name in sorted(columns.KNOWN):
        if names.count(name) > 1:
            problems.add(header_origin, f'two columns are named "{name}". Rename one.')
    while not names[-1]:
        names.pop()
    refuse_too_wide(len(names), header_origin)
    rows = []
    for origin, cells in records[1:]:
        if cells == header or _is_blank(cells if delimiter else cells[: len(names)]):
            continue
        if delimiter and not _is_blank(cells[len(names) :]):
            problems.add(
                origin,
                f"{len(cells)} cells under {len(names)} column names. "
                f"Put double quotes around a cell that holds {delimiter!r}.",
            )
        else:
            rows.append(Row(origin, dict(zip(names, [*cells, *[""] * len(names)], strict=False))))
    return rows


def _is_blank(cells: Sequence[object]) -> bool:
    return not "".join(map(str, cells)).strip()


def header_score(cells: Sequence[str]) -> tuple[int, int] | None:
    """Higher for more known column names, so that title rows are skipped. None if none names the input."""
    names = {columns.column_name(cell) for cell in cells[:MAX_COLUMNS]}
    return (len(names & columns.KNOWN), len(names)) if names & columns.INPUT else None


def no_header(origin: str, looked_at: str) -> CannotCheckError:
    return CannotCheckError(
        f"{origin}: no column names the input in {looked_at}. "
        'Add a header row with "audio_filepath" and "text", or with "source_text" and "target_text".'
    )


def _find_header(path: Path, lines: list[tuple[int, str]]) -> tuple[int, str]:
    """Its line and its delimiter."""
    scores = {
        (number, delimiter): score
        for number, line in lines[:LINES_BEFORE_HEADER]
        for delimiter in _DELIMITERS
        if (score := header_score(line[:MAX_TEXT_CHARACTERS].split(delimiter)))
    }
    if not scores:
        raise no_header(f"{path}:{lines[0][0]}", repr(lines[0][1][:120]))
    return max(scores, key=scores.__getitem__)


def _records(path: Path, body: str, first_line: int, delimiter: str) -> Records:
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, strict=True, skipinitialspace=True)
    records: Records = []
    number = first_line
    try:
        for cells in reader:
            if delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
                raise csv.Error("a quote swallowed whole rows")
            records.append((number, cells))
            number = first_line + reader.line_num
    except csv.Error as error:
        if delimiter == "\t":
            return _unquoted_records(body, first_line)
        if "field limit" in str(error):
            raise CannotCheckError(
                f"{path}:{number}: a cell is over the limit of {MAX_TEXT_CHARACTERS:,} characters. "
                "Shorten it, or close its quotes."
            ) from None
        raise CannotCheckError(
            f"{path}:{number}: cannot be read as CSV ({error}). "
            'Close every quoted cell, and double the quotes inside it: "He said ""no""".'
        ) from None
    return records


def _unquoted_records(body: str, first_line: int) -> Records:
    """Common Voice's TSV has no quoting, so a sentence may open a quote and never close it."""
    return [
        (number, [_unquote(cell) for cell in line.split("\t")])
        for number, line in enumerate(body.split("\n"), first_line)
    ]


def _unquote(cell: str) -> str:
    quoted = _QUOTED_CELL.fullmatch(cell)
    return quoted[1].replace('""', '"') if quoted else cell
