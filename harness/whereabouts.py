"""The stage and step that this process is running, kept where they can be read even after it has died."""

import ctypes
from typing import get_args

from harness.results import Stage

_STAGES: tuple[Stage | None, ...] = (None, *get_args(Stage))


Cell = ctypes.c_int64

_cell = Cell()


def keep_in(cell: Cell) -> None:
    global _cell
    _cell = cell


def enter(stage: Stage | None, step: int | None = None) -> None:
    _cell.value = _STAGES.index(stage) + len(_STAGES) * (0 if step is None else step + 1)


def read(cell: Cell | None = None) -> tuple[Stage | None, int | None]:
    steps, stage = divmod((_cell if cell is None else cell).value, len(_STAGES))
    return _STAGES[stage], steps - 1 if steps else None
