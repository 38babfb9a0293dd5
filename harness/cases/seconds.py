"""Offsets and durations as people write them."""

import math
import re
from collections.abc import Iterable

_DECIMAL_COMMA = re.compile(r"\d*,\d+")
_MAYBE_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED_WITH_FRACTION = re.compile(r"(?P<whole>\d{1,3}(?P<mark>[.,\s])\d{3})(?!(?P=mark))[.,](?P<fraction>\d+)")


def shows_decimal_comma(values: Iterable[object]) -> bool:
    """Whether a value such as `3,72` settles what `7,895` means in the same file."""
    texts = (value.strip() for value in values if isinstance(value, str))
    return any(_DECIMAL_COMMA.fullmatch(text) and not _MAYBE_THOUSANDS.fullmatch(text) for text in texts)


def parse_seconds(value: object, *, decimal_comma: bool = False) -> float:
    """Raises ValueError with the cause and the remedy."""
    text = str(value).strip()
    grouped = _MAYBE_THOUSANDS.fullmatch(text) if isinstance(value, str) else None
    if grouped and (grouped[1] == ",") != decimal_comma:
        raise ValueError(
            f'"{text}" may have a decimal mark or a thousands separator. '
            "Use decimal points throughout, and no separators."
        )
    if both_marks := _GROUPED_WITH_FRACTION.fullmatch(text):
        text = re.sub(r"\D", "", both_marks["whole"]) + "." + both_marks["fraction"]
    try:
        seconds = float(text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise ValueError(f'"{text}" is not a number of seconds. Write one that is not negative, such as 2.5.')
    return seconds
