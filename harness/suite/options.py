"""How a run is to go, and how much of a suite it covers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.results import NATIVE


@dataclass(frozen=True)
class Options:
    report: Path
    update: bool = False
    accept_regression: bool = False
    workers: int | None = None
    cache: bool = True
    probes: bool = True
    diagnosis: bool = True
    audio: bool = True
    scheduler: str | None = None
    rerun: tuple[str, ...] = ()
    """The flags that made the suite, if no file did."""

    @classmethod
    def from_switches(cls, given: Mapping[str, Any], root: Path, rerun: tuple[str, ...] = ()) -> "Options":
        return cls(
            report=Path(given["report"] or root / "reports").absolute(),
            **{name: given[name] for name in ("update", "accept_regression", "workers", "scheduler")},
            cache=not given["no_cache"],
            probes=not given["no_probes"],
            diagnosis=not given["no_diagnosis"],
            audio=not given["no_audio"],
            rerun=rerun,
        )


@dataclass(frozen=True)
class Selection:
    cases: frozenset[str] = frozenset()
    """Ids of cases and of probes."""
    pipelines: frozenset[str] | None = None
    """None for all."""
    all_cases: bool = False
    all_probes: bool = False

    def runs(self, pipeline: str) -> bool:
        return pipeline == NATIVE or self.pipelines is None or pipeline in self.pipelines


WHOLE = Selection(all_cases=True, all_probes=True)
