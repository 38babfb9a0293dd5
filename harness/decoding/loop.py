"""Greedy, beam and forced decoding over any driver."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from harness.arrays import Array, log_softmax
from harness.decoding.rules import Search

_BANNED = -1e9


class Decoder(Protocol):
    def step(self, tokens: Array) -> Array:
        """[batch] ids to [batch, vocabulary] logits."""

    def reorder(self, rows: Array) -> None:
        """Continues from these rows of the batch, which may repeat."""


Start = Callable[[], Array]
"""Runs the prompt afresh, and gives the [batch, vocabulary] logits that follow it."""


@dataclass
class Decoded:
    path: list[int]
    logits: list[Array] = field(default_factory=list)
    """Greedy only: each step's [1, vocabulary]."""


def decode(decoder: Decoder, start: Start, search: Search) -> Decoded:
    return (_beam_search if search.rules.num_beams > 1 else _greedy)(decoder, start, search)


def force(decoder: Decoder, start: Start, path: list[int]) -> list[Array]:
    logits = [start()]
    logits += [decoder.step(np.full(len(logits[0]), token)) for token in path[:-1]]
    return logits


def _greedy(decoder: Decoder, start: Start, search: Search) -> Decoded:
    decoded = Decoded([], [start()])
    while True:
        decoded.path.append(search.best(decoded.path, decoded.logits[-1][0]))
        if search.ends(decoded.path):
            return decoded
        decoded.logits.append(decoder.step(np.array(decoded.path[-1:])))


def _beam_search(decoder: Decoder, start: Start, search: Search) -> Decoded:
    rules, width = search.rules, search.rules.num_beams
    # Enough that `width` beams stay open even if every one of them could end here.
    considered = max(2, 1 + len(rules.eos_token_id)) * width
    paths: list[list[int]] = [[]]
    totals = np.zeros(1, np.float32)
    finished: list[tuple[float, list[int]]] = []
    logits = start()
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
