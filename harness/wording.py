"""Phrases that messages share."""

import difflib
from collections.abc import Sequence

_SHOWN_TEXT = 300


def names(items: Sequence[str], shown: int = 3) -> str:
    return ", ".join(items[:shown]) + (f" and {len(items) - shown} more" if len(items) > shown else "")


def side_by_side(texts: dict[str, str]) -> list[str]:
    width = max(map(len, texts))
    return [f"{name:<{width}}  {_shortened(text) or '(no text)'}" for name, text in texts.items()]


def _shortened(text: str) -> str:
    return f"{text[:_SHOWN_TEXT]}..." if len(text) > _SHOWN_TEXT else text


def nearest(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word.lower().replace("-", "_"), known, n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
