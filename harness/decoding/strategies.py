"""A strategy for each kind of decoding. A family chooses one, and no other code asks which it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import cycle, groupby, islice
from typing import ClassVar, Protocol, runtime_checkable

import numpy as np

from harness.arrays import Array, Tensors
from harness.decoding.rules import Rules, Search
from harness.decoding.search import Decoded, Steps, beam_search, greedy_search
from harness.errors import CannotCheckError
from harness.recording import Call, without_padding
from harness.trace import FRAMES, TIE_BAND, TOKENS, StepKind, Stop

_LONGEST_PROBE = 1024


class Forced(Protocol):
    def logits(self, prompt: list[int], path: list[int]) -> Array:
        """[batch, steps, vocabulary]: what the model scores before each token of `path`."""


@runtime_checkable
class Searches(Protocol):
    """A decoder that ships with a search of its own."""

    def search(self, search: Search, temperature: float = 0.0) -> list[int]:
        """The path that it finds, with as many of these rules as it has. With a temperature, it samples."""


class Decoding(ABC):
    steps: ClassVar[StepKind]
    beams = 1
    heads: Mapping[str, slice] = {"token": slice(None)}
    """The parts of a step's logits that each make one choice."""

    @abstractmethod
    def decode(self, model: Forced, features: Tensors, prompt: list[int]) -> Decoded: ...

    @abstractmethod
    def implied_path(self, call: Call, logits: Array) -> list[int] | None:
        """What `decode` would give, if these logits along the call's path are enough to tell."""

    @abstractmethod
    def tokens(self, path: list[int]) -> list[int]: ...

    def token(self, step: int) -> int:
        """The id that an entry of a path chose."""
        return step

    def is_same(self, one: list[int], other: list[int]) -> bool:
        """Whether two paths give the user the same result."""
        return self.tokens(one) == self.tokens(other)

    @abstractmethod
    def stop(self, path: list[int]) -> Stop: ...

    @abstractmethod
    def scores(self, call: Call, step: int, logits: Array) -> Array:
        """What chooses the token at that step of the call's path."""

    def gap(self, call: Call, step: int, token: int) -> float:
        """How far the reference was from choosing this token at that step."""
        scores = self.scores(call, step, call.logits[0, step])
        return abs(float(scores[call.path[step]] - scores[token]))

    @abstractmethod
    def independent(self, steps: list[int]) -> list[int]:
        """Those of these steps whose choice does not follow from an earlier one's."""

    @abstractmethod
    def probe_path(self, features: Tensors, prompt: list[int], steps: int | None) -> list[int]:
        """Tokens for a probe to be forced along. None steps run out to the length limit."""


@dataclass
class Ctc(Decoding):
    """One pass gives a label for every frame."""

    blank: int
    frames: Callable[[Tensors], Array] | None = None
    """How many frames of each row are no padding, if the model drops the others."""
    steps = FRAMES

    def without_padding(self, features: Tensors, logits: Array) -> Array:
        return without_padding(logits, self.frames(features)) if self.frames else logits

    def decode(self, model: Forced, features: Tensors, prompt: list[int]) -> Decoded:
        return Decoded(model.logits([], [])[0].argmax(-1).tolist())

    def implied_path(self, call: Call, logits: Array) -> list[int]:
        return list(logits[0].argmax(-1).tolist())

    def tokens(self, path: list[int]) -> list[int]:
        return [label for label, _ in groupby(path) if label != self.blank]

    def stop(self, path: list[int]) -> Stop:
        return "end"

    def scores(self, call: Call, step: int, logits: Array) -> Array:
        return logits

    def independent(self, steps: list[int]) -> list[int]:
        return steps

    def probe_path(self, features: Tensors, prompt: list[int], steps: int | None) -> list[int]:
        return []


@dataclass
class Autoregressive(Decoding):
    """Token by token, greedily or with beams."""

    rules: Rules
    search: Callable[[Tensors, list[int]], Search]
    """The rules applied to some features and their prompt."""
    unsupported: list[str]
    """The settings in force that only `generate()` implements."""
    positions: int | None
    probe_tokens: list[int]
    steps = TOKENS

    def __post_init__(self) -> None:
        self.beams = self.rules.num_beams

    def require_support(self) -> None:
        if self.unsupported:
            raise CannotCheckError(
                f"our decode loop does not implement {', '.join(self.unsupported)}. Turn it off in `generate`, "
                "or check only `merged` and whole runtimes."
            )

    def decode(self, model: Forced, features: Tensors, prompt: list[int]) -> Decoded:
        if isinstance(model, Searches):
            return Decoded(model.search(self.search(features, prompt)))
        self.require_support()
        return (beam_search if self.beams > 1 else greedy_search)(
            steps_of(model), prompt, self.search(features, prompt)
        )

    def implied_path(self, call: Call, logits: Array) -> list[int] | None:
        if self.beams > 1 or self.unsupported:
            return None
        return call.path if self.search(call.features, call.prompt).follows(call.path, logits[0]) else None

    def tokens(self, path: list[int]) -> list[int]:
        return path

    def stop(self, path: list[int]) -> Stop:
        return "eos" if path and path[-1] in self.rules.eos_token_id else "length"

    def scores(self, call: Call, step: int, logits: Array) -> Array:
        scores: Array = self.search(call.features, call.prompt).scores([call.path[:step]], logits[None])[0]
        return scores

    def gap(self, call: Call, step: int, token: int) -> float:
        search, tokens = self.search(call.features, call.prompt), (call.path[step], token)
        return min(super().gap(call, step, token), search.timestamp_gap(call.path[:step], call.logits[0, step], tokens))

    def independent(self, steps: list[int]) -> list[int]:
        return steps[:1]

    def probe_path(self, features: Tensors, prompt: list[int], steps: int | None) -> list[int]:
        search = self.search(features, prompt)
        limit = min(search.limit, (self.positions or 10**6) - len(search.prompt), steps or _LONGEST_PROBE)
        return list(islice(cycle(self.probe_tokens), max(limit, 1)))


def steps_of(model: Forced) -> Steps:
    return model if isinstance(model, Steps) else _Uncached(model)


class _Uncached:
    """Single steps of a model that only scores whole sequences."""

    def __init__(self, model: Forced) -> None:
        self._model = model
        self._prompt: list[int] = []
        self._paths: list[list[int]] = []

    def uncached(self, ids: list[int]) -> Array:
        self._prompt, self._paths = ids, [[]]
        return self._model.logits(ids, [0])

    def step(self, tokens: Array) -> Array:
        self._paths = [[*path, int(token)] for path, token in zip(self._paths, tokens, strict=True)]
        return np.stack([self._model.logits(self._prompt, [*path, 0])[0, -1] for path in self._paths])

    def reorder(self, rows: Array) -> None:
        self._paths = [self._paths[row] for row in rows]


def near_paths(path: list[int], scores: Array) -> list[list[int]]:
    """The path with its runner-up in place of each choice that was close. `scores` is [steps, vocabulary]."""
    steps, others = np.arange(len(path)), scores.copy()
    others[steps, path] = -np.inf
    close = np.flatnonzero(scores[steps, path] - others.max(axis=-1) < TIE_BAND).tolist()
    return [[*path[:step], int(others[step].argmax()), *path[step + 1 :]] for step in close]


def detector(model: Forced) -> Callable[[list[int]], Array]:
    """Gives the logits that follow some ids, from which a language is told."""
    return lambda ids: model.logits(ids, [0])[0, -1]
