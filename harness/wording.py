"""Phrases that messages share."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from itertools import zip_longest

# Short enough that the Markdown summary, which clips long lines, keeps all of it.
_SHOWN_TEXT = 160
_SHOWN_BEFORE_DIFFERENCE = 60
# Control characters move a terminal's cursor; direction overrides reorder the text around them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """One line, with control characters spelled out as escapes."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def names(items: Sequence[str], shown: int = 3) -> str:
    return ", ".join(items[:shown]) + (f" and {len(items) - shown} more" if len(items) > shown else "")


def side_by_side(texts: dict[str, str]) -> list[str]:
    """A line for each named text. Long ones are cut around their first difference."""
    columns = enumerate(zip_longest(*texts.values()))
    common = next((index for index, characters in columns if len(set(characters)) > 1), 0)
    is_long = max(map(len, texts.values())) > _SHOWN_TEXT
    start = max(0, common - _SHOWN_BEFORE_DIFFERENCE) if is_long else 0
    excerpts = [_excerpt(text, start) for text in texts.values()]
    if len(set(map(_appearance, excerpts))) < len(set(excerpts)):
        # Only spaces, invisible characters or the Unicode form differ, which escapes and quotes make visible.
        is_normalised = all(unicodedata.is_normalized("NFKC", excerpt) for excerpt in excerpts)
        excerpts = [repr(excerpt) if is_normalised else ascii(excerpt) for excerpt in excerpts]
    width = max(map(len, texts))
    return [f"{name:<{width}}  {printable(text) or '(no text)'}" for name, text in zip(texts, excerpts, strict=True)]


def _excerpt(text: str, start: int) -> str:
    end = start + _SHOWN_TEXT
    return ("..." if start else "") + text[start:end] + ("..." if len(text) > end else "")


def _appearance(text: str) -> str:
    visible = (character for character in text if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", "".join(visible)).split())


def nearest(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word.lower().replace("-", "_"), known, n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"
