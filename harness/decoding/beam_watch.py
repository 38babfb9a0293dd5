"""Watches the beam search of stock `generate()`, which tells only its best result."""

import torch

from harness.decoding.rules import Rules
from harness.trace import TIE_BAND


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
