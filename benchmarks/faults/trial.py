"""A trial is one change to an artefact, and the stage at which the gate should report it."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.faults.subjects import Subject
from harness.results import Stage

Exported = Callable[[Subject], Path]
"""Gives the folder that `equiv export` wrote for a subject."""


class Bench:
    """Where a trial is planted. The artefact that it asks for is copied here, and is what gets checked."""

    def __init__(self, subject: Subject, folder: Path, exported: Exported) -> None:
        self.subject, self.folder, self._exported = subject, folder, exported
        self.keys: dict[str, Any] = {}
        """Of a further pipeline; or of a whole suite, if they name a `model`."""
        self.environment: dict[str, str] = {}
        folder.mkdir(parents=True)

    @property
    def pristine(self) -> Path:
        return self._exported(self.subject)

    @cached_property
    def onnx(self) -> Path:
        return self.copy("onnx", self.pristine / "onnx")

    @cached_property
    def merged(self) -> Path:
        return self.copy("merged", self.pristine / "merged")

    @cached_property
    def model(self) -> Path:
        self.keys["pipelines"] = ["native"]
        return self.copy("model", self.subject.folder)

    def copy(self, key: str, source: Path) -> Path:
        self.keys[key] = str(self.folder / key)
        return shutil.copytree(source, self.folder / key)


Plant = Callable[[Bench], object]


@dataclass(frozen=True)
class Trial:
    name: str
    kind: str
    subject: Subject
    stage: Stage | None
    """None for a harmless change."""
    plant: Plant
    says: str
    """What the finding must mention."""


class Kind:
    """Collects the trials of one kind. Each is named after the function that plants it."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.trials: list[Trial] = []

    def __call__(self, subject: Subject, stage: Stage | None = None, says: str = "") -> Callable[[Plant], Plant]:
        def add(plant: Plant) -> Plant:
            name = f"{subject.name.partition('-')[0]}-{plant.__name__.replace('_', '-')}"
            self.trials.append(Trial(name, self._name, subject, stage, plant, says))
            return plant

        return add
