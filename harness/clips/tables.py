"""JSON, JSON Lines, CSV and TSV files as rows of named cells."""

import csv
import io
import json
import re
from dataclasses import dataclass
from pathlib import Path

from harness.clips import columns
from harness.clips.files import numbered_lines, read_text, refuse_too_many
from harness.clips.validation import Problems
from harness.errors import CannotCheckError

_DELIMITERS = "\t;,|"
_LINES_BEFORE_HEADER = 30
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')

Records = list[tuple[int, list[str]]]


@dataclass(frozen=True)
class Row:
    origin: str
    cells: dict[str, object]


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    delimiter: str | None = None


def read_table(path: Path, problems: Problems) -> Table:
    """The content decides the format, since NeMo's JSON Lines are often named `.json`."""
    text = read_text(path)
    lines = numbered_lines(text)
    if not lines:
        return Table([])
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or lines[0][1].lstrip().startswith("{"):
        return Table(_json_rows(path, text, lines, problems))
    return _delimited_table(path, text, lines, problems)


def _json_rows(path: Path, text: str, lines: list[tuple[int, str]], problems: Problems) -> list[Row]:
    first = lines[0][1].strip()
    if first.startswith("[") or first == "{":
        entries = _json_document(path, text)
    else:
        refuse_too_many(len(lines), path)
        entries = _json_lines(path, lines, problems)
    refuse_too_many(len(entries), path)
    rows = []
    for origin, entry in entries:
        if isinstance(entry, dict):
            rows.append(Row(origin, {columns.column_name(key): value for key, value in entry.items()}))
        else:
            problems.add(origin, 'not a JSON object. Write {"audio_filepath": "...", "text": "..."}.')
    return rows


def _json_document(path: Path, text: str) -> list[tuple[str, object]]:
    try:
        document = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        raise CannotCheckError(
            f"{path}:{error.lineno}: {_not_json(error)} Write one array of objects, or one object per line."
        ) from None
    entries = document if isinstance(document, list) else [document]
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
    return entries


def _not_json(error: json.JSONDecodeError) -> str:
    return f"not valid JSON ({error.msg}, column {error.colno})."


def _delimited_table(path: Path, text: str, lines: list[tuple[int, str]], problems: Problems) -> Table:
    refuse_too_many(len(lines) - _LINES_BEFORE_HEADER, path)
    header_line, delimiter = _find_header(path, lines)
    body = text.split("\n", header_line - 1)[-1]
    (_, header), *records = _records(path, body, header_line, delimiter)
    names = [columns.column_name(cell) for cell in header]
    for name in sorted(columns.KNOWN):
        if names.count(name) > 1:
            problems.add(f"{path.name}:{header_line}", f'two columns are named "{name}". Rename one.')
    while not names[-1]:
        names.pop()
    rows = []
    for number, cells in records:
        origin = f"{path.name}:{number}"
        if cells == header or not "".join(cells).strip():
            continue
        if "".join(cells[len(names) :]).strip():
            problems.add(
                origin,
                f"{len(cells)} cells under {len(names)} column names. "
                f"Put double quotes around a cell that holds {delimiter!r}.",
            )
        else:
            padded = cells + [""] * len(names)
            rows.append(Row(origin, dict(zip(names, padded, strict=False))))
    return Table(rows, delimiter)


def _find_header(path: Path, lines: list[tuple[int, str]]) -> tuple[int, str]:
    """The line and delimiter that give the most known column names, so that title rows are skipped."""
    known_names = {}
    for number, line in lines[:_LINES_BEFORE_HEADER]:
        for delimiter in _DELIMITERS:
            names = {columns.column_name(cell) for cell in line.split(delimiter)}
            if names & columns.INPUT:
                known_names[number, delimiter] = (len(names & columns.KNOWN), len(names))
    if not known_names:
        number, line = lines[0]
        raise CannotCheckError(
            f"{path}:{number}: no column names the input in {line[:120]!r}. "
            'Add a header row with "audio_filepath" and "text", or with "source_text" and "target_text".'
        )
    return max(known_names, key=known_names.__getitem__)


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
