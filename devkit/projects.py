"""The repository's models and clips, and the files of a user's project made from them."""

import json
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import tomli_w

from harness.results import Results

REPOSITORY = Path(__file__).resolve().parents[1]
MODELS = REPOSITORY / "models"
CLIPS = REPOSITORY / "clips"

Row = dict[str, Any]


def write_suite(folder: Path, name: str = "suite", **table: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    plain = json.loads(json.dumps({"suites": {name: table}}, default=str))
    (folder / "equivalence.toml").write_text(tomli_w.dumps(plain), encoding="utf-8")


def read_rows(manifest: Path) -> list[Row]:
    """With absolute paths, so that they can be written elsewhere."""
    rows = [json.loads(line) for line in manifest.read_text(encoding="utf-8").splitlines()]
    for row in rows:
        if "audio_filepath" in row:
            row["audio_filepath"] = str(manifest.absolute().parent / row["audio_filepath"])
    return rows


def write_rows(file: Path, rows: Iterable[Mapping[str, object]]) -> Path:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return file


def our_rows(*ids: str) -> list[Row]:
    """Some of the repository's clips or sentences."""
    rows = {row["id"]: row for manifest in CLIPS.glob("*.jsonl") for row in read_rows(manifest)}
    return [rows[name] for name in ids]


def write_clips(folder: Path, *ids: str) -> Path:
    return write_rows(folder / "clips.jsonl", our_rows(*ids))


def write_long_clip(folder: Path, *ids: str) -> Path:
    """A manifest of one clip: these, with a second of silence after each."""
    rows = our_rows(*ids)
    parts = [np.pad(soundfile.read(row["audio_filepath"])[0], (0, 16000)) for row in rows]
    folder.mkdir(parents=True, exist_ok=True)
    soundfile.write(folder / "long.flac", np.concatenate(parts), 16000)
    text = " ".join(row["text"] for row in rows)
    return write_rows(folder / "clips.jsonl", [{"audio_filepath": "long.flac", "text": text, "language": "en"}])


@contextmanager
def edited_json(file: Path) -> Iterator[Any]:
    table = json.loads(file.read_bytes())
    yield table
    file.write_text(json.dumps(table), encoding="utf-8")


def update_json(file: Path, **changes: object) -> None:
    with edited_json(file) as table:
        table.update(changes)


def results_in(folder: Path) -> Results:
    return Results.model_validate_json((folder / "reports" / "results.json").read_bytes())


def hear_ctrl_c() -> None:
    """For a child, before it starts: a shell's background job ignores SIGINT, and passes that on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
