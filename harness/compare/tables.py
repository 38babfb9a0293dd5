"""Compares a candidate's embedding tables, position tables and output head with the reference's, row by row."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

import numpy as np

from harness.arrays import Tensors
from harness.crashes import enter_stage
from harness.errors import CannotCheckError, explain
from harness.families.kinds.family import Family
from harness.results import Stage
from harness.runtimes.offers import HoldsTables, Reading, UnreadableError
from harness.specs import Precision
from harness.trace import CandidateProfile, Problem
from harness.weights.sketches import Kind, Side, Table, TableSketch, unpack_tables
from harness.wording import count, names

_SHOWN = 8
_NEARLY_ALL = 0.9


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
    profile: CandidateProfile, runtime: HoldsTables, sketches: Tensors, family: Family, precision: Precision
) -> None:
    readings = runtime.tables(expected := unpack_tables(sketches))
    enter_stage("embed")
    try:
        _compare(profile, readings, expected, family, precision)
    except Exception as error:
        # What the graphs themselves raise comes as an unreadable table, so this is a fault of ours.
        raise CannotCheckError(f"its embedding tables cannot be compared: {explain(error)}") from None


def _compare(
    profile: CandidateProfile,
    readings: Iterable[Reading],
    expected: dict[Table, TableSketch],
    family: Family,
    precision: Precision,
) -> None:
    files: dict[_Difference, dict[str, None]] = {}
    for reading in readings:
        if isinstance(why := reading.projections, UnreadableError):
            sentence = f"The {reading.table[1]} of {reading.label} was not compared row by row, because {why}"
            profile.not_checked += [] if sentence in profile.not_checked else [sentence]
            continue
        comparison = _Comparison(reading, expected[reading.table], precision, family)
        for difference in comparison.differences(is_first=reading.runs_first):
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
            message = f"{earlier.message}\n{text}" if earlier else text
            profile.differences[stage] = Problem(code="table-differs", message=message)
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
        unused = getattr(self._family, "audio_token_id", None) if self._kind == "embedding table" else None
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
