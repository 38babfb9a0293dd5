"""Holds each weight of a runtime against the trained model's, within the rounding of its own quantiser."""

import re
from dataclasses import dataclass

import numpy as np
import torch

from harness.arrays import Array, Tensors
from harness.compare.weights import scaled_delta
from harness.results import Stage
from harness.runtimes.offers import HoldsMatrices
from harness.specs import Precision
from harness.trace import CandidateProfile, Problem
from harness.weights.merging import BASE, MERGED
from harness.weights.sketches import ROUNDING, differing_rows, sketch_of, unpack_tables
from harness.wording import names

_POSITIONS = re.compile(r"embed_positions\.weights?$")
_TOKENS = re.compile(r"(shared|embed_tokens|lm_head|proj_out)\.weight$")
# Rounding in steps of 1 leaves a root mean square error of 1 / sqrt(12). Half as much again is allowed.
_MOST_STEPS = 1.5 / 12**0.5
_MOST_STEPS_IN_A_ROW = 3
_MOST_OF_THE_SIZE = 2e-3
_UNADAPTED = "the base model's"


@dataclass(frozen=True)
class _Found:
    sketch: Array
    steps: Array | None
    precision: Precision

    def scale(self, expected: Array) -> float:
        rows = expected[1] > 0
        return float(np.median(self.sketch[1, rows] / expected[1, rows])) if rows.any() else 1.0

    def equals(self, expected: Array) -> bool:
        if self.sketch.shape != expected.shape:
            return False
        if self.steps is None or self.precision in ROUNDING:
            return not len(
                differing_rows(self.sketch, expected, self.precision if self.precision in ROUNDING else "bf16")
            )
        steps = np.maximum(self.steps, 1e-9)
        errors = np.abs(self.sketch[0] - expected[0]) / steps
        is_near = np.sqrt(np.mean(np.square(errors))) <= _MOST_STEPS and errors.max() <= _MOST_STEPS_IN_A_ROW
        # Rounding errors are not correlated with a row, so they add to its size only in the square.
        added = np.median(np.square(steps / np.maximum(expected[1], steps)))
        return bool(is_near and abs(self.scale(expected) - 1) <= _MOST_OF_THE_SIZE + added)

    def cause(self, expected: Array, base: Array | None) -> str | None:
        if self.sketch.shape != expected.shape:
            return "another shape"
        if base is not None and self.equals(base):
            return _UNADAPTED
        scale = self.scale(expected)
        return f"scaled by {scale:.4g}" if self.equals(expected * scale) else None


def compare_matrices(
    profile: CandidateProfile, runtime: HoldsMatrices, sketches: Tensors, precision: Precision
) -> None:
    # Where the architecture is one that we know, its tables are compared apart, row by row.
    has_tables = bool(unpack_tables(sketches))
    causes: dict[str, str | None] = {}
    wrong: dict[str, _Found] = {}
    unfound = []
    for name in (key.removeprefix(MERGED) for key in sketches if key.startswith(MERGED)):
        expected = sketches[MERGED + name]
        if _POSITIONS.search(name) or (has_tables and _TOKENS.search(name)):
            continue
        if not (matrix := runtime.matrix(name, expected.shape[1])):
            unfound.append(name)
            continue
        found = _Found(sketch_of(torch.from_numpy(matrix.rows)), matrix.steps, precision)
        expected = expected[:, : len(matrix.rows)] if matrix.lacks_last_row else expected
        if not found.equals(expected):
            causes[name], wrong[name] = found.cause(expected, sketches.get(BASE + name)), found
    if unfound:
        profile.not_checked.append(f"These weights were not found in it, and so not compared: {names(unfound)}.")
    if causes:
        stage: Stage = "encoder" if any("encoder" in name.split(".") for name in causes) else "prefill"
        profile.differences[stage] = Problem(
            code="weights-differ",
            message=_message(causes, _adapter_scale(wrong, sketches, precision) if not all(causes.values()) else None),
            modules=[name.rpartition(".")[0] for name in causes],
        )


def _adapter_scale(wrong: dict[str, _Found], sketches: Tensors, precision: Precision) -> str | None:
    steps = sum(float(np.square(one.steps).sum()) for one in wrong.values() if one.steps is not None) ** 0.5
    return scaled_delta({name: one.sketch for name, one in wrong.items()}, sketches, precision, _MOST_STEPS * steps)


def _message(causes: dict[str, str | None], of_the_adapter: str | None) -> str:
    some = f"{len(causes)} of its weights {'is' if len(causes) == 1 else 'are'}"
    if set(causes.values()) == {_UNADAPTED}:
        lines = [f"the adapter is missing: {some} {_UNADAPTED}", names(list(causes))]
    else:
        lines = [f"{some} not the trained model's", names([f"{k} ({why})" if why else k for k, why in causes.items()])]
        lines += filter(None, [of_the_adapter])
    return "\n".join([*lines, "Convert it again from the trained model, with any adapter merged."])
