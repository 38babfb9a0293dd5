"""Which words of two texts differ."""

from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from harness.judge.normalise import normalise, units

LONG_TEXT = 2000
"""In words or characters. Matching takes quadratic time, so a longer text takes short cuts."""

Runs = list[str]
"""A text cut into pieces: those at even indices are unchanged, and those at odd ones are changed."""


class _Unit(NamedTuple):
    key: str
    start: int
    end: int


def exact_diff(baseline: str, text: str) -> tuple[Runs, Runs]:
    if baseline == text:
        return [baseline], [text]
    left, right = _words(baseline), _words(text)
    if [unit.key for unit in left] == [unit.key for unit in right]:
        # Only the spacing differs, which no word would show.
        if len(baseline) > LONG_TEXT:
            gaps = [
                pair
                for pair in zip(_gaps(baseline, left), _gaps(text, right), strict=True)
                if pair[0].key != pair[1].key
            ]
            return _runs(baseline, [[gap] for gap, _ in gaps]), _runs(text, [[gap] for _, gap in gaps])
        left, right = _characters(baseline), _characters(text)
    return _compare(baseline, left, text, right)


def normalised_diff(baseline: str, text: str) -> tuple[Runs, Runs]:
    """Ignores case and punctuation, as WER does."""
    return _compare(baseline, _normalised_words(baseline), text, _normalised_words(text))


def piecewise_diff(baseline: list[str], pieces: list[str]) -> tuple[list[Runs], list[Runs]]:
    """The runs of each piece of two texts. Where they are cut makes no word differ."""
    if len(baseline) == len(pieces) == 1:
        removed, added = exact_diff(baseline[0], pieces[0])
        return [removed], [added]
    left, right = " ".join(baseline), " ".join(pieces)
    removed, added = _compare(left, _words(left), right, _words(right))
    return _by_piece(removed, baseline), _by_piece(added, pieces)


def _by_piece(runs: Runs, pieces: list[str]) -> list[Runs]:
    """`runs` are those of the pieces joined by spaces."""
    changes = list(pairwise(accumulate(map(len, runs))))[::2]
    result, start = [], 0
    for piece in pieces:
        end = start + len(piece)
        cuts = [max(cut - start, 0) for first, last in changes if first < end and last > start for cut in (first, last)]
        result.append([piece[first:last] for first, last in pairwise([0, *cuts, len(piece)])])
        start = end + 1
    return result


def _characters(text: str) -> list[_Unit]:
    return [_Unit(character, index, index + 1) for index, character in enumerate(text)]


def _gaps(text: str, words: list[_Unit]) -> list[_Unit]:
    edges = [0, *(edge for word in words for edge in (word.start, word.end)), len(text)]
    return [_Unit(text[start:end], start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def _words(text: str) -> list[_Unit]:
    words, end = [], 0
    for word in units(text):
        start = text.index(word, end)
        end = start + len(word)
        words.append(_Unit(word, start, end))
    return words


def _normalised_words(text: str) -> list[_Unit]:
    return [_Unit(key, start, end) for word, start, end in _words(text) for key in _normalised_parts(word)]


@lru_cache(maxsize=1 << 16)
def _normalised_parts(word: str) -> list[str]:
    return units(normalise(word))


def _compare(baseline: str, left: list[_Unit], text: str, right: list[_Unit]) -> tuple[Runs, Runs]:
    if len(left) > LONG_TEXT:
        head = _shared_start(left, right)
        tail = _shared_start(left[head:][::-1], right[head:][::-1])
        left, right = left[head : len(left) - tail], right[head : len(right) - tail]
    matcher = SequenceMatcher(None, [unit.key for unit in left], [unit.key for unit in right], autojunk=False)
    changes = [opcode for opcode in matcher.get_opcodes() if opcode[0] != "equal"]
    removed = [left[start:end] for _, start, end, _, _ in changes]
    added = [right[start:end] for _, _, _, start, end in changes]
    return _runs(baseline, removed), _runs(text, added)


def _shared_start(left: list[_Unit], right: list[_Unit]) -> int:
    differing = (index for index, (one, other) in enumerate(zip(left, right, strict=False)) if one.key != other.key)
    return next(differing, min(len(left), len(right)))


def _runs(text: str, changes: list[list[_Unit]]) -> Runs:
    cuts = [cut for change in changes if change for cut in (change[0].start, change[-1].end)]
    # The parts of a hyphenated word share one span, so two changes can overlap.
    return [text[start:end] for start, end in pairwise(accumulate([0, *cuts, len(text)], max))]
