"""The configs that a candidate brings with it. What it lacks is borrowed from the reference."""

from dataclasses import dataclass, field
from pathlib import Path

from harness.graphs.layouts.stated import Stated


@dataclass(frozen=True)
class OwnFiles:
    tokenizer: Path | None = None
    extractor: Path | None = None
    generation: Path | None = None
    chat_template: str | None = None
    turns: dict[str, str] = field(default_factory=dict)
    """The `system` and `prompt` texts that the folder was exported with."""
    stated: Stated = field(default_factory=Stated)
