"""What to run and how strictly to judge it, with every name resolved to files on this machine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from harness.results import Stage

Precision = Literal["fp32", "fp16", "bf16", "int8", "int4"]
GraphRole = Literal["encoder", "embed", "decoder", "decoder_with_past"]
CandidateKind = Literal["checkpoint", "graphs", "outside", "rewrite"]

CPU = "CPUExecutionProvider"

EXPORT_SETTINGS = "equivalence.json"
"""In a folder that `equiv export` wrote: the language and prompt that it was checked with."""


@dataclass(frozen=True)
class Settings:
    """What the suite tells the model."""

    language: str | None = None
    source_language: str | None = None
    system: str | None = None
    prompt: str | None = None
    generate: dict[str, Any] = field(default_factory=dict)
    device: str = "cpu"
    trust_remote_code: bool = False
    sample_rate: int = 16000


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int | None, ...] | None
    """None for a free axis, or in place of a shape that is not declared."""


@dataclass(frozen=True)
class GraphFile:
    path: Path
    inputs: dict[str, TensorSpec]
    outputs: tuple[str, ...]
    sidecars: dict[str, int]
    """Each external data file, and the least size that holds its tensors."""
    metadata: dict[str, str]
    quantises_dynamically: bool = False
    """Whether it scales activations by their range over all positions."""
    pads_on_the_left: bool = True
    """GroupQueryAttention reduces the mask to a length, so it takes padding only on the right."""


@dataclass(frozen=True)
class Demands:
    """What a suite's cases ask of its model."""

    kind: str
    origin: str
    """Of the first case."""
    languages: dict[tuple[str | None, str | None], str]
    """Each language and source language in use, and the rows that give them."""


@dataclass(frozen=True)
class ReferenceSpec:
    model: Path
    adapter: Path | None
    settings: Settings
    demands: Demands
    graph: GraphFile | None = None
    """Set when the reference is itself an ONNX graph."""
    language_in_weights: bool = False
    """Whether `settings.language` chooses weights, as it does for MMS."""


@dataclass(frozen=True)
class Limits:
    precision: Precision = "fp32"
    tolerance: float | None = None
    allow_ties: bool = False
    max_wer_increase: float = 0.0
    max_wer: float | None = None

    @property
    def is_reduced(self) -> bool:
        return self.precision != "fp32"

    @property
    def measures_tolerance(self) -> bool:
        return not (self.is_reduced or self.tolerance)


@dataclass(frozen=True)
class CandidateSpec:
    name: str
    kind: CandidateKind
    description: str
    root: Path
    limits: Limits = Limits()
    folder: Path | None = None
    """The user's folder, whose configs and tokenizer are part of the candidate."""
    checkpoint: Path | None = None
    """The weights of a checkpoint, or of torch graphs."""
    graph_files: tuple[GraphFile, ...] = ()
    builds_merge: bool = False
    builds_export: bool = False
    """Whether we have to make that artefact first, because the user gave none."""
    derived_from: tuple[str, ...] = ()
    providers: tuple[str, ...] = (CPU,)
    user_graphs: dict[GraphRole, list[str]] = field(default_factory=dict)
    python: str | None = None
    command: tuple[str, ...] = ()
    timeout: float | None = None
    stand_ins: tuple[str, ...] = ()
    """The plain graphs that run where the variant has none."""

    @property
    def config_folders(self) -> list[Path]:
        """Where its configs may be, nearest first. transformers.js keeps them above its `onnx` folder."""
        if not self.folder:
            return []
        graphs = {file.path.parent for file in self.graph_files} - {self.folder}
        is_subfolder = self.folder.name == "onnx" and not (self.folder / "config.json").exists()
        above = [self.folder.parent] if is_subfolder and (self.folder.parent / "config.json").exists() else []
        return [*sorted(graphs), self.folder, *above]

    @property
    def first_stage(self) -> Stage:
        """What a fault is put down to while none of the candidate has run."""
        stages: dict[CandidateKind, Stage] = {"outside": "text", "rewrite": "graph", "checkpoint": "weights"}
        replaces_decoder = self.user_graphs and "encoder" not in self.user_graphs
        return stages.get(self.kind) or ("prefill" if replaces_decoder else "encoder")

    @property
    def runs_user_code(self) -> bool:
        return self.kind == "outside" or bool(self.user_graphs)
