"""Compares a candidate's embedding tables, position tables and output head with the reference's, row by row."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, get_args

import numpy as np
import torch

from harness.arrays import Array, Tensors
from harness.families.kinds.family import Family, Model, to_array
from harness.graphs.layouts.driver import Driver
from harness.pipelines.sketches import TableSketch, projected
from harness.pipelines.tables import Kind, Reading, Side, Table, UnreadableError, chunks, head_projections, readings
from harness.results import Stage
from harness.specs import CandidateSpec, Precision
from harness.trace import CandidateProfile
from harness.wording import count, names

_SHOWN = 8
_NEARLY_ALL = 0.9


def sketch_tables(family: Family, model: Model) -> Tensors:
    return {
        f"{side}/{kind}/{field}": np.asarray(value)
        for (side, kind), sketch in _sketches(family, model)
        for field, value in vars(sketch).items()
    }


def _sketches(family: Family, model: Model) -> Iterator[tuple[Table, TableSketch]]:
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


def _unpacked(tensors: Tensors) -> dict[Table, TableSketch]:
    return {
        (side, kind): TableSketch(
            tensors[f"{key}/projections"], tensors[f"{key}/peaks"], tensors[f"{key}/width"].item()
        )
        for side, kind in product(get_args(Side), get_args(Kind))
        if f"{(key := f'{side}/{kind}')}/peaks" in tensors
    }


@dataclass(frozen=True)
class _Difference:
    """The same one in several files is told once."""

    stage: Stage
    side: Side
    kind: Kind
    what: str
    details: str
    is_rounding: bool = False


def compare_tables(
    profile: CandidateProfile, spec: CandidateSpec, driver: Driver, tables: Tensors, family: Family
) -> None:
    expected = _unpacked(tables)
    files: dict[_Difference, dict[str, None]] = {}
    for reading in readings(spec, driver, expected):
        if isinstance(why := reading.projections, UnreadableError):
            sentence = f"The {reading.table[1]} of {reading.label} was not compared row by row, because {why}"
            profile.not_checked += [] if sentence in profile.not_checked else [sentence]
            continue
        comparison = _Comparison(reading, expected[reading.table], spec.limits.precision, family)
        for difference in comparison.differences(is_first=reading.label == driver.labels[0]):
            files.setdefault(difference, {})[reading.label] = None
        if comparison.has_odd_scale:
            # A scale may only have moved to another place, so the logits decide whether this is a fault.
            profile.embed_differs = True
            profile.hints["embed"] = [f"The embeddings of {reading.label} are {comparison.scale:.4g} times native's."]
    _report(profile, files, family)


def _report(profile: CandidateProfile, files: dict[_Difference, dict[str, None]], family: Family) -> None:
    # A head that is tied to a wrong table is wrong for the same cause.
    tied = {difference.details for difference in files if difference.stage == "embed"}
    # So are all the tables that were rounded, which therefore share the first one's stage.
    rounded = sorted((difference.stage for difference in files if difference.is_rounding), key=get_args(Stage).index)
    for difference, labels in files.items():
        stage = rounded[0] if difference.is_rounding else difference.stage
        if difference.kind != "output head" or difference.details not in tied:
            text = f"the {difference.kind} of {names(list(labels), 4)} {difference.what}\n{difference.details}"
            earlier = profile.differences.get(stage)
            profile.differences[stage] = f"{earlier}\n{text}" if earlier else text
            if difference.side == "encoder" and difference.stage == "embed":
                # A clip that reads such a row fails at the encoder, which comes first in the report.
                profile.hints.setdefault("encoder", []).append(f"The {text.splitlines()[0].removeprefix('the ')}.")
    profile.embed_differs |= "embed" in profile.differences


class _Comparison:
    def __init__(self, reading: Reading, expected: TableSketch, precision: Precision, family: Family) -> None:
        self._expected, self._precision, self._family = expected, precision, family
        (self._side, self._kind), self._is_separate = reading.table, reading.is_separate
        self._actual = np.asarray(reading.projections)
        self._is_quantised = reading.is_quantised
        # Inside a graph, what we read includes the model's own `embed_scale`, which its table may not.
        self._usual_scales = [1.0] if reading.is_separate else [1.0, expected.width**0.5]
        self.scale, self._wrong = 1.0, self._wrong_rows(precision, 1.0)
        for scale in self._usual_scales[1:] if self._wrong else ():
            if len(wrong := self._wrong_rows(precision, scale)) < len(self._wrong):
                self.scale, self._wrong = scale, wrong
        if self._wrong:
            wrong = self._wrong_rows(precision, scale := expected.common_scale(self._actual))
            # Where a good share of the rows is right as it is, the scale is what is wrong with the others.
            if not wrong or len(self._wrong) > _NEARLY_ALL * len(self._actual):
                self.scale, self._wrong = scale, wrong

    def _wrong_rows(self, precision: Precision, scale: float) -> list[int]:
        return self._in_use(self._expected.wrong_rows(self._actual, precision, scale).tolist())

    def _in_use(self, rows: list[int]) -> list[int]:
        """The audio token's embedding is always overwritten."""
        unused = self._family.anatomy().audio_token if self._kind == "embedding table" else None
        return [row for row in rows if row != unused]

    @property
    def has_odd_scale(self) -> bool:
        return self._kind == "embedding table" and not self._wrong and self.scale not in self._usual_scales

    def differences(self, is_first: bool) -> Iterator[_Difference]:
        total = len(self._expected)
        stage = self._stage(is_first)
        if self._wrong:
            what = f"differs from native's in {len(self._wrong):,} of {count(total, 'row')}"
            if rounding := self._rounding():
                advice = f"That is no more than {rounding} rounding. If it is meant, declare it with `precision`."
                # The other weights of its graph were probably rounded too, which fails at that graph's stage.
                stage = stage if self._is_separate else "encoder" if self._side == "encoder" else "prefill"
            elif not self._actual[self._wrong].any():
                advice = "They are all zero. Export it again from the trained model."
            else:
                advice = "Export it again from the trained model, with its adapter merged."
            yield _Difference(
                stage, self._side, self._kind, what, f"{self._listed(self._wrong)}\n{advice}", bool(rounding)
            )
        # An export may leave out the rows past the vocabulary, which are never looked up.
        known = max(self._vocabulary()) + 1 if len(self._actual) < total else total
        if absent := self._in_use(list(range(len(self._actual), min(known, total)))):
            what = f"lacks some of native's rows: {len(absent):,} of {total:,}"
            advice = "Export it again after the embeddings are resized."
            yield _Difference(stage, self._side, self._kind, what, f"{self._listed(absent)}\n{advice}")

    def _stage(self, is_first: bool) -> Stage:
        if self._kind != "position table":
            return "embed" if self._kind == "embedding table" else "prefill"
        return "encoder" if self._side == "encoder" else "prefill" if is_first and 0 in self._wrong else "step"

    def _rounding(self) -> Precision | None:
        """Rounding moves most rows, and none far."""
        if len(self._wrong) <= len(self._actual) / 2:
            return None
        # A small change by training is within the tolerance of int8 too.
        coarser: list[Precision] = ["int8", "int4"] if self._is_quantised else ["fp16", "bf16"]
        return next((precision for precision in coarser if not self._wrong_rows(precision, self.scale)), None)

    def _vocabulary(self) -> dict[int, str]:
        tokenizer = self._family.tokenizer
        has_own_target = self._side == "decoder" and getattr(tokenizer, "separate_vocabs", False)
        ids = tokenizer.target_encoder if has_own_target else tokenizer.get_vocab()
        return {id_: token for token, id_ in ids.items()}

    def _listed(self, rows: list[int]) -> str:
        if self._kind == "position table":
            return f"rows {names(list(map(str, rows)), _SHOWN)}"
        tokens = self._vocabulary()
        return "ids " + names([f"{row} ({tokens[row]!r})" if row in tokens else str(row) for row in rows], _SHOWN)
