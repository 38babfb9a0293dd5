"""What to run and how strictly to judge it, with every name resolved to files on this machine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from harness.results import Stage

Precision = Literal["fp32", "fp16", "bf16", "int8", "int4"]
GraphRole = Literal["encoder", "embed", "decoder", "decoder_with_past"]

Client = Literal["faster-whisper", "onnx-asr", "sherpa-onnx", "openvino-genai"]
CPU = "CPUExecutionProvider"

EXPORT_SETTINGS = "equivalence.json"
"""In a folder that `equiv export` wrote: the language and prompt that it was checked with."""

STOCK_CONFIGS = "transformers"
"""The subfolder for transformers' configs and tokenizer, in an export whose own config.json is another library's."""

LONG_FORM_SETTINGS = (
    "return_timestamps", "return_token_timestamps", "condition_on_prev_tokens", "prompt_ids", "prompt_condition_type",
    "temperature", "no_speech_threshold", "logprob_threshold", "compression_ratio_threshold",
)  # fmt: skip
"""Keys of `generate` that Whisper takes as arguments, and not all from a generation config."""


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
class CaseNeeds:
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
    needs: CaseNeeds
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
    max_kl: float | None = None
    runtime: str = ""
    """Set for those that have budgets of their own."""

    @property
    def is_reduced(self) -> bool:
        return self.precision != "fp32"


@dataclass(frozen=True, kw_only=True)
class CandidateSpec:
    """A pipeline to check, which the module `harness.runtimes.<runtime>` opens. Subclasses add what theirs needs."""

    name: str
    runtime: str
    description: str = ""
    root: Path = Path()
    limits: Limits = Limits()
    timeout: float | None = None
    folder: Path | None = None
    """The user's folder, whose configs and tokenizer are part of the candidate."""
    derived_from: tuple[str, ...] = ()
    runtime_options: dict[str, Any] = field(default_factory=dict)

    gives_logits: ClassVar[bool] = True
    """False if that is known before it is opened, which spares it the recordings and the probes."""

    @property
    def config_folders(self) -> list[Path]:
        """Where its configs may be, nearest first."""
        return [self.folder] if self.folder else []

    @property
    def first_stage(self) -> Stage:
        """What a fault is put down to while none of the candidate has run."""
        return "encoder"

    @property
    def runs_user_code(self) -> bool:
        return False

    @property
    def shows_weights(self) -> bool:
        """Whether all of them can be read, which takes sketches of the trained model's to compare with."""
        return self.runtime in ("checkpoint", "ctranslate2")

    @property
    def identity(self) -> tuple[object, ...]:
        """What decides its results, besides its files."""
        return self.runtime, self.limits.precision, self.limits.max_kl, self.runtime_options


@dataclass(frozen=True, kw_only=True)
class ExternalSpec(CandidateSpec):
    runtime: str = "external"
    python: str | None = None
    command: tuple[str, ...] = ()

    gives_logits = False
    first_stage: ClassVar[Stage] = "text"
    runs_user_code: ClassVar[bool] = True


@dataclass(frozen=True, kw_only=True)
class ClientSpec(CandidateSpec):
    """Another pipeline's artefact, run from audio to text by a library that people ship it with."""

    runtime: str = "clients"
    client: Client
    artefact: CandidateSpec
    variant: str | None = None

    gives_logits = False
    first_stage: ClassVar[Stage] = "text"

    @property
    def identity(self) -> tuple[object, ...]:
        return self.client, self.variant, *self.artefact.identity


@dataclass(frozen=True, kw_only=True)
class TorchSpec(CandidateSpec):
    checkpoint: Path | None = None
    builds_merge: bool = False
    """Whether we have to merge it first, because the user gave no checkpoint."""


@dataclass(frozen=True, kw_only=True)
class CheckpointSpec(TorchSpec):
    runtime: str = "checkpoint"

    first_stage: ClassVar[Stage] = "weights"


@dataclass(frozen=True, kw_only=True)
class GraphsSpec(TorchSpec):
    """ONNX files, the torch graphs of a checkpoint, the user's own back ends, or a mix."""

    runtime: str = "graphs"
    graph_files: tuple[GraphFile, ...] = ()
    builds_export: bool = False
    providers: tuple[str, ...] = (CPU,)
    user_graphs: dict[GraphRole, list[str]] = field(default_factory=dict)

    @property
    def config_folders(self) -> list[Path]:
        if not self.folder:
            return []
        graphs = {file.path.parent for file in self.graph_files} - {self.folder}
        # transformers.js keeps its configs above its `onnx` folder.
        is_subfolder = self.folder.name == "onnx" and not (self.folder / "config.json").exists()
        above = [self.folder.parent] if is_subfolder and (self.folder.parent / "config.json").exists() else []
        below = [folder] if (folder := self.folder / STOCK_CONFIGS).is_dir() else []
        return [*sorted(graphs), self.folder, *below, *above]

    @property
    def first_stage(self) -> Stage:
        return "prefill" if self.user_graphs and "encoder" not in self.user_graphs else "encoder"

    @property
    def runs_user_code(self) -> bool:
        return bool(self.user_graphs)

    @property
    def identity(self) -> tuple[object, ...]:
        return *super().identity, self.builds_export, self.providers


@dataclass(frozen=True, kw_only=True)
class RewriteSpec(GraphsSpec):
    """One graph, to be held against the graph that it was made from."""

    runtime: str = "rewrite"

    first_stage: ClassVar[Stage] = "graph"
