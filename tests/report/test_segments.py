import json
import math
import random

import pytest

from harness.report.case_view import case_data
from harness.report.segments import Cue, aligned, rows
from harness.report.word_diff import piecewise_diff
from tests.sample_results import with_segments


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        pytest.param([(0, 10, "a"), (10, 20, "b")], [(1, 11, "x"), (11, 21, "y")], ["a|x", "b|y"], id="small shift"),
        pytest.param([(0, 10, "a"), (10, 20, "b")], [(30, 40, "a"), (40, 50, "b")], ["a|a", "b|b"], id="offset"),
        pytest.param([(0, 10, "a"), (10, 20, "b")], [(0, 20, "x")], ["ab|x"], id="joined"),
        pytest.param([(0, 10, "a"), (10, 20, "b")], [(10, 20, "b")], ["a|", "b|b"], id="dropped"),
        pytest.param([(0, 9, "a"), (9, 20, "a"), (20, 30, "b")], [(9, 20, "a")], ["a|", "a|a", "b|"], id="repeat"),
        pytest.param([(5, 5, "a")], [(5, 5, "x")], ["a|x"], id="no length"),
        pytest.param([(0, 90, "a"), (10, 20, "b")], [(0, 10, "x"), (10, 20, "b")], ["a|x", "b|b"], id="late end"),
    ],
)
def test_rows(left, right, expected):
    found = aligned([Cue(*each) for each in left], [Cue(*each) for each in right])
    assert ["|".join("".join(cue.text for cue in side) for side in row) for row in found] == expected


def test_every_segment_is_shown_once_and_in_order_whatever_its_times():
    draw = random.Random(0)
    times, texts = [None, -1, *range(8)], ["", " ", "a", " a b", "b c ", "今天"]
    for _ in range(2000):
        sides = [
            [Cue(draw.choice(times), draw.choice(times), draw.choice(texts)) for _ in range(draw.randrange(6))]
            for _ in range(2)
        ]
        shown = [[], []]
        for row in rows(*sides):
            for side, cues in enumerate(shown):
                if isinstance(row, int):
                    cues.append(sides[0][row])
                else:
                    cues.extend(Cue(start, end, "".join(runs)) for start, end, runs in row[side])
        assert shown == sides


def test_a_change_across_a_boundary_is_marked_in_both_segments():
    removed, added = piecewise_diff(["a b c d"], ["a x", "y d"])
    assert (removed, added) == ([["a ", "b c", " d"]], [["a ", "x", ""], ["", "y", " d"]])


def test_times_that_are_not_finite_leave_the_data_valid_json():
    json.dumps(case_data(with_segments([(0, 1, "a")], [(math.nan, math.inf, "a")])), allow_nan=False)
