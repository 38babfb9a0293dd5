"""The schema of `results.json`: all that a report or `equiv accept` needs to know about a run."""

from typing import Any, Literal

from pydantic import BaseModel, model_validator

Verdict = Literal["pass", "fail", "error"]
Stage = Literal[
    "reference", "weights", "features", "prompt", "encoder", "embed", "prefill", "step",
    "rules", "text", "timing", "golden", "wer", "graph",
]  # fmt: skip
Code = Literal[
    "weights-missing", "adapter-not-loaded", "adapter-idle", "input-ignored", "not-repeatable", "noisy-reference",
    "weights-differ", "adapter-strength", "table-differs", "tokenizer-differs", "prompt-differs", "rules-differ",
    "runtime-cannot-use", "crash", "hang", "shape-differs", "not-finite", "overflow", "logits-differ", "output-differs",
    "decision-differs", "times-differ", "timestamps-lost", "long-form-changed",
    "language-differs", "tokens-differ", "text-differs", "tie", "over-budget", "cache-miswired", "derailed",
    "golden-missing", "golden-differs", "case-added", "case-removed",
    "wer-regression", "wer-increase", "wer-limit", "unknown",
]  # fmt: skip
Status = Literal["pass", "fail", "not applicable"]
Normaliser = Literal["basic", "whisper-english"]

NATIVE = "native"


class Place(BaseModel):
    module: str | None = None
    """As `named_modules()` of the model without its adapter calls it."""
    node: str | None = None
    file: str | None = None


class ModuleError(BaseModel):
    module: str
    over_noise: float | None
    """Its output's error as a multiple of its own noise. None if the export has no tensor to pair it with."""


class Site(Place):
    """The first module that differs. `module` is None if only a range is known."""

    between: tuple[str | None, str | None] | None = None
    """That range: the last module that agrees and the first that is known to differ. None is the input or output."""
    cause: str | None = None
    """What was measured to be wrong there, as a sentence."""
    second: Place | None = None
    """A later module that differs even when the first fault is taken out."""
    errors: list[ModuleError] = []
    """In the order in which the modules run."""
    threshold: float | None = None
    """A module differs if its `over_noise` is above this."""


class CostlyNode(Place):
    """A quantised node, and what was measured with it and all those listed before it in float."""

    kl: float
    added_bytes: int


class Finding(BaseModel):
    """One cause that fails the gate, however many cases it breaks."""

    code: Code = "unknown"
    suite: str = ""
    pipeline: str
    case: str | None = None
    """The case that the message describes; None when the finding is about the whole pipeline."""
    stage: Stage
    step: int | None = None
    """0 is the decoder's first call (for CTC, the first frame)."""
    message: str
    """First line: the cause in one sentence. Further lines: evidence and what to look at."""
    cases: list[str] = []
    """Every case that fails this way."""
    follows: str | None = None
    """The failed pipeline that this one was derived from."""
    tie: bool = False
    in_files: bool = False
    """Whether comparing the candidate's files shows it, without any case."""
    site: Site | None = None
    keep_in_float: list[CostlyNode] = []
    """Of a quantised export that is over its budget, worst first."""

    @model_validator(mode="before")
    @classmethod
    def _with_code(cls, stored: Any) -> Any:
        """Results of 0.1.1 have no codes, and `equiv accept` must know a regression among them."""
        if isinstance(stored, dict) and "code" not in stored and str(stored.get("message")).startswith("WER has risen"):
            return stored | {"code": "wer-regression"}
        return stored


class WordErrors(BaseModel):
    """Counts in words, or in characters for unspaced scripts."""

    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0
    words: int = 0

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def rate(self) -> float:
        return self.errors / max(self.words, 1)


class WerSummary(BaseModel):
    counts: WordErrors
    wer: float
    change: float | None = None
    """Minus the golden's WER, over the clips whose audio and reference text are unchanged."""
    interval: tuple[float, float] | None = None
    """Paired bootstrap 95% interval of `change`. Context only."""


class Choice(BaseModel):
    id: int
    token: str
    logit: float


class Divergence(BaseModel):
    """The first token that differs, with each side's five best."""

    step: int
    after: str
    """The text before it."""
    native: list[Choice]
    candidate: list[Choice]
    gap: float
    """How far apart `native` scored the two tokens."""


class Segment(BaseModel):
    """A stretch of a clip, in seconds from its start, and what was said in it."""

    start: float
    end: float
    text: str


