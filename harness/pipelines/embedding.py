"""Compares a candidate's embedding graph with the reference's table, on every id."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from harness.arrays import Array, Tensors, scale_between
from harness.families.kinds.family import Family, Model, to_array
from harness.graphs.layouts.driver import Driver
from harness.pipelines.sketches import ROUNDING, differing_rows, sketch_of
from harness.specs import CandidateSpec, Precision
from harness.trace import CandidateProfile
from harness.wording import names

EMBED = "embed"
"""Among the reference's tensors: the sketch of its table."""

LookUp = Callable[[Array], Array]


def sketch_embedding(look_up: LookUp, rows: int) -> Array:
    chunks = np.array_split(np.arange(rows), rows // 4096 + 1)
    return np.concatenate([sketch_of(torch.tensor(look_up(ids[None])[0])) for ids in chunks], axis=1)


def sketch_tables(family: Family, model: Model) -> Tensors:
    table: Any = family.embedding(model)
    if table is None:
        return {}
    return {
        EMBED: sketch_embedding(lambda ids: to_array(table(torch.tensor(ids, device=model.device))), len(table.weight))
    }


def compare_tables(
    profile: CandidateProfile, spec: CandidateSpec, driver: Driver, tables: Tensors, family: Family
) -> None:
    if driver.embed and EMBED in tables:
        _compare_embedding(profile, driver.embedded, tables[EMBED], family, spec.limits.precision)


def _compare_embedding(
    profile: CandidateProfile, look_up: LookUp, expected: Array, family: Family, precision: Precision
) -> None:
    size = expected.shape[1]
    rows = size if _has(look_up, size - 1) else bisect_left(range(size), True, key=lambda id_: not _has(look_up, id_))
    # A graph that takes no single id is frozen at another length, and lacks no row.
    rows = rows or size
    try:
        actual = sketch_embedding(look_up, rows)
    except Exception:
        # If that is a fault, the cases show it.
        profile.not_checked.append("the embedding table, as its graph does not take many ids at once")
        return
    _compare_rows(profile, actual, expected[:, :rows], precision)
    # An export may leave out rows that are never looked up: the audio token's, and those past the vocabulary.
    absent = [id_ for id_ in range(rows, min(size, len(family.tokenizer))) if id_ != family.anatomy().audio_token]
    if absent:
        profile.differences["embed"] = f"the embedding table lacks some of native's rows\n{_ids(absent)}"


def _has(look_up: LookUp, id_: int) -> bool:
    try:
        look_up(np.array([[id_]]))
    except Exception:
        return False
    return True


def _compare_rows(profile: CandidateProfile, actual: Array, expected: Array, precision: Precision) -> None:
    rows = differing_rows(actual, expected, precision).tolist()
    if len(rows) >= expected.shape[1] // 2:
        # A scale may only have moved between graphs, so the logits decide whether this is a fault.
        profile.embed_differs = True
        if ratio := scale_between(actual[0], expected[0]):
            profile.hints["embed"] = [f"Its embeddings are {ratio:.4g} times native's."]
    elif rows and precision in ROUNDING:
        profile.embed_differs = True
        profile.differences["embed"] = f"some rows of the embedding table differ from native's\n{_ids(rows)}"


def _ids(ids: list[int]) -> str:
    return f"ids {names(list(map(str, ids)), 8)}"
