"""Finds each matrix of the trained model among a runtime's own, by value. Rounding hides no fault from this."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from harness.arrays import Array, Tensors
from harness.results import Stage
from harness.runtimes.offers import HoldsMatrices
from harness.specs import Precision
from harness.trace import CandidateProfile, Problem
from harness.weights.merging import BASE, MERGED, SHAPE
from harness.weights.sketches import ROUNDING, differing_rows, sketch_of, unpack_tables
from harness.wording import names

_POSITIONS = re.compile(r"embed_positions\.weights?$|final_logits_bias$")
_TOKENS = re.compile(r"(shared|embed_tokens|lm_head|proj_out)\.weight$")
# Rounding in steps of 1 leaves a root mean square error of 1 / sqrt(12). Half as much again is allowed.
_MOST_STEPS = 1.5 / 12**0.5
_MOST_STEPS_IN_A_ROW = 3
_MOST_OF_THE_SIZE = 2e-3
_UNADAPTED = "the base model's"


@dataclass(frozen=True)
class _Block:
    """As many rows of one of the runtime's matrices as the trained one has."""

    sketch: Array
    steps: Array | None

    def distance(self, expected: Array) -> float:
        return float(np.nan_to_num(np.linalg.norm(self.sketch[0] - expected[0]), nan=np.inf))

    def scale(self, expected: Array) -> float:
        rows = expected[1] > 0
        return float(np.median(self.sketch[1, rows] / expected[1, rows])) if rows.any() else 1.0

    def equals(self, expected: Array, precision: Precision) -> bool:
        if self.steps is None or precision in ROUNDING:
            return not len(differing_rows(self.sketch, expected, precision if precision in ROUNDING else "bf16"))
        steps = np.maximum(self.steps, 1e-9)
        errors = np.abs(self.sketch[0] - expected[0]) / steps
        is_near = np.sqrt(np.mean(np.square(errors))) <= _MOST_STEPS and errors.max() <= _MOST_STEPS_IN_A_ROW
        # Rounding errors are not correlated with a row, so they add to its size only in the square.
        added = np.median(np.square(steps / np.maximum(expected[1], steps)))
        return bool(is_near and abs(self.scale(expected) - 1) <= _MOST_OF_THE_SIZE + added)


def compare_matrices(
    profile: CandidateProfile, runtime: HoldsMatrices, sketches: Tensors, precision: Precision
) -> None:
    by_width: dict[int, list[_Block]] = defaultdict(list)
    # The token tables are compared row by row instead, where the architecture is one that we know.
    with_tables = not unpack_tables(sketches)
    for matrix in runtime.matrices(with_tables):
        by_width[matrix.rows.shape[1]].append(_Block(sketch_of(torch.from_numpy(matrix.rows)), matrix.steps))
    causes: dict[str, str | None] = {}
    for name, expected, width in _trained(sketches, with_tables):
        blocks = (block for whole in by_width[width] for block in _blocks(whole, expected.shape[1]))
        nearest = min(blocks, key=lambda block: block.distance(expected), default=None)
        if not (nearest and nearest.equals(expected, precision)):
            causes[name] = _cause(nearest, expected, sketches.get(BASE + name), precision) if nearest else None
    if not causes:
        return
    some = f"{len(causes)} of its matrices {'is' if len(causes) == 1 else 'are'}"
    if set(causes.values()) == {_UNADAPTED}:
        lines = [f"the adapter is missing: {some} {_UNADAPTED}", names(list(causes))]
    else:
        lines = [f"{some} not the trained model's", names([f"{k} ({why})" if why else k for k, why in causes.items()])]
    stage: Stage = "encoder" if any("encoder" in name.split(".") for name in causes) else "prefill"
    message = "\n".join([*lines, "Convert it again from the trained model, with any adapter merged."])
    profile.differences[stage] = Problem(code="weights-differ", message=message)


def _trained(sketches: Tensors, with_tables: bool) -> Iterator[tuple[str, Array, int]]:
    for key, sketch in sketches.items():
        is_wanted = key.startswith(MERGED) and not _POSITIONS.search(key) and (with_tables or not _TOKENS.search(key))
        if is_wanted and len(shape := sketches[SHAPE + key]) > 1:
            yield key.removeprefix(MERGED), sketch, int(np.prod(shape[1:]))


def _blocks(whole: _Block, rows: int) -> Iterator[_Block]:
    total = whole.sketch.shape[1]
    for start in range(0, 0 if total % rows else total, rows):
        part = slice(start, start + rows)
        yield _Block(whole.sketch[:, part], None if whole.steps is None else whole.steps[part])


def _cause(block: _Block, expected: Array, base: Array | None, precision: Precision) -> str | None:
    if base is not None and base.shape == expected.shape and block.equals(base, precision):
        return _UNADAPTED
    scale = block.scale(expected)
    return f"scaled by {scale:.4g}" if block.equals(expected * scale, precision) else None
