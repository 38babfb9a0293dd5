"""The configs that a candidate brings with it."""

from dataclasses import dataclass, field

from harness.graphs.layouts.stated import Stated
from harness.model_files import ModelFiles


@dataclass(frozen=True)
class OwnFiles:
    files: ModelFiles = field(default_factory=ModelFiles)
    """What it lacks of these is borrowed from the reference."""
    turns: dict[str, str] = field(default_factory=dict)
    """The `system` and `prompt` texts that the folder was exported with."""
    stated: Stated = field(default_factory=Stated)
