"""Greedy decoding of a transducer (RNN-T or TDT), whose every step chooses a token and how many frames to move on."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, cycle

import numpy as np

from harness.arrays import Array, Tensors
from harness.decoding.rules import Search
from harness.decoding.search import Decoded, Steps
from harness.decoding.strategies import Autoregressive, Forced, near_paths, steps_of
from harness.recording import Call
from harness.trace import Stop

# A path is a list of numbers, so each holds both choices. The token is in the low bits.
_ONE_FRAME = 1 << 24


def step_of(token: int, advance: int) -> int:
    return token + advance * _ONE_FRAME


def token_of(step: int) -> int:
    return step % _ONE_FRAME


def advance_of(step: int) -> int:
    return step // _ONE_FRAME


def frames_along(path: list[int]) -> list[int]:
    """The encoder's frame at which each step is taken."""
    return list(accumulate(map(advance_of, path), initial=0))[:-1]


@dataclass
class Transducer(Autoregressive):
    """As stock `generate()` decodes. The logit rules choose the token, and have no say in how far a step moves."""

    blank: int
    vocabulary: int
    durations: int
    """How many duration logits follow the vocabulary's. An RNN-T has none."""
    symbols_per_frame: int
    frames: Callable[[Tensors], Array]
    """How many the encoder makes of each row, without its padding."""
    is_timed: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.durations:
            self.heads = {"token": slice(self.vocabulary), "duration": slice(self.vocabulary, None)}

    def _advance(self, path: list[int], logits: Array) -> int:
        is_blank = int(logits[: self.vocabulary].argmax()) == self.blank
        if self.durations:
            return max(int(logits[self.vocabulary :].argmax()), int(is_blank))
        earlier = self.symbols_per_frame - 1
        return int(is_blank or (len(path) >= earlier and not any(map(advance_of, path[len(path) - earlier :]))))

    def _next(self, search: Search, path: list[int], logits: Array) -> int:
        return step_of(search.best(list(map(token_of, path)), logits), self._advance(path, logits))

    @staticmethod
    def _ends(search: Search, path: list[int], frames: int) -> bool:
        return sum(map(advance_of, path)) >= frames or search.ends(list(map(token_of, path)))

    def decode(self, model: Forced, features: Tensors, prompt: list[int]) -> Decoded:
        self.require_support()
        decoder: Steps = steps_of(model)
        search, frames = self.search(features, prompt), int(self.frames(features)[0])
        decoded = Decoded([], [decoder.uncached(prompt)[:, -1]])
        while True:
            decoded.path.append(self._next(search, decoded.path, decoded.logits[-1][0]))
            if self._ends(search, decoded.path, frames):
                return decoded
            decoded.logits.append(decoder.step(np.array(decoded.path[-1:])))

    def implied_path(self, call: Call, logits: Array) -> list[int] | None:
        search, frames, path = self.search(call.features, call.prompt), int(self.frames(call.features)[0]), call.path
        follows = not self.unsupported and all(
            self._next(search, path[:number], logits[0, number]) == step
            and self._ends(search, path[: number + 1], frames) == (number + 1 == len(path))
            for number, step in enumerate(path)
        )
        return path if follows else None

    def token(self, step: int) -> int:
        return token_of(step)

    def tokens(self, path: list[int]) -> list[int]:
        return [token for token in map(token_of, path) if token != self.blank]

    def spans(self, path: list[int]) -> list[tuple[int, int]]:
        """The frame at which each token starts, and the one at which it has ended."""
        return [
            (frame, frame + (advance_of(step) if self.durations else 1))
            for frame, step in zip(frames_along(path), path, strict=True)
            if token_of(step) != self.blank
        ]

    def is_same(self, one: list[int], other: list[int]) -> bool:
        return super().is_same(one, other) and not (self.is_timed and self.spans(one) != self.spans(other))

    def stop(self, path: list[int]) -> Stop:
        if token_of(path[-1]) in self.rules.eos_token_id:
            return "eos"
        return "end" if advance_of(path[-1]) and len(path) != self.search({}, [self.blank]).limit else "length"

    def scores(self, call: Call, step: int, logits: Array) -> Array:
        tokens = list(map(token_of, call.path[:step]))
        return self.search(call.features, call.prompt).scores([tokens], logits[None])[0, : self.vocabulary]

    def gap(self, call: Call, step: int, token: int) -> float:
        """The wider of the gaps between the two tokens and between the two durations."""
        logits, chosen = call.logits[0, step], call.path[step]
        scores, durations = self.scores(call, step, logits), logits[self.vocabulary :]
        if token_of(token) >= self.vocabulary or advance_of(token) >= max(self.durations, 2):
            return np.inf
        gap = abs(float(scores[token_of(chosen)] - scores[token_of(token)]))
        if not self.durations:
            # With the same token, only another limit of symbols moves otherwise.
            return gap if token_of(chosen) != token_of(token) else np.inf
        # A blank moves one frame for a duration of 0 too.
        least = 0 if (token_of(token), advance_of(token)) == (self.blank, 1) else advance_of(token)
        return max(gap, float(durations.max() - durations[least : advance_of(token) + 1].max()))

    def rivals(self, call: Call) -> list[list[int]]:
        """The path with its runner-up in place of each token that was a close call."""
        return near_paths(list(map(token_of, call.path)), call.logits[0, :, : self.vocabulary])

    def probe_path(self, features: Tensors, prompt: list[int], steps: int | None) -> list[int]:
        """It visits every frame, since a step reads only one. None steps give each frame its limit of symbols."""
        tokens, path = cycle(self.probe_tokens), []
        for frame in range(max(int(self.frames(features).max()), 1)):
            if steps is None:
                path += [*(next(tokens) for _ in range(self.symbols_per_frame - 1)), step_of(next(tokens), 1)]
            else:
                path += [*(next(tokens) for _ in range(frame % 3 == 0)), step_of(self.blank, 1)]
        return path
