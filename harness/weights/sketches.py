"""Small linear sketches of weights, because two large models do not fit in memory together."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, Literal, get_args

import numpy as np
import torch

from harness.arrays import Array, Tensors, absolute_error
from harness.families.kinds.family import Model, Split, to_array
from harness.specs import Precision

Compute = Callable[[Array], Array]

# How far rounding moves a row's sketch, as a share of its size. For fp32, well below the rounding of fp16.
ROUNDING: dict[Precision, float] = {"fp32": 2e-5, "fp16": 2**-9, "bf16": 2**-6}
_QUANTISING = 0.5
_CHUNK = 2048
Kind = Literal["embedding table", "position table", "output head"]
Side = Literal["encoder", "decoder"]
Table = tuple[Side, Kind]


def sketch_of(tensor: torch.Tensor) -> Array:
    """For each row, a fixed projection and the root mean square."""
    if tensor.shape[:1] == (1,) and tensor.ndim == 2:
        # A bias that is stored as one row.
        tensor = tensor[0]
    rows = tensor.reshape(len(tensor) if tensor.ndim else 1, -1)
    width = rows.shape[1]
    signs = torch.tensor(np.random.default_rng(width).choice([-1.0, 1.0], width), dtype=rows.dtype, device=rows.device)
    return to_array(torch.stack([rows @ signs, torch.linalg.vector_norm(rows, dim=1)]) / width**0.5)


def differing_rows(actual: Array, expected: Array, precision: Precision) -> Array:
    size = np.maximum(expected[1], np.median(expected[1]))
    # The smallest values lose more than their share in fp16.
    allowed = ROUNDING.get(precision, _QUANTISING) * size + (1e-9 if precision == "fp32" else 1e-7)
    is_off = absolute_error(actual, expected) > allowed
    # A quantiser can move one projection of a row as far as a fault does, but hardly changes its size.
    return np.flatnonzero(is_off.any(axis=0) if precision in ROUNDING else is_off[1])


# With so many, a row's distance is known to within half, even for the unluckiest of a million rows.
_PROJECTIONS = 64
# Rounding in steps of 1 leaves a root mean square error of 1 / sqrt(12). Twice that is allowed.
_PER_STEP = 2 / 12**0.5
# The coarsest usual steps, as a share of the largest value: 7 bits (`reduce_range`) over a table, 4 over a row.
_INT8_STEP = 1 / 63
_INT4_STEP = 1 / 7
# However coarse the steps, a row that is off by more than this share of its size is lost.
_MOST_OF_A_ROW = 0.75
_SUSPECTS = 128


@cache
def directions(width: int) -> Array:
    """What a table's rows are projected on, one in each row. Narrow rows are kept whole."""
    if width <= _PROJECTIONS:
        return np.eye(width, dtype=np.float32)
    return np.random.default_rng(width).choice(np.array([-1, 1], np.float32), (_PROJECTIONS, width))


