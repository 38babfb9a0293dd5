"""Finds a case's language among a model's own codes."""

from collections.abc import Collection

import langcodes

from harness.errors import LanguageError
from harness.wording import names, nearest


def model_code(language: str, codes: Collection[str]) -> str:
    """`pt`, `pt-BR` and `por` are all NLLB's `por_Latn`, mBART's `pt_XX` and MMS's `por`."""
    wanted = _parts(language)
    matches = [code for code in codes if _parts(code) == wanted]
    matches = matches or [code for code in codes if shortest_code(code) == shortest_code(language)]
    if len(matches) > 1:
        matches = [code for code in matches if set(_parts(code)[1:]) & set(wanted[1:])] or matches
    if len(matches) > 1:
        raise LanguageError(f"the model has several codes for {language!r}: {names(matches, 8)}. Use one of them.")
    if not matches:
        raise LanguageError(
            f"the model knows no language {language!r}{nearest(language, list(codes))}. "
            f"Its codes are {names(sorted(codes), 8)}."
        )
    return matches[0]


def _parts(code: str) -> list[str]:
    return code.casefold().replace("_", "-").split("-")


def shortest_code(code: str) -> str:
    """Of the same language: `por` is `pt`, and Mandarin's `cmn` is `zh`."""
    first = _parts(code)[0]
    return langcodes.standardize_tag(first, macro=True) if langcodes.tag_is_valid(first) else first
