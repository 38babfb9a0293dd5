"""Parquet files as rows, with the audio that Hugging Face's `datasets` embeds in them."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.clips import columns
from harness.clips.case import Embedded
from harness.clips.files import refuse_lfs_pointer, refuse_too_large, refuse_too_many
from harness.clips.tables import Row, Table
from harness.errors import CannotCheckError

_MAX_ROW_GROUP_BYTES = 1_000_000_000
# In order of preference: these are held out from training.
_HELD_OUT = ("test", "val", "dev")


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def split_of(path: Path) -> str | None:
    """`test` for `test-00001-of-00004.parquet` and for `test/0001.parquet`, as the hub names shards."""
    shard = re.fullmatch(r"(?:(.+)-)?\d+-of-\d+(?:-\w+)?|\d{4,}", path.stem) if is_parquet(path) else None
    return (shard[1] or path.parent.name) if shard else None


def held_out(shards: list[Path]) -> list[Path]:
    """The shards of the split that is best to check with, or all of them if there is none."""
    choices = ([path for path in shards if (split_of(path) or "").lower().startswith(name)] for name in _HELD_OUT)
    return next(filter(None, choices), shards)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    refuse_lfs_pointer(path)
    with path.open("rb") as stream:
        try:
            yield pyarrow.parquet.ParquetFile(stream, page_checksum_verification=True)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            raise CannotCheckError(f"{path} cannot be read as Parquet. Copy it again. ({error})") from None


def read_parquet(path: Path) -> Table:
    with _opened(path) as file:
        refuse_too_many(file.metadata.num_rows, path)
        audio = _audio_column(path, file.schema_arrow)
        # Lists hold features or alignments, which can be larger than the audio.
        plain = [field.name for field in file.schema_arrow if not field.type.num_fields and field.name != audio]
        plain = [name for name in plain if "binary" not in str(file.schema_arrow.field(name).type)]
        _refuse_large_parts(path, file.metadata, plain)
        labels = _class_labels(file.schema_arrow)
        rows: list[Row] = []
        for group in range(file.num_row_groups):
            part = file.read_row_group(group, [*plain, *filter(None, [audio])], use_threads=False)
            for index in range(part.num_rows):
                [cells] = part.slice(index, 1).to_pylist()
                content, name = _content_and_name(cells.pop(audio, None))
                named = {columns.column_name(key): labels.get((key, cell), cell) for key, cell in cells.items()}
                if audio:
                    named[columns.FILE[0]] = name or None
                embedded = None
                if audio and content is not None:
                    embedded = Embedded(audio, group, index, hashlib.sha256(content).hexdigest())
                rows.append(Row(f"{path.name}, row {len(rows) + 1}", named, embedded))
    return Table(_without_repeated_ids(rows))


def _audio_column(path: Path, schema: Any) -> str | None:
    def holds(field: Any, part: str) -> bool:
        return any(field.type.field(index).name == part for index in range(field.type.num_fields))

    if decoded := [field.name for field in schema if holds(field, "array") and not holds(field, "bytes")]:
        raise CannotCheckError(
            f'{path}: "{decoded[0]}" holds decoded samples. '
            f'Write it again after `cast_column("{decoded[0]}", datasets.Audio())`.'
        )
    found = [field.name for field in schema if holds(field, "bytes") or str(field.type).endswith("binary")]
    found = [name for name in found if columns.column_name(name) in columns.FILE] or found
    if len(found) > 1:
        raise CannotCheckError(f'{path}: any of {", ".join(found)} may be the audio. Name only that one "audio".')
    return next(iter(found), None)


def _refuse_large_parts(path: Path, metadata: Any, plain: list[str]) -> None:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    if any(group.total_byte_size > _MAX_ROW_GROUP_BYTES for group in groups):
        raise CannotCheckError(
            f"{path} has a row group over the limit of {_MAX_ROW_GROUP_BYTES / 1e9:g} GB, which every worker would "
            "hold in memory. Write it with smaller ones: `to_parquet(..., batch_size=100)` in `datasets`."
        )
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    refuse_too_large(sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema in plain), path)


def _class_labels(schema: Any) -> dict[tuple[str, object], str | None]:
    """`datasets` stores a ClassLabel, such as a language, as a number, and the names in the file's metadata."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        (column, number): label
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        for number, label in enumerate([None, *feature["names"]], -1)
    }


def _content_and_name(cell: Any) -> tuple[bytes | None, str | None]:
    return (cell.get("bytes"), cell.get("path")) if isinstance(cell, dict) else (cell, None)


def _without_repeated_ids(rows: list[Row]) -> list[Row]:
    """In FLEURS and others, `id` numbers the sentence, which several speakers read. Nobody can edit such a file."""
    ids = [row.cells["id"] for row in rows if row.embedded and row.cells.get("id") is not None]
    if len(set(ids)) < len(ids):
        for row in rows:
            del row.cells["id"]
    return rows


def embedded_bytes(path: Path, embedded: Embedded) -> bytes:
    status = path.stat()
    cells = _row_group(path, embedded.column, embedded.group, (status.st_ino, status.st_size, status.st_ctime_ns))
    content = _content_and_name(cells[embedded.row].as_py())[0] if embedded.row < len(cells) else None
    if content is None or hashlib.sha256(content).hexdigest() != embedded.digest:
        raise CannotCheckError(f"{path}: has changed since the run began. Run again.")
    return content


@lru_cache(maxsize=2)
def _row_group(path: Path, column: str, group: int, version: object) -> Any:
    """The least that can be read at once. Neighbouring clips mostly share one."""
    with _opened(path) as file:
        return file.read_row_group(group, [column], use_threads=False).column(0)