def projected(rows: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(rows @ directions(rows.shape[1]).T)


def _dots(one: Array, other: Array) -> Array:
    dots: Array = np.einsum("ij,ij->i", one, other)
    return dots


@dataclass(frozen=True)
class TableSketch:
    """Enough of the reference's table to tell each wrong row from a rounded one."""

    projections: Array
    peaks: Array
    """The largest magnitude in each row, which sets the step of a quantiser."""
    width: int

    def __len__(self) -> int:
        return len(self.peaks)

    def sizes(self, projections: Array) -> Array:
        """The root mean square of the rows that have these projections."""
        sizes: Array = np.sqrt(_dots(projections, projections) / np.square(directions(self.width)).sum())
        return sizes

    def tolerances(self, precision: Precision) -> Array:
        sizes = self.sizes(self.projections)
        usual = np.maximum(sizes, np.median(sizes))
        if precision in ROUNDING:
            return np.asarray(ROUNDING[precision] * usual + (1e-9 if precision == "fp32" else 1e-7))
        int8 = np.minimum(_PER_STEP * _INT8_STEP * self.peaks.max(), _MOST_OF_A_ROW * usual)
        int4 = np.minimum(_PER_STEP * _INT4_STEP * self.peaks, _MOST_OF_A_ROW * sizes)
        # An int4 export often keeps its tables in int8.
        return np.asarray(int8 if precision == "int8" else np.maximum(int4, int8))

    def wrong_rows(self, actual: Array, precision: Precision, scale: float = 1.0) -> Array:
        """`actual` holds the projections of the candidate's rows, which may be fewer."""
        with np.errstate(all="ignore"):
            actual = actual if scale == 1 else actual / np.float32(scale)
            errors = self.sizes(actual - self.projections[: len(actual)])
            shares = errors / self.tolerances(precision)[: len(actual)]
        wrong = np.flatnonzero(~((shares <= 1) | (errors == 0)))
        if precision != "int4":
            return wrong
        # Two tokens' rows can be closer than 4-bit rounding may move one, so the tolerance alone can miss a swap.
        suspects = np.flatnonzero((shares <= 1) & (errors > self.tolerances("int8")[: len(actual)]))
        suspects = suspects[np.argsort(-shares[suspects])[:_SUSPECTS]]
        return np.union1d(wrong, suspects[self._to_nearest(actual[suspects]) < errors[suspects] / 2])

    def _to_nearest(self, rows: Array) -> Array:
        """The distance of each from the reference's row that is most like it."""
        scores = rows @ self.projections.T
        scores -= _dots(self.projections, self.projections) / 2
        return self.sizes(rows - self.projections[scores.argmax(axis=1)])

    def common_scale(self, actual: Array) -> float:
        """The factor between a typical row and the reference's."""
        expected = self.projections[: len(actual)]
        with np.errstate(all="ignore"):
            ratios = _dots(actual, expected) / _dots(expected, expected)
        ratios = ratios[np.isfinite(ratios) & (ratios != 0)]
        return float(np.quantile(ratios, 0.5, method="lower")) if len(ratios) else 1.0


def chunks(rows: int) -> list[Array]:
    return np.array_split(np.arange(rows), -(-rows // _CHUNK))


def head_projections(head: Compute, width: int) -> Array:
    """A head multiplies by its rows, so its output for our directions is their projections plus its bias."""
    # The last row makes a dynamic quantiser's step 1, so that it rounds nothing and its integer sums stay small.
    extra = np.zeros((2, width), np.float32)
    extra[1, 0] = 254
    inputs = np.concatenate([directions(width), extra])
    outputs = head(inputs).reshape(len(inputs), -1)
    return np.asarray((outputs[:-2] - outputs[-2]).T)


def sketch_tables(family: Split, model: Model) -> Tensors:
    return {
        f"{side}/{kind}/{field}": np.asarray(value)
        for (side, kind), sketch in _sketches(family, model)
        for field, value in vars(sketch).items()
    }


def _sketches(family: Split, model: Model) -> Iterator[tuple[Table, TableSketch]]:
    """Modules are called, and their weights not read, so that an adapter on them counts."""
    if (target := family.embedding(model)) is None:
        return

    def called(module: Any) -> Callable[[Array], Array]:
        return lambda values: to_array(module(torch.tensor(values, device=model.device)))

    sides: dict[Side, tuple[Any, Any]] = {"decoder": (model.get_decoder(), target)}
    if family.takes == "text":
        sides["encoder"] = model.get_encoder(), model.get_encoder().get_input_embeddings()
    for side, (stack, tokens) in sides.items():
        yield (side, "embedding table"), _sketch(called(tokens), len(tokens.weight))
        if hasattr(positions := getattr(stack, "embed_positions", None), "weight"):
            # Each architecture calls this table in its own way.
            rows = to_array(_with_adapter(positions))
            yield (side, "position table"), _sketch(rows.__getitem__, len(rows))
    if (head := model.get_output_embeddings()) is not None:
        weight = head.weight
        peaks = to_array(torch.maximum(weight.amax(dim=1), -weight.amin(dim=1)))
        sketch = TableSketch(head_projections(called(head), weight.shape[1]), peaks, weight.shape[1])
        # An adapter may have made a row larger than its base weights are.
        yield ("decoder", "output head"), replace(sketch, peaks=np.maximum(peaks, 3 * sketch.sizes(sketch.projections)))


def _with_adapter(table: Any) -> torch.Tensor:
    adapters = table.active_adapters if hasattr(table, "get_delta_weight") and not table.merged else []
    weight: torch.Tensor = sum((table.get_delta_weight(name) for name in adapters), table.weight)
    return weight


def _sketch(look_up: Callable[[Array], Array], rows: int) -> TableSketch:
    projections, peaks = [], []
    for ids in chunks(rows):
        found = look_up(ids[None])[0]
        projections.append(projected(found))
        peaks.append(np.abs(found).max(axis=1))
    return TableSketch(np.concatenate(projections), np.concatenate(peaks), found.shape[1])


def unpack_tables(tensors: Tensors) -> dict[Table, TableSketch]:
    return {
        (side, kind): TableSketch(
            tensors[f"{key}/projections"], tensors[f"{key}/peaks"], tensors[f"{key}/width"].item()
        )
        for side, kind in product(get_args(Side), get_args(Kind))
        if f"{(key := f'{side}/{kind}')}/peaks" in tensors
    }
