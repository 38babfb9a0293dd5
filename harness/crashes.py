"""What went wrong in a job, and the stage and step that it was running, which can be read even after it has died."""

import ctypes
from typing import Literal, Self, get_args

from pydantic import BaseModel

from harness.errors import CandidateError, ShapeError, describe
from harness.results import Stage

_STAGES: tuple[Stage | None, ...] = (None, *get_args(Stage))


StageCell = ctypes.c_int64

_cell = StageCell()


def keep_stage_in(cell: StageCell) -> None:
    global _cell
    _cell = cell


def enter_stage(stage: Stage | None, step: int | None = None) -> None:
    _cell.value = _STAGES.index(stage) + len(_STAGES) * (0 if step is None else step + 1)


def current_stage(cell: StageCell | None = None) -> tuple[Stage | None, int | None]:
    steps, stage = divmod((_cell if cell is None else cell).value, len(_STAGES))
    return _STAGES[stage], steps - 1 if steps else None


class Crash(BaseModel):
    message: str
    stage: Stage | None = None
    step: int | None = None
    was_run: bool = True
    kind: Literal["raised", "misshapen", "hung", "died"] = "raised"

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """In the process that raised it, which knows where it was."""
        stage, step = current_stage()
        message = str(error) if isinstance(error, CandidateError) else describe(error)
        # A graph adds its file's name as a note.
        message = ": ".join([*getattr(error, "__notes__", ())[-1:], message])
        return cls(
            message=message, stage=stage, step=step, kind="misshapen" if isinstance(error, ShapeError) else "raised"
        )

    @property
    def is_fatal(self) -> bool:
        """Whether it ended its process, so that running the case again would tell no more."""
        return self.kind in ("hung", "died")
