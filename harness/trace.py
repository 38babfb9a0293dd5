"""What running leaves for judging: tokens, text and per-step summaries, but no tensors."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, JsonValue

from harness.crashes import Crash
from harness.results import Code, CostlyNode, Divergence, Segment, Site, Stage

Stop = Literal["eos", "length", "end"]
Tie = tuple[int, int | None]
"""A position in the tokens, and what stands there if a near tie flips (None: the tokens end).

A negative position counts back into the prompt, where a detected language stands.
"""

TIE_BAND = 0.01
"""Two scores this close can change places on another CPU."""


class Record(BaseModel):
    # An error is infinite where a candidate gave NaN.
    model_config = ConfigDict(ser_json_inf_nan="constants")


class LanguageFlip(Record):
    """A candidate detected another language than the reference, and its prompt differs in nothing else."""

    gap: float
    """How far apart the reference scored the two languages."""
    kl: float


class Overflow(Record):
    """A tensor that a graph holds in fp16, and whose values fp16 cannot hold."""

    node: str
    file: str
    value: float
    stage: Stage | None
    step: int | None


class Window(Record):
    """One pass of the model. Audio longer than the model's window takes several."""

    prompt: list[int] = []
    tokens: list[int] = []
    pieces: list[str] = []
    """Each token as text."""
    stop: Stop = "end"
    text: str = ""
    audio_tokens: int | None = None
    ties: list[Tie] = []
    errors: list[float] = []
    """The largest absolute logit error of each step, along `native`'s tokens."""
    pattern: str | None = None
    """What the errors have in common, if they are no more than a scale or a bias."""
    stage_errors: dict[Stage, float] = {}
    """Of `features` and `encoder`, as a share of the reference's largest value."""
    divergence: Divergence | None = None
    start: float | None = None
    """In seconds, if the clip is decoded window by window."""
    decision: str | None = None
    """What long-form decoding then did with this window, in words."""
    decision_gap: float = float("inf")
    """If that is not what the reference did: how near to a threshold the reference was."""
    times: list[float] | None = None
    """When each token starts, in seconds from the window's start."""
    segments: list[Segment] = []
    """A transducer's words or tokens with the times of their frames, if the suite asks for them."""
    alignment_error: float = 0.0
    """How far the attention that gives those times is from the reference's, on average."""
    language_flip: LanguageFlip | None = None
    strength: list[float] = []
    """At each step, how much of the adapter's effect on the logits the candidate has."""
    strength_noise: list[float] = []
    """The rest of the candidate's distance from the base model, as a multiple of that effect."""
    kl: list[float] = []
    agreed: int = 0
    """Steps whose best token is `native`'s."""
    cache_errors: list[float] = []
    """Each cached step against the candidate's own uncached pass."""
    cache_noise: list[float] = []
    """How far that uncached pass moves at each step when its rounding is drawn anew."""
    overflow: Overflow | None = None
    graphs: list[str] = []
    """The decoders that ran, the one for the first call first."""
    outputs: list[str] = []
    """Graph against graph: the name of each output, which stands for a step."""


class Measure(Record):
    value: float


class Lint(Record):
    lines: dict[Stage, list[str]]


class Transcript(Record):
    """Of a clip that is decoded window by window. Retries and overlaps are in the windows, and not in this."""

    text: str
    segments: list[Segment]
    is_long: bool
    """Whether the clip is longer than one window."""
    is_timed: bool
    """Whether the model ended any segment with a timestamp."""


class Trace(Record):
    windows: list[Window] = []
    transcript: Transcript | None = None
    crash: Crash | None = None
    not_applicable: str | None = None
    seconds: float = 0.0

    @property
    def text(self) -> str:
        if self.transcript:
            return self.transcript.text
        return " ".join(window.text for window in self.windows if window.text)

    @property
    def segments(self) -> list[Segment]:
        if self.transcript:
            return self.transcript.segments
        return [segment for window in self.windows for segment in window.segments]

    @property
    def tokens(self) -> list[int]:
        return [token for window in self.windows for token in window.tokens]

    @property
    def stop(self) -> str:
        return ",".join(dict.fromkeys(window.stop for window in self.windows))

    @property
    def errors(self) -> list[float]:
        return [error for window in self.windows for error in window.errors]

    @property
    def error(self) -> float:
        return max(self.errors, default=0.0)

    @property
    def patterns(self) -> list[str]:
        """The first that any window has."""
        return [window.pattern for window in self.windows if window.pattern][:1]

    @property
    def divergence(self) -> Divergence | None:
        """The first, with its step counted through all the windows."""
        offset = 0
        for window in self.windows:
            if window.divergence:
                return window.divergence.model_copy(update={"step": offset + window.divergence.step})
            offset += len(window.errors)
        return None


class Signal(Record):
    kind: Literal["speech", "reversed", "silence", "noise", "onset", "faint", "late", "early"]
    length: int
    """In samples, or in words for a text model."""


class Probe(Record):
    """A case that we make up. Its tokens are forced, so only its numbers are judged."""

    id: str
    description: str
    passes: list[list[Signal]]
    """Run in order in one session; the signals of a pass form a batch."""
    steps: int | None = 3
    """None runs out to the length limit."""
    detects_language: bool = False


