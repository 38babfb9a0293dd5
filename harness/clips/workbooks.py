"""Spreadsheets as rows of named cells."""

import datetime
import zipfile
from pathlib import Path

from harness.clips import columns
from harness.clips.files import MAX_MANIFEST_BYTES, refuse_lfs_pointer, refuse_too_large, refuse_too_many
from harness.clips.tables import LINES_BEFORE_HEADER, Row, Table, header_score, no_header, under_header
from harness.clips.validation import Problems
from harness.errors import CannotCheckError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_MAX_CELLS = 10_000_000


def read_workbook(path: Path, problems: Problems) -> Table:
    """The rows of every visible sheet that has a header."""
    sheets = _sheets(path)
    rows: list[Row] = []
    has_header = False
    for name, grid in sheets.items():
        scores = [header_score(list(map(str, cells))) for cells in grid[:LINES_BEFORE_HEADER]]
        if not any(scores):
            continue
        has_header = True
        start = scores.index(max(filter(None, scores)))
        place = f"{path.name}, {name}" if len(sheets) > 1 else path.name
        records = [(f"{place}:{number}", cells) for number, cells in enumerate(grid[start:], start + 1)]
        rows += [_as_typed(row, problems) for row in under_header(records, None, problems)]
        refuse_too_many(len(rows), path)
    if sheets and not has_header:
        raise no_header(str(path), "any sheet")
    return Table(rows, has_nulls=False)


def _sheets(path: Path) -> dict[str, list[list[object]]]:
    import python_calamine as calamine

    refuse_lfs_pointer(path)
    refuse_too_large(path.stat().st_size, path)
    sheets = {}
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                unpacked = sum(part.file_size for part in archive.infolist())
            if unpacked > 3 * MAX_MANIFEST_BYTES:
                limit = f"{3 * MAX_MANIFEST_BYTES / 1e6:g} MB"
                raise CannotCheckError(f"{path} unpacks to over the limit of {limit}. Use a subset of its rows.")
        # An open file, not a name, so that the content decides the format.
        with path.open("rb") as file, calamine.CalamineWorkbook.from_filelike(file) as book:
            for about in book.sheets_metadata:
                if about.visible != calamine.SheetVisibleEnum.Visible or about.typ != calamine.SheetTypeEnum.WorkSheet:
                    continue
                sheet = book.get_sheet_by_name(about.name, load_merged_cells=False)
                if (sheet.total_height + 1) * (sheet.total_width + 1) > _MAX_CELLS:
                    raise CannotCheckError(
                        f"{path}: the sheet {about.name} spans over the limit of {_MAX_CELLS:,} cells. "
                        "Delete what lies far below or beside the table."
                    )
                if grid := sheet.to_python(skip_empty_area=False, preserve_errors=True):
                    sheets[about.name] = [list(map(_plain, cells)) for cells in grid]
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise CannotCheckError(
            f"{path} cannot be read as a spreadsheet ({error}). Save it again as .xlsx, without a password."
        ) from None
    return sheets


def _plain(cell: object) -> object:
    """A spreadsheet has no integers: the id 7 is stored as 7.0."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _as_typed(row: Row, problems: Problems) -> Row:
    """Reads times as seconds, and reports what the spreadsheet made of a text, since the text itself is lost."""
    cells = dict(row.cells)
    for name in sorted(columns.KNOWN.intersection(cells)):
        cell = cells[name]
        if isinstance(cell, datetime.time) and name in columns.TIMING:
            cell = datetime.datetime.combine(datetime.date.min, cell) - datetime.datetime.min
        if isinstance(cell, datetime.timedelta) and name in columns.TIMING:
            cells[name] = cell.total_seconds()
        elif isinstance(cell, bool):
            cells[name] = str(cell).upper()
        elif not isinstance(cell, str | int | float):
            # An error's `value` is what the sheet shows, such as #N/A.
            cells[name] = ""
            shown = getattr(cell, "value", f"the date or time {cell}")
            problems.add(row.origin, f'"{name}" holds {shown}. Format the cell as text, and type it again.')
    return Row(row.origin, cells)
