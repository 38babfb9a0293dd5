"""Compares a candidate's configs, tokenizer and token tables with the reference's, whole and by effect."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from harness.crashes import enter_stage
from harness.errors import LanguageError
from harness.families.kinds.family import Family
from harness.model_files import flattened
from harness.trace import CandidateProfile, DecodingRules, Problem
from harness.wording import names

# Bytes that only make letters together, double letters, and spaces that clean-up rules remove.
_SAMPLES = ("日本語 שלום عربي ї não", "HELLO  BOOKKEEPER", "Well , it 's 3.5 % ; do n't stop .")
_RUN = 64
_REMEDY = "Copy the reference's tokenizer files into its folder."


def compare_configs(profile: CandidateProfile, family: Family, reference: Family, is_checkpoint: bool) -> None:
    own, has_decoder = family.own.files, reference.decoding.steps.has_decoder
    enter_stage("rules")
    try:
        profile.decoding_rules = family.decoding_rules()
        profile.hints["prompt"] = _odd_prompt_tokens(profile.decoding_rules, reference)
    except LanguageError as error:
        message = f"it cannot be given native's prompt\n{error}"
        profile.differences["prompt"] = Problem(code="prompt-differs", message=message)
    if has_decoder and own.generation and not (own.generation / "generation_config.json").exists():
        lost = "The folder has no generation_config.json, so transformers takes the settings from its config.json."
        profile.hints |= {"prompt": [lost], "rules": [lost]}
    enter_stage("text")
    if difference := _vocabulary_difference(family, reference):
        profile.differences["text"] = Problem(code="tokenizer-differs", message=difference)
    if family.takes == "audio":
        profile.hints["features"] = config_changes("preprocessor config", family.extractor, reference.extractor)
    elif own.tokenizer and not difference and (split := _splitting_difference(family, reference)):
        profile.differences["features"] = Problem(code="tokenizer-differs", message=split)
    if is_checkpoint and (problem := _lost_files(family, reference)):
        profile.differences["text"] = Problem(code="tokenizer-differs", message=f"{problem}\n{_REMEDY}")
    if unread := family.own.export_config.unread:
        profile.not_checked.append(f"These keys of its config.json were not compared: {', '.join(unread)}.")
    borrowed = {
        "preprocessor config": family.takes == "audio"
        and not (own.extractor or family.own.export_config.takes_raw_audio),
        "generation config": has_decoder and not (own.generation or family.own.export_config.is_complete),
        "tokenizer": not (own.tokenizer or family.own.export_config.takes_raw_audio),
        "chat template": family.reads_chat_template and not (own.template or family.own.export_config.prompt_ids),
    }
    if lacking := [name for name, lacks in borrowed.items() if lacks]:
        profile.not_checked.append(f"Its folder has no {', no '.join(lacking)}: the reference's was borrowed.")


def _lost_files(family: Family, reference: Family) -> str | None:
    """A checkpoint with no tokenizer is meant for the base model's. These could not be used even so."""
    own, trained = family.own.files, reference.trained
    if own.tokenizer:
        return "it has a tokenizer, and no chat template" if family.reads_chat_template and not own.template else None
    if own.config and (own.config / "tokenizer_config.json").exists():
        return "its tokenizer lacks its vocabulary file"
    if trained.tokenizer != reference.folder and 0 < reference.base_tokens() != len(reference.tokenizer):
        return "it has no tokenizer, and the base model's lacks the tokens that it was trained with"
    return None


def _odd_prompt_tokens(rules: DecodingRules, reference: Family) -> list[str]:
    """What the ids mean that only one side's prompt has."""
    for label, ids in reference.decoding_rules().prompts.items():
        ours, theirs = Counter(rules.prompts.get(label, [])), Counter(ids)
        if odd := (theirs - ours) + (ours - theirs):
            return [f"Id {names([f'{token} is {reference.tokenizer.decode([token])!r}' for token in odd], 6)}."]
    return []


def _vocabulary_difference(own: Family, reference: Family) -> str | None:
    truths = reference.vocabularies()
    # Runtimes list added tokens elsewhere, or not at all.
    added = reference.added_ids()
    trained_in = set(range(reference.base_tokens(), len(reference.tokenizer)))
    tables = [
        (label, table, truths["the tokenizer"], added) for label, table in own.own.export_config.vocabularies.items()
    ]
    if own.own.files.tokenizer:
        # Older tokenizers of a speech model lack markers that never reach the text, such as Whisper's timestamps.
        ours, markers = own.vocabularies(), added - trained_in if reference.takes == "audio" else set()
        tables += [(label, ours.get(label, {}), truth, markers) for label, truth in truths.items()]
    for label, table, truth, may_lack in tables:
        wrong = [
            f"id {number} is {table.get(number)!r}, not {token!r}"
            for number, token in sorted(truth.items())
            if table.get(number, token if number in may_lack else None) != token
        ]
        if reference.takes == "text" and label == "the tokenizer":
            # A text that holds such a token would be split otherwise, or point past the embedding table.
            wrong += [
                f"id {number} is {token!r}, and not in use" for number, token in table.items() if number not in truth
            ]
        if wrong:
            remedy = "Write it again from the reference's tokenizer." if label.endswith(".txt") else _REMEDY
            return f"{label} differs from the reference's vocabulary in {len(wrong)} entries\n{names(wrong)}\n{remedy}"
    if not own.own.files.tokenizer:
        return None
    sequences = [reference.target_ids(text) for text in _SAMPLES]
    specials = [[number] for number in reference.tokenizer.all_special_ids]
    for ids in [*sequences, *specials, *_runs_of_ids(reference)]:
        if own.text(ids) != reference.text(ids):
            ids = next(([one] for one in ids if own.text([one]) != reference.text([one])), ids)
            return (
                "the tokenizer turns the same ids into other text\n"
                f"{ids} gives {own.text(ids)!r}, not {reference.text(ids)!r}\n{_REMEDY}"
            )
    return None


def _splitting_difference(own: Family, reference: Family) -> str | None:
    """For a model that reads text, whose cases hold only a few of its words."""
    for text in [*_SAMPLES, *_runs_of_words(reference)]:
        if _split(own, text) != _split(reference, text):
            text = next((word for word in text.split() if _split(own, word) != _split(reference, word)), text)
            return (
                "the tokenizer turns the same text into other ids\n"
                f"{text!r} gives {_split(own, text)}, not {_split(reference, text)}\n{_REMEDY}"
            )
    return None


def _split(family: Family, text: str) -> list[int]:
    return list(family.encode([text])["input_ids"][0].tolist())


def _runs_of_words(family: Family) -> Iterator[str]:
    tokens = [token for _, token in sorted(family.vocabularies()["the tokenizer"].items())]
    return (family.tokenizer.convert_tokens_to_string(tokens[i : i + _RUN]) for i in range(0, len(tokens), _RUN))


def _runs_of_ids(family: Family) -> Iterator[list[int]]:
    ids = sorted(next(iter(family.vocabularies().values())))
    return (ids[start : start + _RUN] for start in range(0, len(ids), _RUN))


def config_changes(label: str, own: Any, reference: Any, ignored: Collection[str] = ()) -> list[str]:
    actual, expected = (flattened(config.to_dict(), ignored) for config in (own, reference))
    changed = [f"{key} is {actual[key]!r}, not {was!r}" for key, was in expected.items() if actual.get(key, was) != was]
    return [f"In its {label}, {names(changed)}."] if changed else []