class DecodingRules(Record):
    """What a model's configs make it do, in a form that two spellings of the same thing share."""

    rules: dict[str, JsonValue] = {}
    file_rules: dict[str, JsonValue] = {}
    """The rules without the suite's `generate` settings."""
    idle: dict[str, JsonValue] = {}
    """Settings that do nothing in this suite, and would under other arguments of `generate()`."""
    prompts: dict[str, list[int]] = {}
    remedy: str = "Copy the reference's generation settings into its folder."


class StepKind(Record):
    """What the steps of a trace are, and the stages that compute the first and the later ones."""

    name: str
    first: Stage
    later: Stage

    @property
    def has_decoder(self) -> bool:
        return self.first != self.later


TOKENS = StepKind(name="step", first="prefill", later="step")
FRAMES = StepKind(name="frame", first="encoder", later="encoder")
OUTPUTS = StepKind(name="output", first="graph", later="graph")


class Problem(Record):
    """A fault that shows without any case."""

    code: Code
    message: str
    modules: list[str] = []
    """Those whose weights differ."""


class ReferenceProfile(Record):
    decoding_rules: DecodingRules = DecodingRules()
    problems: list[Problem] = []
    notes: list[str] = []
    probes: list[Probe] = []
    takes_text: bool = False
    sample_rate: int = 16000
    window: int | None = None
    decodes_long_clips: bool = False
    """Whether it has a way of its own to hear more than one window."""
    gives_timestamps: bool = False
    """Whether the suite asks for them."""
    steps: StepKind = TOKENS
    beams: int = 1
    encoder_digest: str | None = None
    """Equal for two models whose encoders compute the same; None when the adapter touches it."""


class CandidateProfile(Record):
    decoding_rules: DecodingRules | None = None
    gives_logits: bool = True
    differences: dict[Stage, Problem] = {}
    """Found by comparing its files whole, without any case."""
    embed_differs: bool = False
    hints: dict[Stage, list[str]] = {}
    """What its files suggest, should that stage fail."""
    not_checked: list[str] = []
    options: dict[str, str] = {}
    """Of its runtime: those under which it ran."""
    has_other_search: bool = False
    """Whether its own search may rightly choose other tokens than `generate()` does, under these settings."""
    hears_one_window: bool = False
    """Whether a client drops the rest of a longer clip."""
    front_end: str = ""
    """How a client's features differ from the reference's, as a sentence without its full stop."""
    crash: Crash | None = None


class Location(Record):
    """A failing case again, with the reference's tensors put in place of earlier stages."""

    given_features: Trace | None = None
    given_encoder: Trace | None = None


class SiteSearch(Record):
    """Where to look for the first module that differs."""

    case: str
    window: int = 0
    steps: list[int] = [0]
    """Within that window, to be tried in turn."""
    graphs: list[str] = []
    tolerance: float | None = None
    overflows: bool = False
    wrong_weights: list[str] = []
    """The modules whose weights are already known to differ."""


class Diagnosis(Record):
    case: str = ""
    """One that it was made on."""
    site: Site | None = None
    needs_no_optimisation: bool = False
    """Whether the case is right once the runtime's graph optimisations are off."""
    keep_in_float: list[CostlyNode] = []
    kl: tuple[float, float] | None = None
    """On the clips of that ranking: as it is, and with all its weights in float."""
    quantises_more: bool = False
    """Whether it quantises other operators than products, which the ranking kept in float."""


class PipelineTraces(Record):
    traces: dict[str, Trace] = {}
    profile: CandidateProfile = CandidateProfile()
    locations: dict[str, Location] = {}
    diagnosis: Diagnosis | None = None
    beam_gaps: dict[str, float] = {}
    """By case, where beam search gave another result: how far from its own the reference scores it."""
    native_on_its_features: dict[str, str] = {}
    """By case, where a client's text differs: what the reference says when it is given the client's features."""
    lint: dict[Stage, list[str]] = {}
    error: str | None = None
    """Why the pipeline could not be checked."""
    computed: int = 0
    reused: int = 0
    seconds: float = 0.0

    def add_reused(self, traces: Mapping[str, Trace]) -> None:
        self.traces.update(traces)
        self.reused += len(traces)

    def add_computed(self, results: Mapping[str, BaseModel]) -> None:
        for name, result in results.items():
            trace = Trace(crash=result) if isinstance(result, Crash) else result
            assert isinstance(trace, Trace)
            self.traces[name] = trace
            self.computed += 1
            self.seconds += trace.seconds


class Observations(Record):
    """All that was observed of a suite, or of one shard of it."""

    reference: ReferenceProfile
    pipelines: dict[str, PipelineTraces] = {}
    noise: dict[str, float] = {}
    """By case: how far the reference's logits move when its input is jittered in the last bit."""

    def absorb(self, shard: "Observations") -> None:
        self.noise |= shard.noise
        for name, theirs in shard.pipelines.items():
            ours = self.pipelines.setdefault(name, PipelineTraces(profile=theirs.profile))
            ours.traces |= theirs.traces
            ours.locations |= theirs.locations
            ours.beam_gaps |= theirs.beam_gaps
            ours.native_on_its_features |= theirs.native_on_its_features
            ours.diagnosis = ours.diagnosis or theirs.diagnosis
            ours.lint = ours.lint or theirs.lint
            ours.error = ours.error or theirs.error
            ours.profile.crash = ours.profile.crash or theirs.profile.crash
            ours.computed += theirs.computed
            ours.reused += theirs.reused
            ours.seconds += theirs.seconds
