"""Refuses cases and settings that a model cannot take. It reads configs, so no weights are loaded in vain."""

from pathlib import Path

from harness.errors import CannotCheckError
from harness.families import open_family
from harness.families.kinds.family import Family
from harness.specs import Demands, Settings


def vetted_family(model: Path, settings: Settings, demands: Demands) -> Family:
    family = open_family(model, settings)
    if demands.kind != family.takes:
        wanted = "audio clips" if family.takes == "audio" else "rows of source_text"
        raise CannotCheckError(f"{demands.origin}: this model takes {wanted}, and the case is {demands.kind}.")
    family.check_tokenizer()
    family.check_settings()
    unknown = []
    for language, origins in demands.languages.items():
        try:
            family.check_language(language)
        except CannotCheckError as error:
            unknown.append(f"{origins}: {error}")
    if unknown:
        raise CannotCheckError("\n".join(unknown))
    return family
