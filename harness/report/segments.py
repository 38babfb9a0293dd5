"""Two pipelines' segments of one clip, in rows aligned by time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from harness.report.word_diff import Runs, piecewise_diff
from harness.results import Segment


class Cue(NamedTuple):
    """A segment as the page shows it. Times are hundredths of a second, or None if not finite, which JSON lacks."""

    start: int | None
    end: int | None
    text: str


Marked = tuple[int | None, int | None, Runs]
Row = int | tuple[list[Marked], list[Marked]]
"""Native's segments and the candidate's; or, where both have the same one, its index in native's."""


def cues(segments: list[Segment]) -> tuple[Cue, ...]:
    return tuple(Cue(_hundredths(each.start), _hundredths(each.end), each.text) for each in segments)


def _hundredths(seconds: float) -> int | None:
    return round(100 * seconds) if math.isfinite(seconds) else None


def rows(native: Sequence[Cue], candidate: Sequence[Cue]) -> list[Row]:
    result: list[Row] = []
    index = 0
    for left, right in aligned(native, candidate):
        if left == right:
            result.extend(range(index, index + len(left)))
        else:
            removed, added = piecewise_diff([cue.text for cue in left], [cue.text for cue in right])
            result.append((_marked(left, removed), _marked(right, added)))
        index += len(left)
    return result


def _marked(side: Sequence[Cue], runs: list[Runs]) -> list[Marked]:
    return [(cue.start, cue.end, each) for cue, each in zip(side, runs, strict=True)]


def aligned(left: Sequence[Cue], right: Sequence[Cue]) -> Iterator[tuple[Sequence[Cue], Sequence[Cue]]]:
    """Every segment once, in its own side's order.

    Segments share a row when the middle of one lies in the other. Mere overlap would not do: a shift of
    one frame would chain the whole clip into a single row.
    """
    on_both_sides = set(left) & set(right)

    def are_twins(i: int, j: int) -> bool:
        """The same words belong together however far they moved, unless they are a repeat with a better match."""
        if i == len(left) or j == len(right):
            return False
        return left[i] == right[j] or (left[i].text == right[j].text and on_both_sides.isdisjoint((left[i], right[j])))

    i = j = 0
    while i < len(left) or j < len(right):
        first_left, first_right = i, j
        if are_twins(i, j):
            i, j = i + 1, j + 1
        elif i < len(left) and j < len(right) and _meet(left[i], right[j]):
            i, j = i + 1, j + 1
            while not are_twins(i, j):
                if i < len(left) and _holds_middle(right[j - 1], left[i]):
                    i += 1
                elif j < len(right) and _holds_middle(left[i - 1], right[j]):
                    j += 1
                else:
                    break
        elif j == len(right) or (i < len(left) and _middle(left[i]) <= _middle(right[j])):
            i += 1
        else:
            j += 1
        yield left[first_left:i], right[first_right:j]


def _meet(one: Cue, other: Cue) -> bool:
    return _middle(one) == _middle(other) or _holds_middle(one, other) or _holds_middle(other, one)


def _holds_middle(outer: Cue, inner: Cue) -> bool:
    return (outer.start or 0) < _middle(inner) < (outer.end or 0)


def _middle(cue: Cue) -> float:
    return ((cue.start or 0) + (cue.end or 0)) / 2
