"""Refuses cases and settings that a model cannot take. It reads configs, so no weights are loaded in vain."""

from dataclasses import replace

from harness.errors import CannotCheckError, LanguageError
from harness.families import open_family
from harness.families.kinds.family import Family
from harness.specs import ReferenceSpec


def vetted_family(spec: ReferenceSpec) -> Family:
    family, demands = open_family(spec.model, spec.settings, spec.adapter), spec.demands
    if demands.kind != family.takes:
        wanted = "audio clips" if family.takes == "audio" else "rows of source_text"
        raise CannotCheckError(f"{demands.origin}: this model takes {wanted}, and the case is {demands.kind}.")
    unknown = []
    for (language, source_language), origins in demands.languages.items():
        try:
            settings = replace(spec.settings, language=language, source_language=source_language)
            family.with_settings(settings).check_language()
        except LanguageError as error:
            unknown.append(f"{origins}: {error}")
    if unknown:
        raise CannotCheckError("\n".join(unknown))
    family.check_tokenizer()
    family.check_settings()
    return family