class CaseResult(BaseModel):
    status: Status = "pass"
    text: str | None = None
    """None for probes, and when the pipeline gave nothing."""
    segments: list[Segment] = []
    """Of a clip that was decoded with timestamps."""
    stop: str | None = None
    stage: Stage | None = None
    step: int | None = None
    message: str | None = None
    """Why it failed, or why it does not apply."""
    error: float | None = None
    """The largest logit error of any step."""
    tolerance: float | None = None
    step_errors: list[float] = []
    stage_errors: dict[Stage, float] = {}
    divergence: Divergence | None = None
    word_errors: WordErrors | None = None


class PipelineResult(BaseModel):
    verdict: Verdict = "pass"
    description: str = ""
    """What ran, in a few words."""
    precision: str = "fp32"
    runtime_options: dict[str, str] = {}
    """Those under which the verdict holds."""
    problem: str | None = None
    """Why the pipeline could not be checked."""
    follows: str | None = None
    wer: float | None = None
    wer_overall: WerSummary | None = None
    wer_by_language: dict[str, WerSummary] = {}
    chrf: float | None = None
    """Of a text model, from 0 to 100."""
    error: float | None = None
    """The largest logit error of any case."""
    headroom: float | None = None
    """The smallest tolerance / error of any case. Below 1 fails."""
    measures: dict[str, float] = {}
    """Reduced precision: mean KL, worst-clip KL, top-1 agreement."""
    adapter_strength: float | None = None
    not_checked: list[str] = []
    seconds: float | None = None
    """Time spent on the cases computed in this run; None when all came from the cache."""
    computed: int = 0
    reused: int = 0
    cases: dict[str, CaseResult] = {}


class Preview(BaseModel):
    audio: str
    """A `data:` URL."""
    peaks: list[int]
    """The waveform's outline, 0 to 100."""


class CaseInfo(BaseModel):
    probe: bool = False
    description: str | None = None
    """What a probe holds."""
    language: str | None = None
    seconds: float | None = None
    source_text: str | None = None
    reference_text: str | None = None
    golden_text: str | None = None
    saved_input: str | None = None
    """A failing probe's input, relative to the report folder."""
    rerun: str = ""
    """The shell command that runs only this case."""
    preview: Preview | None = None


class GoldenCase(BaseModel):
    text: str
    reference_text: str | None = None
    word_errors: WordErrors | None = None
    language: str | None = None
    input: str
    """A digest of the clip's bytes, or of the source text."""
    stop: str
    prompt: list[int] = []
    audio_tokens: int | None = None
    tokens: list[int]
    ties: list[tuple[int, int | None]] = []
    segments: list[Segment] = []
    """If the suite asks for timestamps."""
    long_form: Literal[True] | None = None
    """Set if the clip is longer than the window and was decoded sequentially, not in equal parts."""


class Golden(BaseModel):
    """`golden/<suite>.json`: what `native` said when it was last reviewed."""

    format: Literal[1] = 1
    model: dict[str, str]
    settings: dict[str, object]
    normaliser: str
    environment: dict[str, str] = {}
    cases: dict[str, GoldenCase]


class SuiteResult(BaseModel):
    verdict: Verdict = "pass"
    complete: bool = True
    error: str | None = None
    """Why the suite could not be checked."""
    model: str = ""
    settings: dict[str, object] = {}
    notes: list[str] = []
    not_checked: list[str] = []
    stand_ins: list[str] = []
    """The plain graphs that were checked where the chosen variant has none."""
    artefacts: dict[str, dict[str, str]] = {}
    """Role (`model`, `adapter`, a pipeline's name) to file name to SHA-256."""
    clip_files: dict[str, str] = {}
    """The SHA-256 of the manifests, then of the clips that ran, by their paths from the clips' folder."""
    cases_digest: str | None = None
    """Of the id, input, reference text and languages of every case that ran, whichever files hold them."""
    rerun_folder: str | None = None
    """Where the cases' `rerun` commands are to be run."""
    cases: dict[str, CaseInfo] = {}
    pipelines: dict[str, PipelineResult] = {}
    """In the order in which they run, `native` first."""
    golden: Golden | None = None
    """What recording this run would write. None for a partial run."""


class Results(BaseModel):
    format: Literal[1] = 1
    verdict: Verdict
    complete: bool = True
    error: str | None = None
    """Why nothing could be checked."""
    findings: list[Finding] = []
    suites: dict[str, SuiteResult] = {}
    environment: dict[str, str] = {}
    started: str = ""
    seconds: float = 0.0
