"""Which words differ between two transcripts."""

from difflib import SequenceMatcher
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from harness.judge.normalise import normalise, units

Runs = list[str]
"""A text cut into pieces that are unchanged and changed by turns, unchanged first."""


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
        left, right = _characters(baseline), _characters(text)
    return _compare(baseline, left, text, right)


def spoken_diff(baseline: str, text: str) -> tuple[Runs, Runs]:
    """Blind to case and punctuation, as WER is."""
    return _compare(baseline, _spoken_words(baseline), text, _spoken_words(text))


def _characters(text: str) -> list[_Unit]:
    return [_Unit(character, index, index + 1) for index, character in enumerate(text)]


def _words(text: str) -> list[_Unit]:
    words, end = [], 0
    for word in units(text):
        start = text.index(word, end)
        end = start + len(word)
        words.append(_Unit(word, start, end))
    return words


def _spoken_words(text: str) -> list[_Unit]:
    return [_Unit(key, start, end) for word, start, end in _words(text) for key in _spoken_parts(word)]


@lru_cache(maxsize=1 << 16)
def _spoken_parts(word: str) -> list[str]:
    return units(normalise(word))


def _compare(baseline: str, left: list[_Unit], text: str, right: list[_Unit]) -> tuple[Runs, Runs]:
    matcher = SequenceMatcher(None, [unit.key for unit in left], [unit.key for unit in right], autojunk=False)
    changes = [opcode for opcode in matcher.get_opcodes() if opcode[0] != "equal"]
    removed = [left[start:end] for _, start, end, _, _ in changes]
    added = [right[start:end] for _, _, _, start, end in changes]
    return _runs(baseline, removed), _runs(text, added)


def _runs(text: str, changes: list[list[_Unit]]) -> Runs:
    cuts = [cut for change in changes if change for cut in (change[0].start, change[-1].end)]
    # The parts of a hyphenated word share one span, so two changes can overlap.
    return [text[start:end] for start, end in pairwise(accumulate([0, *cuts, len(text)], max))]
