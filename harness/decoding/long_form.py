"""Whisper's sequential decoding: window by window, each starting at the last timestamp of the one before."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from harness.arrays import Array, Tensors, log_softmax
from harness.decoding.search import Decoded, greedy_search
from harness.decoding.strategies import Autoregressive, Forced, Searches, steps_of
from harness.recording import Attempt, Call, Keep, Outcome
from harness.trace import Window

SECONDS_PER_FRAME = 0.01
_FRAMES_PER_TIMESTAMP = 2
# From this temperature on, a window's text is too unsure to be the next one's context.
_TOO_HOT_FOR_CONTEXT = 0.5


class Span(NamedTuple):
    """A segment, still as tokens."""

    start: float
    end: float
    tokens: list[int]


class Listener(Protocol):
    def keep(self, call: Call, model: Forced | None) -> None:
        """Is given each attempt, with what became of it."""

    def sampled_path(self, attempt: Attempt) -> list[int] | None:
        """The tokens to take in place of drawing some."""


OpenWindow = Callable[[int], tuple[Tensors, Forced]]
"""Gives the features of the window that starts at a frame, and the model with them encoded."""


@dataclass(frozen=True, kw_only=True)
class LongForm:
    """The settings have transformers' meaning."""

    decoding_for: Callable[[Attempt], Autoregressive]
    window: int
    positions: int
    vocabulary: int
    first_timestamp: int
    previous_text_token: int | None
    beams: int
    max_length: int
    max_new_tokens: int | None
    temperatures: Sequence[float]
    top_k: int
    top_p: float
    prompt_ids: list[int]
    prompts_every_window: bool
    conditions_on_previous: bool
    no_speech_threshold: float | None
    logprob_threshold: float | None
    compression_ratio_threshold: float | None

    def decode(
        self,
        frames: tuple[int, int],
        open_window: OpenWindow,
        start_ids: Callable[[Forced], list[int]],
        listener: Listener,
    ) -> list[Span]:
        """`frames` are the clip's, with and without padding. `start_ids` is asked at the first window."""
        spans: list[Span] = []
        seek, beams, max_length, has_context = 0, self.beams, self.max_length, self.conditions_on_previous
        start: list[int] = []
        while seek < frames[0]:
            features, model = open_window(seek)
            start = start or start_ids(model)
            prompt = self._context(spans, has_context) + start
            # transformers raises `max_length` by the prompt's length at every window.
            max_length = min(max_length + min(len(prompt), self.positions // 2 - 1), self.positions)
            for number, temperature in enumerate(self.temperatures, start=1):
                # It also leaves beam search off for the rest of the clip, once it has sampled.
                beams = 1 if temperature else beams
                attempt = Attempt(seek, *frames, temperature, beams, self.max_new_tokens or max_length - len(prompt))
                call = self._attempt(model, features, prompt, attempt, listener)
                if self.no_speech_threshold is not None:
                    logits = model.logits(prompt[: len(prompt) - len(start) + 1], [0])[0, -1]
                    call.no_speech = float(np.exp(log_softmax(logits))[self.first_timestamp - 2])
                call.outcome = self._outcome(call, can_retry=number < len(self.temperatures))
                listener.keep(call, model)
                if call.outcome != "retry":
                    break
            has_context = self.conditions_on_previous and temperature < _TOO_HOT_FOR_CONTEXT
            length = min(self.window, frames[0] - seek)
            found, advance = ([], length) if call.outcome == "skip" else self._split(call, length)
            spans += found
            seek += max(advance, 1)
        return spans

    def _context(self, spans: list[Span], has_context: bool) -> list[int]:
        said = [span.tokens for span in spans]
        if self.prompt_ids and not self.prompts_every_window:
            said.insert(0, self.prompt_ids[self.prompt_ids[0] == self.previous_text_token :])
        if not (has_context and said):
            return self.prompt_ids
        # A window's last segment also holds the timestamp that opens the next.
        closed = (ids[:-1] if len(ids) > 2 and ids[-2] >= self.first_timestamp else ids for ids in said)
        opening = [] if self.previous_text_token is None else [self.previous_text_token]
        previous = [token for ids in closed for token in ids][-(self.positions // 2 - 1) :]
        return (self.prompt_ids if self.prompt_ids and self.prompts_every_window else opening) + previous

    def _attempt(
        self, model: Forced, features: Tensors, prompt: list[int], attempt: Attempt, listener: Listener
    ) -> Call:
        decoding = self.decoding_for(attempt)
        if not attempt.temperature:
            decoded = decoding.decode(model, features, prompt)
        elif path := listener.sampled_path(attempt):
            decoded = Decoded(path)
        elif isinstance(model, Searches):
            decoded = Decoded(model.search(decoding.search(features, prompt), attempt.temperature))
        else:
            search, random = decoding.search(features, prompt), np.random.default_rng(attempt.seek)

            def draw(path: list[int], logits: Array) -> int:
                scores = self._cut_tail(search.scores([path], logits[None])[0] / attempt.temperature)
                return int((scores + random.gumbel(size=len(scores))).argmax())

            decoded = greedy_search(steps_of(model), prompt, search, draw)
        logits = np.stack(decoded.logits, axis=1) if decoded.logits else model.logits(prompt, decoded.path)
        return Call(features, {}, logits, prompt, decoded.path, attempt=attempt)

    def _cut_tail(self, scores: Array) -> Array:
        """Leaves the tokens that sampling may draw."""
        order = np.argsort(-scores)[: self.top_k or None]
        shares = np.exp(log_softmax(scores[order]))
        order = order[(shares.cumsum() - shares < self.top_p) | (self.top_p >= 1)]
        kept = np.full_like(scores, -np.inf)
        kept[order] = scores[order]
        return kept

    def _mean_logprob(self, call: Call) -> float:
        assert call.attempt
        search, temperature = (
            self.decoding_for(call.attempt).search(call.features, call.prompt),
            call.attempt.temperature,
        )
        total = 0.0
        for step, token in enumerate(call.path):
            logits = call.logits[0, step]
            scores = search.scores(
                [call.path[:step]], (log_softmax(logits) if call.attempt.beams > 1 else logits)[None]
            )[0]
            if temperature:
                # A token that was drawn for us may lie just past our own cut.
                drawn, scores = scores[token], self._cut_tail(scores / temperature) * temperature
                scores[token] = drawn
            total += float(log_softmax(scores)[token])
        return total / len(call.path)

    def _outcome(self, call: Call, can_retry: bool) -> Outcome:
        is_unsure = self.logprob_threshold is not None and self._mean_logprob(call) < self.logprob_threshold
        if is_unsure and self.no_speech_threshold is not None and call.no_speech > self.no_speech_threshold:
            return "skip"
        ids = b"".join(token.to_bytes(int(math.log2(self.vocabulary) / 8) + 1, "little") for token in call.path)
        most = math.inf if self.compression_ratio_threshold is None else self.compression_ratio_threshold
        return "retry" if can_retry and (is_unsure or len(ids) / len(zlib.compress(ids)) > most) else "keep"

    def gap(self, call: Call, other: Outcome) -> float:
        """How near the call came to that other outcome, by the measures that rounding can move."""
        gaps = [math.inf if self.logprob_threshold is None else abs(self._mean_logprob(call) - self.logprob_threshold)]
        if self.no_speech_threshold is not None and "skip" in (call.outcome, other):
            gaps.append(abs(call.no_speech - self.no_speech_threshold))
        return min(gaps)

    def _split(self, call: Call, length: int) -> tuple[list[Span], int]:
        """A window's segments, and how many frames they cover."""
        assert call.attempt
        ends = self.decoding_for(call.attempt).rules.eos_token_id
        tokens, seek = call.path[:-1] if call.path[-1] in ends else call.path, call.attempt.seek

        def frame(token: int) -> int:
            return (token - self.first_timestamp) * _FRAMES_PER_TIMESTAMP

        def span(first: int, last: int, ids: list[int]) -> Span:
            return Span((seek + first) * SECONDS_PER_FRAME, (seek + last) * SECONDS_PER_FRAME, ids)

        is_time = [token >= self.first_timestamp for token in tokens]
        # One timestamp closes a segment, and the next opens another.
        cuts = [place + 1 for place, pair in enumerate(pairwise(is_time)) if all(pair)]
        if not cuts:
            last = next((frame(token) for token in reversed(tokens) if token >= self.first_timestamp), 0)
            return [span(0, last or length - length % _FRAMES_PER_TIMESTAMP, tokens)], length
        is_complete = is_time[-2:] == [False, True]
        cuts += [len(tokens)] if is_complete else []
        spans = [span(frame(tokens[a]), frame(tokens[b - 1]), tokens[a:b]) for a, b in pairwise([0, *cuts])]
        if is_complete:
            return spans, length
        # What follows the last cut is heard again in the next window.
        spans[-1].tokens.append(tokens[cuts[-1]])
        return spans, frame(tokens[cuts[-1] - 1])


@dataclass
class Keeper:
    """A listener that has no tokens to suggest."""

    store: Keep

    def keep(self, call: Call, model: Forced | None) -> None:
        self.store(call)

    def sampled_path(self, attempt: Attempt) -> None:
        return None


_DECISIONS: dict[Outcome, str] = {"keep": "keeps it", "retry": "tries it again", "skip": "skips it as silence"}


def note_attempt(window: Window, call: Call) -> None:
    if call.attempt:
        window.start, window.times = round(call.attempt.seek * SECONDS_PER_FRAME, 2), call.times
        window.decision = _DECISIONS[call.outcome]
