"""Greedy and beam search over any decoder, and a way to watch the beam search of stock `generate()`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from harness.arrays import Array, log_softmax
from harness.decoding.rules import Rules, Search
from harness.trace import TIE_BAND

_BANNED = -1e9


@runtime_checkable
class Steps(Protocol):
    """A decoder that runs single steps, from its cache if it has one."""

    def uncached(self, ids: list[int]) -> Array:
        """Forgets any earlier sequence. Gives [batch, positions, vocabulary], at least for the last position."""

    def step(self, tokens: Array) -> Array:
        """[batch] ids to [batch, vocabulary] logits."""

    def reorder(self, rows: Array) -> None:
        """Continues from these rows of the batch, which may repeat."""


@dataclass
class Decoded:
    path: list[int]
    logits: list[Array] = field(default_factory=list)
    """Greedy only: each step's [1, vocabulary]."""


def greedy_search(
    decoder: Steps, prompt: list[int], search: Search, choose: Callable[[list[int], Array], int] | None = None
) -> Decoded:
    """`choose` picks a token in place of the best one, from the path so far and the logits."""
    decoded = Decoded([], [decoder.uncached(prompt)[:, -1]])
    while True:
        decoded.path.append((choose or search.best)(decoded.path, decoded.logits[-1][0]))
        if search.ends(decoded.path):
            return decoded
        decoded.logits.append(decoder.step(np.array(decoded.path[-1:])))


def beam_search(decoder: Steps, prompt: list[int], search: Search) -> Decoded:
    rules, width = search.rules, search.rules.num_beams
    # Enough that `width` beams stay open even if every one of them could end here.
    considered = max(2, 1 + len(rules.eos_token_id)) * width
    paths: list[list[int]] = [[]]
    totals = np.zeros(1, np.float32)
    finished: list[tuple[float, list[int]]] = []
    logits = decoder.uncached(prompt)[:, -1]
    while True:
        scores = np.nan_to_num(search.scores(paths, log_softmax(logits)) + totals[:, None], nan=_BANNED, neginf=_BANNED)
        top = np.argpartition(scores, -considered, axis=None)[-considered:]
        top = top[np.lexsort((top, -scores.flat[top]))]
        length = len(paths[0]) + 1
        growing = []
        for rank, index in enumerate(top.tolist()):
            row, token = divmod(index, scores.shape[1])
            path, score = [*paths[row], token], float(scores[row, token])
            if not search.ends(path):
                growing.append((score, row, path))
            elif rank < width and score > _BANNED / 2:
                finished.append((score / length**rules.length_penalty, path))
        finished = sorted(finished, key=lambda beam: -beam[0])[:width]
        if not growing or (len(finished) == width and not _can_improve(search, growing[0][0], length, finished[-1][0])):
            return Decoded(finished[0][1] if finished else [])
        best_totals, rows, best_paths = zip(*growing[:width], strict=True)
        totals, paths = np.array(best_totals, np.float32), list(best_paths)
        decoder.reorder(np.array(rows))
        logits = decoder.step(np.array([path[-1] for path in paths]))


def _can_improve(search: Search, best_open: float, length: int, worst_finished: float) -> bool:
    rules = search.rules
    if rules.early_stopping is True:
        return False
    horizon = search.limit if rules.early_stopping == "never" and rules.length_penalty > 0 else length
    return bool(best_open / horizon**rules.length_penalty > worst_finished)


class BeamWatch:
    """A logits processor that changes nothing. It scores every result that a beam could have ended with."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._start = 0
        self._totals: dict[tuple[int, ...], torch.Tensor] = {}
        """For each open beam: its summed log-probability with each next token."""
        self._ended: dict[tuple[int, ...], float] = {}

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self._start = self._start or ids.shape[1]
        steps = scores.log_softmax(-1) if self._rules.renormalize_logits else scores
        paths = map(tuple, ids[:, self._start :].tolist())
        self._totals = {
            path: step + (self._totals[path[:-1]][path[-1]] if path else 0)
            for path, step in zip(paths, steps, strict=True)
        }
        for path, totals in self._totals.items():
            self._ended |= {(*path, end): float(totals[end]) for end in self._rules.eos_token_id}
        return scores

    def rivals(self, result: list[int]) -> list[list[int]]:
        """The other results whose scores are within rounding of this one's."""
        totals = dict(self._ended)
        if tuple(result) not in totals:
            # The search reached the length limit, where any token ends a beam.
            for path, row in self._totals.items():
                totals |= {(*path, token): float(row[token]) for token in row.topk(2).indices.tolist()}
        penalty = self._rules.length_penalty
        scores = {path: total * (len(result) / len(path)) ** penalty for path, total in totals.items()}
        best = scores.pop(tuple(result), max(scores.values(), default=0.0))
        return [list(path) for path, score in scores.items() if abs(score - best) < TIE_BAND]
