"""The configs that a candidate brings with it. What it lacks is borrowed from the reference."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class OwnFiles:
    tokenizer: Path | None = None
    extractor: Path | None = None
    generation: Path | None = None
    chat_template: str | None = None
    rules: dict[str, Any] = field(default_factory=dict)
    """Generation settings that a runtime's own format states."""
    prompt_ids: tuple[list[int], list[int]] | None = None
    """The ids before and after the audio."""
    turns: dict[str, str] = field(default_factory=dict)
    """The `system` and `prompt` texts that the folder was exported with."""
    vocabularies: dict[str, dict[int, str]] = field(default_factory=dict)
    """Token tables that runtimes read in place of the tokenizer, by file name."""
    normalises_waveform: bool = False
