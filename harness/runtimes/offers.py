"""What a runtime can offer. `compare/` uses the most that it finds, and lists the rest as not checked."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

from harness.arrays import Array, Source, Tensors
from harness.clips.case import Case
from harness.decoding.long_form import Listener
from harness.decoding.search import Steps
from harness.decoding.strategies import Forced
from harness.errors import not_installed
from harness.families import open_family
from harness.families.kinds.family import Family
from harness.families.kinds.long_form import LongFormFamily
from harness.recording import Call
from harness.runtimes.configs import read_own_files
from harness.specs import CandidateSpec, GraphFile, ReferenceSpec
from harness.trace import CandidateProfile, ReferenceProfile, Transcript
from harness.weights.loading import Loaded
from harness.weights.sketches import Table, TableSketch


class UnreadableError(Exception):
    """Says why, in words that can follow "because"."""


@dataclass(frozen=True)
class Reading:
    table: Table
    label: str
    """The file or the back end that holds it."""
    projections: Array | UnreadableError
    is_separate: bool = False
    """Whether the lookup is a graph of its own."""
    is_quantised: bool = False
    runs_first: bool = False
    """Whether it is in the graph of the decoder's first call."""


@dataclass(frozen=True)
class Matrix:
    """A weight as a runtime holds it, with a row for each output. A vector is one column."""

    rows: Array
    steps: Array | None
    """Of the quantiser, for each row. None if the weights are floats."""
    lacks_last_row: bool = False
    """Whether the runtime has no use for it."""


class NotApplicableError(Exception):
    """A runtime cannot take a probe's input by design. The message says why."""


@dataclass
class Host:
    """What a runtime is opened with, besides its spec."""

    spec: CandidateSpec
    reference: ReferenceSpec
    profile: ReferenceProfile
    threads: int

    @cached_property
    def reference_family(self) -> Family:
        return open_family(self.reference.model, self.reference.settings, self.reference.adapter)

    @cached_property
    def family(self) -> Family:
        """With the candidate's own configs and tokenizer."""
        family = self.reference_family
        read = getattr(_runtime_class(self.spec), "own_files", read_own_files)
        return family.with_files(read(self.spec, family)) if self.spec.folder else family


def _runtime_class(spec: CandidateSpec) -> Any:
    with importing(spec.runtime):
        return importlib.import_module(f"harness.runtimes.{spec.runtime}").RUNTIME


@contextmanager
def importing(library: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise not_installed(library, f"cannot be imported ({error})") from None


def open_runtime(host: Host) -> object:
    return _runtime_class(host.spec)(host.spec, host)


@runtime_checkable
class Describes(Protocol):
    def describe(self, profile: CandidateProfile) -> None:
        """Adds what only it can know: the options that it runs under, and what is wrong with its files."""


@runtime_checkable
class GivesText(Protocol):
    def transcribe(self, source: Source, case: Case) -> str:
        """`source` is a text, or samples at the model's rate: as many as `native` hears at once."""


@runtime_checkable
class ReadsFiles(Protocol):
    reads_the_file: bool
    """Whether it opens the clip's own file. If so, it is called once for a clip of any length."""


class Session(Forced, Protocol):
    """One input in one decoder. If it is also `Steps`, our own search runs over its cache."""

    encoded: Tensors
    """What it shows of its encoder's output, at the latest after `logits`. The main one is named `HIDDEN`."""
    files: Sequence[str] = ()
    """The graphs that decode, the one for the first call first."""
    gives_log_probabilities: bool = False
    unscored: Sequence[int] = ()
    """The ids that it never chooses, and for which the last `logits` gave no real value."""


@runtime_checkable
class GivesLogits(Protocol):
    def start(self, family: Family, features: Tensors, encoded: Tensors | None) -> Sequence[Session]:
        """A session for each decoder that it ships. `encoded`, if given, stands in for the encoder's output."""


@runtime_checkable
class Generates(Protocol):
    """A session with a search of its own, which is then the one that ships."""

    def generate(self) -> Call: ...


@runtime_checkable
class GeneratesLong(Protocol):
    """A runtime with a long form of its own."""

    def generate_long(
        self, family: LongFormFamily, features: Array, audible_frames: int, listener: Listener
    ) -> Transcript: ...


@runtime_checkable
class Attends(Protocol):
    """A session that can time its tokens."""

    def cross_attention(self, prompt: list[int], path: list[int], heads: list[list[int]]) -> Array | None:
        """[heads, tokens, positions], as each token of `path` but the last is read. None if it gives none."""


@runtime_checkable
class Caches(Forced, Steps, Protocol):
    """A session whose cached steps can be held against its own uncached pass."""

    has_cache: bool
    rounds_activations: bool
    """Whether it may scale them by their range over all positions."""

    def with_float_cache(self) -> "Caches":
        """Itself, unless it keeps its cache in integers. Only cached steps would read those."""

    def shaken(self) -> "Caches":
        """The same with the encoder's output moved a little, which draws its rounding anew."""


@runtime_checkable
class SharesEncoder(Protocol):
    def encoder_digest(self) -> str | None:
        """If it equals the reference's, the recorded output of the encoder is used."""


@runtime_checkable
class HoldsWeights(Protocol):
    def as_loaded(self) -> Loaded: ...

    def as_plain_layers(self) -> Loaded:
        """With any adapter that loading attached merged into them."""


@runtime_checkable
class HoldsTables(Protocol):
    def tables(self, expected: dict[Table, TableSketch]) -> Iterator[Reading]:
        """Its embedding tables, position tables and output head."""


@runtime_checkable
class HoldsMatrices(Protocol):
    def matrix(self, name: str, rows: int) -> Matrix | None:
        """The weight that has this name in transformers' `state_dict()`, and so many rows. None if it is not found."""


@runtime_checkable
class GivesOutputs(Protocol):
    """A lone graph."""

    file: GraphFile

    def outputs(self, feed: Tensors, is_batch: bool) -> Tensors: ...
