"""What WER sees of a text. Equivalence is never judged on normalised text."""

import unicodedata
from collections.abc import Callable
from functools import cache
from importlib.metadata import version

import regex

from harness.results import Normaliser

# Goldens store this. Raise it with any change to `_basic` or `units`.
_BASIC_VERSION = 1

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_UNIT = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\s{_UNSPACED}]+")
_APOSTROPHE = regex.compile(r"[’‘ʼ´`]")
_INVISIBLE = regex.compile(r"(?!\u200b)\p{Cf}")
# An apostrophe inside a word stays: "we'll" is not "well".
_SEPARATOR = regex.compile(r"(?!(?<=[\p{L}\p{M}])'\p{L})[\p{P}\p{Cc}\u200b]")


def normalise(text: str, normaliser: Normaliser = "basic") -> str:
    if normaliser == "whisper-english":
        return _whisper_english()(text)
    return _basic(text)


def normaliser_name(normaliser: Normaliser) -> str:
    """The name and version that a golden stores, since other rules give other counts."""
    if normaliser == "whisper-english":
        return f"whisper-english-{version('whisper-normalizer')}"
    return f"basic-{_BASIC_VERSION}"


def units(text: str) -> list[str]:
    """Words, but single characters (each with its marks) in scripts written without spaces."""
    return _UNIT.findall(text)


def _basic(text: str) -> str:
    text = _APOSTROPHE.sub("'", _INVISIBLE.sub("", unicodedata.normalize("NFC", text)))
    # Folding leaves the dot of Turkish İ behind as a mark.
    text = unicodedata.normalize("NFKD", text).casefold().replace("i\u0307", "i")
    text = _SEPARATOR.sub(" ", unicodedata.normalize("NFKC", text))
    return " ".join(text.replace("<unk>", " <unk> ").split())


@cache
def _whisper_english() -> Callable[[str], str]:
    from whisper_normalizer.english import EnglishTextNormalizer  # type: ignore[import-untyped]

    normaliser: Callable[[str], str] = EnglishTextNormalizer()
    return normaliser
